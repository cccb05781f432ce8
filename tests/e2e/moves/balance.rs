//! Skewed data: what `doctor` and `plan` say of it, and `balance: memory`.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use lab::redis::tag_of;
use lab::{Cluster, Server, Workload, eventually};

use crate::ATTACHE;
use crate::cli::json;

const MIB: usize = 1 << 20;

/// Puts so many mebibytes in each of these slots, as keys of 64 KiB.
async fn fill(cluster: &Cluster, slots: impl IntoIterator<Item = u16>, mebibytes: usize) -> Result<()> {
    let keys =
        slots.into_iter().flat_map(|slot| (0..16 * mebibytes).map(move |n| format!("{}secret{n}", tag_of(slot))));
    let writes: Vec<_> = keys.map(|key| (key.clone(), redis::Cmd::set(key, vec![7_u8; MIB / 16 - 64]))).collect();
    cluster.client().pipeline(&writes).await.map(drop)
}

async fn data(cluster: &Cluster, nodes: Range<usize>) -> Result<Vec<f64>> {
    let mut data = Vec::new();
    for node in nodes {
        let memory = cluster[node].redis.info("memory").await?;
        data.push(memory["used_memory"].parse::<f64>()? - memory["used_memory_startup"].parse::<f64>()?);
    }
    Ok(data)
}

