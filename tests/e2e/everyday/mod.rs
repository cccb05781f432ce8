//! Everyday trouble: nodes that answer and do not serve, are full, or are not like the others.

mod full;
mod likeness;
mod refusals;
mod stalls;

use anyhow::{Context, Result, ensure};
use lab::{Cluster, Condition, eventually};

/// Waits for a condition of this reason and severity whose message or remedy has all these parts.
async fn said(cluster: &Cluster, severity: &str, reason: &str, parts: &[&str]) -> Result<Condition> {
    eventually(&format!("{severity} {reason} with {parts:?}"), async || {
        let status = cluster.status().await?;
        ensure!(severity == "warning" || !status.is_converged(), "it is converged");
        let fits = |one: &Condition| {
            (one.severity == severity && one.reason == reason)
                && parts.iter().all(|part| one.to_string().contains(part))
        };
        status.conditions().into_iter().find(fits).with_context(|| format!("the status is {status}"))
    })
    .await
}

async fn run_on(cluster: &Cluster, nodes: impl IntoIterator<Item = usize>, command: &[&str]) -> Result<()> {
    for node in nodes {
        cluster[node].redis.run(command).await?;
    }
    Ok(())
}

/// How many bytes count against a node's `maxmemory`.
async fn used_memory(cluster: &Cluster, node: usize) -> Result<u64> {
    let memory = cluster[node].redis.info("memory").await?;
    Ok(memory["used_memory"].parse::<u64>()? - memory["mem_not_counted_for_evict"].parse::<u64>()?)
}
