//! Which replica is promoted. Every promotion chooses here, and differs only in who is eligible.

use std::cmp::Reverse;

use crate::model::Node;
use crate::plan::facts::{Cluster, Shard, freshness, likeness};

/// Of the `eligible` replicas, the one with the most data, unless a hold is to let it catch up. Then one that has room
/// for the shard, may stand, has an agent and is well; then the oldest server, since the others are to replicate it.
pub fn best<'a>(cluster: &Cluster, shard: &Shard<'a>, eligible: impl Fn(&Node) -> bool) -> Option<&'a Node> {
    let crowd = |node: &Node| {
        let host = cluster.host(node.id);
        cluster
            .serving()
            .filter(|other| other.id != shard.id && host.is_some() && cluster.host(other.id) == host)
            .count()
    };
    shard.replicas.iter().copied().filter(|node| eligible(node)).min_by_key(|node| {
        let catches_up = shard.primary().is_some() && shard.is_copy(node);
        let data = (!catches_up).then(|| Reverse(freshness::rank(cluster.snapshot, shard.id, node)));
        (
            data,
            (shard.is_too_small(node), node.candidacy.forbidden),
            !cluster.is_dependable(node.id),
            (node.health.flaw(), likeness::lack(cluster, node).is_some(), cluster.setbacks(node.id)),
            (node.version.flavor, node.version.major, node.version.minor),
            crowd(node),
            cluster.index(node.id),
            node.id,
        )
    })
}
