//! What keeps the cluster from being converged, though no step waits for it. What only deserves a warning is found in
//! `diagnose`.

use super::guard;
use super::waiting::{Trouble, Waiting};
use crate::model::{Ailment, Condition, Holding, Member, Node, NodeId, Reason, Severity};
use crate::plan::facts::{Cluster, Placement, Shard, likeness};
use crate::plan::membership::old_disks;

/// What is wrong with the spec and the roster, whether or not there is a cluster yet.
pub fn of_members(cluster: &Cluster, placement: &Placement) -> Vec<Waiting> {
    let snapshot = cluster.snapshot;
    let mut troubles: Vec<_> =
        snapshot.spec.problem.iter().chain(&snapshot.problems).cloned().map(Trouble::Reported).collect();
    // A node that is refused stands in nobody's way while there are enough without it.
    let is_needed = placement.short > 0;
    // A spare's node stops a moment before its agent is seen to leave the roster.
    let is_spent = |member: &Member| member.leaving && member.node.is_none_or(|id| cluster.recorded(id).is_none());
    for member in snapshot.members.iter().filter(|member| !is_spent(member)) {
        let live = member.node.and_then(|id| snapshot.nodes.get(&id));
        if let Some(problem) = member.problem.clone().filter(|_| live.is_none_or(|node| node.address == member.address))
        {
            let severity = match problem.reason {
                Reason::ClusterModeOff if is_needed => Severity::Blocking,
                Reason::ClusterModeOff => Severity::Warning,
                _ => problem.severity,
            };
            troubles.push(Trouble::OfMember(member.agent.clone(), Condition { severity, ..problem }));
        }
    }
    let refused = cluster.strangers.iter().filter(|node| old_disks::homecoming(cluster, node).is_none());
    troubles.extend(refused.map(|node| Trouble::Refused { node: node.id, is_needed }));
    let running = cluster.missing.keys().filter(|id| cluster.still_runs(**id)).count();
    troubles.extend((placement.short > running).then_some(Trouble::TooFewNodes));
    troubles.extend(snapshot.backups.restore.clone().map(|restore| Trouble::RestoreUnfinished(restore.into())));
    let twins = snapshot.twins.keys().copied().map(Waiting::Duplicate);
    let refusal = placement.refusal.clone().map(Waiting::WouldNotFit);
    troubles.into_iter().map(Waiting::Trouble).chain(twins).chain(refusal).collect()
}

/// What is not yet as it should be in a running cluster.
pub fn of_cluster(cluster: &Cluster, placement: &Placement) -> Vec<Waiting> {
    let nodes = |is_it: &dyn Fn(&Node) -> bool| -> Vec<_> {
        cluster.nodes.values().filter(|node| is_it(node)).map(|node| node.id).collect()
    };
    let doubted = || cluster.agreement.doubted();
    let about = |nodes: Vec<NodeId>, trouble: fn(_) -> Trouble| (!nodes.is_empty()).then(|| trouble(nodes));
    let groups = [
        about(doubted().filter(|id| is_unlisted(cluster, *id)).collect(), Trouble::Unlisted),
        about(doubted().collect(), Trouble::Disputed),
        about(nodes(&|node| !node.state_ok), Trouble::StateNotOk),
        about(nodes(&|node| !node.is_primary() && !node.in_sync()), Trouble::Syncing),
        about(nodes(&|node| cluster.was_told_to_stop(node.id)), Trouble::Leaving),
        about(short_of_replicas(cluster, placement), Trouble::ReplicasMissing),
    ];
    let mut troubles: Vec<_> = groups.into_iter().flatten().collect();
    troubles.extend(cluster.nodes.values().flat_map(|node| of_node(cluster, node)));
    troubles
        .extend(likeness::missing_libraries(cluster).map(|(name, shards)| Trouble::LibraryMissing { name, shards }));
    let too_old = cluster.serving().find_map(|shard| {
        guard::flows(shard.primary()?, shard.replicas.iter().find(|replica| shard.has_outgrown(replica))?).err()
    });
    troubles.into_iter().map(Waiting::Trouble).chain(too_old).collect()
}

/// The ailments that matter in the node's present role.
fn of_node(cluster: &Cluster, node: &Node) -> Vec<Trouble> {
    let serves = !node.slots.is_empty();
    let primary = node.follows().and_then(|id| cluster.nodes.get(&id));
    let blocks = |ailment| match ailment {
        Ailment::CannotAppend | Ailment::CannotSnapshot | Ailment::ClientLimit(_) => Some(serves),
        Ailment::Full | Ailment::TooFewReplicas { .. } | Ailment::WritesPaused => serves.then_some(true),
        Ailment::SnapshotFailed | Ailment::RewriteFailed | Ailment::ClientsTurnedAway | Ailment::ClientsEvicted => {
            Some(false)
        }
        // `version-order` names a replica that cannot read its primary's data.
        Ailment::Sync(_) => primary.is_some_and(|primary| primary.version.can_send_to(node.version)).then_some(true),
    };
    let ailing =
        |ailment: &Ailment| Some(Trouble::Ailing { node: node.id, ailment: *ailment, blocks: blocks(*ailment)? });
    let is_too_small = cluster.home_of(node.id).is_some_and(|shard| shard.is_too_small(node));
    node.health.ailments.iter().filter_map(ailing).chain(is_too_small.then_some(Trouble::TooSmall(node.id))).collect()
}

/// A node that has long been a member is not in the view of another such node, as after a `CLUSTER FORGET`.
fn is_unlisted(cluster: &Cluster, node: NodeId) -> bool {
    let is_settled = |id: NodeId| {
        cluster.recorded(id).is_some_and(|known| known.holding == Holding::Copy)
            || cluster.record.is_some_and(|record| record.primary_of(id) == Some(id))
    };
    let mut viewers = cluster.agreement.doubters(node).map(|(viewer, _)| viewer);
    is_settled(node) && viewers.any(|viewer| is_settled(viewer.id) && !viewer.view.peers.contains_key(&node))
}

fn short_of_replicas(cluster: &Cluster, placement: &Placement) -> Vec<NodeId> {
    let Some(spec) = placement.spec.filter(|spec| spec.copies() > 1) else { return Vec::new() };
    // Until a shrink has emptied its shards, the surplus nodes keep their places.
    let is_shrinking = cluster.serving().count() > spec.primaries;
    let counts = |node: &&Node| placement.keeps(node) || (is_shrinking && !cluster.is_leaving(node.id));
    let is_short = |shard: &&Shard| shard.nodes().filter(counts).count() < spec.copies();
    cluster.serving().filter(is_short).map(|shard| shard.id).collect()
}
