//! Turns the assignment of replicas into steps.

use std::collections::BTreeMap;

use super::assignment::ReplicaAssignment;
use super::cluster::Cluster;
use super::draft::Draft;
use super::placement::Placement;
use super::shard::Shard;
use super::{guard, join};
use crate::model::{Node, NodeId, Purpose, Step};

pub fn plan(cluster: &Cluster, placement: &Placement, assignment: &ReplicaAssignment, draft: &mut Draft) {
    for node in &assignment.new_primaries {
        join::admit(cluster, *node, Purpose::Grow, draft);
    }
    for attachment in &assignment.attach {
        join::admit(cluster, attachment.node, attachment.purpose, draft);
        if let (Some(node), Some(primary)) =
            (cluster.nodes.get(&attachment.node), cluster.nodes.get(&attachment.primary))
            && !draft.electing.contains(&attachment.primary)
        {
            let step = Step::Replicate { node: attachment.node, primary: attachment.primary };
            draft.attempt(cluster, guard::may_replicate(node, primary), step, attachment.purpose);
        }
    }
    release(cluster, placement, assignment.release.iter().copied(), draft);
}

/// Resets each node, if its shard can do without it and without those that are reset with it.
pub fn release(
    cluster: &Cluster,
    placement: &Placement,
    nodes: impl Iterator<Item = (NodeId, Purpose)>,
    draft: &mut Draft,
) {
    let mut going = BTreeMap::<NodeId, Vec<NodeId>>::new();
    for id in draft.resets() {
        going.entry(cluster.home(id).unwrap_or(id)).or_default().push(id);
    }
    for (id, purpose) in nodes {
        if let (Some(node), Some(shard)) = (cluster.nodes.get(&id), cluster.shard_of(id))
            && !draft.electing.contains(&shard.id)
        {
            let going = going.entry(shard.id).or_default();
            let verdict = guard::may_release(cluster, shard, node, going, placement.copies());
            if draft.attempt(cluster, verdict, Step::Reset { node: id }, purpose) {
                going.push(id);
            }
        }
    }
}

/// A replica that missed a failover can be left following a dead node or another replica.
pub fn follow_successors(cluster: &Cluster, draft: &mut Draft) {
    let resets = draft.resets();
    for shard in cluster.shards.values() {
        let Some(primary) = shard.primary().filter(|_| !draft.electing.contains(&shard.id)) else { continue };
        let strays = |node: &Node| match node.follows() == Some(shard.id) {
            true => is_misdirected(shard, primary, node),
            false => shard.serving || (node.keys == 0 && primary.is_empty()),
        };
        for node in shard
            .replicas
            .iter()
            .filter(|node| strays(node) && !resets.contains(&node.id) && !shard.ahead.contains(&node.id))
        {
            let verdict = guard::may_replicate(node, primary);
            draft.attempt(cluster, verdict, Step::Replicate { node: node.id, primary: shard.id }, Purpose::Repair);
        }
    }
}

/// A replica that learns its primary's new address by gossip goes on dialling the old one for ever. The two also differ
/// where only one of clients and replicas use TLS, so a sync that the primary is already serving is left alone.
fn is_misdirected(shard: &Shard, primary: &Node, replica: &Node) -> bool {
    let known = replica.view.peers.get(&primary.id).and_then(|peer| peer.address.as_ref());
    !replica.in_sync()
        && replica.upstream.as_ref().zip(known).is_some_and(|(dialled, known)| dialled != known)
        && primary.attached <= shard.replicas.iter().filter(|node| shard.is_copy(node)).count()
}
