//! Starts and halts the moves that reach the primary count, even the shards, or empty a primary that is leaving.

use super::allocation::Allocation;
use super::assignment::ReplicaAssignment;
use super::cluster::Cluster;
use super::draft::Draft;
use super::guard;
use super::placement::Placement;
use crate::model::{
    Balance, Direction, MoveLimits, Node, NodeId, Purpose, Reason, Step, Transfer, TransferKind, WhenFull,
};

/// More moves at once would only wait for the same agent's one thread.
const MOST_MOVES: usize = 16;

pub fn plan(cluster: &Cluster, placement: &Placement, assignment: &ReplicaAssignment, draft: &mut Draft) {
    let (allocation, purpose) = allocate(cluster, placement, assignment, &draft.repairs);
    draft.is_draining = !assignment.evacuees.is_empty();
    let may_give = |from| match purpose {
        Purpose::Handover => assignment.evacuees.contains(&from),
        _ => !cluster.is_leaving(from),
    };
    let pair = |from, to| cluster.shards.get(&from).zip(cluster.shards.get(&to));
    let electing = draft.electing.clone();
    let is_free = |from, to| may_give(from) && !electing.contains(&from) && !electing.contains(&to);

    let mut halting = false;
    for transfer in cluster.snapshot.moving.iter().filter(|transfer| transfer.kind == TransferKind::Fresh) {
        let Transfer { from, to, .. } = *transfer;
        let safe = pair(from, to)
            .is_some_and(|(from, to)| guard::may_keep_moving(cluster, from, to, placement.copies()).is_ok());
        if !(safe && is_free(from, to) && allocation.wants(transfer)) {
            draft.take(Step::Halt { from, to }, Purpose::Replan);
            halting = true;
        }
    }
    // The allocation counts on the running moves, so it is wrong until those have stopped.
    if halting {
        return;
    }
    let shares: Vec<_> = allocation.shares().into_iter().filter(|share| may_give(share.from)).collect();
    if purpose != Purpose::Handover && awaits_sizes(cluster, !shares.is_empty()) {
        return draft.note(match &cluster.snapshot.sizes.failure {
            None => {
                Reason::Measuring.blocks("slots move only once they are measured", "Wait; this takes a few seconds")
            }
            Some(failure) => Reason::Measuring.blocks(
                format!("slots move only once they are measured, and that has failed: {failure}"),
                "It is tried again. Mend that node, or let the agent's user run MEMORY USAGE there",
            ),
        });
    }
    if let Some(refusal) = (!shares.is_empty())
        .then(|| allocation.fits(cluster, limits(cluster, draft.is_draining).when_full).err())
        .flatten()
    {
        return draft.note(refusal);
    }
    for share in &shares {
        draft.backlog.slots += share.slots.len() as u64;
        draft.backlog.keys += share.weight(cluster).keys;
    }
    let mut under_way: Vec<_> = cluster.snapshot.moving.iter().chain(draft.transfers()).cloned().collect();
    for share in shares {
        let Some((from, to)) = share.to.filter(|to| is_free(share.from, *to)).and_then(|to| pair(share.from, to))
        else {
            continue;
        };
        if under_way.len() >= MOST_MOVES {
            break;
        }
        let target = to.primary().filter(|_| purpose != Purpose::Handover);
        let likeness = target.map_or(Ok(()), |target| guard::is_like_the_others(cluster, target));
        draft.held_back.extend((likeness.is_err() && to.slots.is_empty()).then_some(to.id));
        let verdict = likeness.and_then(|()| guard::may_move(cluster, from, to, placement.copies(), under_way.iter()));
        let transfer = Transfer {
            from: from.id,
            to: to.id,
            slots: share.slots,
            kind: TransferKind::Fresh,
            direction: Direction::Forward,
        };
        if draft.attempt(cluster, verdict, Step::Move(transfer.clone()), purpose) {
            under_way.push(transfer);
        }
    }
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
    cluster.spec().map_or_else(MoveLimits::default, |spec| MoveLimits {
        keys_per_second: spec.max_keys_per_second.filter(|_| !is_draining),
        when_full: spec.when_full,
    })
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
