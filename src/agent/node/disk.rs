//! Watches the space on the disk that holds the node's data.

use std::path::Path;
use std::time::Duration;

use crate::agent::state::{Agent, update};
use crate::model::DiskSpace;

const LOOK_EVERY: Duration = Duration::from_secs(30);

/// Keeps [`Agent::disk_space`] up to date, if the agent was told of the data folder.
pub async fn run(agent: &Agent) {
    let Some(folder) = &agent.config.data_dir else { return };
    let mut has_warned = false;
    loop {
        // A network disk can hang, and must not take the agent's one thread with it.
        let path = folder.clone();
        let Ok(space) = tokio::task::spawn_blocking(move || space(&path)).await else { return };
        if let Some(error) = space.as_ref().err().filter(|_| !has_warned) {
            tracing::warn!("the space on the disk of {} is not watched: {error}. Correct --data-dir", folder.display());
        }
        has_warned = space.is_err();
        update(&agent.disk_space, space.ok());
        agent.timers.sleep(LOOK_EVERY).await;
    }
}

/// As `df` counts it: the blocks that only root may use are neither free nor part of the whole.
fn space(folder: &Path) -> std::io::Result<DiskSpace> {
    let stats = rustix::fs::statvfs(folder)?;
    let used = stats.f_blocks.saturating_sub(stats.f_bfree);
    let all = used.saturating_add(stats.f_bavail).max(1);
    Ok(DiskSpace {
        bytes: all.saturating_mul(stats.f_frsize),
        percent_used: (used.saturating_mul(100) / all).min(100) as u8,
    })
}
