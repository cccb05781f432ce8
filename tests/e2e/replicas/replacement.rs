//! A node and its agent vanish together, as when their host is lost, and another takes the gap.

use anyhow::Result;
use lab::{Cluster, Disk, Workload};

use crate::ATTACHE;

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
