//! Resharding without attache: by `redis-cli`, and by the server's own atomic migration.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::redis::SLOTS;
use lab::{Cluster, Server, process};

use crate::case::Move;
use crate::watch::{Watch, until};

/// Makes a cluster of the larger size, in which node `2n` is a primary and `2n + 1` its replica. Only the first
/// `change.from` shards have slots.
pub async fn form(cluster: &mut Cluster, change: Move) -> Result<()> {
    let nodes = cluster.add_servers(2 * change.from.max(change.to)).await?;
    cluster.join_by_hand(&(0..change.from).map(|shard| vec![2 * shard, 2 * shard + 1]).collect::<Vec<_>>()).await?;
    for new in 2 * change.from..nodes.end {
        for old in 0..new {
            cluster[new].redis.meet(&cluster[old].redis).await?;
        }
    }
    for shard in change.from..change.to {
        cluster.replicate_by_hand(2 * shard + 1, 2 * shard).await?;
    }
    Ok(())
}

/// Waits until every node serves, and knows all the others in their roles.
pub async fn agreed(cluster: &Cluster) -> Result<()> {
    let count = cluster.nodes().len();
    until("the nodes to agree", async || {
        for node in cluster.nodes() {
            let rows = node.redis.view().await?.rows;
            let replicas = rows.iter().filter(|row| row.primary.is_some()).count();
            ensure!((rows.len(), replicas) == (count, count / 2), "{} is behind", node.redis.addr());
            ensure!(node.redis.cluster_info("cluster_state").await? == "ok", "{} is down", node.redis.addr());
        }
        Ok(())
    })
    .await
}

/// Runs `redis-cli --cluster rebalance` with these further arguments.
pub async fn rebalance(cluster: &Cluster, change: Move, more: &[&str]) -> Result<()> {
    let mut command = process::command(change.server.cli()?);
    command.args(["--cluster", "rebalance", &cluster[0].redis.addr().to_string(), "--cluster-use-empty-masters"]);
    if change.to < change.from {
        command.arg("--cluster-weight");
        for shard in change.to..change.from {
            command.arg(format!("{}=0", cluster[2 * shard].redis.id().await?));
        }
    }
    command.args(more);
    process::run(command).await?.success().map(drop)
}

/// Slots to go from one primary to another.
pub struct Transfer {
    source: usize,
    target: usize,
    first_slot: u16,
    /// The node that is sent `command`.
    driver: usize,
    command: redis::Cmd,
}

/// The fewest transfers that make the shards even.
pub async fn transfers(cluster: &Cluster, change: Move) -> Result<Vec<Transfer>> {
    let share = |shard: usize, count: usize| {
        if shard < count { SLOTS * (shard + 1) / count - SLOTS * shard / count } else { 0 }
    };
    let shards = 0..change.from.max(change.to);
    let surplus = |shard| {
        let count = share(shard, change.from).saturating_sub(share(shard, change.to));
        (SLOTS * shard / change.from..).take(count).map(move |slot| (2 * shard, slot as u16))
    };
    let gaps =
        |shard| std::iter::repeat_n(2 * shard, share(shard, change.to).saturating_sub(share(shard, change.from)));
    let slots: Vec<_> = shards.clone().flat_map(surplus).zip(shards.flat_map(gaps)).collect();
    let mut transfers = Vec::new();
    for run in slots.chunk_by(|a, b| (a.0.0, a.1) == (b.0.0, b.1)) {
        let (((source, first_slot), target), last_slot) = (run[0], run[run.len() - 1].0.1);
        let (mut command, range) = (redis::cmd("CLUSTER"), [first_slot, last_slot]);
        let driver = if change.server == Server::Valkey9 {
            command
                .arg("MIGRATESLOTS")
                .arg("SLOTSRANGE")
                .arg(&range)
                .arg("NODE")
                .arg(cluster[target].redis.id().await?);
            source
        } else {
            command.arg("MIGRATION").arg("IMPORT").arg(&range);
            target
        };
        transfers.push(Transfer { source, target, first_slot, driver, command });
    }
    Ok(transfers)
}

/// Starts each transfer as soon as its nodes are free, and checks nothing.
pub async fn migrate(watch: &mut Watch, mut waiting: Vec<Transfer>) -> Result<()> {
    let mut running: Vec<Transfer> = Vec::new();
    while !(waiting.is_empty() && running.is_empty()) {
        let mut busy: BTreeSet<_> = running.iter().flat_map(|transfer| [transfer.source, transfer.driver]).collect();
        for transfer in std::mem::take(&mut waiting) {
            if busy.contains(&transfer.source) || busy.contains(&transfer.driver) {
                waiting.push(transfer);
                continue;
            }
            transfer.command.exec_async(&mut watch.0[transfer.driver]).await?;
            busy.extend([transfer.source, transfer.driver]);
            running.push(transfer);
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
        for transfer in std::mem::take(&mut running) {
            if watch.view(transfer.source).await?.myself().owns(transfer.first_slot)
                || !watch.view(transfer.target).await?.myself().owns(transfer.first_slot)
            {
                running.push(transfer);
            }
        }
    }
    Ok(())
}
