//! Nodes whose files outlive their processes: resets, returns on old disks, and restarts under another `maxmemory`.

mod limits;
mod resets;
mod returns;

use anyhow::Result;
use lab::{Cluster, Disk, Server};

use crate::ATTACHE;

async fn persistent(server: Server) -> Result<Cluster> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = server;
    cluster.defaults.redis.persistent = true;
    Ok(cluster)
}

/// Starts a stopped node as a new allocation on its volume.
async fn start_on_its_disk(cluster: &mut Cluster, node: usize) -> Result<()> {
    cluster[node].redis.restart_elsewhere(Disk::Kept).await?;
    cluster.start_agent(node)
}
