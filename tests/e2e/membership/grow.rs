//! Adding primaries and replicas to a cluster that is in use.

use anyhow::Result;
use lab::redis::SLOTS;
use lab::{Cluster, Workload};

use crate::ATTACHE;

#[tokio::test]
async fn a_new_shard_gets_its_replica_first_and_then_a_fair_share_of_slots() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(3, 3).await?;
    let ledger = cluster.traffic(1_000, Workload::patient()).await?;

    cluster.set_spec_with(4, 4, "max-keys-per-second: 30").await?;
    cluster.add_nodes(2).await?;
    for shard in cluster.mid_move(&before).await?.shards {
        assert_eq!(shard.replicas.len(), 1);
        assert!(cluster[shard.replicas[0]].redis.is_in_sync().await?);
    }
    let after = cluster.resize(4, 4).await?;

    assert_eq!(after.slots_moved_since(&before), SLOTS / 4);
    assert_eq!(ledger.verify().await?.errors, [].into());
    cluster.finish()
}

#[tokio::test]
async fn several_primaries_join_in_one_plan_that_moves_no_slot_twice() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(3, 0).await?;
    let ledger = cluster.traffic(500, Workload::patient()).await?;

    let after = cluster.resize(6, 0).await?;

    assert!(after.slots_moved_since(&before) <= SLOTS / 2, "{} slots moved", after.slots_moved_since(&before));
    for old in 0..3 {
        assert_eq!(cluster[old].redis.times_called("restore-asking").await?, 0, "an old primary received keys");
    }
    for new in 3..6 {
        assert!(cluster[new].redis.times_called("restore-asking").await? > 0);
        assert_eq!(cluster[new].redis.times_called("migrate").await?, 0, "a new primary passed keys on");
    }
    assert_eq!(ledger.verify().await?.errors, [].into());
    cluster.finish()
}

#[tokio::test]
async fn a_leader_killed_in_the_middle_of_a_move_is_succeeded_and_the_move_is_finished() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(3, 0).await?;
    let ledger = cluster.traffic(1_000, Workload::default()).await?;
    let leader = cluster.leader().await?;
    cluster.set_spec_with(4, 0, "max-keys-per-second: 30").await?;
    cluster.add_nodes(1).await?;
    cluster.mid_move(&before).await?;

    cluster[leader].agent().kill();
    assert!(cluster.shape().await?.slots_moved_since(&before) < SLOTS / 4, "the move was over before the kill");
    let after = cluster.resize(4, 0).await?;

    assert_ne!(cluster.leader().await?, leader);
    assert_eq!(after.slots_moved_since(&before), SLOTS / 4);
    ledger.verify().await?;
    cluster.finish()
}
