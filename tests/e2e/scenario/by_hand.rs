//! What an operator does with `redis-cli`.

use anyhow::Result;
use lab::{Cluster, Redis, Shape, eventually};

/// Has agents adopt a cluster that was made by hand, and waits until it has converged.
pub async fn adopt(cluster: &mut Cluster, leader: usize, primaries: usize, replicas: usize) -> Result<Shape> {
    eventually("the nodes to agree", async || cluster.shape().await?.check(primaries, replicas)).await?;
    cluster.set_spec(primaries, replicas).await?;
    cluster.start_agents_led_by(leader).await?;
    for node in cluster.running() {
        cluster[node].agent().ready().await?;
    }
    cluster.converged().await
}

pub async fn set_slot(node: &Redis, slot: u16, how: &[&str]) -> Result<()> {
    node.run(&[&["CLUSTER", "SETSLOT", &slot.to_string()], how].concat()).await
}

/// Marks a slot on both ends of a move.
pub async fn open_slot(source: &Redis, target: &Redis, slot: u16) -> Result<()> {
    set_slot(target, slot, &["IMPORTING", &source.id().await?]).await?;
    set_slot(source, slot, &["MIGRATING", &target.id().await?]).await
}

pub async fn migrate(source: &Redis, target: &Redis, keys: &[String]) -> Result<()> {
    let (port, keys) = (target.addr().port.to_string(), keys.iter().map(String::as_str).collect::<Vec<_>>());
    source.run(&[&["MIGRATE", "127.0.0.1", &port, "", "0", "5000", "KEYS"], keys.as_slice()].concat()).await
}

pub async fn run_on(cluster: &Cluster, nodes: impl IntoIterator<Item = usize>, command: &[&str]) -> Result<()> {
    for node in nodes {
        cluster[node].redis.run(command).await?;
    }
    Ok(())
}
