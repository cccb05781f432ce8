//! Keeps the record in step with the cluster.
//!
//! Membership and moves are written before their step. A shard's primary and epoch are written afterwards, since
//! elections use no Consul.

use std::collections::{BTreeMap, BTreeSet};

use super::admission::Admitted;
use super::facts::capacity::Footprint;
use super::facts::{Cluster, Shard, State, freshness};
use super::membership::old_disks;
use super::proposal::RecordChange;
use crate::model::{
    Holding, MemoryLimit, MoveIntent, Node, NodeId, Planned, ProcessId, Proof, Record, Recorded, RecordedShard,
    Restart, ShardId, SlotSet, Step, Transfer,
};

/// What to remember of a node that is in no shard.
pub fn entry(cluster: &Cluster, node: NodeId) -> Recorded {
    let (live, before) = (cluster.snapshot.nodes.get(&node), cluster.recorded(node));
    Recorded {
        process: live.map(ProcessId::of).or_else(|| before?.process.clone()),
        marked_at_start: match live {
            Some(live) => freshness::marked_at_start(cluster.record, live),
            None => before.map(|before| before.marked_at_start.clone()).unwrap_or_default(),
        },
        address: cluster.address(node).cloned(),
        index: cluster.index(node),
        allocation: cluster.allocation(node).cloned(),
        host: cluster.host(node).map(str::to_owned),
        zone: cluster.zone(node).map(str::to_owned),
        leaving: cluster.was_told_to_stop(node),
        ..Recorded::unknown(node)
    }
}

/// The record as it must be before the plan's steps are taken. `None` while there is no cluster.
pub fn next(cluster: &Cluster, plan: &Admitted) -> Option<Record> {
    let founded = plan.record_changes().iter().find_map(|change| match change {
        RecordChange::Found(record) => Some(&**record),
        _ => None,
    });
    let record = founded.or(cluster.record)?;
    let mut next = if cluster.is_running() { update(cluster, record, plan) } else { record.clone() };
    for change in plan.record_changes() {
        match change {
            RecordChange::Settings(rollout) => next.settings = (**rollout).clone(),
            RecordChange::UsersEverywhere(revision) => next.users_everywhere = Some(*revision),
            _ => {}
        }
    }
    Some(next)
}

/// The shards whose latest data is given up, each with the primary that goes on instead.
fn overruled(plan: &Admitted) -> BTreeMap<NodeId, Option<NodeId>> {
    let overruled = plan.record_changes().iter().filter_map(|change| match *change {
        RecordChange::Overrule { shard, by } => Some((shard, by)),
        _ => None,
    });
    overruled.collect()
}

fn update(cluster: &Cluster, record: &Record, plan: &Admitted) -> Record {
    let moves = moves(cluster, plan);
    let names = names(cluster, record, &moves);
    let shards = shards(cluster, record, plan, &names);
    let joining = plan.steps().iter().filter_map(|planned| match planned.step {
        // A newcomer is recorded before it is met, or a half-met one would look like a forgotten node that came back.
        Step::Meet { to, .. } => Some(to),
        _ => None,
    });
    let remembered = cluster.missing.keys().filter(|id| !plan.has(RecordChange::Forget(**id)));
    let nodes = cluster.nodes.keys().chain(remembered).copied().chain(joining);
    let attached = plan.steps().iter().filter_map(|planned| match planned.step {
        Step::Replicate { node, primary } => Some((node, primary)),
        _ => None,
    });
    let attached: BTreeMap<_, _> = attached.collect();
    let shard_of = |end| names.get(&cluster.home(end)?).copied();
    let intent = |transfer: Transfer| MoveIntent {
        from_shard: shard_of(transfer.from),
        to_shard: shard_of(transfer.to),
        transfer,
    };
    let (proofs_lapse, losing) = (old_disks::proofs_lapse(cluster, plan), losing(cluster, plan));
    let member = |id: NodeId| {
        let home = cluster.home(*attached.get(&id).unwrap_or(&id));
        // In the middle of a failover the nodes can show no primary for a shard, which then stays as it was.
        let member_of = home.map_or(record.shard_of(id), |home| names.get(&home).copied());
        let (member_of, primary) = member_of.and_then(|name| Some((name, shards.get(&name)?.primary))).unzip();
        let holding = member_of.map_or(Holding::Unknown, |_| holding(cluster, plan, id));
        let held_back = plan.has(RecordChange::HoldBack(id));
        let primary_restart = primary_restart(cluster, plan, id);
        let shard = primary.or(home).unwrap_or(id);
        // After another shard's loss, what it has kept may be the last copies.
        let is_safe = !proofs_lapse || (losing.len() == 1 && home == losing.first().copied());
        // Nor have the slots' new owners got what its primary had lost.
        let is_kept = |own: &&RecordedShard| {
            own.primary != id && is_safe && !primary_restart.is_some_and(Restart::may_have_lost_writes)
        };
        let missed = member_of.and_then(|name| shards.get(&name)).filter(is_kept);
        let missed = missed.map(|own| missed_by(cluster, record, id, &own.slots)).unwrap_or_default();
        (id, Recorded { shard, member_of, holding, held_back, primary_restart, missed, ..entry(cluster, id) })
    };
    Record {
        identity: record.identity,
        generation: record.generation,
        phase: record.phase.clone(),
        nodes: nodes.map(member).collect(),
        shards,
        spares: cluster.newcomers.keys().copied().filter(|id| plan.has(RecordChange::Spare(*id))).collect(),
        moves: moves.into_iter().map(intent).collect(),
        spec: cluster.spec(),
        doubt: cluster.snapshot.spec.doubt(),
        relocation: record.relocation.clone(),
        old_disks: record.old_disks.clone(),
        last_loss: overruled(plan).keys().next().copied().or(record.last_loss),
        chosen: plan.chosen().or(record.chosen).filter(|id| cluster.shards.contains_key(id)),
        settings: record.settings.clone(),
        users_everywhere: record.users_everywhere,
    }
}

