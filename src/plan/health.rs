//! The conditions that need no step, or for which there is none: what the cluster is waiting for.

use super::cluster::{Cluster, list};
use super::draft::Draft;
use super::placement::Placement;
use super::shard::Shard;
use super::waiting::Waiting;
use super::{guard, membership, old_disks};
use crate::model::{Condition, Holding, Member, Node, NodeId, NodeName, Reason, Severity};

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
        match member.problem.clone().filter(|_| !moved).map(|problem| with_name(cluster, member, problem)) {
            Some(problem) if problem.reason == Reason::ClusterModeOff => draft.note(refusal(problem)),
            problem => draft.conditions.extend(problem.into_iter().flat_map(Condition::under_each_name)),
        }
    }
    for node in cluster.strangers.iter().filter(|node| old_disks::homecoming(cluster, node).is_none()) {
        draft.note(refusal(why_refused(cluster, node, draft)));
    }
    draft.conditions.extend(snapshot.twins.keys().map(|twin| Waiting::Duplicate(*twin).condition(cluster)));
    let running = cluster.missing.keys().filter(|id| cluster.still_runs(**id)).count();
    if let Some(spec) = placement.spec.filter(|_| placement.short > running) {
        let (total, kept, short) = (spec.total(), placement.kept.len(), placement.short);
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
        draft.note(Reason::TooFewNodes.blocks(message, remedy));
    }
}

/// An agent knows its node only by its address.
fn with_name(cluster: &Cluster, member: &Member, problem: Condition) -> Condition {
    let Member { node, index, host, address, allocation, .. } = member;
    let shard = node.and_then(|id| cluster.record?.shard_of(id));
    let (host, allocation) = (Some(host.as_str()), allocation.as_ref());
    let name = NodeName { id: *node, shard, index: *index, host, address: Some(address), allocation };
    Condition { message: problem.message.replacen(&format!("Redis at {address}"), &name.to_string(), 1), ..problem }
}

fn why_refused(cluster: &Cluster, node: &Node, draft: &Draft) -> Condition {
    if let Some(other) = node.agents.beside.first() {
        return Waiting::RunByAnother { node: node.id, cluster: other.clone() }.condition(cluster);
    }
    if let Some(version) = membership::unreadable_for(&cluster.nodes, node).filter(|_| node.is_empty()) {
        return Reason::VersionOrder.blocks(
            format!(
                "{} runs {}, and is kept out: the cluster runs {version}, and neither reads the other's data",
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
            "Its keys may be the only copy. To move them in, have it save, copy its data folder, start it with an empty \
             one, and run `attache restore --missing --from COPY`. If it is not meant for this cluster, check \
             --redis-addr and --cluster"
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
    let shards = |wrong: &dyn Fn(&Shard) -> bool| {
        let mut names: Vec<_> =
            cluster.serving().filter(|one| wrong(one)).map(|one| cluster.shard_name(one.id)).collect();
        names.sort();
        (!names.is_empty()).then(|| list(names, |name| name))
    };

    let is_old_member = |id: NodeId| {
        cluster
            .recorded(id)
            .is_some_and(|known| known.holding == Holding::Copy || (known.member_of.is_some() && known.shard == id))
    };
    let is_dropped = |id: &NodeId| {
        is_old_member(*id)
            && cluster
                .agreement
                .doubters(*id)
                .any(|(viewer, _)| is_old_member(viewer.id) && !viewer.view.peers.contains_key(id))
    };
    about(cluster.agreement.doubted().filter(is_dropped).collect(), &|names| {
        Reason::Disagreement.blocks(
            format!("some nodes do not list {names}, as after a CLUSTER FORGET"),
            "Redis bans a forgotten node for 60 s, and attache introduces it again. To remove a node, stop it instead",
        )
    });
    about(cluster.agreement.doubted().collect(), &|names| {
        Reason::Disagreement.blocks(
            format!("the nodes do not yet agree on the role, the slots or the health of {names}"),
            "This passes within a node timeout; if not, check that the nodes reach each other's bus ports",
        )
    });
    about(nodes(&|node| !node.state_ok), &|names| {
        Condition::cluster_down(format!("cluster_state is not ok on {names}"))
    });
    about(nodes(&|node| !node.is_primary() && !node.in_sync()), &|names| {
        Reason::Syncing.blocks(
            format!("these replicas are not in sync: {names}"),
            "Wait for the sync; if it lasts, read their logs",
        )
    });
    about(nodes(&|node| cluster.was_told_to_stop(node.id)), &|names| {
        let remedy = "Each stops once its role is handed over. If one is to stay, start its agent again";
        Reason::NodeLeaving.blocks(format!("these nodes were told to stop: {names}"), remedy)
    });
    about(nodes(&|node| cluster.member(node.id).is_none()), &|names| {
        Reason::NoAgent.warns(
            format!("these nodes run without an agent: {names}"),
            "Start an agent beside each; until then it is never removed",
        )
    });
    if let Some(spec) = placement.spec.filter(|spec| spec.copies() > 1) {
        // Until a shrink has emptied its shards, the surplus nodes keep their places.
        let is_shrinking = cluster.serving().count() > spec.primaries;
        let counts = |node: &&Node| placement.keeps(node) || (is_shrinking && !cluster.is_leaving(node.id));
        let short = shards(&|shard| shard.nodes().filter(counts).count() < spec.copies());
        draft.conditions.extend(short.map(|names| {
            Reason::ReplicasMissing.blocks(
                format!("the spec asks for more replicas in {names}"),
                "They are added as nodes arrive or become free",
            )
        }));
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
        draft.conditions.extend(shards.map(|names| {
            Reason::SharedLocation.warns(
                format!("copies share a {kind} in {names}"),
                format!("Spread the job over more {kind}s. Where no replica is on its primary's host, replicas trade places only while a spare runs"),
            )
        }));
    }
}
