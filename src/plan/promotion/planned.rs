//! Planned failovers: off nodes that are leaving, cannot persist or are surplus, and off crowded hosts and zones.

use std::collections::BTreeMap;

use super::ranking;
use crate::model::{Flaw, Node, NodeId, Proof, Purpose};
use crate::plan::admission::Admitted;
use crate::plan::facts::{Cluster, Placement, Shard};
use crate::plan::proposal::{Claim, Proposal};
use crate::plan::safety::{Waiting, guard};

pub fn hand_over(cluster: &Cluster, placement: &Placement) -> Vec<Proposal> {
    let mut wanted = Vec::new();
    for shard in cluster.shards.values().filter(|shard| shard.primary().is_some() && !shard.slots.is_empty()) {
        let survives = placement.survivors.as_ref().is_some_and(|survivors| survivors.contains(&shard.id));
        let kept = || {
            let to = heir(cluster, shard, |node| placement.keeps(node) && cluster.is_dependable(node.id))?;
            guard::is_electable(cluster, shard, to).map(|()| to).map_err(|why| Waiting::Unfit { replica: to.id, why })
        };
        if cluster.is_leaving(shard.id) {
            // A stop was asked for, and Redis too lets a replica that may not stand take over when it is asked to.
            let to = kept().or_else(|_| heir(cluster, shard, |node| cluster.is_dependable(node.id)));
            wanted.push((Purpose::Handover, shard, to));
        } else if let Some(to) = relief(cluster, shard) {
            wanted.push((Purpose::Disk, shard, Ok(to)));
        } else if survives && !placement.kept.contains(&shard.id) {
            let to = kept().and_then(|to| guard::is_fit_to_succeed(cluster, shard, to).map(|()| to));
            wanted.push((Purpose::Retire, shard, to));
        }
    }
    wanted.sort_by_key(|(purpose, ..)| *purpose);
    let propose = |(purpose, shard, to)| match to {
        Ok(to) => Some(fail_over(cluster, shard, to, purpose)),
        // One is on its way, or the slots are moved instead.
        Err(Waiting::NoReplica(_)) => None,
        Err(waiting) => Some(Proposal::wait(waiting)),
    };
    wanted.into_iter().filter_map(propose).collect()
}

/// The replica that is to take over from a primary that cannot persist. One whose own disk has failed of late is none,
/// so the role does not go back and forth.
fn relief<'a>(cluster: &Cluster, shard: &Shard<'a>) -> Option<&'a Node> {
    shard.primary().filter(|primary| primary.health.cannot_persist())?;
    let is_healthy = |node: &Node| {
        !node.health.flaws().any(|flaw| flaw == Flaw::Disk)
            && cluster.is_dependable(node.id)
            && guard::is_electable(cluster, shard, node).is_ok()
            && guard::is_fit_to_succeed(cluster, shard, node).is_ok()
    };
    heir(cluster, shard, is_healthy).ok()
}

/// Of the `eligible` replicas in sync, the one to promote.
pub fn heir<'a>(cluster: &Cluster, shard: &Shard<'a>, eligible: impl Fn(&Node) -> bool) -> Result<&'a Node, Waiting> {
    ranking::best(cluster, shard, |node| shard.is_copy(node) && eligible(node)).ok_or(Waiting::NoReplica(shard.id))
}

/// Fails the shard over as soon as it may, and keeps later rules off it until then.
pub fn fail_over(cluster: &Cluster, shard: &Shard, to: &Node, purpose: Purpose) -> Proposal {
    let guard = match purpose {
        Purpose::Handover => guard::may_hand_over,
        Purpose::Disk => guard::may_relieve,
        _ => guard::may_fail_over,
    };
    Proposal::step(shard.promotion(to, shard.slots.clone(), Proof::WritesHeld), purpose)
        .guarded_by(guard(cluster, shard, to))
        .claiming(Claim::Failover(shard.id))
}

/// How many primaries each host has, and each zone.
pub fn crowds<'a>(cluster: &Cluster<'a>) -> [BTreeMap<&'a str, i64>; 2] {
    let mut crowds = [BTreeMap::new(), BTreeMap::new()];
    for shard in cluster.serving() {
        for (crowd, place) in crowds.iter_mut().zip([cluster.host(shard.id), cluster.zone(shard.id)]) {
            place.into_iter().for_each(|place| *crowd.entry(place).or_default() += 1);
        }
    }
    crowds
}

/// With half the primaries in one place, losing it leaves no majority to elect their replicas.
pub fn is_crowded(count: i64, primaries: usize) -> bool {
    count > 1 && 2 * count >= primaries as i64
}

/// Fails over from a crowded host or zone, when there is nothing else to do.
pub fn spread(cluster: &Cluster, placement: &Placement, plan: &Admitted) -> Option<Proposal> {
    placement.target().filter(|_| plan.is_at_rest())?;
    let (crowds, primaries) = (crowds(cluster), cluster.serving().count());
    let places = |node: NodeId| [cluster.host(node), cluster.zone(node)];
    let sizes =
        |node: NodeId| [0, 1].map(|kind| places(node)[kind].map(|place| crowds[kind].get(place).copied().unwrap_or(0)));
    // Each failover lowers the sum of the squared crowds, of hosts or else of zones, so they come to an end.
    let change = |from: NodeId, to: NodeId| {
        [0, 1].map(|kind| match (sizes(from)[kind], sizes(to)[kind]) {
            _ if places(from)[kind] == places(to)[kind] => 0,
            (Some(here), Some(there)) => there + 1 - here,
            _ => 1,
        })
    };
    let chosen = plan.chosen().or(cluster.record.and_then(|record| record.chosen));
    let crowded = cluster.serving().filter(|shard| {
        Some(shard.id) != chosen && sizes(shard.id).into_iter().flatten().any(|count| is_crowded(count, primaries))
    });
    let is_fit = |shard: &Shard, to: &Node| {
        placement.keeps(to)
            && cluster.is_managed(to.id)
            && guard::is_electable(cluster, shard, to).is_ok()
            && to.health.flaw().is_none()
            && !shard.is_too_small(to)
            && guard::is_like_the_others(cluster, to).is_ok()
            && shard.nodes().all(|node| to.version.can_send_to(node.version))
    };
    let options = crowded.filter_map(|shard| {
        let gain = shard
            .replicas
            .iter()
            .filter(|to| is_fit(shard, to))
            .map(|to| change(shard.id, to.id))
            .min()
            .filter(|change| *change < [0, 0])?;
        Some((gain, shard, ranking::best(cluster, shard, |to| is_fit(shard, to) && change(shard.id, to.id) == gain)?))
    });
    options.min_by_key(|(gain, ..)| *gain).map(|(_, shard, to)| fail_over(cluster, shard, to, Purpose::Spread))
}
