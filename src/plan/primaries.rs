//! Planned failovers: off nodes that are leaving or surplus, and off crowded hosts and zones.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::cluster::{Cluster, Shard};
use super::draft::Draft;
use super::guard;
use super::placement::Placement;
use crate::model::{FailoverMode, Node, NodeId, Purpose, Reason, Step};

/// Redis bars a second election for up to four node timeouts. This covers timeouts of up to 30 s.
const COOL_DOWN: Duration = Duration::from_secs(120);

pub fn hand_over(cluster: &Cluster, placement: &Placement, draft: &mut Draft) {
    let mut wanted = Vec::new();
    for shard in cluster.shards.values().filter(|shard| shard.primary.is_some() && !shard.slots.is_empty()) {
        let survives = placement.survivors.as_ref().is_some_and(|survivors| survivors.contains(&shard.id));
        if cluster.is_leaving(shard.id) {
            wanted.extend(
                best_replica(cluster, shard, |node| placement.keeps(node)).map(|to| (Purpose::Handover, shard, to)),
            );
        } else if survives && !placement.kept.contains(&shard.id) {
            let best = best_replica(cluster, shard, |node| placement.keeps(node));
            wanted.extend(best.filter(|node| placement.keeps(node)).map(|to| (Purpose::Retire, shard, to)));
        }
    }
    wanted.sort_by_key(|(purpose, ..)| *purpose);
    for (purpose, shard, to) in wanted {
        elect(cluster, shard, to, purpose, draft);
    }
}

/// The replica to promote: a preferred one, then the oldest server, since the others are to replicate it.
pub fn best_replica<'a>(cluster: &Cluster, shard: &Shard<'a>, preferred: impl Fn(&Node) -> bool) -> Option<&'a Node> {
    let crowd = |node: &Node| {
        let host = cluster.host(node.id);
        cluster
            .serving()
            .filter(|other| other.id != shard.id && host.is_some() && cluster.host(other.id) == host)
            .count()
    };
    let replicas = guard::copies(cluster, shard).into_iter().filter(|node| node.id != shard.id);
    replicas.min_by_key(|node| {
        let version = (node.version.flavor, node.version.major, node.version.minor);
        (Reverse(preferred(node)), version, crowd(node), cluster.index(node.id), node.id)
    })
}

/// Fails the shard over as soon as it may, and keeps later rules off it until then.
pub fn elect(cluster: &Cluster, shard: &Shard, to: &Node, purpose: Purpose, draft: &mut Draft) {
    if draft.electing.insert(shard.id) && !draft.has_election() {
        let step = Step::FailOver { from: shard.id, to: to.id, mode: mode(cluster, shard, to) };
        draft.attempt(guard::may_fail_over(cluster, shard, to), step, purpose);
    }
}

/// An election that is lost holds the shard's writes for ten seconds, so one is held only when it will be won.
pub fn mode(cluster: &Cluster, shard: &Shard, to: &Node) -> FailoverMode {
    let recent = shard.primary.is_some_and(|primary| primary.role_for < COOL_DOWN);
    let cooling = recent && (to.has_stood || shard.nodes().filter(|node| node.has_stood).count() > 1);
    // Voters refuse a request whose epoch is behind theirs. Moves and primaries that share an epoch keep raising it.
    let mut epochs: Vec<_> = cluster.nodes.values().filter(|node| node.is_primary()).map(|node| node.epoch).collect();
    epochs.sort_unstable();
    let rising = !cluster.snapshot.moving.is_empty() || epochs.windows(2).any(|pair| pair[0] == pair[1]);
    let behind = cluster.nodes.values().any(|node| node.current_epoch > to.current_epoch);
    if cooling || rising || behind { FailoverMode::Held } else { FailoverMode::Plain }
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
    let options = crowded.flat_map(|shard| shard.replicas.iter().map(move |to| (shard, to)));
    let better = options
        .filter(|(shard, to)| {
            placement.keeps(to)
                && cluster.is_managed(to.id)
                && shard.nodes().all(|node| to.version.can_send_to(node.version))
        })
        .map(|(shard, to)| (change(shard.id, to.id), shard, to))
        .filter(|(change, ..)| *change < [0, 0])
        .min_by_key(|(change, ..)| *change);
    if let Some((_, shard, to)) = better {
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
