//! Moving slots: the method, the pace, the balance, and all that can interrupt a move.

mod balance;
mod clients;
mod distant_nodes;
mod full_targets;
mod hard_data;
mod methods;
mod pace;
mod repair;
mod stalls;

use anyhow::{Result, ensure};
use lab::redis::tag_of as tag;
use lab::{Cluster, Server, Workload};

use crate::ATTACHE;

/// The slot that a growing cluster moves first.
const FIRST: u16 = 0;

/// A cluster with no nodes yet, whose agents have this `--migration`.
async fn cluster_of(server: Server, migration: &str) -> Result<Cluster> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = server;
    cluster.defaults.flags.set("--migration", migration);
    Ok(cluster)
}

/// Clients that soon stop making keys. Each slot with a key costs a round trip, so more would slow a slow move further.
fn few_keys() -> Workload {
    Workload { keys_per_writer: 100, ..Workload::patient() }
}

/// Has the server itself make the keys `<tag>1` to `<tag><count>`, each of `size` bytes.
async fn fill(cluster: &Cluster, slot: u16, count: usize, size: usize) -> Result<()> {
    const SCRIPT: &str = "local value = string.rep('x', ARGV[3])
        for number = ARGV[1], ARGV[2] do redis.call('SET', KEYS[1] .. number, value) end";
    let (tag, mut client) = (tag(slot), cluster.client());
    for first in (1..=count).step_by(10_000) {
        let last = count.min(first + 9_999);
        client.insist(tag.as_bytes(), redis::cmd("EVAL").arg((SCRIPT, 1, &tag, first, last, size))).await?;
    }
    Ok(())
}

/// How many keys a node holds in a slot.
async fn keys_in(cluster: &Cluster, node: usize, slot: u16) -> Result<usize> {
    cluster[node].redis.call(&["CLUSTER", "COUNTKEYSINSLOT", &slot.to_string()]).await
}

/// How many keys have arrived by `MIGRATE`.
async fn migrated(cluster: &Cluster) -> Result<u64> {
    cluster.times_called("restore-asking").await
}

async fn ensure_no_election(cluster: &Cluster) -> Result<()> {
    for node in cluster.running() {
        let info: String = cluster[node].redis.call(&["CLUSTER", "INFO"]).await?;
        ensure!(!info.contains("auth-req_sent"), "node {node} has stood for election");
    }
    Ok(())
}
