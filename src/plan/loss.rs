//! Slots of which no copy answers. They wait for one to return, or for the operator's word.

use super::cluster::Cluster;
use super::draft::Draft;
use super::placement::Placement;
use super::shard::{Shard, State};
use super::waiting::STILL_RUNS;
use super::{backup, consent, promote, recreate};
use crate::model::{Action, Answer, NodeId, Purpose, Reason, SlotSet, Step};

const WITH_A_COPY: &str = "Have it save, copy its dump, and run `attache recover --accept-data-loss --from COPY`";

pub fn plan(cluster: &Cluster, placement: &Placement, draft: &mut Draft) {
    let mut rest = cluster.unclaimed.clone();
    for shard in cluster.serving() {
        rest = rest.minus(&shard.slots).minus(&shard.inherited);
        if matches!(shard.state, State::Lost) {
            lost(cluster, placement, shard, draft);
        }
    }
    ownerless(cluster, placement, rest, draft);
}

fn lost(cluster: &Cluster, placement: &Placement, shard: &Shard, draft: &mut Draft) {
    let inbound = cluster.inbound(shard);
    // A move whose source is down too tells nothing until that one is back.
    let is_inbound =
        |from, to| to == shard.id && cluster.shards.get(&from).is_some_and(|from| from.primary().is_some());
    let unmarked = cluster.unfinished.iter().filter(|transfer| is_inbound(transfer.from, transfer.to));
    let coming: SlotSet = inbound.iter().map(|(_, slots)| slots).chain(unmarked.map(|one| &one.slots)).collect();
    let slots = coming.union(&shard.slots);
    let holders = || cluster.missing_members(shard.id).map(|(_, holder)| holder.absent);
    let overdue = holders().all(|holder| cluster.snapshot.is_overdue(holder)) && !may_have_moved(cluster, &shard.slots);
    let names = cluster.names(cluster.missing_members(shard.id).map(|(id, _)| id));
    let whose = format!(" of {}, last held by {names}", cluster.shard_name(shard.id));
    let Some(purpose) = give_up(cluster, placement, &slots, &whose, overdue, draft) else { return };
    let heir = recreate::holder(cluster, shard);
    if let Some(empty) = shard.replicas.first().filter(|_| heir.is_none()) {
        return promote::choose(cluster, shard, empty, purpose, draft);
    }
    for (node, slots) in inbound {
        draft.take(Step::Clear { node, slots }, purpose);
    }
    draft.abandoned = draft.abandoned.union(&coming);
    if recreate::plan(cluster, placement, shard.slots.clone(), heir, purpose, draft) {
        draft.overruled.insert(shard.id, None);
    }
}

/// A recorded move was taking some of these slots to a shard whose replica, once promoted, may prove to have them.
fn may_have_moved(cluster: &Cluster, slots: &SlotSet) -> bool {
    let moves = cluster.recorded_moves().filter(|transfer| transfer.slots.overlaps(slots));
    let mut targets = moves.filter_map(|transfer| cluster.home_of(transfer.to));
    targets.any(|target| target.best().is_some() && !target.slots.overlaps(slots))
}

/// Slots that no shard has, as when the record is lost with their shard.
fn ownerless(cluster: &Cluster, placement: &Placement, slots: SlotSet, draft: &mut Draft) {
    if slots.is_empty() {
        return;
    }
    // The nodes are not read in the same instant, so a failover can show as two replicas of each other.
    if let Some(node) = cluster.nodes.keys().find(|id| cluster.shard_of(**id).is_none()) {
        let message = format!("{} follows no primary that is known", cluster.name(*node));
        return draft.note(Reason::Disagreement.blocks(message, "This passes when its failover has ended"));
    }
    let overdue = cluster.snapshot.unclaimed_for >= cluster.snapshot.grace
        && !cluster.missing.values().any(|missing| missing.absent.why.is_alive());
    let Some(purpose) = give_up(cluster, placement, &slots, "", overdue, draft) else { return };
    // A replica whose primary died before it had told anyone of its slots has their keys. Only a primary takes slots.
    let mut orphans =
        cluster.shards.values().filter(|shard| !shard.serving).filter_map(|shard| Some((shard, shard.best()?)));
    if let Some((shard, replica)) = orphans.find(|(_, replica)| replica.keys > 0 && !cluster.is_linked(replica)) {
        return promote::choose(cluster, shard, replica, purpose, draft);
    }
    let mut remembered = cluster.record.iter().flat_map(|record| record.shards.values());
    let last = remembered.find(|shard| shard.slots.overlaps(&slots)).and_then(|shard| cluster.home_of(shard.primary));
    recreate::plan(cluster, placement, slots, last.and_then(Shard::primary), purpose, draft);
}

/// Says what is unavailable or lost. Gives a purpose only if the slots are lost and the operator has accepted that.
pub fn give_up(
    cluster: &Cluster,
    placement: &Placement,
    slots: &SlotSet,
    whose: &str,
    overdue: bool,
    draft: &mut Draft,
) -> Option<Purpose> {
    if slots.is_empty() {
        return None;
    }
    draft.unavailable = draft.unavailable.union(slots);
    let holders = cluster.holders(slots);
    let holds = |id: &NodeId| cluster.home_of(*id).is_some_and(|shard| shard.slots.overlaps(slots));
    let is_running = cluster.missing.keys().any(|id| cluster.still_runs(*id) && holds(id));
    let (what, first) = match holders.is_empty() {
        true if is_running => (format!("{}{whose}", slots.describe()), STILL_RUNS),
        true => (format!("{}{whose}", slots.describe()), "Start a node that held them, from its disk"),
        false => (
            format!(
                "{}{whose}; the refused {} holds keys of theirs",
                slots.describe(),
                cluster.names(holders.iter().map(|node| node.id))
            ),
            "Keep that node. Start a node that held them, from its disk",
        ),
    };
    let staying = cluster.nodes.keys().chain(cluster.newcomers.keys()).filter(|id| !cluster.is_leaving(**id)).count();
    let roster_full = placement.spec.is_some_and(|spec| staying + holders.len() >= spec.total())
        && cluster.silent_members().next().is_none();
    if !(overdue && roster_full) {
        draft.note(Reason::SlotsUnavailable.blocks(
            format!("no node of the cluster answers for {what}"),
            match is_running {
                true => first.to_owned(),
                false => format!(
                    "{first}. They count as lost once the grace period has passed and as many nodes run as the spec asks for. {}",
                    backup::offer(cluster.snapshot)
                ),
            },
        ));
        return None;
    }
    draft.lost = draft.lost.union(slots);
    let otherwise = match holders.is_empty() { true => "; or give their keys up with `attache recover --accept-data-loss`, or by `on-data-loss: recreate` in the spec".to_owned(), false => format!(". Or go on with the keys of the refused node. {WITH_A_COPY}"), };
    draft.note(Reason::SlotsLost.blocks(
        format!("the cluster has no copy left of {what}"),
        format!("{first}{otherwise}. {}", backup::offer(cluster.snapshot)),
    ));
    let is_left_empty =
        matches!(consent::asked(cluster.snapshot, cluster.record), Some(Action::Recover { restores: false, .. }));
    if is_left_empty && !holders.is_empty() {
        let names = cluster.names(holders.iter().map(|node| node.id));
        draft.answer = Some(Answer::Refused(format!(
            "{names} still holds keys of these slots. {WITH_A_COPY}. To do without them, stop that node first"
        )));
        return None;
    }
    let purpose = consent::to_losing(cluster.snapshot, cluster.record, slots);
    purpose.filter(|purpose| *purpose == Purpose::Request || holders.is_empty())
}
