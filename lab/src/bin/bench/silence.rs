//! What a silent host costs, on the lab's hosts. Without `host-timeout` the agents leave it all to Redis.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use lab::hosts::{Direction, Hosts, Placed};
use lab::{Access, PinnedClient};

use crate::results::{Figures, figures};

const SHARDS: usize = 3;

/// Cuts one primary's host off, and then powers another's off.
pub async fn run(attache: bool, binary: &Path) -> Result<Figures> {
    let mut hosts = Hosts::start(binary, SHARDS).await?;
    let shards = hosts.form(SHARDS, Duration::from_secs(15), if attache { "1s" } else { "off" }).await?;
    let mut measured = cut_off(&hosts, &shards[0]).await?;
    let mut later = hosts.spread(SHARDS).await?;
    // Redis lets no replica stand twice within a minute.
    later.sort_by_key(|shard| shard.slot == shards[0].slot);
    measured.extend(catch_up(&later[0]).await?);
    measured.extend(power_off(&hosts, &later).await?);
    hosts.finish()?;
    Ok(measured)
}

/// How many writes a client on the host's side is told have succeeded, and are lost.
async fn cut_off(hosts: &Hosts, shard: &Placed) -> Result<Figures> {
    let (stranded, successor) = (shard.at_primary().await?, shard.at_replica().await?);
    hosts.cut_off(shard.host, Direction::Both).await?;
    successor.progress().await?;
    // The cut outlasts Redis's timeout in either case.
    crate::watch::until("the old primary to refuse writes", async || {
        let info: String = Access::default().call(&shard.primary.addr, &["CLUSTER", "INFO"]).await?;
        info.contains("cluster_state:fail").then_some(()).context("it does not")
    })
    .await?;
    let kept: u64 = Access::default().call(&shard.replica.addr, &["GET", &stranded.key]).await?;
    hosts[shard.host].mend().await?;
    Ok(figures([("lost_writes", stranded.seen().acknowledged.saturating_sub(kept) as f64)]))
}

/// TCP backs off during a cut, so a replica's link can stand still for as long again afterwards, though it shows as up.
/// Such a replica lacks writes, and is rightly left to Redis.
async fn catch_up(shard: &Placed) -> Result<Figures> {
    let offset = async |addr| {
        let info: String = Access::default().call(addr, &["INFO", "replication"]).await?;
        let offset = info.lines().find_map(|line| line.strip_prefix("master_repl_offset:"));
        anyhow::Ok(offset.context("it tells no offset")?.parse::<u64>()?)
    };
    let (start, goal) = (Instant::now(), offset(&shard.primary.addr).await?);
    crate::watch::until("the replica to catch up", async || {
        (offset(&shard.replica.addr).await? >= goal).then_some(()).context("it is behind")
    })
    .await?;
    Ok(figures([("catch_up_s", start.elapsed().as_secs_f64())]))
}

/// From the first shard's last write to its next, and what the clients of the others see meanwhile.
async fn power_off(hosts: &Hosts, shards: &[Placed]) -> Result<Figures> {
    let (clients, successor) =
        (try_join_all(shards.iter().map(Placed::at_primary)).await?, shards[0].at_replica().await?);
    hosts[shards[0].host].power_off().await?;
    let (first, last) = successor.progress().await?.first_at.zip(clients[0].seen().last_at).context("no write")?;
    let others = try_join_all(clients[1..].iter().map(PinnedClient::progress)).await?;
    let longest = others.iter().map(|seen| seen.longest_gap).max().unwrap_or_default();
    Ok(figures([
        ("outage_s", (first - last).as_secs_f64()),
        ("others_errors", others.iter().map(|seen| seen.errors).sum::<u64>() as f64),
        ("others_longest_gap_ms", longest.as_secs_f64() * 1e3),
    ]))
}
