//! What a silent host costs, on the lab's hosts. Without `host-timeout` the agents leave it all to Redis.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use lab::hosts::{Direction, Hosts, Placed};
use lab::{Access, PinnedClient};

use crate::results::{Figures, figures};

const SHARDS: usize = 3;

/// Four power cuts: on a rested cluster, and then each as soon as the cluster is whole again after the fault before.
pub async fn run(attache: bool, binary: &Path) -> Result<Figures> {
    let mut hosts = Hosts::start(binary, SHARDS).await?;
    hosts.form(SHARDS, Duration::from_secs(15), if attache { "1s" } else { "off" }).await?;
    let (mut shards, mut measured) = (whole_again(&hosts).await?, Figures::new());
    for (name, struck) in [("rested", 0), ("then_another_shard", 1), ("then_the_same_shard", 1)] {
        measured.extend(power_cut(&hosts, &shards, struck, name).await?);
        hosts[shards[struck].host].power_on().await?;
        shards = whole_again(&hosts).await?;
    }
    let cut = shards[2].host;
    measured.extend(cut_off(&hosts, &shards[2]).await?);
    shards = whole_again(&hosts).await?;
    // Its replication link has been through the partition.
    let is_across = |shard: &Placed| hosts.host_of(&shard.replica).is_ok_and(|host| host == cut) || shard.host == cut;
    let struck = shards.iter().position(is_across).context("no shard has a node on the host that was cut off")?;
    measured.extend(power_cut(&hosts, &shards, struck, "after_a_partition").await?);
    hosts.finish()?;
    Ok(measured)
}

/// The shards in the order of their slots, once each host has one primary again. With two, its loss ends the quorum.
async fn whole_again(hosts: &Hosts) -> Result<Vec<Placed>> {
    let mut shards = hosts.spread(SHARDS).await?;
    shards.sort_by_key(|shard| shard.slot);
    Ok(shards)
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

/// From the struck shard's last write to its next, and what the clients of the others see meanwhile.
async fn power_cut(hosts: &Hosts, shards: &[Placed], struck: usize, name: &str) -> Result<Figures> {
    let (mut clients, successor) =
        (try_join_all(shards.iter().map(Placed::at_primary)).await?, shards[struck].at_replica().await?);
    hosts[shards[struck].host].power_off().await?;
    let (first, last) =
        successor.progress().await?.first_at.zip(clients.remove(struck).seen().last_at).context("no write")?;
    let errors: u64 =
        try_join_all(clients.iter().map(PinnedClient::progress)).await?.iter().map(|seen| seen.errors).sum();
    eprintln!("{name}: {:.2?}", first - last);
    Ok(figures([
        (&format!("{name}_outage_s"), (first - last).as_secs_f64()),
        (&format!("{name}_others_errors"), errors as f64),
    ]))
}
