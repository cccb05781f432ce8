//! Where each node stands, and whether that is what the spec asks for.

use std::collections::BTreeSet;

use super::cluster::Cluster;
use crate::model::{Member, NodeId, Reason, Record, Standing, Steering, StoredRecord};

/// A node, an agent, or both.
pub struct Place<'a> {
    pub node: Option<NodeId>,
    pub member: Option<&'a Member>,
    pub index: Option<u32>,
    pub standing: Standing,
    pub is_leaving: bool,
}

/// In the order of their indexes. `next` is the record as it is to be.
pub fn places<'a>(cluster: &Cluster<'a>, next: Option<&Record>) -> Vec<Place<'a>> {
    let role = |is_primary| if is_primary { Standing::Primary } else { Standing::Replica };
    let is_spare = |id| next.is_some_and(|record| record.spares.contains(id));
    let nodes = (cluster.nodes.values().map(|node| (node.id, role(node.is_primary()))))
        .chain(
            cluster.newcomers.keys().map(|id| (*id, if is_spare(id) { Standing::Spare } else { Standing::Newcomer })),
        )
        .chain(cluster.strangers.iter().map(|node| (node.id, Standing::Refused)))
        .chain(cluster.missing.keys().map(|id| (*id, Standing::Missing)));
    let place = |(id, standing)| {
        let (member, index, is_leaving) = (cluster.member(id), cluster.index(id), cluster.was_told_to_stop(id));
        Place { node: Some(id), member, index, standing, is_leaving }
    };
    let mut places: Vec<_> = nodes.map(place).collect();
    let listed: BTreeSet<_> = places.iter().filter_map(|place| place.node).collect();
    for member in cluster.snapshot.members.iter().filter(|member| member.node.is_none_or(|id| !listed.contains(&id))) {
        let is_standalone = member.problem.as_ref().is_some_and(|problem| problem.reason == Reason::ClusterModeOff);
        let standing = if is_standalone { Standing::Refused } else { Standing::Missing };
        let Member { node, index, leaving: is_leaving, .. } = *member;
        places.push(Place { node, member: Some(member), index, standing, is_leaving });
    }
    places.sort_by_key(|place| (place.index.unwrap_or(u32::MAX), place.node));
    places
}

/// There are as many primaries and replicas as a good spec asks for.
pub fn match_spec(cluster: &Cluster, places: &[Place]) -> bool {
    let count = |standing| places.iter().filter(|place| place.standing == standing).count();
    let counts = (count(Standing::Primary), count(Standing::Replica));
    cluster.good_spec().is_some_and(|spec| counts == (spec.primaries, spec.replicas))
}

/// Whether lowering the job's count to the spec's total would stop only spares.
pub fn is_drained(cluster: &Cluster, places: &[Place], has_cluster: bool) -> bool {
    let snapshot = cluster.snapshot;
    let is_known = !matches!(snapshot.record, StoredRecord::Unreadable) && snapshot.twins.is_empty();
    let Some(total) = cluster.good_spec().map(|spec| spec.total()) else { return false };
    if !is_known || !stops_in_order(cluster, total) {
        return false;
    }
    let is_free =
        |place: &Place| place.standing == Standing::Spare || (!has_cluster && place.standing == Standing::Newcomer);
    let (running, gone): (Vec<_>, Vec<_>) =
        places.iter().partition(|place| place.member.is_some() || place.standing != Standing::Missing);
    // After Consul has lost its data, the first agents back may be spares that know of no cluster.
    let highest = running.iter().filter_map(|place| place.index).max().unwrap_or(0) as usize;
    if !has_cluster && highest >= total.max(running.len()) {
        return false;
    }
    let Some(first_stopped) = running.get(total) else {
        // Nomad may count a node that is gone, and then stops a high index although few enough are running.
        let is_high = |place: &&Place| place.index.is_some_and(|index| index as usize >= total);
        let has_slots =
            |place: &Place| place.node.and_then(|id| cluster.shards.get(&id)).is_some_and(|own| !own.slots.is_empty());
        let may_return = gone.iter().copied().filter(is_high).any(has_slots);
        let is_complete = gone.is_empty() && running.iter().all(|place| place.member.is_some());
        return is_complete || (!may_return && running.iter().copied().filter(is_high).all(is_free));
    };
    let is_sure = gone.is_empty() && running.iter().all(|place| !place.is_leaving && place.index.is_some());
    // A gap in the indexes may be an allocation that is pending, which Nomad counts.
    let least_stopped = first_stopped.index.min(u32::try_from(total).ok());
    is_sure && running.iter().copied().filter(|place| place.index >= least_stopped).all(is_free)
}

/// Whether a lower count would stop the highest indexes and no others, as far as Nomad tells.
fn stops_in_order(cluster: &Cluster, total: usize) -> bool {
    match cluster.snapshot.job.as_ref().map(|job| &job.steering) {
        Some(Steering::On(schedule)) => schedule.count <= total || !schedule.has_failed,
        Some(Steering::Reading) => cluster.snapshot.members.len() <= total,
        Some(Steering::Off | Steering::Failing(_)) | None => true,
    }
}
