//! Turns surplus nodes into spares, and forgets the dead.

use super::old_disks;
use crate::model::{Node, NodeId, Purpose, Step};
use crate::plan::admission::Admitted;
use crate::plan::facts::{Cluster, Placement, Shard};
use crate::plan::proposal::{Proposal, RecordChange};
use crate::plan::replicas::assignment::ReplicaAssignment;
use crate::plan::replicas::attach;
use crate::plan::safety::guard;

pub fn surplus(
    cluster: &Cluster,
    placement: &Placement,
    assignment: &ReplicaAssignment,
    plan: &Admitted,
) -> Vec<Proposal> {
    let unused = assignment.unused.iter().filter(|id| placement.spec.is_some() && !placement.kept.contains(id));
    let is_free = |id: &&NodeId| cluster.newcomers.contains_key(id) && !old_disks::awaits_wipe(cluster, **id);
    let mut proposals: Vec<_> = unused.filter(is_free).map(|id| Proposal::record(RecordChange::Spare(*id))).collect();
    // While slots are down, an old disk may have their last copy, and is emptied only for a node that is needed.
    if cluster.unclaimed.is_empty() {
        proposals.extend(cluster.newcomers.keys().filter_map(|id| old_disks::wipe(cluster, *id)));
    }
    if let Some((spec, survivors)) = placement.target() {
        let mut surplus = Vec::new();
        for shard in cluster.shards.values() {
            let staying = survivors.contains(&shard.id) || assignment.new_primaries.contains(&shard.id);
            let kept_copies = shard.nodes().filter(|node| placement.keeps(node) && shard.is_copy(node)).count();
            // A shard that drains keeps its copies to the end, in case the spec is taken back.
            let needs_all = if staying {
                kept_copies < spec.copies() || assignment.borrowing.contains(&shard.id)
            } else {
                shard.serving
            };
            let goes = |node: &&Node| match node.is_primary() {
                true => !staying && is_left_over(placement, assignment, shard, node),
                false => !placement.keeps(node),
            };
            surplus.extend(shard.nodes().filter(|node| !needs_all && !cluster.is_leaving(node.id)).filter(goes));
        }
        let resets = plan.resets();
        let surplus = surplus.into_iter().filter(|node| !resets.contains(&node.id));
        proposals.extend(attach::release(cluster, placement, surplus.map(|node| (node.id, Purpose::Retire)), plan));
    }
    proposals
}

/// A primary of no shard that stays, which nobody follows, and that is not assigned anywhere.
fn is_left_over(placement: &Placement, assignment: &ReplicaAssignment, shard: &Shard, node: &Node) -> bool {
    let assigned = assignment.attach.iter().any(|attachment| attachment.node == node.id);
    shard.replicas.is_empty() && !assigned && (!placement.keeps(node) || !node.is_empty())
}

/// Resets the nodes that have come back with old copies.
pub fn returners(cluster: &Cluster) -> Vec<Proposal> {
    let managed = cluster.strangers.iter().filter(|node| cluster.is_managed(node.id));
    managed.filter_map(|node| Some(Proposal::step(old_disks::homecoming(cluster, node)?, Purpose::Repair))).collect()
}

pub fn dead(cluster: &Cluster, placement: &Placement, plan: &Admitted) -> Vec<Proposal> {
    if cluster.missing.is_empty() {
        return Vec::new();
    }
    let copies: Vec<_> = cluster.serving().map(|shard| guard::copies(cluster, shard).len()).collect();
    let replaced = placement.spec.is_some_and(|spec| {
        copies.iter().sum::<usize>() >= spec.total() && copies.iter().all(|count| *count >= spec.copies())
    });
    let resets = plan.resets();
    let forget = |(&id, missing)| {
        let remembers = |node: &&&Node| node.view.peers.contains_key(&id) && !resets.contains(&node.id);
        let on: Vec<NodeId> = cluster.nodes.values().filter(remembers).map(|node| node.id).collect();
        // Should the step fail, the record must still say that its data was given up.
        let stays_recorded = !on.is_empty() && guard::could_undo_a_choice(cluster, id);
        let proposal = Proposal::steps((!on.is_empty()).then_some(Step::Forget { node: id, on }), Purpose::Forget)
            .guarded_by(guard::may_forget(cluster, id, missing, replaced));
        if stays_recorded { proposal } else { proposal.recording(RecordChange::Forget(id)) }
    };
    cluster.missing.iter().map(forget).collect()
}
