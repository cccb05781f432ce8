//! Starts and halts the moves that reach the primary count, even the shards, or empty a primary that is leaving.

use super::allocation::Allocation;
use crate::model::{
    Backlog, Balance, Direction, MoveLimits, Node, NodeId, Purpose, Step, Transfer, TransferKind, WhenFull,
};
use crate::plan::admission::Admitted;
use crate::plan::facts::{Cluster, Placement};
use crate::plan::proposal::{Proposal, RecordChange};
use crate::plan::replicas::assignment::ReplicaAssignment;
use crate::plan::safety::{Waiting, guard};

/// Also tells how much is still to be moved, beside the running moves.
pub fn propose(
    cluster: &Cluster,
    placement: &Placement,
    assignment: &ReplicaAssignment,
    plan: &Admitted,
) -> (Vec<Proposal>, Backlog) {
    let (allocation, purpose) = allocate(cluster, placement, assignment, &plan.repairs().cloned().collect::<Vec<_>>());
    let (mut proposals, mut backlog) = (Vec::new(), Backlog::default());
    let may_give = |from| match purpose {
        Purpose::Handover => assignment.evacuees.contains(&from),
        _ => !cluster.is_leaving(from),
    };
    let pair = |from, to| cluster.shards.get(&from).zip(cluster.shards.get(&to));
    let is_free = |from, to| may_give(from) && !plan.is_electing(from) && !plan.is_electing(to);

    for transfer in cluster.snapshot.moving.iter().filter(|transfer| transfer.kind == TransferKind::Fresh) {
        let Transfer { from, to, .. } = *transfer;
        let safe = pair(from, to)
            .is_some_and(|(from, to)| guard::may_keep_moving(cluster, from, to, placement.copies()).is_ok());
        if !(safe && is_free(from, to) && allocation.wants(transfer)) {
            proposals.push(Proposal::step(Step::Halt { from, to }, Purpose::Replan));
        }
    }
    // The allocation counts on the running moves, so it is wrong until those have stopped.
    if !proposals.is_empty() {
        return (proposals, backlog);
    }
    let shares: Vec<_> = allocation.shares().into_iter().filter(|share| may_give(share.from)).collect();
    if purpose != Purpose::Handover && awaits_sizes(cluster, !shares.is_empty()) {
        return (vec![Proposal::wait(Waiting::Measuring)], backlog);
    }
    let when_full = limits(cluster, !assignment.evacuees.is_empty()).when_full;
    if !shares.is_empty()
        && let Err(overflow) = allocation.fits(cluster, when_full)
    {
        return (vec![Proposal::wait(Waiting::WouldNotFit(overflow))], backlog);
    }
    for share in shares {
        backlog.slots += share.slots.len() as u64;
        backlog.keys += share.weight(cluster).keys;
        let Some((from, to)) = share.to.filter(|to| is_free(share.from, *to)).and_then(|to| pair(share.from, to))
        else {
            continue;
        };

        let target = to.primary().filter(|_| purpose != Purpose::Handover);
        let likeness = target.map_or(Ok(()), |target| guard::is_like_the_others(cluster, target));
        if likeness.is_err() && to.slots.is_empty() {
            proposals.push(Proposal::record(RecordChange::HoldBack(to.id)));
        }
        let verdict = likeness.and_then(|()| guard::may_move(cluster, from, to, placement.copies()));
        let transfer = Transfer {
            from: from.id,
            to: to.id,
            slots: share.slots,
            kind: TransferKind::Fresh,
            direction: Direction::Forward,
        };
        proposals.push(Proposal::step(Step::Move(transfer), purpose).guarded_by(verdict));
    }
    (proposals, backlog)
}

