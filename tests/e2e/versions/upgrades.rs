//! The oldest supported server, and an upgrade from one release to the next.

use anyhow::Result;
use lab::{Cluster, Server, Workload};

use crate::ATTACHE;
use crate::scenario::life_cycle;

/// The other servers go through it in `security`, under TLS and the shipped policies.
#[tokio::test]
async fn the_life_cycle_runs_on_redis_6_2() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = Server::Redis62;
    life_cycle::run(&mut cluster).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_rolling_upgrade_from_7_2_to_8_under_load_loses_nothing() -> Result<()> {
    upgrade(3, 3).await
}

/// Redis 7.2 cannot load what Redis 8 sends, so the role must stay with 7.2 for as long as a replica runs that.
#[tokio::test]
async fn during_an_upgrade_no_old_replica_is_left_following_a_new_primary() -> Result<()> {
    upgrade(1, 2).await
}

async fn upgrade(primaries: usize, replicas: usize) -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(primaries, replicas).await?;
    let ledger = cluster.traffic(200, Workload::default()).await?;
    cluster.defaults.redis.server = Server::Redis8;

    let mut old = before.members();
    while !old.is_empty() {
        // Primaries first: of all the orders that a scheduler may choose, this one has the most handovers.
        let serving = cluster.shape().await?.primaries();
        let next = old.remove(old.iter().position(|node| serving.contains(node)).unwrap_or(0));
        cluster[next].stop().await?;
        for shard in cluster.shape().await?.shards {
            let follows_newer = !old.contains(&shard.primary) && shard.replicas.iter().any(|node| old.contains(node));
            assert!(!follows_newer, "node {} runs Redis 8, and has a replica on 7.2", shard.primary);
        }
        let new = cluster.add_replacement(next).await?;
        cluster[new].agent().ready().await?;
    }

    let after = cluster.converged().await?;
    assert_eq!(after.slot_layout(), before.slot_layout());
    for node in after.members() {
        assert!(cluster[node].redis.info("server").await?["redis_version"].starts_with("8."));
    }
    ledger.verify().await?;
    cluster.finish()
}