fn moves(cluster: &Cluster, plan: &Admitted) -> Vec<Transfer> {
    let abandoned = plan.record_changes().iter().filter_map(|change| match change {
        RecordChange::Abandon(slots) => Some(slots),
        _ => None,
    });
    let abandoned: SlotSet = abandoned.collect();
    // A repair that has to wait may be shown by one mark alone, which the next failover would take with it.
    let waiting = plan.repairs().chain(&cluster.unfinished);
    let waiting = waiting.map(|transfer| Transfer { slots: transfer.slots.minus(&abandoned), ..transfer.clone() });
    let moves = plan.moves().cloned().chain(waiting);
    // The first that is named has the latest direction.
    let mut merged = BTreeMap::<_, Transfer>::new();
    for transfer in moves.filter(|transfer| !transfer.slots.is_empty()) {
        let key = (transfer.from, transfer.to, transfer.kind);
        merged.entry(key).and_modify(|all| all.slots = all.slots.union(&transfer.slots)).or_insert(transfer);
    }
    merged.into_values().collect()
}

/// The name of each shard that has slots or is to get some, by its primary. A new one gets the first that is free.
fn names(cluster: &Cluster, record: &Record, moves: &[Transfer]) -> BTreeMap<NodeId, ShardId> {
    let ends: BTreeSet<_> = moves.iter().flat_map(|transfer| [transfer.from, transfer.to]).collect();
    let mut shards: Vec<_> =
        cluster.shards.values().filter(|shard| shard.serving || ends.contains(&shard.id)).collect();
    shards
        .sort_by_cached_key(|shard| shard.nodes().filter_map(|node| cluster.index(node.id)).min().unwrap_or(u32::MAX));
    let mut free = (0..).map(ShardId).filter(|name| !record.shards.contains_key(name));
    shards.into_iter().filter_map(|shard| Some((shard.id, shard.name.or_else(|| free.next())?))).collect()
}

fn shards(
    cluster: &Cluster,
    record: &Record,
    plan: &Admitted,
    names: &BTreeMap<NodeId, ShardId>,
) -> BTreeMap<ShardId, RecordedShard> {
    let recorded: SlotSet = record.shards.values().map(|shard| &shard.slots).collect();
    let moved: SlotSet = record.moves.iter().map(|intent| &intent.transfer.slots).collect();
    // Slots change shard by a recorded move once it has stopped, and otherwise once all nodes agree.
    let settled = |shard: &Shard| {
        let slots = shard.slots.union(&shard.inherited).minus(&cluster.moving.intersect(&recorded));
        let is_agreed = cluster.agreement.doubters(shard.id).next().is_none();
        if is_agreed { slots } else { slots.minus(&recorded.minus(&moved)) }
    };
    let named = names.iter().filter_map(|(id, name)| Some((*name, cluster.shards.get(id)?)));
    let named: Vec<_> = named.map(|(name, shard)| (name, shard, settled(shard))).collect();
    let taken: SlotSet = named.iter().map(|(.., slots)| slots).collect();
    let mut shards = record.shards.clone();
    shards.values_mut().for_each(|shard| shard.slots = shard.slots.minus(&taken));
    for (name, shard, slots) in named {
        let before = shards.get(&name);
        let slots = before.map_or(slots.clone(), |before| before.slots.union(&slots));
        let is_target = cluster.snapshot.moving.iter().any(|transfer| transfer.to == shard.id);
        let (primary, epoch) = match (overruled(plan).get(&shard.id), before) {
            (Some(chosen), _) => (chosen.unwrap_or(shard.id), 0),
            // A target's epoch rises with every slot that it takes, and every agent watches the record.
            (None, Some(before)) if is_target && before.primary == shard.id => (shard.id, before.epoch),
            _ => (shard.id, shard.epoch),
        };
        let inherited = match shard.primary() {
            Some(_) => shard.inherited.minus(&cluster.moving),
            None if primary != shard.id => slots.clone(),
            None => before.map(|before| before.inherited.intersect(&slots)).unwrap_or_default(),
        };
        let memory_limit = match shard.primary().filter(|node| !shard.is_too_small(node)).map(Footprint::of) {
            Some(Footprint { memory, run_id, .. }) => Some(MemoryLimit { bytes: memory.max, run_id }),
            None => before.and_then(|before| before.memory_limit.clone()),
        };
        let old_copies = old_copies(cluster, plan, shard, before).minus(&slots);
        shards.insert(name, RecordedShard { slots, primary, epoch, inherited, old_copies, memory_limit });
    }
    let in_use: BTreeSet<_> = names.values().collect();
    shards.retain(|name, shard| in_use.contains(name) || !shard.slots.is_empty());
    shards
}

