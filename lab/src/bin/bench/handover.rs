//! How soon roles change hands, and how long clients wait for it.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::{BigSlot, Cluster, Disk, End, Server, Workload, eventually_within};

use crate::case::{Handover, KILLED, MANY_PRIMARIES, MILLION};
use crate::results::{Figures, figures};
use crate::watch::until;

const BIG_SLOT_KEYS: usize = 2 * MILLION;
const FAILOVERS: usize = 20;
impl Handover {
    pub async fn run(self, binary: &Path) -> Result<Figures> {
        let mut cluster = Cluster::new(binary).await?;
        let measured = match self {
            Self::Stop { moving, delay_ms } => stop(&mut cluster, moving, Duration::from_millis(delay_ms)).await?,
            Self::Planned(server) => planned(&mut cluster, server).await?,
            Self::Together => together(&mut cluster).await?,
        };
        cluster.finish()?;
        Ok(measured)
    }
}

/// From SIGTERM until the replica is a primary, and until the agent has exited.
async fn stop(cluster: &mut Cluster, moving: Option<End>, delay: Duration) -> Result<Figures> {
    cluster.defaults.flags.set("--migration", "keys");
    cluster.defaults.redis.delay = delay;
    cluster.add_servers(4).await?;
    let end = moving.unwrap_or(End::Source);
    if moving.is_some() {
        BigSlot::lay_out(cluster, BIG_SLOT_KEYS).await?;
    } else {
        cluster.join_by_hand(&[End::Target, End::Source].map(|end| vec![end.primary(), end.replica()])).await?;
    }
    // New primaries refuse writes for two seconds, which loading some keys waits out.
    let ledger = cluster.traffic(100, BigSlot::workload()).await?;
    cluster.start_agents_led_by(if end == End::Source { End::Target } else { End::Source }.replica()).await?;
    let shards = if moving.is_some() { 1 } else { 2 };
    cluster.set_spec(shards, shards).await?;
    let keys_at = async |end: End| cluster[end.primary()].redis.key_count_in(BigSlot::SLOT).await;
    if moving.is_some() {
        until("the move to be under way", async || {
            ensure!(keys_at(End::Target).await? >= BIG_SLOT_KEYS / 100, "it is not");
            Ok(())
        })
        .await?;
        ensure!(keys_at(End::Source).await? > BIG_SLOT_KEYS / 4, "the move was nearly over before the stop");
    } else {
        cluster.converged().await?;
    }

    let start = Instant::now();
    let exited = async { anyhow::Ok((cluster[end.primary()].agent().stop().await?, start.elapsed())) };
    let promoted = async {
        while !is_primary(cluster, end.replica()).await? {
            if cluster[end.primary()].agent().exit_status().is_some() {
                ensure!(is_primary(cluster, end.replica()).await?, "the agent exited without a handover");
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(start.elapsed())
    };
    let ((status, exited), promoted) = tokio::try_join!(exited, promoted)?;
    ensure!(status.success(), "told to stop, the agent ended with {status}");
    cluster[end.primary()].redis.stop().await?;
    let wait = ledger.verify().await?.longest_outage;
    Ok(figures([("handover_ms", millis(promoted)), ("exit_ms", millis(exited)), ("longest_wait_ms", millis(wait))]))
}

/// The longest that a write waits over many failovers, and how many of them fail.
async fn planned(cluster: &mut Cluster, server: Server) -> Result<Figures> {
    cluster.defaults.redis.server = server;
    cluster.resize(3, 3).await?;
    let (mut waits, mut failed) = (Vec::new(), 0);
    for round in 0..FAILOVERS {
        let replica = cluster.converged().await?.shards[round % 3].replicas[0];
        cluster[replica].stop().await?;
        cluster[replica].redis.restart(Disk::Kept).await?;
        cluster.start_agent(replica)?;
        cluster[replica].agent().ready().await?;
        cluster.converged().await?;
        let workload = Workload { writers: 4, pause: Some(Duration::from_millis(1)), ..Workload::patient() };
        let ledger = cluster.traffic(0, workload).await?;
        let output = cluster.attache(&["failover", &cluster[replica].redis.addr().to_string()]).await?;
        failed += u32::from(output.code != Some(0));
        waits.push(ledger.verify().await?.longest_outage);
    }
    waits.sort_unstable();
    let (median, longest) = (millis(waits[FAILOVERS / 2]), millis(waits[FAILOVERS - 1]));
    Ok(figures([("median_hold_ms", median), ("longest_hold_ms", longest), ("failed", failed.into())]))
}

/// From the kill until the first and the last of the replicas are primaries.
async fn together(cluster: &mut Cluster) -> Result<Figures> {
    // Redis's default. Every node pings every other twice in this time, and here they share one machine.
    cluster.defaults.redis.node_timeout = Duration::from_secs(15);
    cluster.defaults.flags.unset("--grace");
    cluster.set_spec(MANY_PRIMARIES, MANY_PRIMARIES).await?;
    cluster.add_nodes(2 * MANY_PRIMARIES).await?;
    let converged = async || cluster.check_converged(MANY_PRIMARIES, MANY_PRIMARIES).await;
    let mut shards = eventually_within(Duration::from_secs(300), "the cluster to form", converged).await?.shards;
    let leader = cluster.leader().await?;
    shards.retain(|shard| shard.primary != leader);
    shards.truncate(KILLED);

    shards.iter().for_each(|shard| cluster[shard.primary].agent().kill());
    let start = Instant::now();
    shards.iter().for_each(|shard| cluster[shard.primary].redis.signal(lab::Signal::SIGKILL));
    let cluster = &*cluster;
    let promotions = shards.iter().map(async |shard| {
        let promoted = async || {
            ensure!(is_primary(cluster, shard.replicas[0]).await?, "it is still a replica");
            Ok(millis(start.elapsed()))
        };
        until("a successor", promoted).await
    });
    let mut times = futures::future::try_join_all(promotions).await?;
    times.sort_by(f64::total_cmp);
    // A step enters the history once it is confirmed or given up, and Redis's own elections never do.
    tokio::time::sleep(Duration::from_secs(6)).await;
    let failed = cluster.failovers().await?.iter().filter(|event| event.outcome == "failed").count();
    Ok(figures([("first_ms", times[0]), ("last_ms", times[KILLED - 1]), ("failed", failed as f64)]))
}

async fn is_primary(cluster: &Cluster, node: usize) -> Result<bool> {
    Ok(cluster[node].redis.info("replication").await?.get("role").is_some_and(|role| role == "master"))
}

fn millis(span: Duration) -> f64 {
    span.as_secs_f64() * 1e3
}
