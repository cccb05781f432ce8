//! A short stretch of `make chaos`, and the one loss that it excuses, shown on servers that have no agent.

use anyhow::Result;
use lab::chaos::{self, Fault};
use lab::redis::slot_of;
use lab::{Cluster, Server};

use crate::ATTACHE;

#[tokio::test]
async fn a_planned_episode_and_a_crashing_one_lose_no_promised_write() -> Result<()> {
    let outcome = chaos::run(ATTACHE.as_ref(), Server::default(), 3069, |outcome| outcome.episodes == 2).await?;
    for fault in [Fault::Replace, Fault::KillPrimary] {
        assert!(outcome.faults.contains_key(&fault), "{outcome}");
    }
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
    assert!(client.confirm(1, std::time::Duration::from_secs(9)).await);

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
