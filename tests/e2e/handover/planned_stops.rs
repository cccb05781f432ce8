//! Planned stops: an agent that is told to stop hands its node's work over first.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use lab::{Cluster, Disk, Shard, Signal, Workload, eventually};

use crate::ATTACHE;

#[tokio::test]
async fn a_primary_hands_over_before_its_agent_exits() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shape = cluster.resize(3, 3).await?;
    let leader = cluster.leader().await?;
    let shard = shape.shards.iter().find(|shard| shard.primary != leader).context("no other primary")?;

    assert_hands_over(&mut cluster, shard).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_primary_hands_over_when_its_agent_is_the_leader() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let mut shape = cluster.resize(3, 3).await?;
    let leader = cluster.leader().await?;
    if !shape.primaries().contains(&leader) {
        cluster.fail_over_by_hand(leader).await?;
        shape = cluster.converged().await?;
    }

    assert_hands_over(&mut cluster, shape.shard_of(leader)?).await?;
    assert_ne!(cluster.leader().await?, leader);
    cluster.finish()
}

#[tokio::test]
async fn a_primary_hands_over_while_consul_is_down() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shape = cluster.resize(3, 3).await?;
    cluster.consul.kill();

    assert_hands_over(&mut cluster, &shape.shards[1]).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_primary_hands_over_though_it_is_the_first_back_in_a_roster_that_consul_lost() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shard = cluster.resize(3, 3).await?.shards.remove(1);
    (0..6).filter(|node| *node != shard.primary).for_each(|node| cluster[node].agent().pause());
    cluster.consul.restart(Disk::Wiped).await?;
    eventually("the one agent to lead", async || {
        ensure!(cluster.consul.get(&cluster.key("attache/leader")).await?.is_some());
        Ok(())
    })
    .await?;

    assert_hands_over(&mut cluster, &shard).await?;
    cluster.finish()
}

/// Stops a shard's primary under load. Its role must have passed on by the time that its agent exits.
async fn assert_hands_over(cluster: &mut Cluster, shard: &Shard) -> Result<()> {
    cluster.disable_redis_failover().await?;
    let ledger = cluster.traffic(500, Workload::default()).await?;

    assert!(cluster[shard.primary].agent().stop().await?.success());

    let shape = cluster.shape().await?;
    assert_eq!(shape.shard_of(shard.replicas[0])?.primary, shard.replicas[0]);
    assert!(!shape.primaries().contains(&shard.primary));
    ledger.progress().await?;
    cluster[shard.primary].redis.stop().await?;
    ledger.verify().await.map(drop)
}

#[tokio::test]
async fn a_primary_without_a_replica_has_its_slots_moved_away() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.flags.set("--stop-timeout", "80s");
    cluster.resize(3, 0).await?;
    let ledger = cluster.traffic(500, Workload::default()).await?;

    cluster[1].stop().await?;

    let owned: usize = cluster.shape().await?.shards.iter().map(|shard| shard.slots.len()).sum();
    assert_eq!(owned, lab::redis::SLOTS);
    cluster.add_replacement(1).await?;
    cluster.converged().await?;
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn replacing_every_node_in_turn_gated_only_by_ready_loses_nothing() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(3, 3).await?;
    let ledger = cluster.traffic(500, Workload::default()).await?;

    for old in 0..6 {
        cluster[old].stop().await?;
        let new = cluster.add_replacement(old).await?;
        cluster[new].agent().ready().await?;
    }

    let after = cluster.converged().await?;
    assert_eq!(after.members(), Vec::from_iter(6..12));
    assert_eq!(after.slot_layout(), before.slot_layout());
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn agents_that_are_all_stopped_together_exit_without_draining() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    // Far longer than the test waits, so no agent gets out by running into it.
    cluster.defaults.flags.set("--stop-timeout", "1h");
    let before = cluster.resize(3, 2).await?;
    let ledger = cluster.traffic(500, Workload::default()).await?;

    let exits = try_join_all(cluster.nodes().iter().map(|node| node.agent().stop())).await?;

    assert!(exits.iter().all(std::process::ExitStatus::success), "{exits:?}");
    let after = cluster.shape().await?;
    assert_eq!(after.slot_layout(), before.slot_layout());
    assert!(after.with_open_slots().is_empty(), "{after}");
    // The signals cannot arrive in the very same instant, so a shard may hand over once. It never hands back.
    for primary in before.primaries() {
        assert_eq!(cluster[primary].redis.times_called("cluster|failover").await?, 0);
    }
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_primary_whose_redis_is_stopped_at_the_same_moment_is_still_succeeded() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shard = cluster.resize(3, 3).await?.shards.remove(0);
    cluster.disable_redis_failover().await?;
    let ledger = cluster.traffic(500, Workload::confirmed()).await?;

    cluster[shard.primary].redis.signal(Signal::SIGTERM);
    assert!(cluster[shard.primary].agent().stop().await?.success());

    cluster.successor(&shard).await?;
    ledger.verify_confirmed().await?;
    cluster.finish()
}