/// Whether the slots' sizes are being measured, and may change what is moved or whether it fits.
fn awaits_sizes(cluster: &Cluster, has_moves: bool) -> bool {
    let sizes = &cluster.snapshot.sizes;
    let is_by_size = cluster.spec().is_some_and(|spec| spec.balance == Balance::Memory);
    // A small change is no reason to doubt a balance that stood.
    let has_grown = |node: &&Node| !node.slots.is_empty() && node.memory.data / 2 > sizes.of(&node.slots).bytes;
    // With no sizes all slots would weigh the same, and a balance would be undone.
    let is_blind =
        sizes.portions.is_empty() && cluster.nodes.values().any(|node| !node.slots.is_empty() && node.memory.data > 0);
    let matters = match has_moves {
        true => is_by_size || cluster.nodes.values().any(|node| node.memory.max.is_some()),
        false => is_by_size && cluster.nodes.values().any(has_grown),
    };
    (is_by_size && is_blind) || (sizes.outdated && matters)
}

/// A stop comes first: what is left on the node when its time is up is lost, or down.
pub fn limits(cluster: &Cluster, is_draining: bool) -> MoveLimits {
    let spec = cluster.spec();
    MoveLimits {
        keys_per_second: spec.and_then(|spec| spec.max_keys_per_second).filter(|_| !is_draining),
        when_full: spec.map(|spec| spec.when_full).unwrap_or_default(),
        is_draining,
    }
}

/// Where the slots should be, and why.
pub fn allocate(
    cluster: &Cluster,
    placement: &Placement,
    assignment: &ReplicaAssignment,
    repairs: &[Transfer],
) -> (Allocation, Purpose) {
    let Some((spec, survivors)) = placement.target() else {
        let takers = cluster.serving().filter(|shard| {
            shard.primary().is_some_and(|primary| !primary.health.cannot_persist()) && cluster.is_dependable(shard.id)
        });
        // In an upgrade, a handover in the middle of a move can leave slots open until Valkey's target is upgraded too.
        let is_stuck = |repair: &&Transfer| {
            let ends = cluster.nodes.get(&repair.from).zip(cluster.nodes.get(&repair.to));
            repair.direction.is_forward() && ends.is_some_and(|(from, to)| guard::flows(from, to).is_err())
        };
        let is_free = |shard: &NodeId| repairs.iter().filter(is_stuck).all(|repair| repair.other_end(*shard).is_none());
        let mut takers: Vec<_> = takers.map(|shard| shard.id).filter(is_free).collect();
        // If no server can read their keys, all stay in the running, and `version-order` says why nothing moves.
        let can_read = |taker: &NodeId| {
            assignment.evacuees.iter().all(|from| {
                cluster
                    .nodes
                    .get(from)
                    .zip(cluster.nodes.get(taker))
                    .is_none_or(|(from, to)| guard::flows(from, to).is_ok())
            })
        };
        if takers.iter().any(can_read) {
            takers.retain(can_read);
        }
        return (evacuation(cluster, takers, &assignment.evacuees, repairs), Purpose::Handover);
    };
    let staying = [survivors, &assignment.new_primaries].concat();
    let purpose = match cluster.shards.values().filter(|shard| !shard.slots.is_empty()).count() {
        count if count < spec.primaries => Purpose::Grow,
        count if count > spec.primaries => Purpose::Shrink,
        _ => Purpose::Even,
    };
    (Allocation::towards(cluster, &staying, spec.primaries - staying.len(), repairs), purpose)
}

/// The slots of `evacuees`, shared among those of the `takers` that have room. Only if no choice of them has does one
/// evict, where the spec allows that.
fn evacuation(cluster: &Cluster, takers: Vec<NodeId>, evacuees: &[NodeId], repairs: &[Transfer]) -> Allocation {
    for when_full in [WhenFull::Wait, limits(cluster, true).when_full].into_iter().filter(|_| !evacuees.is_empty()) {
        let mut takers = takers.clone();
        while !takers.is_empty() {
            let allocation = Allocation::among(cluster, &takers, 0, evacuees, repairs);
            let Some(full) = allocation.overflows(cluster).into_iter().find(|one| !one.is_allowed(when_full)) else {
                return allocation;
            };
            takers.retain(|taker| *taker != full.shard);
        }
    }
    Allocation::among(cluster, &takers, 0, evacuees, repairs)
}
