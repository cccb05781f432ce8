//! Shows that attache has left some nodes alone.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Cluster, throughout};

use crate::scenario::waits::meanwhile;

/// How often some nodes have run each command that changes a role, a slot or the membership.
pub struct Changes(Vec<(usize, &'static str, u64)>);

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

    pub async fn so_far(cluster: &Cluster, nodes: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut counts = Vec::new();
        for node in nodes {
            let calls = cluster[node].redis.calls().await?;
            counts.extend(Self::COMMANDS.map(|command| (node, command, calls.get(command).copied().unwrap_or(0))));
        }
        Ok(Self(counts))
    }

    pub async fn ensure_no_more(&self, cluster: &Cluster) -> Result<()> {
        let nodes = self.0.iter().step_by(Self::COMMANDS.len()).map(|(node, ..)| *node);
        for (before, now) in self.0.iter().zip(Self::so_far(cluster, nodes).await?.0) {
            ensure!(*before == now, "node {} was sent {}", now.0, now.1);
        }
        Ok(())
    }

    /// Waits for `goal`, and fails if the nodes are changed first.
    pub async fn none_until<T>(&self, cluster: &Cluster, goal: impl Future<Output = Result<T>>) -> Result<T> {
        meanwhile(goal, "nothing is changed", async || self.ensure_no_more(cluster).await).await
    }

    pub async fn none_for(&self, cluster: &Cluster, span: Duration) -> Result<()> {
        throughout(span, "nothing is changed", async || self.ensure_no_more(cluster).await).await
    }
}
