//! A primary dies with the leader, or with another shard: its replica gets no more than is safe, for a true reason.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::redis::{SLOTS, tag_of};
use lab::{Cluster, Disk, eventually, throughout};

use crate::ATTACHE;
use crate::scenario::changes::Changes;
use crate::scenario::keys::replicated;
use crate::scenario::waits::{A_WHILE, meanwhile, soon};

#[tokio::test]
async fn a_replica_that_was_frozen_is_not_promoted_by_a_leader_that_never_saw_its_primary() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.persistent = true;
    cluster.form_led_by(0, 3, 1).await?;
    cluster.disable_redis_failover().await?;
    let changes = Changes::so_far(&cluster, [3]).await?;

    cluster[3].redis.pause();
    // More than the sockets hold, so that what follows never leaves the primary.
    let (filler, megabyte) = (tag_of(0), "x".repeat(1 << 20));
    for _ in 0..24 {
        cluster[0].redis.run(&["SET", &filler, &megabyte]).await?;
    }
    let dataset = cluster.load(300).await?;
    let keys = cluster[0].redis.key_count().await?;
    throughout(Duration::from_secs(10), "the primary keeps its replica", async || {
        ensure!(cluster[0].redis.info("replication").await?["connected_slaves"] == "1", "it has none");
        Ok(())
    })
    .await?;
    cluster[0].kill();
    cluster[3].redis.resume();

    changes.none_until(&cluster, soon("primary-down", cluster.condition("primary-down"))).await?;
    changes.none_for(&cluster, A_WHILE).await?;
    assert!(cluster[3].redis.key_count().await? < keys, "the replica has missed nothing");
    cluster[0].redis.restart(Disk::Kept).await?;
    cluster.start_agent(0)?;

    assert_eq!(cluster.converged().await?.owner(0)?.primary, 0);
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}

#[tokio::test]
async fn one_of_two_primaries_that_dies_with_the_leader_is_a_steady_lack_of_quorum() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.node_timeout = Duration::from_secs(15);
    cluster.form_led_by(0, 2, 2).await?;
    cluster.load(200).await?;
    replicated(&cluster, 0, 2).await?;

    // A node may send its first unanswered ping seconds after the death, and the next leader has seen neither.
    cluster[3].redis.pause();
    cluster[0].agent().pause();
    cluster[0].redis.kill();
    eventually("the link to have been down for a while", async || {
        let replication = cluster[2].redis.info("replication").await?;
        let down: u64 = replication.get("master_link_down_since_seconds").context("it is up")?.parse()?;
        ensure!(down >= 4, "it has for {down} s");
        Ok(())
    })
    .await?;
    cluster[3].redis.resume();
    cluster[0].agent().kill();

    let blames_no_link = || {
        let logs: String = cluster.nodes().iter().map(|node| node.agent().log()).collect();
        let blame = logs.lines().find(|line| line.contains("had lost its link"));
        blame.map_or(Ok(()), |line| Err(anyhow::anyhow!("an agent said: {line}")))
    };
    let raised = soon("no-quorum", cluster.condition("no-quorum"));
    let first = meanwhile(raised, "the replica is not blamed", async || blames_no_link()).await?;
    throughout(Duration::from_secs(8), "the condition stays", async || {
        let status = cluster.status().await?;
        ensure!(status.condition("no-quorum").is_some_and(|now| now.message == first.message), "it is {status}");
        ensure!(!status.to_string().contains("had lost its link"), "it is {status}");
        blames_no_link()
    })
    .await?;
    cluster.finish()
}

#[tokio::test]
async fn a_replica_that_missed_a_move_to_a_shard_that_is_down_too_is_promoted_with_its_own_slots_only() -> Result<()> {
    const MOVED: usize = 100;
    let mut cluster = Cluster::new(ATTACHE).await?;
    // The new owner keeps an append-only file. Were it to start from a dump, the old copies might be the last ones.
    for persistent in [false, true, false] {
        cluster.defaults.redis.persistent = persistent;
        cluster.add_servers(1).await?;
    }
    let border = SLOTS / 2 + MOVED;
    cluster
        .join_by_hand_with(&[vec![0, 2], vec![1]], |shard| if shard == 0 { 0..border } else { border..SLOTS })
        .await?;
    let file = cluster[2].redis.folder().join("nodes.conf");
    let outdated = eventually("the replica to have saved every slot's owner", async || {
        let text = fs::read_to_string(&file)?;
        ensure!(text.contains(&format!(" {border}-")) && text.contains("myself,slave"), "it has not");
        Ok(text)
    })
    .await?;
    let dataset = cluster.load(2_000).await?;
    replicated(&cluster, 0, 2).await?;
    cluster[2].redis.run(&["SAVE"]).await?;
    let dump = cluster[2].redis.folder().join("dump.rdb");
    let old_dump = fs::read(&dump)?;
    cluster.set_spec(2, 1).await?;
    cluster.start_agents_led_by(2).await?;
    let own = cluster.converged().await?.shard_of(0)?.slots.clone();
    cluster.disable_redis_failover().await?;
    replicated(&cluster, 0, 2).await?;
    let own_keys = cluster[0].redis.key_count().await?;

    for node in [1, 0] {
        cluster[node].redis.run(&["SAVE"]).await?;
    }
    cluster[2].redis.kill();
    for node in [0, 1] {
        cluster[node].kill();
        cluster.end_session(node).await?;
    }
    // As if it had been cut off from the bus during the move. No node is left to tell it.
    fs::write(&file, outdated)?;
    fs::write(&dump, old_dump)?;
    cluster[2].redis.restart(Disk::Kept).await?;
    let id = cluster[2].redis.id().await?;
    eventually("the leader to see the replica alone", async || {
        let status = cluster.status().await?;
        let is_down = ["primary-down", "no-quorum"].iter().any(|reason| status.condition(reason).is_some());
        ensure!(is_down && status["nodes"].to_string().contains(&id), "the status is {status}");
        Ok(())
    })
    .await?;

    soon("attache failover", cluster.fail_over_to(2)).await?.success()?;

    let claimed = cluster.shape().await?.shard_of(2)?.slots.clone();
    ensure!(claimed == own, "it claims {} slots, and its shard has {}", claimed.len(), own.len());
    // While their owner is down, its copies of the moved keys may be the only ones.
    assert!(cluster[2].redis.key_count().await? > own_keys);
    cluster[1].redis.restart(Disk::Kept).await?;
    cluster.start_agent(1)?;
    soon("every key to be served", dataset.verify(&mut cluster.client())).await?;
    eventually("its old copies to be deleted", async || {
        let (keys, marks) =
            (cluster[2].redis.key_count().await?, cluster[2].redis.view().await?.myself().open_slots.len());
        ensure!(
            (keys, marks) == (own_keys, 0),
            "it has {keys} keys, of which {own_keys} are its own, and {marks} marks"
        );
        Ok(())
    })
    .await?;
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}
