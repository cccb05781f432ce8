//! Finds conditions in the status.

use anyhow::{Context, Result, ensure};
use lab::{Cluster, Condition, eventually};

/// Waits for a condition with one of these reasons that passes `check`.
pub async fn condition_where(
    cluster: &Cluster,
    reasons: &[&str],
    check: impl Fn(&Condition) -> bool,
) -> Result<Condition> {
    eventually(&format!("the right condition among {reasons:?}"), async || {
        let status = cluster.status().await?;
        let is_right = |condition: &Condition| reasons.contains(&condition.reason.as_str()) && check(condition);
        status.conditions().into_iter().find(is_right).with_context(|| format!("the status is {status}"))
    })
    .await
}

/// The command that makes a node the primary, as a remedy gives it.
pub fn failover_command(cluster: &Cluster, node: usize) -> String {
    format!("attache failover {}", cluster[node].redis.addr())
}

/// Waits for a condition of this reason and severity whose message or remedy has all these parts.
pub async fn said(cluster: &Cluster, severity: &str, reason: &str, parts: &[&str]) -> Result<Condition> {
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
