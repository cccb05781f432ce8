//! How soon another agent leads when the leader is lost.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::Cluster;

use crate::case::Loss;
use crate::results::{Figures, figures};
use crate::watch::until;

/// From the loss until another has read the nodes, made a plan and stored its status.
pub async fn run(loss: Loss, binary: &Path) -> Result<Figures> {
    let mut cluster = Cluster::new(binary).await?;
    cluster.resize(3, 3).await?;
    let leader = cluster.leader().await?;
    // At any moment between two of the agents' timers.
    tokio::time::sleep(Duration::from_millis(fastrand::u64(1_000..5_000))).await;
    let start = Instant::now();
    match loss {
        Loss::Dead => cluster[leader].agent().kill(),
        Loss::Frozen => cluster[leader].agent().pause(),
    }
    until("a successor", async || {
        ensure!(cluster.status().await?["leader"]["index"] != cluster[leader].index, "the old status stands");
        Ok(())
    })
    .await?;
    let took = start.elapsed();
    cluster.finish()?;
    Ok(figures([("succession_s", took.as_secs_f64())]))
}
