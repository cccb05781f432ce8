//! Moves between nodes that are far from the leader, where batches follow each other without waiting for an answer.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::redis::SLOTS;
use lab::{Cluster, Dataset, Server, Workload, eventually};

use super::{cluster_of, fill, keys_in, tag};

const SOURCE: usize = 0;
const TARGET: usize = 1;
/// The slots that hold keys. They are the first to move.
const FILLED: u16 = 600;

/// Two primaries with no agents yet, of which the target has one slot, and a key or two in many slots of the source.
async fn far_apart(server: Server) -> Result<Cluster> {
    let mut cluster = cluster_of(server, "keys").await?;
    cluster.defaults.redis.delay = Duration::from_millis(5);
    cluster.add_servers(2).await?;
    let slots_of = |shard| if shard == SOURCE { 0..SLOTS - 1 } else { SLOTS - 1..SLOTS };
    cluster.join_by_hand_with(&[vec![SOURCE], vec![TARGET]], slots_of).await?;
    cluster.disable_redis_failover().await?;
    fill(&cluster, FILLED, 1, 8).await?;
    let mut writes = redis::pipe();
    (0..FILLED).for_each(|slot| _ = writes.set(tag(slot), slot));
    writes.exec_async(&mut cluster[SOURCE].redis.connect().await?).await?;
    Ok(cluster)
}

/// Starts the move, and returns once batches go on a line of their own.
async fn start(cluster: &mut Cluster) -> Result<()> {
    cluster.start_agents_led_by(TARGET).await?;
    cluster.set_spec(2, 0).await?;
    eventually("a second connection to send keys", async || {
        let clients: String = cluster[SOURCE].redis.call(&["CLIENT", "LIST"]).await?;
        let senders = clients.lines().filter(|line| line.contains(":move:") && line.contains("cmd=exec"));
        (senders.count() > 1).then_some(()).context("there is none")
    })
    .await
}

#[tokio::test]
async fn keys_that_are_deleted_under_pipelined_batches_stay_deleted_on_every_server() -> Result<()> {
    futures::future::try_join_all(Server::ALL.map(deletes_in_a_move)).await.map(drop)
}

async fn deletes_in_a_move(server: Server) -> Result<()> {
    let mut cluster = far_apart(server).await?;
    start(&mut cluster).await?;

    // Each of these that has been listed already makes the source hold writes, and drop the batches behind it.
    let deleted = || (0..FILLED).rev().step_by(40);
    let deletes: Vec<_> = deleted().map(|slot| (tag(slot), redis::Cmd::unlink(tag(slot)))).collect();
    cluster.client().pipeline(&deletes).await?;
    cluster.converged().await?;

    let counts: Vec<usize> =
        futures::future::try_join_all(deleted().map(|slot| keys_in(&cluster, TARGET, slot))).await?;
    assert!(counts.iter().all(|count| *count == 0), "{server}: {counts:?}");
    assert_eq!(cluster[TARGET].redis.key_count().await?, usize::from(FILLED) + 1 - deletes.len(), "{server}");
    assert!(cluster[SOURCE].redis.times_called("hello").await? > 1, "{server} closed no line");
    assert!(cluster.history().await?.iter().all(|event| event.outcome != "failed"), "{server}");
    cluster.finish()
}

#[tokio::test]
async fn a_source_runs_no_batch_behind_one_that_timed_out_though_the_leader_is_frozen() -> Result<()> {
    let mut cluster = far_apart(Server::Redis72).await?;
    start(&mut cluster).await?;

    let source = &cluster[SOURCE].redis;
    let timeouts = async || anyhow::Ok(source.info("errorstats").await?.remove("errorstat_IOERR").unwrap_or_default());
    eventually("the leader to be frozen with a batch in flight", async || {
        cluster[TARGET].redis.pause();
        tokio::time::sleep(Duration::from_millis(100)).await;
        cluster[TARGET].agent().pause();
        let timed_out =
            eventually("MIGRATE to time out", async || (!timeouts().await?.is_empty()).then_some(()).context("no"));
        if tokio::time::timeout(Duration::from_secs(4), timed_out).await.is_err() {
            cluster[TARGET].redis.resume();
            cluster[TARGET].agent().resume();
            anyhow::bail!("it was between two batches");
        }
        Ok(())
    })
    .await?;
    // This returns when the hold has run out. A batch that had waited for that would have gone first.
    source.run(&["SET", &tag(SLOTS as u16 - 2), "1"]).await?;
    assert_eq!(timeouts().await?, "count=1");

    cluster[TARGET].redis.resume();
    cluster[TARGET].agent().resume();
    cluster.converged().await?;
    assert_eq!(cluster[TARGET].redis.key_count().await?, usize::from(FILLED) + 1);
    cluster.finish()
}

#[tokio::test]
async fn a_source_that_is_stopped_under_pipelined_batches_hands_over_and_loses_nothing() -> Result<()> {
    let mut cluster = cluster_of(Server::Redis72, "keys").await?;
    cluster.defaults.redis.delay = Duration::from_millis(2);
    cluster.form_led_by(3, 2, 2).await?;
    let dataset = Dataset::new(3_000);
    dataset.load(&mut cluster.client()).await?;
    let ledger = cluster.ledger(Workload { keys_per_writer: 100, ..Workload::patient() }).covering(dataset);
    let lines = cluster.times_called("hello").await?;

    cluster.set_spec(1, 1).await?;
    let source = eventually("a line to be opened", async || {
        ensure!(cluster.times_called("hello").await? > lines, "none is");
        Ok(usize::from(cluster[1].redis.times_called("migrate").await? > 0))
    })
    .await?;
    cluster[source].stop().await?;

    assert_eq!(cluster.failovers().await?.first().map(|event| event.outcome.as_str()), Some("done"));
    cluster.converged().await?;
    ledger.verify().await?;
    cluster.finish()
}
