//! What processes cost: memory, processor time and traffic. It reads Linux's /proc.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::future::try_join_all;

use crate::cluster::Cluster;
use crate::process::Process;
use crate::redis::Redis;

impl Process {
    /// The resident memory, in bytes.
    pub fn resident(&self) -> Result<u64> {
        Ok(self.figure("status", "VmRSS:")? * 1024)
    }

    /// The most memory that was ever resident, in bytes.
    pub fn peak_resident(&self) -> Result<u64> {
        Ok(self.figure("status", "VmHWM:")? * 1024)
    }

    /// How long its present threads have run.
    pub fn cpu_time(&self) -> Result<Duration> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid()))?.flatten();
        let stats = threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
        Ok(Duration::from_nanos(stats.filter_map(|stat| stat.split(' ').next()?.parse::<u64>().ok()).sum()))
    }

    /// Its main thread waits for something other than a core.
    pub fn is_asleep(&self) -> Result<bool> {
        Ok(fs::read_to_string(format!("/proc/{}/status", self.pid()))?.contains("State:\tS"))
    }

    fn figure(&self, file: &str, name: &str) -> Result<u64> {
        let path = format!("/proc/{}/{file}", self.pid());
        let text = fs::read_to_string(&path).with_context(|| format!("reading {path}"))?;
        let figure = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
        figure.with_context(|| format!("{path} has no {name}"))
    }
}

/// What the agents ask of the servers, for each node and second.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// All that Consul reads and writes, on sockets and files.
    pub consul_bytes: f64,
    /// Commands other than those of replication.
    pub redis_commands: f64,
    /// What Redis sends to clients.
    pub redis_bytes: f64,
}

impl Cluster {
    /// Watches the servers for `span`, during which nothing but the agents may use them.
    pub async fn load_during(&self, span: Duration) -> Result<Load> {
        let (start, before) = (Instant::now(), self.counters().await?);
        tokio::time::sleep(span).await;
        let (node_seconds, after) =
            (start.elapsed().as_secs_f64() * self.running().len() as f64, self.counters().await?);
        let rate = |counter: usize| (after[counter] - before[counter]) as f64 / node_seconds;
        Ok(Load { consul_bytes: rate(0), redis_commands: rate(1), redis_bytes: rate(2) })
    }

    /// All that Consul has read and written, on sockets and files.
    pub fn consul_bytes(&self) -> Result<u64> {
        let consul = self.consul.process().context("Consul is not running")?;
        Ok(consul.figure("io", "rchar:")? + consul.figure("io", "wchar:")?)
    }

    async fn counters(&self) -> Result<[u64; 3]> {
        let nodes = try_join_all(self.running().into_iter().map(|node| redis_counters(&self[node].redis))).await?;
        Ok([self.consul_bytes()?, nodes.iter().map(|node| node.0).sum(), nodes.iter().map(|node| node.1).sum()])
    }
}

async fn redis_counters(redis: &Redis) -> Result<(u64, u64)> {
    let replication = redis.times_called("replconf").await? + redis.times_called("ping").await?;
    let stats = redis.info("stats").await?;
    let counter = |name| stats.get(name).and_then(|text| text.parse::<u64>().ok()).context(name);
    Ok((counter("total_commands_processed")?.saturating_sub(replication), counter("total_net_output_bytes")?))
}
