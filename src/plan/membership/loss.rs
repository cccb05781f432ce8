//! Slots of which no copy answers. They wait for one to return, or for the operator's word.

use super::recreate::{self, Loss};
use crate::model::{Action, Purpose, SlotSet, Step};
use crate::plan::admission::Admitted;
use crate::plan::facts::{Cluster, Placement, Shard, State, consent};
use crate::plan::promotion::{primary_down, ranking};
use crate::plan::proposal::{Proposal, RecordChange, Refusal, Reply};
use crate::plan::safety::{Extent, Outage, Waiting};

pub fn of_shard(cluster: &Cluster, placement: &Placement, shard: &Shard, plan: &Admitted) -> Vec<Proposal> {
    if !matches!(shard.state, State::Lost) {
        return Vec::new();
    }
    let inbound = cluster.inbound(shard);
    // A move whose source is down too tells nothing until that one is back.
    let is_inbound =
        |from, to| to == shard.id && cluster.shards.get(&from).is_some_and(|from| from.primary().is_some());
    let unmarked = cluster.unfinished.iter().filter(|transfer| is_inbound(transfer.from, transfer.to));
    let coming: SlotSet = inbound.iter().map(|(_, slots)| slots).chain(unmarked.map(|one| &one.slots)).collect();
    let slots = coming.union(&shard.slots);
    let holders = || cluster.missing_members(shard.id).map(|(_, holder)| holder.absent);
    let overdue = holders().all(|holder| cluster.snapshot.is_overdue(holder)) && !may_have_moved(cluster, &shard.slots);
    outage(cluster, placement, &slots, Extent::Shard(shard.id), overdue, |purpose| {
        let heir = recreate::holder(cluster, shard);
        if let Some(empty) = shard.replicas.first().filter(|_| heir.is_none()) {
            return vec![primary_down::choose(cluster, shard, empty, purpose)];
        }
        let clears = inbound.into_iter().map(|(node, slots)| Step::Clear { node, slots });
        let mut proposals = vec![Proposal::steps(clears, purpose).recording(RecordChange::Abandon(coming))];
        proposals.extend(recreate::propose(
            cluster,
            placement,
            plan,
            Loss { slots: &shard.slots, shard: Some(shard.id), heir },
            purpose,
        ));
        proposals
    })
}

/// A recorded move was taking some of these slots to a shard whose replica, once promoted, may prove to have them.
fn may_have_moved(cluster: &Cluster, slots: &SlotSet) -> bool {
    let moves = cluster.recorded_moves().filter(|transfer| transfer.slots.overlaps(slots));
    let mut targets = moves.filter_map(|transfer| cluster.home_of(transfer.to));
    targets.any(|target| ranking::with_most_data(cluster, target).is_some() && !target.slots.overlaps(slots))
}

/// Slots that no shard has, as when the record is lost with their shard.
pub fn of_ownerless_slots(cluster: &Cluster, placement: &Placement, plan: &Admitted) -> Vec<Proposal> {
    let slots =
        cluster.unclaimed.minus(&cluster.serving().flat_map(|shard| [&shard.slots, &shard.inherited]).collect());
    if slots.is_empty() {
        return Vec::new();
    } else if let Some(node) = cluster.nodes.keys().find(|id| cluster.shard_of(**id).is_none()) {
        return vec![Proposal::wait(Waiting::FollowsNoPrimary(*node))];
    }
    let overdue = cluster.snapshot.unclaimed_for >= cluster.snapshot.grace
        && !cluster.missing.values().any(|missing| missing.absent.why.is_alive());
    outage(cluster, placement, &slots, Extent::Slots, overdue, |purpose| {
        // A replica whose primary died before it had told anyone of its slots has their keys. Only a primary takes slots.
        let mut orphans = cluster
            .shards
            .values()
            .filter(|shard| !shard.serving)
            .filter_map(|shard| Some((shard, ranking::with_most_data(cluster, shard)?)));
        if let Some((shard, replica)) = orphans.find(|(_, replica)| replica.keys > 0 && !cluster.is_linked(replica)) {
            return vec![primary_down::choose(cluster, shard, replica, purpose)];
        }
        let mut remembered = cluster.record.iter().flat_map(|record| record.shards.values());
        let last = remembered.find(|shard| shard.slots.overlaps(&slots));
        let heir = last.and_then(|shard| cluster.home_of(shard.primary)?.primary());
        recreate::propose(cluster, placement, plan, Loss { slots: &slots, shard: None, heir }, purpose)
    })
}

/// Waits for the slots. Only once they are lost, and the operator has accepted that, does it go on to `recover`.
pub fn outage(
    cluster: &Cluster,
    placement: &Placement,
    slots: &SlotSet,
    of: Extent,
    overdue: bool,
    recover: impl FnOnce(Purpose) -> Vec<Proposal>,
) -> Vec<Proposal> {
    if slots.is_empty() {
        return Vec::new();
    }
    let holders: Vec<_> = cluster.holders(slots).iter().map(|node| node.id).collect();
    let staying = cluster.nodes.keys().chain(cluster.newcomers.keys()).filter(|id| !cluster.is_leaving(**id)).count();
    let roster_full = placement.spec.is_some_and(|spec| staying + holders.len() >= spec.total())
        && cluster.silent_members().next().is_none();
    let is_lost = overdue && roster_full;
    let mut proposals = vec![Proposal::wait(Waiting::Outage(Outage { slots: slots.clone(), of, is_lost }))];
    let asked = consent::asked(cluster.snapshot, cluster.record);
    let is_left_empty =
        matches!(asked, Some(Action::Recover { slots: asked, restores: false }) if asked.overlaps(slots));
    match consent::to_losing(cluster.snapshot, cluster.record, slots) {
        _ if !is_lost => {}
        _ if is_left_empty && !holders.is_empty() => {
            proposals.push(Proposal::reply(Reply::Refused(Refusal::KeysRemain(holders))));
        }
        Some(purpose) if purpose == Purpose::Request || holders.is_empty() => proposals.extend(recover(purpose)),
        _ => {}
    }
    proposals
}
