//! The conditions for which the planner has no step.

use super::{ailments, backup, differences, live};
use crate::model::{AgentId, ClusterName, Condition, Member, Node, NodeId, NodeName, Reason};
use crate::plan::facts::{Cluster, Placement, nodes};
use crate::plan::membership::old_disks;
use crate::plan::safety::Trouble;

pub fn condition(cluster: &Cluster, trouble: &Trouble) -> Condition {
    let names = |nodes: &[NodeId]| cluster.names(nodes.iter().copied());
    let answering = |node| &cluster.snapshot.nodes[node];
    match trouble {
        Trouble::Reported(problem) => problem.clone(),
        Trouble::OfMember(agent, problem) => with_name(cluster, agent, problem.clone()),
        Trouble::Refused { node, .. } => why_refused(cluster, answering(node)),
        Trouble::TooFewNodes => too_few_nodes(cluster),
        Trouble::RestoreUnfinished(restore) => backup::unfinished(cluster.snapshot, restore),
        Trouble::Unlisted(nodes) => Reason::Disagreement.blocks(
            format!("some nodes do not list {}, as after a CLUSTER FORGET", names(nodes)),
            "Redis bans a forgotten node for 60 s, and attache introduces it again. To remove a node, stop it instead",
        ),
        Trouble::Disputed(nodes) => Reason::Disagreement.blocks(
            format!("the nodes do not yet agree on the role, the slots or the health of {}", names(nodes)),
            "This passes within a node timeout; if not, check that the nodes reach each other's bus ports",
        ),
        Trouble::StateNotOk(nodes) => Condition::cluster_down(format!("cluster_state is not ok on {}", names(nodes))),
        Trouble::Syncing(nodes) => Reason::Syncing.blocks(
            format!("these replicas are not in sync: {}", names(nodes)),
            "Wait for the sync; if it lasts, read their logs",
        ),
        Trouble::Leaving(nodes) => Reason::NodeLeaving.blocks(
            format!("these nodes were told to stop: {}", names(nodes)),
            "Each stops once its role is handed over. If one is to stay, start its agent again",
        ),
        Trouble::ReplicasMissing(shards) => Reason::ReplicasMissing.blocks(
            format!("the spec asks for more replicas in {}", cluster.shard_names(shards.iter().copied())),
            "They are added as nodes arrive or become free",
        ),
        Trouble::Ailing { node, ailment, .. } => ailments::condition(cluster, answering(node), *ailment),
        Trouble::TooSmall(node) => ailments::too_small(cluster, answering(node)),
        Trouble::Live(trouble) => live::condition(cluster, trouble),
        Trouble::LibraryMissing { name, shards } => differences::library_missing(cluster, name, shards),
    }
}

fn too_few_nodes(cluster: &Cluster) -> Condition {
    let (snapshot, placement) = (cluster.snapshot, Placement::new(cluster));
    let (kept, short) = (placement.kept.len(), placement.short);
    let (total, spec) = (kept + short, placement.spec.map(|spec| spec.to_string()).unwrap_or_default());
    let is_idle = |id: &&NodeId| !placement.kept.contains(id) && !cluster.is_leaving(**id);
    let idle = cluster.newcomers.keys().chain(cluster.nodes.keys()).filter(is_idle).count();
    let remedy = if idle >= short {
        let grace = humantime::format_duration(snapshot.grace);
        format!("A spare steps in once a node has not answered for {grace}, so no further allocation is needed")
    } else if snapshot.members.len() >= total {
        "Enough agents run, so mend or replace the nodes that do not answer or were refused".to_owned()
    } else {
        let command = snapshot.job.as_ref().map(|job| format!(" with {}", job.name.scale_command(total)));
        format!("Run {total} allocations of the job{}, or lower the spec", command.unwrap_or_default())
    };
    let message = format!("the spec ({spec}) needs {total} nodes and has {kept}: {short} missing");
    Reason::TooFewNodes.blocks(message, remedy)
}

/// An agent knows its node only by its address.
fn with_name(cluster: &Cluster, agent: &AgentId, problem: Condition) -> Condition {
    let member = cluster.snapshot.members.iter().find(|member| member.agent == *agent);
    let Some(Member { node, index, host, address, allocation, .. }) = member else { return problem };
    let shard = node.and_then(|id| cluster.record?.shard_of(id));
    let (host, allocation) = (Some(host.as_str()), allocation.as_ref());
    let name = NodeName { id: *node, shard, index: *index, host, address: Some(address), allocation };
    Condition { message: problem.message.replacen(&format!("Redis at {address}"), &name.to_string(), 1), ..problem }
}

pub fn run_by_another(cluster: &Cluster, node: NodeId, other: &ClusterName) -> Condition {
    Reason::OtherCluster.blocks(
        format!("{} is left untouched, because agents of the cluster {other} are connected to it", cluster.name(node)),
        format!("Correct --cluster or --redis-addr. To rename {other}, stop all of its agents first"),
    )
}

fn why_refused(cluster: &Cluster, node: &Node) -> Condition {
    if let Some(other) = node.agents.beside.first() {
        return run_by_another(cluster, node.id, other);
    }
    if let Some(version) = nodes::unreadable_for(&cluster.nodes, node).filter(|_| node.is_empty()) {
        return Reason::VersionOrder.blocks(
            format!(
                "{} is kept out: it runs {}, the cluster runs {version}, and neither reads the other's data",
                cluster.name(node.id),
                node.version
            ),
            format!(
                "Go back to {version}. To change servers, start a second cluster and copy the keys to it with a client"
            ),
        );
    }
    if old_disks::is_outdated(cluster, node) {
        return Reason::NodeRefused.blocks(
            format!("{} has come back with old copies of keys, and the agent's user may not run FLUSHALL", cluster.name(node.id)),
            "Grant +flushall to the agent's user, and do not rename the command; or start the node with an empty data folder",
        );
    }
    let knows_us = node.view.peers.keys().any(|id| cluster.nodes.contains_key(id));
    let cause = match (node.keys, node.is_alone()) {
        (0, true) => "has slots of its own",
        (0, false) => "belongs to another cluster",
        (_, true) => "holds keys",
        (_, false) if knows_us => "has come back after it was forgotten, with keys that the cluster may lack",
        (_, false) => "holds keys and belongs to another cluster",
    };
    let is_holder = cluster.holders(&cluster.unclaimed).iter().any(|holder| holder.id == node.id);
    let remedy = match node.keys {
        0 => "Check --redis-addr and --cluster. To use the node, start it with an empty data folder",
        _ if is_holder => "Keep it and its disk: it may have the only copy of slots that are down",
        _ => {
            "Its keys may be the only copy. To move them in, have it save, copy its data folder, start it with an empty \
             one, and run `attache restore --missing --from COPY`. If it is not meant for this cluster, check \
             --redis-addr and --cluster"
        }
    };
    Reason::NodeRefused.blocks(format!("{} {cause}, and is left untouched", cluster.name(node.id)), remedy)
}
