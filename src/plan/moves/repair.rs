//! Closes half-moved slots: towards the target if it can take their keys, and otherwise back at the source.

use crate::model::{Direction, Node, NodeId, Purpose, Room, SlotSet, Step, Transfer, TransferKind};
use crate::plan::admission::Admitted;
use crate::plan::facts::{Cluster, Shard, freshness};
use crate::plan::proposal::{Proposal, RecordChange};
use crate::plan::safety::{Waiting, guard};

pub fn propose(cluster: &Cluster, plan: &Admitted) -> Vec<Proposal> {
    let repair = |step| Proposal::step(step, Purpose::Repair);
    let mut proposals = Vec::new();
    for &node in
        cluster.snapshot.old_copies.keys().filter(|node| cluster.nodes.get(node).is_some_and(|node| node.state_ok))
    {
        proposals.extend(
            cluster.old_copies(node).into_iter().map(|(owner, slots)| repair(Step::Discard { node, owner, slots })),
        );
    }
    let primaries = || cluster.shards.values().filter_map(|shard| Some((shard, shard.primary()?)));
    let importers: Vec<_> = primaries().filter(|(_, node)| !node.importing.is_empty()).collect();
    let unfinished = &cluster.unfinished;
    if cluster.open.is_empty() && unfinished.is_empty() {
        return proposals;
    }
    for (shard, owner) in primaries() {
        // The owner's own mark decides. If a third node imports the slot too, its turn comes afterwards.
        // A mark that names no other shard, such as a target that was succeeded and forgotten, decides last.
        let marks = owner.migrating.iter().map(|(to, slots)| (*to, slots.clone()));
        let (marked, outdated): (Vec<_>, Vec<_>) = marks
            .partition(|(to, _)| cluster.home(*to).map_or(cluster.nodes.contains_key(to), |home| home != shard.id));
        let imported = importers.iter().map(|(_, node)| (node.id, node.importing.values().collect()));
        let recorded = unfinished
            .iter()
            .filter(|transfer| transfer.from == shard.id)
            .map(|transfer| (transfer.to, transfer.slots.clone()));
        let mut undecided = shard.slots.minus(&cluster.moving);
        let mut pointless = owner.migrating.values().collect::<SlotSet>().minus(&owner.slots);
        for (_, node) in importers.iter().filter(|(_, node)| node.id != shard.id) {
            // Those that are being deleted have marks until that is done.
            undecided = cluster
                .old_copies(node.id)
                .into_iter()
                .fold(undecided, |undecided, (_, slots)| undecided.minus(&slots));
            let slots = old_copies(cluster, node, owner).intersect(&undecided);
            undecided = undecided.minus(&slots);
            // A node deletes nothing while it is down, which it may be for naming a dead node as their owner.
            let knows_owner = node.view.peers.get(&shard.id).is_none_or(|row| slots.minus(&row.slots).is_empty());
            if !slots.is_empty() && (node.state_ok || !knows_owner) {
                proposals.push(repair(Step::Discard { node: node.id, owner: shard.id, slots }));
            }
        }
        for (to, slots) in marked.into_iter().chain(recorded).chain(imported).chain(outdated) {
            let slots = slots.intersect(&undecided);
            undecided = undecided.minus(&slots);
            match cluster.home_of(to) {
                _ if slots.is_empty() => {}
                Some(target) if target.id != shard.id => {
                    let (kind, direction) = (TransferKind::Repair, direction(cluster, owner, target));
                    let transfer = Transfer { from: owner.id, to: target.id, slots, kind, direction };
                    proposals.push(Proposal::record(RecordChange::Repair(transfer.clone())));
                    // A target that is down is the business of `loss`. One that fails over now takes its marks with it.
                    let target = target.primary().filter(|_| !plan.fails_over(owner.id) && !plan.fails_over(target.id));
                    proposals.extend(target.and_then(|target| finish(cluster, owner, target, transfer)));
                }
                None if cluster.nodes.contains_key(&to) => {}
                _ => pointless = pointless.union(&slots),
            }
        }
        // Clearing takes both marks off, and an importing mark on another's slot is still needed.
        let importing = owner.importing.values().collect::<SlotSet>().minus(&shard.slots);
        let slots = pointless.minus(&cluster.moving).minus(&cluster.unclaimed).minus(&importing);
        if !slots.is_empty() {
            proposals.push(repair(Step::Clear { node: shard.id, slots }));
        }
    }
    let unmarked = unfinished.iter().map(|transfer| &transfer.slots).collect::<SlotSet>().minus(&cluster.moving);
    let open = cluster.open.union(&unmarked);
    proposals.extend((!open.is_empty()).then(|| Proposal::wait(Waiting::HalfMoved(open))));
    proposals
}

