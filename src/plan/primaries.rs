//! Planned failovers: off nodes that are leaving, cannot persist or are surplus, and off crowded hosts and zones.

use std::collections::BTreeMap;

use super::cluster::Cluster;
use super::draft::Draft;
use super::placement::Placement;
use super::shard::Shard;
use super::waiting::Waiting;
use super::{guard, ranking};
use crate::model::{Flaw, Node, NodeId, Proof, Purpose, Reason};

pub fn hand_over(cluster: &Cluster, placement: &Placement, draft: &mut Draft) {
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
    for (purpose, shard, to) in wanted {
        match to {
            Ok(to) => elect(cluster, shard, to, purpose, draft),
            // One is on its way, or the slots are moved instead.
            Err(Waiting::NoReplica(_)) => {}
            Err(waiting) => draft.note(waiting.condition(cluster)),
        }
    }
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
pub fn elect(cluster: &Cluster, shard: &Shard, to: &Node, purpose: Purpose, draft: &mut Draft) {
    if draft.electing.insert(shard.id) && !draft.has_election() {
        let guard = match purpose {
            Purpose::Handover => guard::may_hand_over,
            Purpose::Disk => guard::may_relieve,
            _ => guard::may_fail_over,
        };
        draft.attempt(
            cluster,
            guard(cluster, shard, to),
            shard.promotion(to, shard.slots.clone(), Proof::WritesHeld),
            purpose,
        );
    }
}

/// With half the primaries in one place, losing it leaves no majority to elect their replicas.
pub fn spread(cluster: &Cluster, placement: &Placement, draft: &mut Draft) {
    let shards: Vec<_> = cluster.serving().collect();
    let places = |node: NodeId| [cluster.host(node), cluster.zone(node)];
    let mut crowds = [BTreeMap::<&str, i64>::new(), BTreeMap::new()];
    for shard in &shards {
        for (crowd, place) in crowds.iter_mut().zip(places(shard.id)) {
            place.into_iter().for_each(|place| *crowd.entry(place).or_default() += 1);
        }
    }
    let is_crowded = |count: i64| count > 1 && 2 * count >= shards.len() as i64;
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
    let quiet = draft.steps.is_empty()
        && !draft.is_blocked()
        && cluster.snapshot.moving.is_empty()
        && placement.target().is_some();
    let chosen = draft.chosen.or(cluster.record.and_then(|record| record.chosen));
    let crowded = shards
        .iter()
        .filter(|shard| quiet && Some(shard.id) != chosen && sizes(shard.id).into_iter().flatten().any(is_crowded));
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
    if let Some((_, shard, to)) = options.min_by_key(|(gain, ..)| *gain) {
        return elect(cluster, shard, to, Purpose::Spread, draft);
    }
    for (kind, crowd) in ["host", "zone"].into_iter().zip(&crowds) {
        if let Some((place, count)) = crowd.iter().find(|(_, count)| is_crowded(**count)) {
            draft.note(Reason::CrowdedPrimaries.warns(
                format!("the {kind} {place:?} has {count} of the {} primaries; if it is lost, too few are left to elect their replicas", shards.len()),
                format!("Spread the job over more {kind}s, or run a number of primaries that they can share evenly"),
            ));
        }
    }
}
