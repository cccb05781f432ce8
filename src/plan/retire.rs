//! Turns surplus nodes into spares, and forgets the dead.

use super::assignment::ReplicaAssignment;
use super::cluster::Cluster;
use super::draft::Draft;
use super::placement::Placement;
use super::shard::Shard;
use super::{guard, old_disks, replicas};
use crate::model::{Node, NodeId, Purpose, Step};

pub fn plan(cluster: &Cluster, placement: &Placement, assignment: &ReplicaAssignment, draft: &mut Draft) {
    let unused = assignment.unused.iter().filter(|id| !placement.kept.contains(id));
    let is_free = |id: &&NodeId| cluster.newcomers.contains_key(id) && !old_disks::awaits_wipe(cluster, **id);
    draft.spares = unused.filter(is_free).filter(|_| placement.spec.is_some()).copied().collect();
    // While slots are down, an old disk may have their last copy, and is emptied only for a node that is needed.
    for id in cluster.newcomers.keys().filter(|_| cluster.unclaimed.is_empty()) {
        old_disks::wipe(cluster, *id, draft);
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
        let resets = draft.resets();
        surplus.retain(|node| !resets.contains(&node.id));
        replicas::release(cluster, placement, surplus.into_iter().map(|node| (node.id, Purpose::Retire)), draft);
    }
    reset_returners(cluster, draft);
    forget(cluster, placement, draft);
}

/// A primary of no shard that stays, which nobody follows, and that is not assigned anywhere.
fn is_left_over(placement: &Placement, assignment: &ReplicaAssignment, shard: &Shard, node: &Node) -> bool {
    let assigned = assignment.attach.iter().any(|attachment| attachment.node == node.id);
    shard.replicas.is_empty() && !assigned && (!placement.keeps(node) || !node.is_empty())
}

fn reset_returners(cluster: &Cluster, draft: &mut Draft) {
    let managed = cluster.strangers.iter().filter(|node| cluster.is_managed(node.id));
    for step in managed.filter_map(|node| old_disks::homecoming(cluster, node)) {
        draft.take(step, Purpose::Repair);
    }
}

fn forget(cluster: &Cluster, placement: &Placement, draft: &mut Draft) {
    if cluster.missing.is_empty() {
        return;
    }
    let copies: Vec<_> = cluster.serving().map(|shard| guard::copies(cluster, shard).len()).collect();
    let replaced = placement.spec.is_some_and(|spec| {
        copies.iter().sum::<usize>() >= spec.total() && copies.iter().all(|count| *count >= spec.copies())
    });
    let resets = draft.resets();
    for (&id, missing) in &cluster.missing {
        if let Err(waiting) = guard::may_forget(cluster, id, missing, replaced) {
            draft.note(waiting.condition(cluster));
            continue;
        }
        draft.forgotten.insert(id);
        let remembers = |node: &&&Node| node.view.peers.contains_key(&id) && !resets.contains(&node.id);
        let on: Vec<NodeId> = cluster.nodes.values().filter(remembers).map(|node| node.id).collect();
        if !on.is_empty() {
            draft.take(Step::Forget { node: id, on }, Purpose::Forget);
        }
    }
}
