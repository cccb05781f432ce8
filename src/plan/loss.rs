//! Slots whose primary does not answer: promote a copy if there is one, and otherwise wait for the operator's word.

use std::time::Duration;

use super::cluster::{Cluster, Missing, Shard, list};
use super::draft::Draft;
use super::placement::Placement;
use super::{guard, recreate, request};
use crate::model::{FailoverMode, Node, NodeId, OnDataLoss, Purpose, Reason, SlotSet, Step};

/// A dead primary's own agent acts at once. The leader leaves it this long, so that they hold no two elections.
const OWN_AGENTS_TURN: Duration = Duration::from_millis(1500);

pub fn plan(cluster: &Cluster, placement: &Placement, draft: &mut Draft) {
    let mut rest = cluster.unclaimed.clone();
    for shard in cluster.serving() {
        if let Some(missing) = cluster.missing.get(&shard.id) {
            rest = rest.minus(&shard.slots);
            headless(cluster, placement, shard, missing, draft);
        }
    }
    ownerless(cluster, placement, rest, draft);
}

/// The synced replica that has the most of its dead primary's writes.
pub fn freshest<'a>(cluster: &Cluster, shard: &Shard<'a>) -> Option<&'a Node> {
    let synced = shard.replicas.iter().copied().filter(|node| node.has_synced() && node.follows() == Some(shard.id));
    synced.filter(|node| !cluster.is_overwritten(node)).max_by_key(|node| (node.offset, std::cmp::Reverse(node.id)))
}

fn headless(cluster: &Cluster, placement: &Placement, shard: &Shard, missing: &Missing, draft: &mut Draft) {
    let name = cluster.name(shard.id);
    if draft.electing.contains(&shard.id) {
        return;
    }
    if let Some((node, slots)) = inheritance(cluster, shard) {
        return draft.take(Step::Assign { node, slots }, Purpose::Repair);
    }
    if let Some(to) = freshest(cluster, shard) {
        return promote(cluster, shard, missing, to, draft);
    }
    let with_data = shard.replicas.iter().filter(|node| node.keys > 0);
    if let Some(holder) = with_data.min_by_key(|node| node.follows() != Some(shard.id)) {
        return draft.note(Reason::PrimaryDown.blocks(
            format!(
                "the primary {name} does not answer, and its replica {} has data but is not known to be in sync",
                cluster.name(holder.id)
            ),
            format!(
                "Start the primary again, or accept that replica's data with `attache failover {}`",
                holder.address
            ),
        ));
    }
    let inbound = cluster.inbound(shard);
    let slots = inbound.iter().map(|(_, slots)| slots).chain([&shard.slots]).collect::<SlotSet>();
    let holders = || cluster.missing_replicas(shard.id).chain([missing]);
    let overdue = holders().all(|holder| cluster.snapshot.is_overdue(holder.absent))
        && !recipients(cluster, &slots).any(|other| other.id != shard.id && is_promotable(cluster, other));
    let addresses = list(holders().filter_map(|holder| holder.absent.address.as_ref()).collect(), ToString::to_string);
    // A target that died before it had any slot leaves nothing to give up, only replicas to set free.
    let accepted = give_up(cluster, placement, &slots, &format!(", last held by {addresses}"), overdue, draft);
    let Some(purpose) = accepted.or((overdue && slots.is_empty()).then_some(Purpose::Repair)) else { return };
    let heir = cluster.living_heir(shard.id).filter(|heir| heir.keys > 0 && !shard.slots.is_empty());
    if let Some(empty) = shard.replicas.first().filter(|_| heir.is_none()) {
        draft.electing.insert(shard.id);
        return draft.take(Step::FailOver { from: shard.id, to: empty.id, mode: FailoverMode::Takeover }, purpose);
    }
    for (node, slots) in inbound {
        draft.take(Step::Clear { node, slots }, purpose);
    }
    recreate::plan(cluster, placement, shard.slots.clone(), heir, purpose, draft);
}

