//! Nodes whose files outlive their processes: resets, returns on old disks, and restarts under another `maxmemory`.

mod limits;
mod resets;
mod returns;

use anyhow::{Result, ensure};
use lab::{Cluster, Disk, Server, eventually};

use crate::ATTACHE;

async fn persistent(server: Server) -> Result<Cluster> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = server;
    cluster.defaults.redis.persistent = true;
    Ok(cluster)
}

/// Until a replica has written its append-only file after a sync, that lacks its keys, and Redis ignores SIGTERM.
async fn has_written_its_files(cluster: &Cluster, node: usize) -> Result<()> {
    eventually("the append-only file to be written", async || {
        let info = cluster[node].redis.info("persistence").await?;
        ensure!(info["aof_rewrite_in_progress"] == "0" && info["aof_rewrite_scheduled"] == "0");
        Ok(())
    })
    .await
}

/// Starts a stopped node as a new allocation on its volume.
async fn start_on_its_disk(cluster: &mut Cluster, node: usize) -> Result<()> {
    cluster[node].redis.restart_elsewhere(Disk::Kept).await?;
    cluster.start_agent(node)
}
