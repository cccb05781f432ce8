//! Which hosts the cluster could not do without.

use std::collections::BTreeMap;

use super::cluster::Cluster;

/// Those that have every copy of a shard, or so many primaries that the rest could elect no replica.
pub fn fatal_hosts(cluster: &Cluster) -> Vec<String> {
    let mut hosts = BTreeMap::<&str, (usize, bool)>::new();
    for shard in cluster.serving().filter(|shard| shard.primary().is_some()) {
        let Some(host) = cluster.host(shard.id) else { continue };
        let (primaries, has_whole_shard) = hosts.entry(host).or_default();
        *primaries += 1;
        *has_whole_shard |= shard.nodes().all(|node| !shard.is_copy(node) || cluster.host(node.id) == Some(host));
    }
    let voters = cluster.serving().count();
    hosts.retain(|_, (primaries, has_whole_shard)| *has_whole_shard || 2 * *primaries >= voters);
    hosts.into_keys().map(str::to_owned).collect()
}