/// A target that dies just after taking slots can be succeeded by a replica that has their keys but not the news.
fn inheritance(cluster: &Cluster, dead: &Shard) -> Option<(NodeId, SlotSet)> {
    let heir = cluster.living_heir(dead.id)?;
    // A view that missed a move away from the dead node credits it too, with slots whose keys are elsewhere. So the
    // record must show that they came, or the heir must still credit their source.
    let is_ours = |end| cluster.successor(end).is_some_and(|shard| shard == dead.id || shard == heir.id);
    let given = cluster.recorded_moves().filter(|transfer| is_ours(transfer.from) && !is_ours(transfer.to));
    let slots = dead.slots.minus(&given.map(|transfer| &transfer.slots).collect());
    let sources = heir.view.peers.iter().filter(|(id, _)| cluster.nodes.contains_key(id) && !heir.slots.is_empty());
    let came = sources.map(|(_, peer)| &peer.slots).collect::<SlotSet>().union(&recorded_for(cluster, dead.id));
    Some((heir.id, slots.intersect(&came))).filter(|(_, slots)| !slots.is_empty())
}

/// The shards that recorded moves were taking some of these slots to, and that may have keys of theirs.
fn recipients<'c, 'a>(cluster: &'c Cluster<'a>, slots: &'c SlotSet) -> impl Iterator<Item = &'c Shard<'a>> {
    let moves = cluster.recorded_moves();
    moves.filter(|transfer| transfer.slots.overlaps(slots)).filter_map(|transfer| cluster.shard_of(transfer.to))
}

/// Its primary is missing, and a replica can take that one's place.
fn is_promotable(cluster: &Cluster, shard: &Shard) -> bool {
    shard.primary.is_none() && freshest(cluster, shard).is_some()
}

/// A candidate counts the votes of those that it credits with slots, and may credit a dead node for its successor.
fn sees_quorum(cluster: &Cluster, candidate: &Node) -> bool {
    let voters = || candidate.view.peers.iter().filter(|(_, peer)| !peer.slots.is_empty());
    2 * voters().filter(|(id, _)| cluster.nodes.contains_key(id)).count() > voters().count()
}

fn promote(cluster: &Cluster, shard: &Shard, missing: &Missing, to: &Node, draft: &mut Draft) {
    let name = cluster.name(shard.id);
    let absent = missing.absent;
    let cut_off = !shard.replicas.iter().any(|node| cluster.is_linked(node));
    // Redis holds no election for a primary without slots, even if its replica has keys from a move.
    let unelectable = to.view.peers.get(&shard.id).is_none_or(|peer| peer.slots.is_empty());
    let dead = cut_off && absent.since >= OWN_AGENTS_TURN && (absent.why.is_dead() || (unelectable && missing.failed));
    let shortfall = if !cluster.has_quorum() {
        Some(("too few primaries are left to elect its replica", "Start it again"))
    } else if !sees_quorum(cluster, to) {
        let first = "Wait a node timeout, and check the replica's bus links. Then start the primary again";
        Some(("its replica knows too few of the live primaries to be elected", first))
    } else {
        None
    };
    if let Some((why, first)) = shortfall.filter(|_| !unelectable) {
        return draft.note(Reason::NoQuorum.blocks(
            format!("the primary {name} does not answer, and {why}"),
            format!("{first}, or, if you are sure that it is down, run `attache failover {}`", to.address),
        ));
    }
    if dead && !draft.has_election() {
        let mode = if unelectable { FailoverMode::Takeover } else { FailoverMode::Force };
        draft.electing.insert(shard.id);
        draft.take(Step::FailOver { from: shard.id, to: to.id, mode }, Purpose::Crash);
    }
    draft.note(Reason::PrimaryDown.blocks(
        format!("the primary {name} does not answer"),
        format!(
            "Its replica {} takes over once it is known to be dead, or after the node timeout",
            cluster.name(to.id)
        ),
    ));
}

/// The slots that recorded moves were taking to this node's shard. Only a source that answers can show, by no longer
/// claiming them, that it has given up their keys.
fn recorded_for(cluster: &Cluster, node: NodeId) -> SlotSet {
    let answers = |id| cluster.shard_of(id).is_some_and(|shard| shard.primary.is_some());
    let moves = cluster.recorded_moves().filter(|transfer| answers(transfer.from));
    moves.filter(|transfer| cluster.successor(transfer.to) == Some(node)).map(|transfer| &transfer.slots).collect()
}

