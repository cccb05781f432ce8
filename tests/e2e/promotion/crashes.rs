//! A primary's Redis dies while its agent lives. Most cases turn Redis's own failover off, so that only attache can
//! have brought the shard back.

use std::time::Duration;

use anyhow::Result;
use lab::{Cluster, Disk, Workload};

use crate::ATTACHE;

/// How long a scheduler leaves a crashed task down.
const RESTART_DELAY: Duration = Duration::from_secs(4);

#[tokio::test]
async fn a_killed_primary_is_succeeded_before_the_node_timeout_runs_out() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shards = cluster.resize(3, 3).await?.shards;

    for (shard, node_timeout) in shards.iter().zip([5, 15].map(Duration::from_secs)) {
        cluster.configure("cluster-node-timeout", &node_timeout.as_millis().to_string()).await?;
        let ledger = cluster.traffic(500, Workload::confirmed()).await?;
        cluster[shard.primary].redis.kill();
        cluster.successor(shard).await?;
        let report = ledger.verify_confirmed().await?;
        assert!(report.longest_outage < node_timeout, "Redis could have done this itself: {report}");
        cluster[shard.primary].redis.restart(Disk::Kept).await?;
        cluster.converged().await?;
    }
    cluster.finish()
}

#[tokio::test]
async fn the_only_primary_is_succeeded() -> Result<()> {
    survives_the_kill_of(1, (1, 1)).await
}

#[tokio::test]
async fn the_only_primary_is_succeeded_by_a_replica_that_is_slow_to_answer() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shard = cluster.resize(1, 1).await?.shards.remove(0);
    let (primary, replica) = (&cluster[shard.primary], &cluster[shard.replicas[0]]);
    primary.agent().ready().await?;

    replica.redis.pause();
    primary.redis.kill();
    // Longer than the agent waits for a peer in one look.
    tokio::time::sleep(Duration::from_secs(1)).await;
    replica.redis.resume();

    cluster.successor(&shard).await?;
    cluster.finish()
}

#[tokio::test]
async fn one_of_two_primaries_is_succeeded_without_a_quorum() -> Result<()> {
    survives_the_kill_of(1, (2, 2)).await
}

#[tokio::test]
async fn two_of_three_primaries_killed_together_are_both_succeeded() -> Result<()> {
    survives_the_kill_of(2, (3, 3)).await
}

#[tokio::test]
async fn a_primary_with_two_replicas_gets_exactly_one_successor() -> Result<()> {
    survives_the_kill_of(1, (2, 4)).await
}

async fn survives_the_kill_of(victims: usize, (primaries, replicas): (usize, usize)) -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(primaries, replicas).await?;
    cluster.disable_redis_failover().await?;
    let ledger = cluster.traffic(500, Workload::confirmed()).await?;
    let shards = &before.shards[..victims];

    shards.iter().for_each(|shard| cluster[shard.primary].redis.kill());
    for shard in shards {
        cluster.successor(shard).await?;
    }
    ledger.progress().await?;

    for shard in shards {
        cluster[shard.primary].redis.restart(Disk::Kept).await?;
    }
    assert_eq!(cluster.converged().await?.slot_layout(), before.slot_layout());
    ledger.verify_confirmed().await?;
    cluster.finish()
}

#[tokio::test]
async fn the_same_shard_is_brought_back_three_times_in_a_row() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(3, 3).await?;
    cluster.disable_redis_failover().await?;
    let ledger = cluster.traffic(500, Workload::confirmed()).await?;

    for _ in 0..3 {
        let shard = cluster.converged().await?.owner(0)?.clone();
        cluster[shard.primary].redis.kill();
        cluster.successor(&shard).await?;
        ledger.progress().await?;
        cluster[shard.primary].redis.restart(Disk::Kept).await?;
    }

    cluster.converged().await?;
    ledger.verify_confirmed().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_killed_primary_is_succeeded_while_consul_is_down() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shard = cluster.resize(3, 3).await?.shards.remove(0);
    cluster.disable_redis_failover().await?;
    let ledger = cluster.traffic(500, Workload::confirmed()).await?;

    cluster.consul.kill();
    cluster[shard.primary].redis.kill();

    cluster.successor(&shard).await?;
    ledger.verify_confirmed().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_primary_that_is_restarted_empty_does_not_wipe_its_replica() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shards = cluster.resize(3, 3).await?.shards;
    let ledger = cluster.traffic(500, Workload::confirmed()).await?;

    // Neither has its keys. One still has its node ID and its claim to the slots; the other is new at an old address.
    for (shard, disk) in shards.iter().zip([Disk::Kept, Disk::Wiped]) {
        cluster[shard.primary].redis.kill();
        tokio::time::sleep(RESTART_DELAY).await;
        cluster[shard.primary].redis.restart(disk).await?;
        assert_eq!(cluster.converged().await?.shard_of(shard.primary)?.primary, shard.replicas[0]);
    }

    ledger.verify_confirmed().await?;
    cluster.finish()
}
