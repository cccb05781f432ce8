//! A node and its agent vanish together, as when their host is lost, and another takes the gap.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Cluster, Disk, Workload, throughout};

use crate::ATTACHE;

/// For this long after `CLUSTER FORGET`, Redis itself keeps a node out.
const BAN: Duration = Duration::from_secs(60);

#[tokio::test]
async fn a_newcomer_takes_the_place_of_a_vanished_replica() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shard = cluster.resize(3, 3).await?.shards.remove(1);
    let ledger = cluster.traffic(500, Workload::patient()).await?;

    cluster[shard.replicas[0]].kill();
    let new = cluster.add_replacement(shard.replicas[0]).await?;

    assert_eq!(cluster.converged().await?.shard_of(new)?.nodes(), [shard.primary, new]);
    assert_eq!(ledger.verify().await?.errors, [].into());
    cluster.finish()
}

#[tokio::test]
async fn a_vanished_primary_stays_forgotten_and_does_no_harm_when_it_returns_after_the_ban() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.persistent = true;
    let shard = cluster.resize(3, 3).await?.shards.remove(1);
    let ledger = cluster.traffic(500, Workload::confirmed()).await?;
    let (old, old_id) = (shard.primary, cluster[shard.primary].redis.id().await?);

    cluster[old].kill();
    cluster.end_session(old).await?;
    let new = cluster.add_replacement(old).await?;
    let healed = cluster.converged().await?;
    assert_eq!(healed.shard_of(new)?.nodes(), [shard.replicas[0], new]);
    throughout(BAN + Duration::from_secs(2), "the dead node stays forgotten", async || {
        let shape = cluster.shape().await?;
        ensure!(shape.members().iter().all(|&node| shape.view(node).is_ok_and(|view| view.row(&old_id).is_none())));
        tokio::time::sleep(Duration::from_secs(1)).await;
        Ok(())
    })
    .await?;

    cluster[old].redis.restart(Disk::Kept).await?;
    cluster.start_agent(old)?;
    cluster[old].agent().ready().await?;
    assert_eq!(cluster.converged().await?.slot_layout(), healed.slot_layout());
    ledger.verify_confirmed().await?;
    cluster.finish()
}

#[tokio::test]
async fn an_old_primary_that_returns_just_after_being_replaced_does_no_harm() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.persistent = true;
    let before = cluster.resize(3, 3).await?;
    let ledger = cluster.traffic(500, Workload::confirmed()).await?;
    let old = before.shards[2].primary;
    cluster[old].kill();
    let new = cluster.add_replacement(old).await?;
    cluster[new].agent().ready().await?;

    cluster[old].redis.restart(Disk::Kept).await?;
    cluster.start_agent(old)?;

    let after = cluster.converged().await?;
    assert_eq!(after.slot_layout(), before.slot_layout());
    assert_eq!(after.outsiders.len(), 1, "there is one node too many:\n{after}");
    assert_eq!(cluster[after.outsiders[0]].redis.key_count().await?, 0);
    ledger.verify_confirmed().await?;
    cluster.finish()
}

#[tokio::test]
async fn two_primaries_replaced_a_few_seconds_apart_leave_the_cluster_whole() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(3, 3).await?;
    let ledger = cluster.traffic(500, Workload::confirmed()).await?;

    // The second goes as soon as there is a quorum again, before the first is forgotten or its replacement in sync.
    for shard in &before.shards[..2] {
        cluster[shard.primary].kill();
        cluster.add_replacement(shard.primary).await?;
        cluster.successor(shard).await?;
    }
    cluster.end_sessions(before.primaries().into_iter().take(2)).await?;

    assert_eq!(cluster.converged().await?.slot_layout(), before.slot_layout());
    ledger.verify_confirmed().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_spare_steps_in_for_a_member_that_is_gone_for_good() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shard = cluster.resize(3, 3).await?.shards.remove(1);
    let spare = cluster.add_node(|_| ()).await?;
    cluster[spare].agent().ready().await?;
    assert_eq!(cluster.converged().await?.outsiders, [spare]);
    let ledger = cluster.traffic(500, Workload::confirmed()).await?;

    cluster[shard.primary].kill();

    assert_eq!(cluster.converged().await?.shard_of(spare)?.nodes(), [shard.replicas[0], spare]);
    ledger.verify_confirmed().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_live_node_whose_agent_has_vanished_is_never_removed() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(2, 2).await?;
    let ledger = cluster.traffic(500, Workload::default()).await?;
    cluster.add_node(|_| ()).await?;

    cluster[before.shards[0].primary].agent().kill();
    cluster[before.shards[1].replicas[0]].agent().kill();
    cluster.end_sessions([before.shards[0].primary, before.shards[1].replicas[0]]).await?;
    cluster.condition("no-agent").await?;

    throughout(Duration::from_secs(6), "the shards stay as they are, well past the grace period", async || {
        let shape = cluster.shape().await?;
        ensure!(shape.shards == before.shards, "they are now:\n{shape}");
        Ok(())
    })
    .await?;
    ledger.verify().await?;
    cluster.finish()
}