/// Slots that neither an answering nor a missing node has.
fn ownerless(cluster: &Cluster, placement: &Placement, mut slots: SlotSet, draft: &mut Draft) {
    if slots.is_empty() {
        return;
    }
    // The nodes are not read in the same instant, so a failover can show as two replicas of each other.
    if let Some(node) = cluster.nodes.keys().find(|id| cluster.successor(**id).is_none()) {
        let message = format!("{} follows no primary that is known", cluster.name(*node));
        return draft.note(Reason::Disagreement.blocks(message, "This passes when its failover has ended"));
    }
    // A move that was closed on its source but not on its target: all the keys are on the target.
    for node in cluster.nodes.values().filter(|node| node.is_primary()) {
        let handed = |(from, marked): (&NodeId, &SlotSet)| {
            Some(cluster.nodes.get(from)?.view.peers.get(&node.id)?.slots.intersect(marked))
        };
        let handed: Vec<_> = node.importing.iter().filter_map(handed).collect();
        let closed = handed.iter().collect::<SlotSet>().union(&recorded_for(cluster, node.id)).intersect(&slots);
        // A running move ends by itself, and may only have been read in the instant of its last change of hands.
        let closed = closed.minus(&cluster.moving);
        if !closed.is_empty() {
            slots = slots.minus(&closed);
            draft.take(Step::Assign { node: node.id, slots: closed }, Purpose::Repair);
        }
    }
    let overdue = cluster.snapshot.unclaimed_for >= cluster.snapshot.grace
        && !cluster.missing.values().any(|missing| missing.absent.why.is_alive());
    // A replica whose primary died before it had told anyone of its slots has their keys. Only a primary takes slots.
    let mut unnamed = cluster.shards.values().filter(|shard| !shard.serving && shard.primary.is_none());
    let holder = unnamed.find_map(|shard| {
        let node = freshest(cluster, shard).filter(|node| node.keys > 0 && !cluster.is_linked(node))?;
        guard::may_take_over(cluster, shard, node, None).ok().map(|()| (shard.id, node.id))
    });
    if let Some((from, to)) = holder.filter(|_| overdue && !slots.is_empty() && !draft.has_election()) {
        draft.electing.insert(from);
        draft.take(Step::FailOver { from, to, mode: FailoverMode::Takeover }, Purpose::Crash);
    }
    let awaited = holder.is_some() || recipients(cluster, &slots).any(|shard| is_promotable(cluster, shard));
    if let Some(purpose) = give_up(cluster, placement, &slots, "", overdue && !awaited, draft) {
        recreate::plan(cluster, placement, slots, None, purpose, draft);
    }
}

/// Says what is unavailable or lost. Gives a purpose only if the slots are lost and the operator has accepted that.
pub fn give_up(
    cluster: &Cluster,
    placement: &Placement,
    slots: &SlotSet,
    holders: &str,
    overdue: bool,
    draft: &mut Draft,
) -> Option<Purpose> {
    if slots.is_empty() {
        return None;
    }
    draft.unavailable = draft.unavailable.union(slots);
    let what = format!("{}{holders}", slots.describe());
    let staying = cluster.nodes.keys().chain(cluster.newcomers.keys()).filter(|id| !cluster.is_leaving(**id)).count();
    let roster_full = placement.spec.is_some_and(|spec| staying >= spec.total())
        && super::health::silent_members(cluster).next().is_none();
    if !(overdue && roster_full) {
        draft.note(Reason::SlotsUnavailable.blocks(
            format!("no copy answers of {what}"),
            "Start a node that held them, from its disk. They count as lost once the grace period has passed and as many \
             nodes run as the spec asks for",
        ));
        return None;
    }
    draft.lost = draft.lost.union(slots);
    draft.note(Reason::SlotsLost.blocks(
        format!("no copy is left of {what}"),
        "Start a node that held them, from its disk or a backup; or give their keys up with \
         `attache recover --accept-data-loss`, or by `on-data-loss: recreate` in the spec",
    ));
    let by_policy = placement.spec.is_some_and(|spec| spec.on_data_loss == OnDataLoss::Recreate);
    match request::accepts_loss_of(cluster, slots) {
        true => Some(Purpose::Request),
        false => by_policy.then_some(Purpose::Recover),
    }
}
