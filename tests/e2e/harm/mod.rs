//! Events in which a hasty repair would do more harm than Redis alone: attache waits, and says what it sees.

mod memory;
mod neighbours;
mod stale;
mod unfit;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lab::wait::PATIENCE;
use lab::{Cluster, Condition, eventually, throughout};

/// Well past the lab's grace period.
const A_WHILE: Duration = Duration::from_secs(4);

/// Waits for `goal`, and fails as soon as `check` does.
async fn meanwhile<T>(
    goal: impl Future<Output = Result<T>>,
    what: &str,
    check: impl AsyncFnMut() -> Result<()>,
) -> Result<T> {
    tokio::select! {
        reached = goal => reached,
        held = throughout(2 * PATIENCE, what, check) => held.and_then(|()| bail!("the wait never ended")),
    }
}

/// Waits for a condition with one of these reasons that passes `check`.
async fn condition_where(cluster: &Cluster, reasons: &[&str], check: impl Fn(&Condition) -> bool) -> Result<Condition> {
    eventually(&format!("the right condition among {reasons:?}"), async || {
        let status = cluster.status().await?;
        let is_right = |condition: &Condition| reasons.contains(&condition.reason.as_str()) && check(condition);
        status.conditions().into_iter().find(is_right).with_context(|| format!("the status is {status}"))
    })
    .await
}

/// The command that makes a node the primary, as a remedy gives it.
fn failover_command(cluster: &Cluster, node: usize) -> String {
    format!("attache failover {}", cluster[node].redis.addr())
}

/// How often some nodes have run each command that changes a role, a slot or the membership.
struct Changes(Vec<(usize, &'static str, u64)>);

impl Changes {
    const COMMANDS: [&str; 7] = [
        "cluster|failover",
        "cluster|replicate",
        "cluster|reset",
        "cluster|forget",
        "cluster|setslot",
        "cluster|addslots",
        "cluster|delslots",
    ];

    async fn so_far(cluster: &Cluster, nodes: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut counts = Vec::new();
        for node in nodes {
            let calls = cluster[node].redis.calls().await?;
            counts.extend(Self::COMMANDS.map(|command| (node, command, calls.get(command).copied().unwrap_or(0))));
        }
        Ok(Self(counts))
    }

    async fn ensure_no_more(&self, cluster: &Cluster) -> Result<()> {
        let nodes = self.0.iter().step_by(Self::COMMANDS.len()).map(|(node, ..)| *node);
        for (before, now) in self.0.iter().zip(Self::so_far(cluster, nodes).await?.0) {
            ensure!(*before == now, "node {} was sent {}", now.0, now.1);
        }
        Ok(())
    }

    /// Waits for `goal`, and fails if the nodes are changed first.
    async fn none_until<T>(&self, cluster: &Cluster, goal: impl Future<Output = Result<T>>) -> Result<T> {
        meanwhile(goal, "nothing is changed", async || self.ensure_no_more(cluster).await).await
    }

    async fn none_for(&self, cluster: &Cluster, span: Duration) -> Result<()> {
        throughout(span, "nothing is changed", async || self.ensure_no_more(cluster).await).await
    }
}
