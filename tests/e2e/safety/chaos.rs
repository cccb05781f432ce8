//! A short stretch of `make chaos`, and each loss that it excuses, shown on servers that have no agent.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::chaos::{self, BackupCommand, Fault};
use lab::ledger::Promise;
use lab::redis::slot_of;
use lab::{Cluster, Ledger, Server, Workload, eventually};

use crate::ATTACHE;

#[tokio::test]
async fn a_planned_episode_and_a_crashing_one_lose_no_promised_write() -> Result<()> {
    let outcome = chaos::run(ATTACHE.as_ref(), Server::default(), 3069, |outcome| outcome.episodes == 2).await?;
    for fault in [Fault::Replace, Fault::KillPrimary] {
        assert!(outcome.faults.contains_key(&fault), "{outcome}");
    }
    assert_eq!(outcome.backup_commands.keys().collect::<Vec<_>>(), [&BackupCommand::Backup, &BackupCommand::Restore]);
    Ok(())
}

#[tokio::test]
async fn redis_alone_loses_a_confirmed_key_when_the_target_of_its_move_crashes() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shape = cluster.form_by_hand(2, 2).await?;
    let (slot, mut client) = (slot_of(b"key"), cluster.client());
    let from = shape.owner(slot)?;
    let to = shape.shards.iter().find(|shard| *shard != from).expect("there are two shards");
    let [source, target, heir] = [from.primary, to.primary, to.replicas[0]].map(|node| &cluster[node].redis);
    client.call::<String>(&["SET", "key", "old"]).await?;
    assert!(client.confirm(1, Duration::from_secs(9)).await);

    // The target's replica falls behind, as it always is for a moment.
    heir.pause();
    target.run(&["CLIENT", "KILL", "TYPE", "replica"]).await?;
    let (slot, port) = (slot.to_string(), target.addr().port.to_string());
    target.run(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &source.id().await?]).await?;
    source.run(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &target.id().await?]).await?;
    source.run(&["MIGRATE", &target.addr().host, &port, "key", "0", "10000"]).await?;
    assert_eq!(target.key_count().await?, 1);
    target.kill();
    heir.resume();
    heir.run(&["CLUSTER", "FAILOVER", "TAKEOVER"]).await?;

    assert_eq!((source.key_count().await?, heir.key_count().await?), (0, 0));
    cluster.finish()
}

#[tokio::test]
async fn redis_alone_splits_a_moved_key_and_undoes_its_delete_when_the_source_crashes() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shape = cluster.form_by_hand(2, 2).await?;
    let (slot, mut client) = (slot_of(b"key"), cluster.client());
    let from = shape.owner(slot)?;
    let to = shape.shards.iter().find(|shard| *shard != from).expect("there are two shards");
    let [source, target, heir] = [from.primary, to.primary, from.replicas[0]].map(|node| &cluster[node].redis);
    client.call::<usize>(&["APPEND", "key", "old"]).await?;
    assert!(client.confirm(1, Duration::from_secs(9)).await);

    let (number, port) = (slot.to_string(), target.addr().port.to_string());
    target.run(&["CLUSTER", "SETSLOT", &number, "IMPORTING", &source.id().await?]).await?;
    source.run(&["CLUSTER", "SETSLOT", &number, "MIGRATING", &target.id().await?]).await?;
    source.run(&["MIGRATE", &target.addr().host, &port, "key", "0", "10000"]).await?;
    eventually("the replica to drop the key", async || {
        ensure!(heir.key_count().await? == 0, "it has not");
        Ok(())
    })
    .await?;
    source.kill();
    heir.run(&["CLUSTER", "FAILOVER", "TAKEOVER"]).await?;

    eventually("the successor to take writes", async || heir.run(&["APPEND", "key", "new"]).await).await?;
    assert_eq!(heir.call::<String>(&["GET", "key"]).await?, "new");
    heir.run(&["UNLINK", "key"]).await?;
    assert_eq!(target.key_count_in(slot).await?, 1);
    cluster.finish()
}

#[tokio::test]
async fn redis_alone_loses_unconfirmed_writes_with_their_primary_and_later_writes_do_not_hide_that() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_by_hand(1, 1).await?;
    let (primary, heir) = (&cluster[0].redis, &cluster[1].redis);
    let ledger = cluster.traffic(0, Workload { keys_per_writer: 1, deletes: false, ..Workload::confirmed() }).await?;

    heir.run(&["CONFIG", "SET", "masterauth", "wrong"]).await?;
    primary.run(&["CLIENT", "KILL", "TYPE", "replica"]).await?;
    a_few_writes(&ledger).await?;
    primary.kill();
    heir.run(&["CLUSTER", "FAILOVER", "TAKEOVER"]).await?;
    a_few_writes(&ledger).await?;

    let (report, client) = (ledger.stop().await, &mut cluster.client());
    assert_eq!(report.lost(client, Promise::Confirmed).await?, [""; 0]);
    assert_ne!(report.lost(client, Promise::Acknowledged).await?, [""; 0]);
    cluster.finish()
}

/// Fewer than [`Ledger::progress`] waits for, since each waits in vain for a replica.
async fn a_few_writes(ledger: &Ledger) -> Result<()> {
    let goal = ledger.acknowledged() + 6;
    eventually("a few more writes", async || {
        ensure!(ledger.acknowledged() >= goal, "there are too few");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_client_goes_on_writing_to_a_deposed_primary_for_as_long_as_that_accepts() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_by_hand(1, 1).await?;
    let (old, heir, mut client) = (&cluster[0].redis, &cluster[1].redis, cluster.client());
    client.call::<String>(&["SET", "before", "1"]).await?;

    // Forgotten, the replica is not believed when it claims the slots.
    old.run(&["CLUSTER", "FORGET", &heir.id().await?]).await?;
    heir.run(&["CLUSTER", "FAILOVER", "TAKEOVER"]).await?;
    old.pause();
    cluster.publish_seeds();
    old.resume();

    client.call::<String>(&["SET", "after", "1"]).await?;
    assert_eq!(client.last_used(), Some(old.addr()));
    assert!(!cluster.client().call::<bool>(&["EXISTS", "after"]).await?);
    cluster.finish()
}