/// Waits for a finding of `doctor` whose message and remedy have all these parts.
async fn finding(cluster: &Cluster, name: &str, parts: &[&str]) -> Result<()> {
    eventually(&format!("{name} with {parts:?}"), async || {
        let report = json(cluster, &["doctor"]).await?;
        let found = report["findings"].as_array().into_iter().flatten().find(|finding| finding["name"] == name);
        let text = found.with_context(|| format!("doctor says {report}"))?.to_string();
        ensure!(parts.iter().all(|part| text.contains(part)), "it says {text}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn heavy_slots_are_named_and_the_plan_is_within_a_fifth_of_what_moves() -> Result<()> {
    for (server, setting) in [(Server::Redis62, ""), (Server::Redis8, "cluster-slot-stats-enabled yes")] {
        let mut cluster = Cluster::new(ATTACHE).await?;
        cluster.defaults.redis.server = server;
        cluster.defaults.redis.extra.push(setting.into());
        let large = cluster.resize(3, 0).await?.shards[0].primary;
        cluster.load(10_000).await?;
        fill(&cluster, [10, 20], 3).await?;
        fill(&cluster, [5_000], 40).await?;

        finding(&cluster, "large-shard", &["shard A", "slots are 5000 (", "more shards will not help"]).await?;
        let plan = json(&cluster, &["plan", "--primaries", "4", "--replicas", "0"]).await?;
        assert!(!cluster.status().await?.0.to_string().contains("secret"));
        let before = data(&cluster, 0..3).await?[large];
        cluster.resize(4, 0).await?;

        let (id, moved) = (cluster[large].redis.id().await?, before - data(&cluster, 0..3).await?[large]);
        let own = plan["moves"].as_array().into_iter().flatten().find(|one| one["from"] == id.as_str());
        let ratio = own.and_then(|one| one["bytes"].as_f64()).unwrap_or(0.0) / moved;
        assert!((0.8..1.2).contains(&ratio), "{server} moved {moved} bytes after {plan}");
        cluster.finish()?;
    }
    Ok(())
}

#[tokio::test]
async fn a_huge_key_among_small_ones_is_found_and_a_shrink_that_it_would_overfill_never_starts() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.extra.push("maxmemory 80mb".into());
    let shape = cluster.resize(3, 0).await?;
    cluster.load(50_000).await?;
    let surplus = shape.shards.iter().find(|shard| shard.primary == 2).context("node 2 has no shard")?;
    let slot = surplus.slots.iter().next().context("it has no slot")?;
    let small = (0..40).map(|n| format!("{}{n}", tag_of(*slot))).map(|key| (key.clone(), redis::Cmd::set(key, 1)));
    cluster.client().pipeline(&small.collect::<Vec<_>>()).await?;
    cluster.client().call::<()>(&["SETRANGE", &format!("{}huge", tag_of(*slot)), "55000000", "x"]).await?;
    finding(&cluster, "large-shard", &["One key of", &format!("in slot {slot} ")]).await?;
    for node in 0..2 {
        cluster[node].redis.run(&["CONFIG", "SET", "maxmemory", "45mb"]).await?;
    }

    cluster.set_spec(2, 0).await?;

    cluster.condition("would-not-fit").await?;
    assert_eq!(cluster.times_called("migrate").await?, 0);
    cluster.attache(&["pause"]).await?.success()?;
    cluster.configure("maxmemory", "0").await?;
    eventually("a warning of the key", async || {
        let plan = cluster.attache(&["plan"]).await?.success()?;
        ensure!(plan.contains(&format!("will stop at slot {slot}")), "{plan}");
        Ok(())
    })
    .await?;
    cluster.finish()
}

#[tokio::test]
async fn a_hot_shard_shows_in_the_status_and_doctor_names_its_slot() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = Server::Valkey9;
    cluster.defaults.redis.extra.push("cluster-slot-stats-enabled yes".into());
    let hot = cluster.resize(2, 0).await?.shards[1].primary;
    let (mut connection, mut writes) = (cluster[hot].redis.connect().await?, redis::pipe());
    (0..500).for_each(|_| _ = writes.incr(tag_of(9_000), 1));
    let writer = tokio::spawn(async move {
        let mut ticks = tokio::time::interval(std::time::Duration::from_millis(100));
        while writes.exec_async(&mut connection).await.is_ok() {
            ticks.tick().await;
        }
    });

    finding(&cluster, "hot-shard", &["shard B", "slots are 9000 (", "more shards will not help"]).await?;

    let status = cluster.attache(&["status"]).await?.success()?;
    let row = status.lines().find(|line| line.starts_with("shard B")).context("no load is shown")?;
    let operations: u64 = row.split_whitespace().nth(2).unwrap_or_default().replace(',', "").parse()?;
    assert!((1_000..20_000).contains(&operations), "{status}");
    writer.abort();
    cluster.finish()
}

#[tokio::test]
async fn balance_by_memory_evens_the_shards_then_rests_and_a_grow_and_a_shrink_follow_it() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(3, 0).await?;
    let ledger = cluster.traffic(10_000, Workload::default()).await?;
    fill(&cluster, (0..90).map(|nth| nth * 60), 1).await?;
    finding(&cluster, "large-shard", &["balance: memory"]).await?;
    let plan = json(&cluster, &["plan", "--balance", "memory"]).await?;
    let planned: f64 = plan["moves"].as_array().into_iter().flatten().filter_map(|one| one["bytes"].as_f64()).sum();
    assert!((52.0..62.0).contains(&(planned / MIB as f64)), "{plan}");

    for primaries in [3, 4, 2] {
        cluster.set_spec_with(primaries, 0, "balance: Memory").await?;
        cluster.add_nodes(primaries.saturating_sub(3)).await?;
        cluster.attache(&["wait"]).await?.success()?;
        let data = data(&cluster, 0..primaries).await?;
        let mean = data.iter().sum::<f64>() / primaries as f64;
        assert!(data.iter().all(|own| (own / mean - 1.0).abs() <= 0.1), "{data:?}");
        if primaries == 3 {
            let (moved, leader) = (cluster.times_called("migrate").await?, cluster.leader().await?);
            cluster.end_session(leader).await?;
            cluster.attache(&["wait", "--stable", "5s"]).await?.success()?;
            assert_eq!(cluster.times_called("migrate").await?, moved);
        }
    }
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn the_rate_follows_the_last_seconds_and_a_paused_move_says_how_far_it_is() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(1, 0).await?;
    cluster.load(40_000).await?;
    cluster.add_nodes(1).await?;
    // Both are limits that a busy machine still reaches.
    for limit in [400, 100] {
        cluster.set_spec_with(2, 0, &format!("max-keys-per-second: {limit}")).await?;
        eventually("the rate to show", async || {
            let progress = cluster.status().await?.0["progress"].take();
            let figure = |name: &str| progress[name].as_f64().unwrap_or(0.0);
            let left = (figure("keys_total") - figure("keys_done")) / f64::from(limit);
            let is_near = |figure: f64, right: f64| (0.6..1.4).contains(&(figure / right));
            ensure!(is_near(figure("keys_per_second"), limit.into()) && is_near(figure("seconds_left"), left));
            Ok(())
        })
        .await?;
    }

    cluster.attache(&["pause"]).await?.success()?;

    let status = cluster.attache(&["status"]).await?.success()?;
    assert!(status.contains("slots still to move") && status.contains("of 8,192 slots; none is moving"), "{status}");
    cluster.finish()
}
