//! Finishes half-moved slots, always towards the target: it may hold the only copy of some keys.

use super::cluster::{Cluster, Shard};
use super::draft::Draft;
use super::guard;
use crate::model::{Absent, Flavor, Node, NodeId, Purpose, Reason, SlotSet, Step, Transfer, TransferKind};

pub fn plan(cluster: &Cluster, draft: &mut Draft) {
    let primaries = || cluster.shards.values().filter_map(|shard| Some((shard, shard.primary?)));
    let importers: Vec<_> = primaries().filter(|(_, node)| !node.importing.is_empty()).collect();
    let orphaned = &cluster.orphaned_moves;
    if cluster.open.is_empty() && orphaned.is_empty() {
        return;
    }
    for (shard, owner) in primaries() {
        // The owner's own mark decides. If a third node imports the slot too, its turn comes afterwards.
        let marked = owner.migrating.iter().map(|(to, slots)| (*to, slots.clone()));
        let imported = importers.iter().map(|(_, node)| (node.id, node.importing.values().collect()));
        let recorded = orphaned
            .iter()
            .filter(|transfer| transfer.from == shard.id)
            .map(|transfer| (transfer.to, transfer.slots.clone()));
        let mut undecided = shard.slots.minus(&cluster.moving);
        let mut pointless = owner.migrating.values().collect::<SlotSet>().minus(&owner.slots);
        for (_, node) in importers.iter().filter(|(_, node)| node.id != shard.id) {
            let slots = old_copies(cluster, node, owner).intersect(&undecided);
            undecided = undecided.minus(&slots);
            let slots = slots.minus(&left_by_the_dead(cluster, node, |_| true));
            if !slots.is_empty() {
                draft.take(Step::Discard { node: node.id, owner: shard.id, slots }, Purpose::Repair);
            }
        }
        for (to, slots) in marked.chain(imported).chain(recorded) {
            let slots = slots.intersect(&undecided);
            undecided = undecided.minus(&slots);
            match cluster.shard_of(to) {
                _ if slots.is_empty() => {}
                Some(target) if target.id != shard.id => finish(cluster, owner, target, slots, draft),
                None if cluster.nodes.contains_key(&to) => {}
                _ => pointless = pointless.union(&slots),
            }
        }
        // Clearing takes both marks off, and an importing mark on another's slot is still needed.
        let importing = owner.importing.values().collect::<SlotSet>().minus(&shard.slots);
        let slots = pointless.minus(&cluster.moving).minus(&cluster.unclaimed).minus(&importing);
        if !slots.is_empty() {
            draft.take(Step::Clear { node: shard.id, slots }, Purpose::Repair);
        }
    }
    let unmarked = orphaned.iter().map(|transfer| &transfer.slots).collect::<SlotSet>().minus(&cluster.moving);
    let open = cluster.open.union(&unmarked);
    if !open.is_empty() {
        draft.note(Reason::SlotsOpen.blocks(
            format!("{} half moved or claimed twice", open.describe()),
            "This is repaired by itself, unless a move-failed condition or a pause says why not",
        ));
    }
}

/// A primary that starts from an old dump marks as importing every slot of which it finds keys and is not the owner.
/// Finishing such a move would bring back the keys that were deleted since.
fn old_copies(cluster: &Cluster, node: &Node, owner: &Node) -> SlotSet {
    // Valkey deletes them itself. A mark that names another node may be of a move whose source has failed over.
    let may_be_old = !node.has_received && node.version.flavor == Flavor::Redis;
    let Some(marked) = node.importing.get(&owner.id).filter(|_| may_be_old) else { return SlotSet::default() };
    let is_for_it = |transfer: &&Transfer| transfer.to == node.id || cluster.successor(transfer.to) == Some(node.id);
    let recorded = cluster.recorded_moves().filter(is_for_it);
    let moving: SlotSet = recorded.map(|transfer| &transfer.slots).chain(owner.migrating.values()).collect();
    let for_good = left_by_the_dead(cluster, node, |absent| cluster.snapshot.is_overdue(absent));
    marked.intersect(&owner.slots).minus(&moving).minus(&for_good)
}

