//! Each shard and each node, as the status lists them.

use std::collections::{BTreeMap, BTreeSet};

use super::troubles;
use crate::model::{
    LiveChange, Node, NodeId, NodeStatus, Reason, Record, RecordedShard, ShardId, ShardState, ShardStatus,
};
use crate::plan::Decisions;
use crate::plan::facts::standing::Place;
use crate::plan::facts::{Cluster, Placement};
use crate::plan::live::lag;
use crate::plan::promotion::ranking;
use crate::plan::safety::{Trouble, Waiting};

pub fn shards(cluster: &Cluster, placement: &Placement, next: &Record) -> Vec<ShardStatus> {
    let status = |(name, recorded): (&ShardId, &RecordedShard)| {
        let shard = cluster.home_of(recorded.primary).filter(|shard| shard.name.is_none_or(|own| own == *name));
        let (slots, primary, epoch) = shard
            .map_or((&recorded.slots, recorded.primary, recorded.epoch), |shard| (&shard.slots, shard.id, shard.epoch));
        let state = match shard {
            None => ShardState::Lost,
            Some(shard) if shard.ahead.is_empty() => shard.state.into(),
            Some(_) => ShardState::Stale,
        };
        // A planned failover is refused for a replica that is surplus.
        let successor = shard.and_then(|shard| {
            let stays = |node: &Node| shard.primary().is_some() && shard.is_copy(node) && placement.keeps(node);
            ranking::best(cluster, shard, stays).or_else(|| ranking::best(cluster, shard, |_| true)).map(|node| node.id)
        });
        ShardStatus { name: *name, state, slots: slots.clone(), primary, epoch, successor }
    };
    next.shards.iter().map(status).collect()
}

pub fn nodes(cluster: &Cluster, decisions: &Decisions) -> Vec<NodeStatus> {
    let mut ailments = BTreeMap::<NodeId, BTreeSet<Reason>>::new();
    for waiting in &decisions.waiting {
        if let Waiting::Trouble(trouble @ (Trouble::Ailing { node, .. } | Trouble::TooSmall(node))) = waiting {
            ailments.entry(*node).or_default().insert(troubles::condition(cluster, trouble).reason);
        }
    }
    let mut behind = BTreeMap::<NodeId, Vec<LiveChange>>::new();
    for (reporter, change) in decisions.record.iter().flat_map(|next| lag::behind(cluster, &next.settings)) {
        behind.entry(reporter.node.id).or_default().push(change);
    }
    let row = |&Place { node: id, member, index, standing, is_leaving }: &Place| {
        // A member whose node has moved to another address does not speak for it.
        let known = id.filter(|id| member.is_none() || cluster.member(*id) == member);
        let node = known.and_then(|id| cluster.snapshot.nodes.get(&id));
        let followed = |id| cluster.missing.get(&id)?.follows.filter(|_| cluster.home(id) != Some(id));
        let primary = node.map_or_else(|| known.and_then(followed), |node| node.follows());
        let ahead = primary.and_then(|primary| cluster.nodes.get(&primary));
        let mut troubles = id.and_then(|id| ailments.remove(&id)).unwrap_or_default();
        troubles.extend(member.and_then(|member| Some(member.problem.as_ref()?.reason)));
        NodeStatus {
            id,
            address: known.and_then(|id| cluster.address(id)).or(member.map(|member| &member.address)).cloned(),
            index,
            allocation: member.map_or_else(|| cluster.allocation(id?), |member| member.allocation.as_ref()).cloned(),
            host: member.map_or_else(|| cluster.host(id?), |member| Some(&member.host)).map(str::to_owned),
            zone: member.map_or_else(|| cluster.zone(id?), |member| member.zone.as_deref()).map(str::to_owned),
            role: standing,
            shard: decisions.record.as_ref().zip(id).and_then(|(next, id)| next.shard_of(id)),
            primary,
            in_sync: node.is_some_and(|node| node.in_sync()),
            lag_bytes: (node.filter(|node| node.has_synced()).zip(ahead))
                .map(|(node, primary)| primary.offset.saturating_sub(node.offset)),
            slots: known.and_then(|id| Some(cluster.shards.get(&id)?.slots.clone())).unwrap_or_default(),
            keys: node.map_or(0, |node| node.keys),
            memory: node.map(|node| node.memory).unwrap_or_default(),
            version: node.map(|node| node.version),
            agent: member.is_some(),
            leaving: is_leaving,
            certificate_expiry: member.and_then(|member| member.certificate_expiry),
            troubles: troubles.into_iter().collect(),
            behind: known.and_then(|id| behind.remove(&id)).unwrap_or_default(),
            load: node.and_then(|node| node.health.load),
            page: member.and_then(|member| member.page.clone()),
        }
    };
    decisions.places.iter().map(row).collect()
}
