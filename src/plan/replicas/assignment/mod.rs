//! Chooses which node goes to which shard.
//!
//! A replica changes shard in two stages: it is released, which resets it, and is then assigned like any empty node.
//! Pointed straight at a new primary it would keep its old shard's data and offset, and could win an election with them.

mod balance;
mod changes;
mod hold;

pub use self::changes::ReplicaAssignment;
use crate::model::NodeId;
use crate::plan::facts::location::Locations;
use crate::plan::facts::{Cluster, Placement, Shard};

pub fn choose(cluster: &Cluster, placement: &Placement, is_reserved: impl Fn(NodeId) -> bool) -> ReplicaAssignment {
    let locations = Locations::new(cluster);
    let is_vacant = |shard: &&Shard| {
        let followed = !shard.replicas.is_empty()
            || cluster.missing_replicas(shard.id).any(|replica| replica.absent.why.is_alive());
        !shard.serving && !followed && shard.primary().is_some_and(|primary| primary.is_empty())
    };
    let empty =
        cluster.shards.values().filter(is_vacant).map(|shard| shard.id).chain(cluster.newcomers.keys().copied());
    let mut idle: Vec<_> = empty.filter(|id| cluster.is_dependable(*id) && !is_reserved(*id)).collect();
    idle.sort_by_cached_key(|id| (!placement.kept.contains(id), cluster.index(*id).unwrap_or(u32::MAX), *id));
    let idle: Vec<_> = idle.into_iter().map(|id| locations.of(id)).collect();
    match placement.target() {
        Some((spec, survivors)) => balance::plan(cluster, placement, &locations, spec, survivors, idle),
        None => hold::plan(cluster, placement, &locations, idle),
    }
}