/// A primary that starts from an old dump marks as importing every slot of which it finds keys and is not the owner.
/// Finishing such a move would bring back the keys that were deleted since. While any move of the slot is known, the
/// keys may be of that move, and are kept.
fn old_copies(cluster: &Cluster, node: &Node, owner: &Node) -> SlotSet {
    // `CONFIG RESETSTAT` erases its counters, so they can only speak for keeping the keys.
    if node.has_received || node.version.deletes_foreign_keys_at_start() {
        return SlotSet::default();
    }
    // A mark names the owner that the node last knew, and the slot may have changed hands since. But a primary that has
    // just died took its marks with it, so one that names it may be of a move that no leader has seen.
    let is_succeeded = cluster.home(node.id).is_some_and(|home| home != node.id);
    let has_died =
        |named| cluster.missing.contains_key(&named) && cluster.home(named).is_none_or(|home| home == owner.id);
    let is_watched = cluster.snapshot.record.get().is_some();
    let is_old = |named: NodeId| named == owner.id || (is_watched && (is_succeeded || !has_died(named)));
    let marked: SlotSet = node.importing.iter().filter(|(named, _)| is_old(**named)).map(|(_, slots)| slots).collect();
    let recorded = cluster.recorded_moves();
    marked
        .intersect(&freshness::marked_at_start(cluster.record, node))
        .intersect(&owner.slots)
        .minus(&recorded.map(|transfer| &transfer.slots).chain(owner.migrating.values()).collect())
}

/// The slot that a source keeps for now. Without any it may become a replica, and drop its keys of slots that are coming.
fn last_slot(cluster: &Cluster, source: &Node) -> SlotSet {
    let open = cluster.shards.get(&source.id).map(|shard| cluster.open_on(shard, source)).unwrap_or_default();
    let staying = source.slots.minus(&cluster.moving);
    let is_at_risk = staying.minus(&open).is_empty() && !open.minus(&source.slots).is_empty();
    staying.ranges().last().filter(|_| is_at_risk).map(|range| *range.end()).into_iter().collect()
}

/// Back if the target cannot read the source's keys and can return its own, or has just proved to be full. A leader
/// that has not tried yet goes by the record.
fn direction(cluster: &Cluster, source: &Node, target: &Shard) -> Direction {
    let is_older =
        |target: &Node| guard::flows(source, target).is_err() && target.version.can_return_keys_to(source.version);
    let mut recorded = cluster.recorded_moves().filter(|one| (one.from, one.to) == (source.id, target.id));
    match cluster.snapshot.rooms.get(&(source.id, target.id)) {
        _ if target.primary().is_some_and(is_older) => Direction::Back,
        Some(Room::Lacking) => Direction::Back,
        None if recorded.any(|one| one.direction == Direction::Back) => Direction::Back,
        Some(Room::Relieved(_)) | None => Direction::Forward,
    }
}

/// The next step towards the end of a move.
fn finish(cluster: &Cluster, source: &Node, target: &Node, transfer: Transfer) -> Option<Proposal> {
    let Transfer { from, to, ref slots, direction, .. } = transfer;

    // A node ignores news of a slot that it imports. After a failover it still gives the slot to the dead source and
    // stays down, until its mark is cleared. The source is marked first, so that one mark always shows the direction.
    let believed = target.view.peers.get(&from).map(|peer| peer.slots.clone()).unwrap_or_default();
    let deaf = target.importing.values().collect::<SlotSet>().intersect(slots).minus(&believed);
    if !deaf.is_empty() {
        let unmarked = deaf.minus(&source.migrating.values().collect());
        let step = if unmarked.is_empty() {
            Step::Clear { node: to, slots: deaf }
        } else {
            Step::Mark { from, to, slots: unmarked }
        };
        return Some(Proposal::step(step, Purpose::Repair));
    }
    // The first key that it received would hide which of its others are old.
    let mut owners = cluster.nodes.values().filter(|node| node.id != to);
    if owners.any(|owner| !old_copies(cluster, target, owner).minus(&cluster.moving).is_empty()) {
        return None;
    }
    // Clients are sent to the node that the mark names, and a former target may come back.
    let misnamed = slots.minus(&source.migrating.get(&to).cloned().unwrap_or_default());
    let misnamed = misnamed.intersect(&source.migrating.values().collect());
    if !misnamed.is_empty() && source.view.peers.get(&to).is_some_and(|peer| peer.follows.is_none()) {
        return Some(Proposal::step(Step::Mark { from, to, slots: misnamed }, Purpose::Repair));
    }
    let can_read = if direction == Direction::Forward { guard::flows(source, target) } else { Ok(()) };
    let verdict = can_read.and_then(|()| guard::may_hand_slots(cluster, source, target));
    let slots = Some(slots.minus(&last_slot(cluster, source))).filter(|slots| !slots.is_empty())?;
    Some(Proposal::step(Step::Move(Transfer { slots, ..transfer }), Purpose::Repair).guarded_by(verdict))
}
