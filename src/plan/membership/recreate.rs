//! Finds a new owner for slots whose loss the operator has accepted.

use super::join;
use crate::model::{Node, NodeId, Purpose, SlotSet, Step};
use crate::plan::admission::Admitted;
use crate::plan::facts::{Cluster, Placement, Shard};
use crate::plan::proposal::{Claim, Proposal, RecordChange, Refusal, Reply};
use crate::plan::safety::guard;

/// A member of a lost shard that is a primary with keys and no slots.
pub fn holder<'a>(cluster: &Cluster<'a>, shard: &Shard) -> Option<&'a Node> {
    let has_strays = |node: &&Node| node.is_primary() && node.keys > 0 && node.slots.is_empty();
    cluster.nodes.values().copied().filter(has_strays).find(|node| cluster.home(node.id) == Some(shard.id))
}

/// Slots whose loss is accepted.
pub struct Loss<'a> {
    pub slots: &'a SlotSet,
    /// The shard that had them.
    pub shard: Option<NodeId>,
    /// A node that may have some of their keys.
    pub heir: Option<&'a Node>,
}

/// Gives the slots to a node that may have some of their keys; else to an empty one; else to the smallest shard.
pub fn propose(
    cluster: &Cluster,
    placement: &Placement,
    plan: &Admitted,
    Loss { slots, shard, heir }: Loss,
    purpose: Purpose,
) -> Vec<Proposal> {
    if slots.is_empty() {
        return Vec::new();
    }
    let is_outranked = |node: &Node| cluster.shards.get(&node.id).is_some_and(|shard| shard.slots != node.slots);
    let is_free = |node: &&Node| cluster.is_dependable(node.id) && !plan.is_reserved(node.id) && !is_outranked(node);
    let received = cluster.recorded_moves().filter(|transfer| transfer.slots.overlaps(slots)).find_map(|transfer| {
        let target = cluster.home_of(transfer.to)?.primary().filter(|node| node.keys > 0).filter(is_free)?;
        Some((target, transfer.slots.intersect(slots)))
    });
    let primaries = cluster.shards.values().filter_map(Shard::primary).chain(cluster.newcomers.values().copied());
    let rank = |node: &&Node| {
        let has_strays = node.keys > 0 && (node.slots.is_empty() || heir.is_some_and(|heir| heir.id == node.id));
        (!has_strays, !placement.keeps(node), node.slots.len(), node.is_alone(), cluster.index(node.id), node.id)
    };
    let Some((owner, slots)) = received.or(primaries.filter(is_free).min_by_key(rank).zip(Some(slots.clone()))) else {
        let is_final = purpose == Purpose::Request && plan.steps().is_empty();
        return Vec::from_iter(is_final.then(|| Proposal::reply(Reply::Refused(Refusal::NoOwner))));
    };
    let assign = cluster.nodes.contains_key(&owner.id).then(|| {
        let verdict = guard::may_claim(cluster, owner, &slots);
        let record_changes = Vec::from_iter(shard.map(|shard| RecordChange::Overrule { shard, by: None }));
        Proposal { record_changes, ..Proposal::step(Step::Assign { node: owner.id, slots }, purpose) }
            .guarded_by(verdict)
    });
    [Some(Proposal::claim(Claim::Node(owner.id))), join::invite(cluster, owner.id, purpose), assign]
        .into_iter()
        .flatten()
        .collect()
}
