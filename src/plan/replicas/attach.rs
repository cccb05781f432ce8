//! Turns the assignment of replicas into steps.

use std::collections::{BTreeMap, BTreeSet};

use super::assignment::ReplicaAssignment;
use crate::model::{Node, NodeId, Purpose, Step};
use crate::plan::admission::Admitted;
use crate::plan::facts::{Cluster, Placement, Shard};
use crate::plan::membership::join;
use crate::plan::proposal::Proposal;
use crate::plan::safety::{Waiting, guard};

pub fn propose(
    cluster: &Cluster,
    placement: &Placement,
    assignment: &ReplicaAssignment,
    plan: &Admitted,
) -> Vec<Proposal> {
    let primaries = assignment.new_primaries.iter();
    let mut proposals: Vec<_> = primaries.filter_map(|node| join::invite(cluster, *node, Purpose::Grow)).collect();
    let mut waking = BTreeSet::new();
    for attachment in &assignment.attach {
        proposals.extend(join::invite(cluster, attachment.node, attachment.purpose));
        if let Some((node, primary)) = cluster.nodes.get(&attachment.node).zip(cluster.nodes.get(&attachment.primary))
            && !plan.is_electing(primary.id)
        {
            if !needs_waking(cluster, primary, plan) {
                proposals.push(replicate(node, primary, attachment.purpose));
            } else if node.is_empty() && waking.insert(primary.id) {
                let step = Step::Wake { node: primary.id, beside: node.id };
                proposals.push(Proposal::step(step, attachment.purpose).guarded_by(guard::may_wake(primary, node)));
            } else {
                proposals.push(Proposal::wait(Waiting::ClusterDown(primary.id)));
            }
        }
    }
    proposals.extend(release(cluster, placement, assignment.release.iter().copied(), plan));
    proposals
}

/// A new primary that only its start keeps from taking slots. Waking raises its epoch, so it is not done beside a
/// move or a failover.
fn needs_waking(cluster: &Cluster, primary: &Node, plan: &Admitted) -> bool {
    let fails_over = plan.steps().iter().any(|planned| matches!(planned.step, Step::Promote { .. }));
    let is_quiet =
        plan.moves().next().is_none() && !fails_over && cluster.missing.is_empty() && cluster.unclaimed.is_empty();
    let is_followed = || cluster.nodes.values().any(|node| node.follows() == Some(primary.id));
    primary.health.is_starting && primary.is_empty() && !primary.state_ok && is_quiet && !is_followed()
}

fn replicate(node: &Node, primary: &Node, purpose: Purpose) -> Proposal {
    Proposal::step(Step::Replicate { node: node.id, primary: primary.id }, purpose)
        .guarded_by(guard::may_replicate(node, primary))
}

/// Resets each node, if its shard can do without it and without those that are reset with it.
pub fn release(
    cluster: &Cluster,
    placement: &Placement,
    nodes: impl Iterator<Item = (NodeId, Purpose)>,
    plan: &Admitted,
) -> Vec<Proposal> {
    let (mut going, mut proposals) = (BTreeMap::<NodeId, Vec<NodeId>>::new(), Vec::new());
    for id in plan.resets() {
        going.entry(cluster.home(id).unwrap_or(id)).or_default().push(id);
    }
    for (id, purpose) in nodes {
        if let (Some(node), Some(shard)) = (cluster.nodes.get(&id), cluster.shard_of(id))
            && !plan.is_electing(shard.id)
        {
            let going = going.entry(shard.id).or_default();
            let verdict = guard::may_release(cluster, shard, node, going, placement.copies());
            going.extend(verdict.is_ok().then_some(id));
            proposals.push(Proposal::step(Step::Reset { node: id }, purpose).guarded_by(verdict));
        }
    }
    proposals
}

/// A replica that missed a failover can be left following a dead node or another replica.
pub fn follow_successors(cluster: &Cluster, plan: &Admitted) -> Vec<Proposal> {
    let (resets, mut proposals) = (plan.resets(), Vec::new());
    for shard in cluster.shards.values() {
        let Some(primary) = shard.primary().filter(|_| !plan.is_electing(shard.id)) else { continue };
        let strays = |node: &Node| match node.follows() == Some(shard.id) {
            true => is_misdirected(shard, primary, node),
            false => shard.serving || (node.keys == 0 && primary.is_empty()),
        };
        let is_due = |node: &&&Node| strays(node) && !resets.contains(&node.id) && !shard.ahead.contains(&node.id);
        proposals.extend(shard.replicas.iter().filter(is_due).map(|node| replicate(node, primary, Purpose::Repair)));
    }
    proposals
}

/// A replica that learns its primary's new address by gossip goes on dialling the old one for ever. The two also differ
/// where only one of clients and replicas use TLS, so a sync that the primary is already serving is left alone.
fn is_misdirected(shard: &Shard, primary: &Node, replica: &Node) -> bool {
    let known = replica.view.peers.get(&primary.id).and_then(|peer| peer.address.as_ref());
    !replica.in_sync()
        && replica.upstream.as_ref().zip(known).is_some_and(|(dialled, known)| dialled != known)
        && primary.attached <= shard.replicas.iter().filter(|node| shard.is_copy(node)).count()
}
