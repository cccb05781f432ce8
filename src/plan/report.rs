//! Closes a plan: where each node stands, and whether the cluster is converged and drained.

use std::collections::BTreeSet;

use super::cluster::Cluster;
use super::draft::Draft;
use super::{ailments, exposure, ranking, risks, slots, steer};
use crate::model::{
    Memory, NodeId, NodeStatus, Phase, Plan, Reason, Record, RecordedShard, ShardId, ShardState, ShardStatus, SlotSet,
    Standing, StoredRecord,
};

/// The plan of a draft. `next` is the record as it should be.
pub fn finish(cluster: &Cluster, mut draft: Draft, next: Option<Record>) -> Plan {
    let snapshot = cluster.snapshot;
    let nodes = rows(cluster, next.as_ref());
    let spec = cluster.spec().filter(|_| snapshot.spec.problem.is_none());
    let count = |role| nodes.iter().filter(|node| node.role == role).count();
    let formed = cluster.record.is_some_and(|record| record.phase == Phase::Formed);
    let matches = spec
        .is_some_and(|spec| (count(Standing::Primary), count(Standing::Replica)) == (spec.primaries, spec.replicas));
    let at_rest = draft.steps.is_empty() && snapshot.moving.is_empty() && !draft.is_blocked();
    let is_known = !matches!(snapshot.record, StoredRecord::Unreadable) && snapshot.twins.is_empty();
    let drained = is_known
        && spec.is_some_and(|spec| {
            is_drained(&nodes, spec.total(), next.is_some()) && steer::stops_in_order(cluster, spec.total())
        });
    steer::count(cluster, &nodes, drained, &mut draft);
    steer::advise(cluster, &mut draft);
    draft.conditions.sort();
    draft.conditions.dedup();
    Plan {
        converged: formed && matches && at_rest,
        drained,
        fatal_hosts: exposure::fatal_hosts(cluster),
        shards: next.as_ref().map(|next| shards(cluster, next)).unwrap_or_default(),
        record: next.filter(|next| !matches!(&snapshot.record, StoredRecord::Present(stored) if stored == next)).map(
            |next| Record {
                generation: snapshot.record.get().map_or(0, |last| last.generation).saturating_add(1),
                ..next
            },
        ),
        limits: slots::limits(cluster, draft.is_draining),
        risks: risks::find(cluster),
        missing_rights: risks::missing_rights(cluster),
        open_nodes: cluster.nodes.values().filter(|node| node.setup.is_open).count(),
        steps: draft.steps,
        order: draft.order,
        answer: draft.answer,
        conditions: draft.conditions,
        lost: draft.lost,
        backlog: draft.backlog,
        nodes,
    }
}

fn shards(cluster: &Cluster, next: &Record) -> Vec<ShardStatus> {
    let status = |(name, recorded): (&ShardId, &RecordedShard)| {
        let shard = cluster.home_of(recorded.primary).filter(|shard| shard.name.is_none_or(|own| own == *name));
        let (slots, primary, epoch) = shard
            .map_or((&recorded.slots, recorded.primary, recorded.epoch), |shard| (&shard.slots, shard.id, shard.epoch));
        let state =
            shard.map_or(
                ShardState::Lost,
                |shard| if shard.ahead.is_empty() { shard.state.into() } else { ShardState::Stale },
            );
        let successor = shard.and_then(|shard| ranking::best(cluster, shard, |_| true)).map(|node| node.id);
        ShardStatus { name: *name, state, slots: slots.clone(), primary, epoch, successor }
    };
    next.shards.iter().map(status).collect()
}

