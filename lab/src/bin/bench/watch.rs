//! Sees when something begins or ends, finely enough to time it and lightly enough not to slow it.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lab::Cluster;
use lab::redis::{Row, SLOTS, View, calls_in};
use redis::aio::MultiplexedConnection;

use crate::case::Move;

const LIMIT: Duration = Duration::from_secs(900);

/// Repeats `check` until it passes. It is late by 5 ms or a hundredth of the wait, whichever is more.
pub async fn until<T>(what: &str, mut check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match check().await {
            Err(_) if start.elapsed() < LIMIT => {}
            outcome => return outcome.with_context(|| format!("waiting for {what}")),
        }
        tokio::time::sleep((start.elapsed() / 100).max(Duration::from_millis(5))).await;
    }
}

/// An open connection to every node.
pub struct Watch(pub Vec<MultiplexedConnection>);

impl Watch {
    pub async fn new(cluster: &Cluster) -> Result<Self> {
        Ok(Self(futures::future::try_join_all(cluster.nodes().iter().map(|node| node.redis.connect())).await?))
    }

    /// The same, under the nodes' delay.
    pub async fn from_afar(cluster: &Cluster) -> Result<Self> {
        Ok(Self(
            futures::future::try_join_all(cluster.nodes().iter().map(|node| node.redis.connect_from_afar())).await?,
        ))
    }

    pub async fn id(&mut self, node: usize) -> Result<String> {
        Ok(redis::cmd("CLUSTER").arg("MYID").query_async(&mut self.0[node]).await?)
    }

    /// Whether a node answers for a key, rather than redirect.
    pub async fn serves(&mut self, node: usize, key: &str) -> Result<bool> {
        match redis::cmd("EXISTS").arg(key).exec_async(&mut self.0[node]).await {
            Err(error) if error.code() == Some("MOVED") => Ok(false),
            reply => Ok(reply.map(|()| true)?),
        }
    }

    async fn view(&mut self, node: usize) -> Result<View> {
        redis::cmd("CLUSTER").arg("NODES").query_async::<String>(&mut self.0[node]).await?.parse()
    }

    /// How often nodes were asked for the number of keys in a slot, which is how attache begins a move or a measurement.
    pub async fn counting(&mut self) -> Result<u64> {
        self.calls("cluster|countkeysinslot").await
    }

    /// How often the nodes have run a command.
    pub async fn calls(&mut self, command: &str) -> Result<u64> {
        let mut calls = 0;
        for connection in &mut self.0 {
            let stats: String = redis::cmd("INFO").arg("commandstats").query_async(connection).await?;
            calls += calls_in(&stats).remove(command).unwrap_or(0);
        }
        Ok(calls)
    }

    /// Whether one of these nodes is a primary that would take keys.
    pub async fn has_willing_primary(&mut self, nodes: &[usize]) -> Result<bool> {
        for &node in nodes {
            let mut commands = redis::pipe();
            commands.cmd("INFO").arg("replication").cmd("CLUSTER").arg("INFO");
            let (role, state): (String, String) = commands.query_async(&mut self.0[node]).await?;
            if role.contains("role:master") && state.contains("cluster_state:ok") {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Waits until the primaries share the slots evenly, and each says so itself, with none open.
    pub async fn moved(&mut self, change: Move) -> Result<()> {
        // `CLUSTER NODES` holds a node up for half a millisecond, so it is asked often only when the end is near.
        let (start, all) = (Instant::now(), SLOTS - SLOTS * change.from.min(change.to) / change.from.max(change.to));
        while start.elapsed() < LIMIT {
            let mut counts: Vec<_> = self.view(0).await?.rows.iter().map(Row::slot_count).collect();
            counts.sort_by_key(|count| Reverse(*count));
            let lacking = |count: &usize| (SLOTS / change.to).saturating_sub(*count);
            let left = counts.iter().take(change.to).map(lacking).sum::<usize>();
            if left == 0 {
                break;
            }
            let pause = start.elapsed().mul_f64(left as f64 / all as f64 / 32.0);
            tokio::time::sleep(pause.max(Duration::from_millis(5))).await;
        }
        until("the slots to be closed", async || {
            let mut claimed = 0;
            for node in 0..self.0.len() {
                let view = self.view(node).await?;
                ensure!(view.myself().is("slave") || view.myself().open_slots.is_empty(), "node {node} has open slots");
                claimed += view.myself().slot_count();
            }
            ensure!(claimed == SLOTS, "{claimed} slots are claimed");
            Ok(())
        })
        .await
    }
}
