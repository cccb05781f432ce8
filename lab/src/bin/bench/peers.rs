//! Resharding without attache: the cluster that the peers start from, and `redis-cli`.

use anyhow::{Result, ensure};
use lab::{Cluster, process};

use crate::case::Move;
use crate::watch::until;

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
    command.args(["--cluster", "rebalance", &cluster[0].redis.announced().to_string(), "--cluster-use-empty-masters"]);
    if change.to < change.from {
        command.arg("--cluster-weight");
        for shard in change.to..change.from {
            command.arg(format!("{}=0", cluster[2 * shard].redis.id().await?));
        }
    }
    command.args(more);
    process::run(command).await?.success().map(drop)
}
