//! Chooses which node goes to which shard.
//!
//! A replica changes shard in two stages: it is released, which resets it, and is then seated like any empty node.
//! Pointed straight at a new primary it would keep its old shard's data and offset, and could win an election with them.

mod balance;
mod spot;

pub use spot::{Spot, Spots, pick_primaries};

use super::cluster::{Cluster, Shard};
use super::draft::Draft;
use super::placement::{self, Placement};
use crate::model::{NodeId, Purpose};

/// The changes of role that are wanted now. Guards decide when each happens.
#[derive(Default)]
pub struct Seating {
    /// Empty nodes that are to be the primaries of new shards.
    pub new_primaries: Vec<NodeId>,
    pub attach: Vec<Seat>,
    /// Kept replicas that are needed elsewhere.
    pub release: Vec<(NodeId, Purpose)>,
    /// Shards that still need the surplus replicas that they have.
    pub borrowing: Vec<NodeId>,
    /// Leaving primaries with nobody to hand their role to.
    pub evacuees: Vec<NodeId>,
    /// Empty nodes for which there is no use.
    pub unused: Vec<NodeId>,
}

/// An empty node, and the primary that it is to follow.
pub struct Seat {
    pub node: NodeId,
    pub primary: NodeId,
    pub purpose: Purpose,
}

pub fn plan(cluster: &Cluster, placement: &Placement, draft: &Draft) -> Seating {
    let spots = Spots::new(cluster);
    let is_vacant = |shard: &&Shard| {
        let followed = !shard.replicas.is_empty()
            || cluster.missing_replicas(shard.id).any(|replica| replica.absent.why.is_alive());
        !shard.serving && !followed && shard.primary.is_some_and(|primary| primary.is_empty())
    };
    let empty =
        cluster.shards.values().filter(is_vacant).map(|shard| shard.id).chain(cluster.newcomers.keys().copied());
    let mut idle: Vec<_> = empty.filter(|id| cluster.is_dependable(*id) && !draft.reserved.contains(id)).collect();
    idle.sort_by_cached_key(|id| (!placement.kept.contains(id), cluster.index(*id).unwrap_or(u32::MAX), *id));
    let idle: Vec<_> = idle.into_iter().map(|id| spots.of(id)).collect();
    match placement.target() {
        Some((spec, survivors)) => balance::plan(cluster, placement, &spots, spec, survivors, idle),
        None => hold(cluster, placement, &spots, idle),
    }
}

/// While the shape is held nobody loses a seat. Empty nodes go where a copy is lacking, first to leaving primaries.
fn hold(cluster: &Cluster, placement: &Placement, spots: &Spots, mut idle: Vec<Spot>) -> Seating {
    let mut seating = Seating::default();
    let mut shards = Vec::new();
    for shard in cluster.serving().filter(|shard| shard.primary.is_some()) {
        let mut present: Vec<_> =
            shard.nodes().filter(|node| !cluster.is_leaving(node.id)).map(|node| spots.of(node.id)).collect();
        if placement::is_stranded(cluster, shard) {
            match spot::take_best(&mut idle, |spot| spot.cost(spots.of(shard.id), &present)) {
                Some(spot) => {
                    seating.attach.push(Seat { node: spot.id, primary: shard.id, purpose: Purpose::Handover });
                    present.push(spot);
                }
                None => seating.evacuees.push(shard.id),
            }
        }
        let loading = cluster.missing_replicas(shard.id).filter(|replica| replica.absent.why.is_alive()).count();
        shards.push((shard.id, present, loading));
    }
    if let Some(spec) = placement.spec {
        // A named spare steps in only once it is kept, which is when the missing node's grace has run out.
        let (mut free, named): (Vec<_>, Vec<_>) =
            idle.into_iter().partition(|spot| placement.kept.contains(&spot.id) || !cluster.is_spare(spot.id));
        let mut replicas: usize =
            shards.iter().map(|(_, present, loading)| (present.len() + loading).saturating_sub(1)).sum();
        while let Some((primary, present, _)) = shards
            .iter_mut()
            .filter(|(_, present, loading)| {
                present.len() + loading < if replicas < spec.replicas { spec.most_copies() } else { spec.copies() }
            })
            .min_by_key(|(_, present, loading)| present.len() + loading)
            && let Some(spot) = spot::take_best(&mut free, |spot| spot.cost(spots.of(*primary), present.iter()))
        {
            seating.attach.push(Seat { node: spot.id, primary: *primary, purpose: Purpose::Replicas });
            present.push(spot);
            replicas += 1;
        }
        idle = [free, named].concat();
    }
    seating.unused = idle.into_iter().map(|spot| spot.id).collect();
    seating
}
