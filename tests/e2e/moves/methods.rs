//! Atomic migration where the servers have it, and `MIGRATE` where they do not.

use anyhow::{Result, ensure};
use lab::ledger::Promise;
use lab::redis::SLOTS;
use lab::{Dataset, Server, eventually};

use super::{cluster_of, few_keys, migrated};

#[tokio::test]
async fn redis_8_moves_slots_atomically() -> Result<()> {
    assert_eq!(migrated_to_grow_and_shrink(Server::Redis8, "auto").await?, 0);
    Ok(())
}

#[tokio::test]
async fn valkey_9_moves_slots_atomically() -> Result<()> {
    assert_eq!(migrated_to_grow_and_shrink(Server::Valkey9, "auto").await?, 0);
    Ok(())
}

#[tokio::test]
async fn redis_8_moves_key_by_key_when_told_to() -> Result<()> {
    assert_ne!(migrated_to_grow_and_shrink(Server::Redis8, "keys").await?, 0);
    Ok(())
}

#[tokio::test]
async fn valkey_9_moves_key_by_key_when_told_to() -> Result<()> {
    assert_ne!(migrated_to_grow_and_shrink(Server::Valkey9, "keys").await?, 0);
    Ok(())
}

/// How many keys go by `MIGRATE` on the way from 1+1 to 2+2 and back.
async fn migrated_to_grow_and_shrink(server: Server, migration: &str) -> Result<u64> {
    let mut cluster = cluster_of(server, migration).await?;
    cluster.resize(1, 1).await?;
    let ledger = cluster.traffic(300, few_keys()).await?;

    cluster.resize(2, 2).await?;
    let grown = ledger.verify().await?;
    let ledger = cluster.traffic(0, few_keys()).await?.covering(Dataset::new(300));
    cluster.resize(1, 1).await?;

    assert_eq!((grown.lost(&mut cluster.client(), Promise::Acknowledged).await?, grown.errors), Default::default());
    // A client with an old slot map may reach a node that has become a spare, so here an error is no fault.
    ledger.verify().await?;
    let keys = migrated(&cluster).await?;
    cluster.finish().map(|()| keys)
}

#[tokio::test]
async fn a_mixed_pair_moves_key_by_key() -> Result<()> {
    let mut cluster = cluster_of(Server::Redis72, "auto").await?;
    cluster.resize(1, 0).await?;
    let ledger = cluster.traffic(200, few_keys()).await?;

    cluster.defaults.redis.server = Server::Redis8;
    cluster.resize(2, 0).await?;

    assert_ne!(migrated(&cluster).await?, 0);
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn insisting_on_atomic_migration_where_there_is_none_stops_with_the_reason() -> Result<()> {
    let mut cluster = cluster_of(Server::Redis72, "atomic").await?;
    let before = cluster.resize(1, 0).await?;

    cluster.set_spec(2, 0).await?;
    cluster.add_nodes(1).await?;

    let condition = cluster.condition("move-failed").await?;
    assert!(condition.message.contains("Redis 7.2") && condition.remedy.contains("--migration auto"), "{condition}");
    assert_eq!(cluster.shape().await?.slots_moved_since(&before), 0);
    cluster.finish()
}

#[tokio::test]
async fn an_atomic_migration_that_fails_gives_way_to_migrate() -> Result<()> {
    let mut cluster = cluster_of(Server::Valkey9, "auto").await?;
    cluster.defaults.redis.extra.push("user default on nopass ~* &* +@all -cluster|syncslots".into());
    cluster.resize(1, 0).await?;
    let ledger = cluster.traffic(200, few_keys()).await?;

    cluster.resize(2, 0).await?;

    assert_ne!(cluster.times_called("cluster|migrateslots").await?, 0);
    assert_ne!(migrated(&cluster).await?, 0);
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn another_leader_finishes_an_atomic_move_on_redis_8() -> Result<()> {
    succession(Server::Redis8).await
}

#[tokio::test]
async fn another_leader_finishes_an_atomic_move_on_valkey_9() -> Result<()> {
    succession(Server::Valkey9).await
}

async fn succession(server: Server) -> Result<()> {
    let mut cluster = cluster_of(server, "atomic").await?;
    let before = cluster.resize(1, 0).await?;
    let ledger = cluster.traffic(400, few_keys()).await?;
    // A second for each key: the first leader's migration would outlast the test.
    cluster.configure("rdb-key-save-delay", "1000000").await?;
    cluster.set_spec(2, 0).await?;
    cluster.add_nodes(1).await?;
    eventually("the source to fork", async || {
        ensure!(cluster[0].redis.info("stats").await?["total_forks"] != "0", "it has not");
        Ok(())
    })
    .await?;

    cluster[0].agent().kill();
    cluster.configure("rdb-key-save-delay", "0").await?;
    assert_eq!(cluster.shape().await?.slots_moved_since(&before), 0, "the move was over before the kill");
    let after = cluster.converged().await?;

    assert_eq!(after.slots_moved_since(&before), SLOTS / 2);
    assert_eq!(cluster[0].redis.info("stats").await?["total_forks"], "2");
    assert_eq!(migrated(&cluster).await?, 0);
    assert_eq!(ledger.verify().await?.errors, [].into());
    cluster.finish()
}
