//! Which replica is promoted. Every promotion chooses here, and differs only in who is eligible.

use std::cmp::Reverse;

use crate::model::Node;
use crate::plan::facts::{Cluster, Shard, freshness, likeness};

/// Of the `eligible` replicas, the first by these, in order:
///
/// 1. The most data. Those in sync with a live primary tie, since they catch up while its writes are held.
/// 2. Enough `maxmemory`, and no `cluster-replica-no-failover`.
/// 3. An agent that stays.
/// 4. No ailment, no missing user or module, and the fewest steps that have failed on it of late.
/// 5. The oldest server, since the others must replicate it.
/// 6. The fewest other primaries on its host, and then the lowest index.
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

/// The replica that is left for a primary that does not answer, whether or not it may be elected.
pub fn with_most_data<'a>(cluster: &Cluster, shard: &Shard<'a>) -> Option<&'a Node> {
    best(cluster, shard, |node| freshness::has_data(cluster.snapshot, node)).filter(|_| shard.primary().is_none())
}
