//! Finds a new owner for slots whose loss the operator has accepted.

use super::agreement::Sight;
use super::cluster::Cluster;
use super::draft::Draft;
use super::join;
use super::placement::Placement;
use crate::model::{Answer, FailoverMode, Node, NodeId, Purpose, SlotSet, Step};

/// Gives the slots to a node that may have some of their keys; else to an empty one; else to the smallest shard.
pub fn plan(
    cluster: &Cluster,
    placement: &Placement,
    slots: SlotSet,
    heir: Option<&Node>,
    purpose: Purpose,
    draft: &mut Draft,
) {
    if slots.is_empty() {
        return;
    }
    if let Some((from, to)) = orphan(cluster, &slots) {
        if !draft.has_election() {
            draft.electing.insert(from);
            draft.take(Step::FailOver { from, to, mode: FailoverMode::Takeover }, purpose);
        }
        return;
    }
    // The new epoch would also lift an outdated claim over that of its successor.
    let is_outranked = |node: &Node| cluster.shards.get(&node.id).is_some_and(|shard| shard.slots != node.slots);
    let is_free =
        |node: &&Node| cluster.is_dependable(node.id) && !draft.reserved.contains(&node.id) && !is_outranked(node);
    let received = cluster.recorded_moves().filter(|transfer| transfer.slots.overlaps(&slots)).find_map(|transfer| {
        let target = cluster.shard_of(transfer.to)?.primary.filter(|node| node.keys > 0).filter(is_free)?;
        Some((target, transfer.slots.intersect(&slots)))
    });
    let primaries =
        cluster.shards.values().filter_map(|shard| shard.primary).chain(cluster.newcomers.values().copied());
    let rank = |node: &&Node| {
        let has_strays = node.keys > 0 && (node.slots.is_empty() || heir.is_some_and(|heir| heir.id == node.id));
        (!has_strays, !placement.keeps(node), node.slots.len(), node.is_alone(), cluster.index(node.id), node.id)
    };
    let Some((owner, slots)) = received.or(primaries.filter(is_free).min_by_key(rank).zip(Some(slots))) else {
        if purpose == Purpose::Request && draft.steps.is_empty() {
            let why = "no primary or empty node can take the slots; start a node, or promote a replica first";
            draft.answer = Some(Answer::Refused(why.into()));
        }
        return;
    };
    draft.reserved.insert(owner.id);
    join::admit(cluster, owner.id, purpose, draft);
    // Its claim must have a higher epoch than any other, so it must have heard them all.
    let informed = cluster.nodes.values().all(|node| node.current_epoch <= owner.current_epoch);
    // The voters need only know it. One that missed a move to a node now dead will credit it with those slots for ever.
    let known =
        cluster.agreement.doubters(owner.id).all(|(viewer, sight)| viewer.slots.is_empty() || sight == Sight::Stale);
    if cluster.nodes.contains_key(&owner.id) && informed && known {
        draft.take(Step::Assign { node: owner.id, slots }, purpose);
    }
}

/// A dead primary without slots, and its replica that may have older keys of the lost ones. Only a primary takes slots.
fn orphan(cluster: &Cluster, lost: &SlotSet) -> Option<(NodeId, NodeId)> {
    cluster.shards.values().filter(|shard| !shard.serving && shard.primary.is_none()).find_map(|shard| {
        let is_fit = |node: &&Node| {
            let claim = node.view.peers.get(&shard.id).filter(|_| node.follows() == Some(shard.id));
            node.keys > 0 && !cluster.is_linked(node) && claim.is_some_and(|claim| claim.slots.minus(lost).is_empty())
        };
        let best = shard.replicas.iter().copied().filter(is_fit).max_by_key(|node| (node.has_synced(), node.offset));
        best.map(|node| (shard.id, node.id))
    })
}
