//! Replicas are shared out among the shards, and kept apart from their primaries.

use std::collections::BTreeSet;

use anyhow::Result;
use lab::{Cluster, Shape, Workload};

use crate::ATTACHE;

#[tokio::test]
async fn replicas_that_crowd_one_shard_are_shared_out() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.add_servers(6).await?;
    cluster.join_by_hand(&[vec![0, 3, 4, 5], vec![1], vec![2]]).await?;
    let ledger = cluster.traffic(1_000, Workload::default()).await?;
    let before = cluster.shape().await?;

    cluster.start_agents(0..6)?;

    assert_eq!(cluster.resize(3, 3).await?.slots_moved_since(&before), 0);
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn replicas_on_the_hosts_of_their_primaries_trade_places_unaided() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.form_by_hand(3, 3).await?;
    for (node, host) in ["a", "b", "c", "a", "b", "c"].into_iter().enumerate() {
        cluster[node].host = host.into();
    }
    let ledger = cluster.traffic(1_000, Workload::default()).await?;
    cluster.set_spec(3, 3).await?;

    cluster.start_agents(0..6)?;

    let apart =
        |shard: &lab::Shard| shard.replicas.iter().all(|&node| cluster[node].host != cluster[shard.primary].host);
    let mended = |shape: &Shape| shape.check(3, 3).is_ok() && shape.shards.iter().all(apart);
    cluster.shape_where("every shard to be on two hosts", mended).await?;
    assert_eq!(cluster.converged_to(3, 3).await?.slot_layout(), before.slot_layout());
    assert_eq!(cluster.status().await?["fatal_hosts"], serde_json::json!([]));
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn copies_of_a_shard_go_on_different_hosts_and_zones() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    // Neighbours share a host, and nodes three apart a zone, so that pairing them off in either order fails.
    let places = [("a", "east"), ("a", "east"), ("b", "west"), ("c", "east"), ("b", "west"), ("d", "west")];
    let more = [("a", "east"), ("d", "west")];

    for (places, shards) in [(&places[..], 3), (&more[..], 4)] {
        let nodes = cluster.add_servers(places.len()).await?;
        for (node, (host, zone)) in nodes.clone().zip(places) {
            (cluster[node].host, cluster[node].zone) = (host.to_string(), Some(zone.to_string()));
        }
        cluster.set_spec(shards, shards).await?;
        cluster.start_agents(nodes)?;

        for shard in cluster.converged().await?.shards {
            let zones: BTreeSet<_> = shard.nodes().into_iter().map(|node| &cluster[node].zone).collect();
            assert_eq!(zones.len(), 2, "nodes {:?} share a zone", shard.nodes());
        }
    }
    cluster.finish()
}
