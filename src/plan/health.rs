//! The conditions that need no step, or for which there is none: what the cluster is waiting for.

use super::cluster::Cluster;
use super::draft::Draft;
use super::guard;
use super::placement::Placement;
use super::shard::Shard;
use super::waiting::Waiting;
use crate::model::{Condition, Member, Node, NodeId, Reason, Severity};

/// What is wrong with the spec and the roster, whether or not there is a cluster yet.
pub fn of_members(cluster: &Cluster, placement: &Placement, draft: &mut Draft) {
    let snapshot = cluster.snapshot;
    draft.conditions.extend(snapshot.spec.problem.iter().chain(&snapshot.problems).chain(&placement.refusal).cloned());
    // A node that is refused stands in nobody's way while there are enough without it.
    let refusal = |condition: Condition| Condition {
        severity: if placement.short > 0 { Severity::Blocking } else { Severity::Warning },
        ..condition
    };
    // A spare's node stops a moment before its agent is seen to leave the roster.
    let is_spent = |member: &Member| member.leaving && member.node.is_none_or(|id| cluster.recorded(id).is_none());
    for member in snapshot.members.iter().filter(|member| !is_spent(member)) {
        let moved =
            member.node.and_then(|id| snapshot.nodes.get(&id)).is_some_and(|node| node.address != member.address);
        match member.problem.clone().filter(|_| !moved) {
            Some(problem) if problem.reason == Reason::ClusterModeOff => draft.note(refusal(problem)),
            problem => draft.conditions.extend(problem.into_iter().flat_map(Condition::under_each_name)),
        }
    }
    for node in cluster.strangers.iter().filter(|node| !cluster.is_returner(node)) {
        draft.note(refusal(why_refused(cluster, node, draft)));
    }
    draft.conditions.extend(snapshot.twins.keys().map(|twin| Waiting::Duplicate(*twin).condition(cluster)));
    let running = cluster.missing.keys().filter(|id| cluster.still_runs(**id)).count();
    if let Some(spec) = placement.spec.filter(|_| placement.short > running) {
        draft.note(Reason::TooFewNodes.blocks(
            format!(
                "the spec ({spec}) needs {} nodes and has {}: {} missing",
                spec.total(),
                placement.kept.len(),
                placement.short
            ),
            format!("Run {} allocations of the job, or lower the spec", spec.total()),
        ));
    }
}

fn why_refused(cluster: &Cluster, node: &Node, draft: &Draft) -> Condition {
    if let Some(other) = node.agents.beside.first() {
        return Waiting::RunByAnother { node: node.id, cluster: other.clone() }.condition(cluster);
    }
    let cause = match (node.keys, node.is_alone()) {
        (0, true) => "has slots of its own",
        (0, false) => "belongs to another cluster",
        (_, true) => "holds keys",
        (_, false) => "holds keys and belongs to another cluster",
    };
    let is_holder = cluster.holders(&draft.unavailable).iter().any(|holder| holder.id == node.id);
    let remedy = match node.keys {
        0 => "Check --redis-addr and --cluster. To use the node, start it with an empty data folder",
        _ if is_holder => "Keep it and its disk: it may have the only copy of slots that are down",
        _ => {
            "Check --redis-addr and --cluster. Its keys may be the only copy, so save them before you use the node anew"
        }
    };
    Reason::NodeRefused.blocks(format!("{} {cause}, and is left untouched", cluster.name(node.id)), remedy)
}

/// What is not yet as it should be in a running cluster.
pub fn of_cluster(cluster: &Cluster, placement: &Placement, draft: &mut Draft) {
    let outgrown = cluster
        .serving()
        .find_map(|shard| shard.primary().zip(shard.replicas.iter().find(|replica| shard.has_outgrown(replica))));
    draft.conditions.extend(
        outgrown.and_then(|(primary, replica)| guard::flows(primary, replica).err()).map(|why| why.condition(cluster)),
    );
    let is_known = |node: &&Node| cluster.agreement.views().any(|view| view.peers.contains_key(&node.id));
    for node in cluster.snapshot.nodes.values().filter(|node| !node.agents.beside.is_empty()).filter(is_known) {
        draft.conditions.extend(node.agents.beside.iter().map(|other| {
            Reason::OtherCluster.warns(
                format!("an agent of the cluster {other} sits beside {}", cluster.name(node.id)),
                "It changes nothing here. Correct its --cluster or --redis-addr, or stop it",
            )
        }));
    }
    let mut about = |nodes: Vec<NodeId>, condition: &dyn Fn(String) -> Condition| {
        if !nodes.is_empty() {
            draft.note(condition(cluster.names(nodes)));
        }
    };
    let nodes =
        |wrong: &dyn Fn(&Node) -> bool| cluster.nodes.values().filter(|node| wrong(node)).map(|node| node.id).collect();
    let shards =
        |wrong: &dyn Fn(&Shard) -> bool| cluster.serving().filter(|shard| wrong(shard)).map(|shard| shard.id).collect();

    about(cluster.agreement.doubted().collect(), &|names| {
        Reason::Disagreement.blocks(
            format!("not all nodes know yet how these stand: {names}"),
            "This passes within a node timeout; if not, check that the nodes reach each other's bus ports",
        )
    });
    about(nodes(&|node| !node.state_ok), &|names| {
        Reason::ClusterDown.blocks(
            format!("cluster_state is not ok on {names}"),
            "It is ok up to 5 s after every slot has a primary that the node can reach",
        )
    });
    about(nodes(&|node| !node.is_primary() && !node.in_sync()), &|names| {
        Reason::Syncing
            .blocks(format!("replicas not in sync: {names}"), "Wait for the sync; if it lasts, read their logs")
    });
    about(nodes(&|node| cluster.was_told_to_stop(node.id)), &|names| {
        let remedy = "Each stops once its role is handed over. If one is to stay, start its agent again";
        Reason::NodeLeaving.blocks(format!("told to stop: {names}"), remedy)
    });
    about(nodes(&|node| cluster.member(node.id).is_none()), &|names| {
        Reason::NoAgent.warns(
            format!("running without an agent: {names}"),
            "Start an agent beside each; until then it is never removed",
        )
    });
    if let Some(spec) = placement.spec {
        about(shards(&|shard| shard.nodes().filter(|node| placement.keeps(node)).count() < spec.copies()), &|names| {
            Reason::ReplicasMissing.blocks(
                format!("short of replicas that are to stay: the shards of {names}"),
                "They get them as nodes arrive or become free",
            )
        });
    }
    let shares = |shard: &Shard, place: &dyn Fn(NodeId) -> Option<String>| {
        let mut places: Vec<_> = shard.nodes().filter_map(|node| place(node.id)).collect();
        places.sort_unstable();
        places.windows(2).any(|pair| pair[0] == pair[1])
    };
    let (host, zone) = (|id| cluster.host(id).map(str::to_owned), |id| cluster.zone(id).map(str::to_owned));
    for (kind, shards) in [
        ("host", shards(&|shard| shares(shard, &host))),
        ("zone", shards(&|shard| shares(shard, &zone) && !shares(shard, &host))),
    ] {
        about(shards, &|names| {
            Reason::SharedLocation.warns(
                format!("copies share a {kind} in the shards of {names}"),
                format!("Spread the job over more {kind}s. Where no replica is on its primary's host, replicas trade places only while a spare runs"),
            )
        });
    }
}