/// The slots of moves to missing targets, which the node may have succeeded unseen. Its keys of them are left alone
/// until the target's shard is back, and kept if it stays away.
fn left_by_the_dead(cluster: &Cluster, node: &Node, counts: impl Fn(&Absent) -> bool) -> SlotSet {
    let is_dead = |target| {
        let missing = cluster.missing.get(&cluster.successor(target).unwrap_or(target));
        missing.is_some_and(|missing| counts(missing.absent))
    };
    let moves = cluster.recorded_moves().filter(|transfer| cluster.successor(transfer.from) != Some(node.id));
    moves.filter(|transfer| is_dead(transfer.to)).map(|transfer| &transfer.slots).collect()
}

/// The slot that a source keeps for now. Without any it may become a replica, and drop its keys of slots that are coming.
fn last_slot(cluster: &Cluster, source: &Node) -> SlotSet {
    let open = cluster.shards.get(&source.id).map(|shard| cluster.open_on(shard, source)).unwrap_or_default();
    let staying = source.slots.minus(&cluster.moving);
    let is_at_risk = staying.minus(&open).is_empty() && !open.minus(&source.slots).is_empty();
    staying.ranges().last().filter(|_| is_at_risk).map(|range| *range.end()).into_iter().collect()
}

fn finish(cluster: &Cluster, source: &Node, target: &Shard, slots: SlotSet, draft: &mut Draft) {
    // A target that is down is the business of `loss`.
    let Some(target) = target.primary else { return };
    let (from, to) = (source.id, target.id);
    draft.repairs.push(Transfer { from, to, slots: slots.clone(), kind: TransferKind::Repair });

    // A node ignores news of a slot that it imports. After a failover it still gives the slot to the dead source and
    // stays down, until its mark is cleared. The source is marked first, so that one mark always shows the direction.
    let believed = target.view.peers.get(&from).map(|peer| peer.slots.clone()).unwrap_or_default();
    let deaf = target.importing.values().collect::<SlotSet>().intersect(&slots).minus(&believed);
    if !deaf.is_empty() {
        let unmarked = deaf.minus(&source.migrating.values().collect());
        let step = if unmarked.is_empty() {
            Step::Clear { node: to, slots: deaf }
        } else {
            Step::Mark { from, to, slots: unmarked }
        };
        return draft.take(step, Purpose::Repair);
    }
    // The first key that it received would hide which of its others are old.
    let mut owners = target.importing.keys().filter_map(|id| cluster.nodes.get(id));
    if owners.any(|owner| !old_copies(cluster, target, owner).minus(&cluster.moving).is_empty()) {
        return;
    }
    let verdict =
        guard::may_hand_slots(cluster, source, target, cluster.snapshot.moving.iter().chain(draft.transfers()));
    // While the repair waits, the mark must name the successor, which has the keys: a former target may come back.
    let misnamed = slots.minus(&source.migrating.get(&to).cloned().unwrap_or_default());
    let misnamed = misnamed.intersect(&source.migrating.values().collect());
    let is_known = source.view.peers.get(&to).is_some_and(|peer| peer.follows.is_none());
    let transfer = Transfer { from, to, slots: slots.minus(&last_slot(cluster, source)), kind: TransferKind::Repair };
    let starts = !transfer.slots.is_empty() && draft.attempt(verdict, Step::Move(transfer), Purpose::Repair);
    if !starts && is_known && !misnamed.is_empty() {
        draft.take(Step::Mark { from, to, slots: misnamed }, Purpose::Repair);
    }
}

/// Whether the record must go on naming a move that is no longer running.
pub fn is_unresolved(cluster: &Cluster, transfer: &Transfer) -> bool {
    let may_return = |end: NodeId| match cluster.shard_of(end) {
        Some(shard) if shard.primary.is_some() => false,
        Some(shard) if !shard.replicas.is_empty() => true,
        _ => cluster.missing.get(&end).is_some_and(|missing| missing.absent.since < cluster.snapshot.grace),
    };
    // A repair marks its target a window at a time, so until it ends only the record may know of the rest.
    let is_repairing = |other: &Transfer| other.kind == TransferKind::Repair && other.slots.overlaps(&transfer.slots);
    cluster.snapshot.moving.iter().any(is_repairing)
        || transfer.slots.overlaps(&cluster.unclaimed)
        || transfer.slots.overlaps(&cluster.open)
        || may_return(transfer.from)
        || may_return(transfer.to)
        || cluster.orphaned(transfer).is_some()
}
