//! Finds a new owner for slots whose loss the operator has accepted.

use super::cluster::Cluster;
use super::draft::Draft;
use super::placement::Placement;
use super::shard::Shard;
use super::{guard, join};
use crate::model::{Answer, Node, Purpose, SlotSet, Step};

/// A member of a lost shard that is a primary with keys and no slots.
pub fn holder<'a>(cluster: &Cluster<'a>, shard: &Shard) -> Option<&'a Node> {
    let has_strays = |node: &&Node| node.is_primary() && node.keys > 0 && node.slots.is_empty();
    cluster.nodes.values().copied().filter(has_strays).find(|node| cluster.home(node.id) == Some(shard.id))
}

/// Gives the slots to a node that may have some of their keys; else to an empty one; else to the smallest shard. Tells
/// whether one is told to claim them now.
pub fn plan(
    cluster: &Cluster,
    placement: &Placement,
    slots: SlotSet,
    heir: Option<&Node>,
    purpose: Purpose,
    draft: &mut Draft,
) -> bool {
    if slots.is_empty() {
        return false;
    }
    let is_outranked = |node: &Node| cluster.shards.get(&node.id).is_some_and(|shard| shard.slots != node.slots);
    let is_free =
        |node: &&Node| cluster.is_dependable(node.id) && !draft.reserved.contains(&node.id) && !is_outranked(node);
    let received = cluster.recorded_moves().filter(|transfer| transfer.slots.overlaps(&slots)).find_map(|transfer| {
        let target = cluster.home_of(transfer.to)?.primary().filter(|node| node.keys > 0).filter(is_free)?;
        Some((target, transfer.slots.intersect(&slots)))
    });
    let primaries = cluster.shards.values().filter_map(Shard::primary).chain(cluster.newcomers.values().copied());
    let rank = |node: &&Node| {
        let has_strays = node.keys > 0 && (node.slots.is_empty() || heir.is_some_and(|heir| heir.id == node.id));
        (!has_strays, !placement.keeps(node), node.slots.len(), node.is_alone(), cluster.index(node.id), node.id)
    };
    let Some((owner, slots)) = received.or(primaries.filter(is_free).min_by_key(rank).zip(Some(slots))) else {
        if purpose == Purpose::Request && draft.steps.is_empty() {
            let why = "no primary or empty node can take the slots; start a node, or promote a replica first";
            draft.answer = Some(Answer::Refused(why.into()));
        }
        return false;
    };
    draft.reserved.insert(owner.id);
    join::admit(cluster, owner.id, purpose, draft);
    cluster.nodes.contains_key(&owner.id) && {
        let verdict = guard::may_claim(cluster, owner, &slots);
        draft.attempt(cluster, verdict, Step::Assign { node: owner.id, slots }, purpose)
    }
}