/// They are remembered until the shard's primary has been seen without them, or they may be the last copies.
fn old_copies(cluster: &Cluster, plan: &Admitted, shard: &Shard, before: Option<&RecordedShard>) -> SlotSet {
    let left = cluster.snapshot.old_copies.get(&shard.id).or(before.map(|before| &before.old_copies));
    let new = plan.record_changes().iter().filter_map(|change| match change {
        RecordChange::KeepsOldCopies { shard: id, slots } if *id == shard.id => Some(slots),
        _ => None,
    });
    let missed = cluster.recorded(shard.id).map(|primary| &primary.missed);
    let known =
        left.into_iter().chain(missed).filter(|slots| !slots.is_empty() && !old_disks::proofs_lapse(cluster, plan));
    known.chain(new).collect()
}

/// The shards that are being given another primary, have one that has just come back with less, or are lost.
fn losing(cluster: &Cluster, plan: &Admitted) -> Vec<NodeId> {
    let has_gone_back = |primary: &Node| freshness::may_have_lost_writes(cluster.snapshot, cluster.record, primary);
    let is_losing = |shard: &&Shard| {
        plan.is_electing(shard.id)
            || shard.primary().is_some_and(has_gone_back)
            || (shard.serving && matches!(shard.state, State::Lost))
    };
    cluster.shards.values().filter(is_losing).map(|shard| shard.id).collect()
}

/// For [`Recorded::missed`]. Its shard now has `slots`.
fn missed_by(cluster: &Cluster, record: &Record, id: NodeId, slots: &SlotSet) -> SlotSet {
    let is_copy = |(shard, node): (&Shard, &&Node)| shard.primary().is_some() && shard.is_copy(node);
    match record.nodes.get(&id).zip(record.shard_of(id).and_then(|name| record.shards.get(&name))) {
        Some((before, shard)) if !cluster.home_of(id).zip(cluster.nodes.get(&id)).is_some_and(is_copy) => {
            before.missed.union(&shard.slots).minus(slots)
        }
        _ => SlotSet::default(),
    }
}

/// It is remembered of a member that may hold data, until that is in sync or its data is given up.
fn primary_restart(cluster: &Cluster, plan: &Admitted, id: NodeId) -> Option<Restart> {
    let Some(shard) = cluster.home_of(id) else {
        // Its primary has been stopped, and its shard has ended with that.
        return cluster
            .recorded(id)?
            .primary_restart
            .filter(|_| cluster.nodes.get(&id).is_none_or(|node| node.keys > 0));
    };
    (shard.id != id && !plan.has(RecordChange::GiveUpAhead(shard.id))).then_some(())?;
    let both = shard.primary().zip(cluster.nodes.get(&id));
    let may_hold_more = both.is_none_or(|(primary, node)| !freshness::has_nothing_more(primary, node));
    // A primary with no slots is rightly empty.
    let primary = shard.primary().filter(|_| shard.serving);
    freshness::primary_restart(cluster.snapshot, cluster.record, primary, id).filter(|_| may_hold_more)
}

fn holding(cluster: &Cluster, plan: &Admitted, id: NodeId) -> Holding {
    let before = cluster.recorded(id).map(|recorded| recorded.holding).unwrap_or_default();
    let Some(shard) = cluster.home_of(id) else { return before };
    let node = cluster.nodes.get(&id);
    let has_same_primary = cluster.record.and_then(|record| record.primary_of(id)) == Some(shard.id);
    let promotes_it = |planned: &Planned| matches!(planned.step, Step::Promote { to, proof, .. } if to == id && proof != Proof::WritesHeld);
    match (node, shard.primary()) {
        _ if plan.steps().iter().any(promotes_it) => Holding::Copy,
        (None, _) if before == Holding::GivenUp || matches!(overruled(plan).get(&shard.id), Some(Some(_))) => {
            Holding::GivenUp
        }
        (Some(node), Some(_)) if id != shard.id && shard.is_copy(node) => Holding::Copy,
        (_, None) if has_same_primary && before == Holding::Copy => before,
        _ => Holding::Unknown,
    }
}
