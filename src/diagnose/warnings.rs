//! What deserves a warning in a cluster that may be converged all the same.

use super::{differences, live, waiting};
use crate::model::{Condition, Node, NodeId, Purpose, Reason, Severity, Step};
use crate::plan::Decisions;
use crate::plan::facts::{Cluster, Shard};
use crate::plan::promotion::planned;
use crate::plan::safety::Waiting;

pub fn find(cluster: &Cluster, decisions: &Decisions) -> Vec<Condition> {
    let mut warnings = Vec::new();
    if cluster.snapshot.pause.is_some() && !decisions.waiting.contains(&Waiting::Paused) {
        warnings.push(Condition { severity: Severity::Warning, ..waiting::condition(cluster, &Waiting::Paused) });
    }
    warnings.extend(decisions.record.iter().flat_map(|next| live::warnings(cluster, &next.settings)));
    if !cluster.is_running() {
        return warnings;
    }
    warnings.extend(agents(cluster));
    warnings.extend(differences::find(cluster, &decisions.placement.kept));
    if !decisions.waiting.iter().any(|why| matches!(why, Waiting::Trade(_))) {
        warnings.extend(shared_locations(cluster));
    }
    if !decisions.steps.iter().any(|one| one.purpose == Purpose::Spread && matches!(one.step, Step::Promote { .. })) {
        warnings.extend(crowded_primaries(cluster));
    }
    warnings
}

/// Nodes with no agent, or with another cluster's.
fn agents(cluster: &Cluster) -> Vec<Condition> {
    let mut warnings = Vec::new();
    let is_known = |node: &&Node| cluster.agreement.views().any(|view| view.peers.contains_key(&node.id));
    for node in cluster.snapshot.nodes.values().filter(|node| !node.agents.beside.is_empty()).filter(is_known) {
        warnings.extend(node.agents.beside.iter().map(|other| {
            Reason::OtherCluster.warns(
                format!("an agent of the cluster {other} sits beside {}", cluster.name(node.id)),
                "It changes nothing here. Correct its --cluster or --redis-addr, or stop it",
            )
        }));
    }
    // An agent that has never been able to log in to its node does not know its ID.
    let is_beside = |id: NodeId| {
        cluster.snapshot.members.iter().any(|member| Some(&member.address) == cluster.snapshot.address(id))
    };
    let has_agent = |id: NodeId| cluster.member(id).is_some() || is_beside(id);
    let unattended: Vec<_> = cluster.nodes.keys().copied().filter(|id| !has_agent(*id)).collect();
    if !unattended.is_empty() {
        warnings.push(Reason::NoAgent.warns(
            format!("these nodes run without an agent: {}", cluster.names(unattended)),
            "Start an agent beside each; until then it is never removed",
        ));
    }
    warnings
}

fn shared_locations<'a>(cluster: &Cluster<'a>) -> impl Iterator<Item = Condition> {
    let shares = |shard: &Shard, place: fn(&Cluster<'a>, NodeId) -> Option<&'a str>| {
        let mut places: Vec<_> = shard.nodes().filter_map(|node| place(cluster, node.id)).collect();
        places.sort_unstable();
        places.windows(2).any(|pair| pair[0] == pair[1])
    };
    let (by_host, mut by_zone): (Vec<_>, Vec<_>) = cluster.serving().partition(|shard| shares(shard, Cluster::host));
    by_zone.retain(|shard| shares(shard, Cluster::zone));
    [("host", by_host), ("zone", by_zone)].into_iter().filter(|(_, shards)| !shards.is_empty()).map(|(kind, shards)| {
        Reason::SharedLocation.warns(
            format!("copies share a {kind} in {}", cluster.shard_names(shards.iter().map(|shard| shard.id))),
            format!(
                "Spread the job over more {kind}s. Where no replica is on its primary's host, replicas trade places only \
                 while a spare runs"
            ),
        )
    })
}

fn crowded_primaries(cluster: &Cluster) -> impl Iterator<Item = Condition> {
    let primaries = cluster.serving().count();
    ["host", "zone"].into_iter().zip(planned::crowds(cluster)).filter_map(move |(kind, crowd)| {
        let (place, count) = crowd.into_iter().find(|(_, count)| planned::is_crowded(*count, primaries))?;
        Some(Reason::CrowdedPrimaries.warns(
            format!(
                "the {kind} {place:?} has {count} of the {primaries} primaries; if it is lost, too few are left to elect \
                 their replicas"
            ),
            format!("Spread the job over more {kind}s, or run a number of primaries that they can share evenly"),
        ))
    })
}
