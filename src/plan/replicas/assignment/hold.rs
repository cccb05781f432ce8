//! Assigns empty nodes while the cluster's shape is held.

use super::changes::{Attachment, ReplicaAssignment};
use crate::model::Purpose;
use crate::plan::facts::location::{self, Location, Locations};
use crate::plan::facts::{Cluster, Placement, is_stranded};

/// No replica changes shard. Empty nodes go where a copy is lacking, first to primaries that leave for good.
pub fn plan(
    cluster: &Cluster,
    placement: &Placement,
    locations: &Locations,
    mut idle: Vec<Location>,
) -> ReplicaAssignment {
    let mut assignment = ReplicaAssignment::default();
    let mut shards = Vec::new();
    for shard in cluster.serving().filter(|shard| shard.primary().is_some()) {
        let mut present: Vec<_> =
            shard.nodes().filter(|node| !cluster.is_leaving(node.id)).map(|node| locations.of(node.id)).collect();
        if is_stranded(cluster, shard) && !cluster.returns(shard.id) {
            // What keeps one replica from syncing is likely to keep the next from it too.
            let is_futile = cluster.serving().count() > 1
                && (shard.replicas.iter().any(|node| node.health.cannot_sync())
                    || !idle.iter().any(|one| one.can_follow(locations.of(shard.id))));
            let cost = |location: &Location| location.cost(locations.of(shard.id), &present);
            match (!is_futile).then(|| location::take_best(&mut idle, cost)).flatten() {
                Some(location) => {
                    assignment.attach.push(Attachment {
                        node: location.id,
                        primary: shard.id,
                        purpose: Purpose::Handover,
                    });
                    present.push(location);
                }
                None => assignment.evacuees.push(shard.id),
            }
        }
        let loading = cluster.missing_replicas(shard.id).filter(|replica| replica.absent.why.is_alive()).count();
        shards.push((shard.id, present, loading));
    }
    if let Some(spec) = placement.spec {
        // A named spare steps in only once it is kept, which is when the missing node's grace has run out.
        let (mut free, named): (Vec<_>, Vec<_>) = idle
            .into_iter()
            .partition(|location| placement.kept.contains(&location.id) || !cluster.is_spare(location.id));
        let mut replicas: usize =
            shards.iter().map(|(_, present, loading)| (present.len() + loading).saturating_sub(1)).sum();
        while let Some((primary, present, _)) = shards
            .iter_mut()
            .filter(|(_, present, loading)| {
                present.len() + loading < if replicas < spec.replicas { spec.most_copies() } else { spec.copies() }
            })
            .min_by_key(|(_, present, loading)| present.len() + loading)
            && let Some(location) =
                location::take_best(&mut free, |location| location.cost(locations.of(*primary), present.iter()))
        {
            assignment.attach.push(Attachment { node: location.id, primary: *primary, purpose: Purpose::Replicas });
            present.push(location);
            replicas += 1;
        }
        idle = [free, named].concat();
    }
    assignment.unused = idle.into_iter().map(|location| location.id).collect();
    assignment
}