fn rows(cluster: &Cluster, next: Option<&Record>) -> Vec<NodeStatus> {
    let mut rows = Vec::new();
    for node in cluster.nodes.values() {
        rows.push(row(cluster, node.id, if node.is_primary() { Standing::Primary } else { Standing::Replica }));
    }
    for id in cluster.newcomers.keys() {
        let spare = next.is_some_and(|record| record.spares.contains(id));
        rows.push(row(cluster, *id, if spare { Standing::Spare } else { Standing::Newcomer }));
    }
    rows.extend(cluster.strangers.iter().map(|node| row(cluster, node.id, Standing::Refused)));
    rows.extend(cluster.missing.keys().map(|id| row(cluster, *id, Standing::Missing)));
    let listed: BTreeSet<_> = rows.iter().filter_map(|row| row.id).collect();
    for member in cluster.snapshot.members.iter().filter(|member| member.node.is_none_or(|id| !listed.contains(&id))) {
        let standalone = member.problem.as_ref().is_some_and(|problem| problem.reason == Reason::ClusterModeOff);
        rows.push(NodeStatus {
            id: member.node,
            address: Some(member.address.clone()),
            index: member.index,
            allocation: member.allocation.clone(),
            host: Some(member.host.clone()),
            zone: member.zone.clone(),
            role: if standalone { Standing::Refused } else { Standing::Missing },
            shard: None,
            primary: None,
            in_sync: false,
            lag_bytes: None,
            slots: SlotSet::default(),
            keys: 0,
            memory: Memory::default(),
            version: None,
            agent: true,
            leaving: member.leaving,
            certificate_expiry: member.certificate_expiry,
            troubles: member.problem.iter().map(|problem| problem.reason).collect(),
            load: None,
            page: member.page.clone(),
        });
    }
    rows.iter_mut().for_each(|row| row.shard = next.zip(row.id).and_then(|(next, id)| next.shard_of(id)));
    rows.sort_by_key(|row| (row.index.unwrap_or(u32::MAX), row.id));
    rows
}

fn row(cluster: &Cluster, id: NodeId, role: Standing) -> NodeStatus {
    let (node, member) = (cluster.snapshot.nodes.get(&id), cluster.member(id));
    let primary = node.map_or_else(
        || cluster.missing.get(&id)?.follows.filter(|_| cluster.home(id) != Some(id)),
        |node| node.follows(),
    );
    let ahead = primary.and_then(|primary| cluster.nodes.get(&primary));
    let ailments = cluster.nodes.get(&id).into_iter().flat_map(|node| ailments::conditions(cluster, node));
    let problem = member.and_then(|member| member.problem.clone());
    let troubles: BTreeSet<_> = ailments.chain(problem).map(|condition| condition.reason).collect();
    NodeStatus {
        id: Some(id),
        address: cluster.address(id).cloned(),
        index: cluster.index(id),
        allocation: cluster.allocation(id).cloned(),
        host: cluster.host(id).map(str::to_owned),
        zone: cluster.zone(id).map(str::to_owned),
        role,
        shard: None,
        primary,
        in_sync: node.is_some_and(|node| node.in_sync()),
        lag_bytes: node
            .filter(|node| node.has_synced())
            .zip(ahead)
            .map(|(node, primary)| primary.offset.saturating_sub(node.offset)),
        slots: cluster.shards.get(&id).map(|shard| shard.slots.clone()).unwrap_or_default(),
        keys: node.map_or(0, |node| node.keys),
        memory: node.map(|node| node.memory).unwrap_or_default(),
        version: node.map(|node| node.version),
        agent: member.is_some(),
        leaving: cluster.was_told_to_stop(id),
        certificate_expiry: member.and_then(|member| member.certificate_expiry),
        troubles: troubles.into_iter().collect(),
        load: node.and_then(|node| node.health.load),
        page: member.and_then(|member| member.page.clone()),
    }
}

/// Whether lowering the job's count to `total` would stop only spares. `rows` are in the order of their indexes.
fn is_drained(rows: &[NodeStatus], total: usize, has_cluster: bool) -> bool {
    let is_free = |row: &NodeStatus| row.role == Standing::Spare || (!has_cluster && row.role == Standing::Newcomer);
    let (running, gone): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.agent || row.role != Standing::Missing);
    // After Consul has lost its data, the first agents back may be spares that know of no cluster.
    let highest = running.iter().filter_map(|row| row.index).max().unwrap_or(0) as usize;
    if !has_cluster && highest >= total.max(running.len()) {
        return false;
    }
    let Some(first_stopped) = running.get(total) else {
        // Nomad may count a node that is gone, and then stops a high index although few enough are running.
        let is_high = |row: &&NodeStatus| row.index.is_some_and(|index| index as usize >= total);
        let may_return = gone.iter().copied().filter(is_high).any(|row| !row.slots.is_empty());
        let is_complete = gone.is_empty() && running.iter().all(|row| row.agent);
        return is_complete || (!may_return && running.iter().copied().filter(is_high).all(is_free));
    };
    let is_sure = gone.is_empty() && running.iter().all(|row| !row.leaving && row.index.is_some());
    // A gap in the indexes may be an allocation that is pending, which Nomad counts.
    let least_stopped = first_stopped.index.min(u32::try_from(total).ok());
    is_sure && running.iter().copied().filter(|row| row.index >= least_stopped).all(is_free)
}
