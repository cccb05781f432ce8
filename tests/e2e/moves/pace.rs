//! How gently slots move, and how the operator follows and steers it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lab::{Server, Workload, eventually, throughout};

use super::{FIRST, cluster_of, few_keys, fill, migrated};

#[tokio::test]
async fn small_keys_go_many_at_a_time_and_large_ones_few() -> Result<()> {
    for (keys, size, batches) in [(6_400, 10, 7..=110), (60, 500_000, 30..=70)] {
        let mut cluster = cluster_of(Server::Redis72, "auto").await?;
        cluster.resize(1, 0).await?;
        fill(&cluster, FIRST, keys, size).await?;

        cluster.resize(2, 0).await?;

        assert_eq!(cluster[1].redis.key_count().await?, keys);
        let calls = cluster.times_called("migrate").await?;
        assert!(batches.contains(&calls), "{keys} keys of {size} bytes went in {calls} batches");
        cluster.finish()?;
    }
    Ok(())
}

#[tokio::test]
async fn a_move_does_not_wait_for_a_replica_that_has_come_to_follow_another_primary() -> Result<()> {
    let mut cluster = cluster_of(Server::Redis72, "auto").await?;
    let before = cluster.resize(1, 1).await?;
    let source = before.shards[0].primary;
    fill(&cluster, FIRST + 1, 1_000, 10).await?;
    let ledger = cluster.ledger(Workload { slot: Some(16_000), ..Workload::default() });
    cluster.set_spec_with(2, 2, "max-keys-per-second: 100").await?;
    cluster.add_nodes(2).await?;
    let moving = cluster.mid_move(&before).await?;

    let replica = moving.shards.iter().find(|shard| shard.primary != source).context("no target")?.replicas[0];
    cluster.replicate_by_hand(replica, source).await?;

    cluster.resize(2, 2).await?;
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_rate_limit_is_set_and_lifted_in_the_middle_of_a_move() -> Result<()> {
    let mut cluster = cluster_of(Server::Redis8, "auto").await?;
    cluster.resize(2, 0).await?;
    let ledger = cluster.traffic(3_000, few_keys()).await?;
    // Slows an atomic migration so much that only giving it up can end the test in time.
    cluster.configure("rdb-key-save-delay", "1000000").await?;
    cluster.set_spec(3, 0).await?;
    cluster.add_nodes(1).await?;
    eventually("a source to fork", async || {
        let forks = async |node: usize| anyhow::Ok(cluster[node].redis.info("stats").await?["total_forks"] != "0");
        ensure!(forks(0).await? || forks(1).await?, "none has");
        Ok(())
    })
    .await?;

    cluster.set_spec_with(3, 0, "max-keys-per-second: 10").await?;
    eventually("keys to go one by one", async || {
        Some(migrated(&cluster).await?).filter(|&keys| keys > 0).context("none")
    })
    .await?;
    let (start, before) = (Instant::now(), migrated(&cluster).await?);
    throughout(Duration::from_secs(4), "both jobs together keep to the limit", async || {
        let keys = migrated(&cluster).await? - before;
        ensure!(keys as f64 <= 10.0 * start.elapsed().as_secs_f64() + 5.0, "{keys} keys have moved");
        Ok(())
    })
    .await?;
    assert!(migrated(&cluster).await? > before);

    // At that rate the rest would take longer than any wait.
    cluster.configure("rdb-key-save-delay", "0").await?;
    cluster.resize(3, 0).await?;
    assert_eq!(ledger.verify().await?.errors, [].into());
    assert!(cluster.nodes().iter().all(|node| !node.agent().log().contains("key by key instead")));
    cluster.finish()
}

#[tokio::test]
async fn a_pause_under_the_lowest_limit_closes_the_open_slot_at_full_speed() -> Result<()> {
    let mut cluster = cluster_of(Server::Redis72, "auto").await?;
    cluster.resize(1, 0).await?;
    for slot in [FIRST, FIRST + 1] {
        fill(&cluster, slot, 1_000, 10).await?;
    }
    cluster.set_spec_with(2, 0, "max-keys-per-second: 1").await?;
    cluster.add_nodes(1).await?;
    cluster.shape_where("a slot to be open", |shape| !shape.with_open_slots().is_empty()).await?;

    cluster.attache(&["pause"]).await?.success()?;

    assert_eq!(cluster.shape().await?.with_open_slots(), Vec::<usize>::new());
    assert_eq!((cluster[0].redis.key_count().await?, cluster[1].redis.key_count().await?), (1_000, 1_000));
    cluster.finish()
}

#[tokio::test]
async fn progress_reaches_the_status_the_wait_and_the_metrics() -> Result<()> {
    let mut cluster = cluster_of(Server::Redis72, "auto").await?;
    cluster.resize(1, 0).await?;
    cluster.load(2_000).await?;
    cluster.set_spec_with(2, 0, "max-keys-per-second: 10").await?;
    cluster.add_nodes(1).await?;

    let progress = eventually("a rate and a time left", async || {
        let progress = cluster.status().await?["progress"].clone();
        ensure!(progress["keys_done"].as_u64() > Some(30) && progress["seconds_left"].is_u64(), "it is {progress}");
        Ok(progress)
    })
    .await?;
    let figure = |name: &str| progress[name].as_f64().unwrap_or_default();
    assert!(figure("slots_done") > 0.0 && figure("slots_total") == 8_192.0, "{progress}");
    assert!((900.0..1_100.0).contains(&figure("keys_total")), "{progress}");
    assert!((1.0..15.0).contains(&figure("keys_per_second")) && figure("seconds_left") > 50.0, "{progress}");
    for command in [&["status"][..], &["wait", "--timeout", "6s"]] {
        let text = cluster.attache(command).await?.text();
        assert!(["of 8,192 slots", "keys/s", " left"].iter().all(|part| text.contains(part)), "{text}");
    }
    for name in ["moved_keys_total", "moved_slots_total", "cluster_move_remaining_seconds"] {
        assert!(cluster[0].agent().metric(&format!("attache_{name}"), "").await? > Some(0.0), "{name}");
    }

    cluster.resize(2, 0).await?;
    let moved = async |name| cluster[0].agent().metric(name, "").await;
    assert_eq!(moved("attache_moved_slots_total").await?, Some(8_192.0));
    assert_eq!(moved("attache_moved_keys_total").await?, Some(cluster[1].redis.key_count().await? as f64));
    cluster.finish()
}
