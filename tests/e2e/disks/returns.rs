//! Nodes come back on their old disks: all at once, or long after they were replaced.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use lab::{Cluster, Disk, Server, Workload, eventually};

use super::{has_written_its_files, persistent, start_on_its_disk};
use crate::ATTACHE;

#[tokio::test]
async fn a_former_primary_and_its_replica_that_reach_nobody_are_emptied_and_harm_nothing() -> Result<()> {
    let mut cluster = persistent(Server::Redis72).await?;
    cluster.defaults.redis.node_timeout = Duration::from_secs(2);
    cluster.defaults.redis.extra.push("cluster-require-full-coverage no".into());
    let shard = cluster.form_led_by(1, 1, 2).await?.shards.remove(0);
    let (dataset, mut client) = (cluster.load(200).await?, cluster.client());
    client.call::<()>(&["SET", "deleted", "old"]).await?;
    ensure!(client.confirm(2, lab::wait::PATIENCE).await);
    for replica in [1, 2] {
        has_written_its_files(&cluster, replica).await?;
    }
    cluster[2].kill();
    cluster[0].redis.kill();
    assert_eq!(cluster.successor(&shard).await?, 1);
    cluster[0].kill();
    for lost in [0, 2] {
        cluster.end_session(lost).await?;
        cluster.add_replacement(lost).await?;
    }
    cluster.converged().await?;
    cluster.client().call::<()>(&["DEL", "deleted"]).await?;
    // The only node that the old disks know moves to other ports, so Redis cannot tell them that they were succeeded.
    cluster[1].stop().await?;
    start_on_its_disk(&mut cluster, 1).await?;
    cluster[1].agent().ready().await?;

    for lost in [0, 2] {
        start_on_its_disk(&mut cluster, lost).await?;
    }

    for lost in [0, 2] {
        cluster[lost].agent().ready().await?;
    }
    let shape = cluster.converged().await?;
    for &spare in &shape.outsiders {
        assert_eq!(cluster[spare].redis.key_count().await?, 0);
    }
    dataset.verify(&mut cluster.client()).await?;
    for member in shape.members() {
        eventually("every copy to be without the deleted key", async || {
            ensure!(cluster[member].redis.key_count().await? == dataset.keys);
            Ok(())
        })
        .await?;
    }
    cluster.finish()
}

#[tokio::test]
async fn nodes_that_all_restart_from_disk_on_new_addresses_find_each_other() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.persistent = true;
    let before = cluster.resize(3, 3).await?;
    let ledger = cluster.traffic(1_000, Workload::default()).await?;

    try_join_all(cluster.nodes().iter().map(|node| node.agent().stop())).await?;
    cluster.nodes().iter().for_each(lab::Node::kill);
    for node in 0..6 {
        cluster[node].redis.restart_elsewhere(Disk::Kept).await?;
    }
    cluster.start_agents(0..6)?;

    let after = cluster.converged().await?;
    assert_eq!(after.slot_layout(), before.slot_layout());
    for node in 0..6 {
        assert_eq!(after.view(node)?.myself().id, before.view(node)?.myself().id, "node {node} was reset");
    }
    ledger.verify().await?;
    cluster.finish()
}
