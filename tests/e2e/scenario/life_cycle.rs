//! One pass through a cluster's life under load, for the tests that vary the server or its security.

use anyhow::{Result, ensure};
use lab::{Cluster, Dataset, Disk, Workload, eventually};

/// Forms 2+2, grows to 3+3, replaces a primary, crashes another and shrinks to 2+2, losing no write on the way.
pub async fn run(cluster: &mut Cluster) -> Result<()> {
    cluster.resize(2, 2).await?;
    let dataset = cluster.load(200).await?;

    let ledger = cluster.ledger(Workload::default());
    let stopped = cluster.resize(3, 3).await?.shards.remove(0);
    cluster[stopped.primary].stop().await?;
    ensure!(cluster.shape().await?.primaries().contains(&stopped.replicas[0]), "the primary did not hand over");
    cluster.add_replacement(stopped.primary).await?;
    let crashed = cluster.converged().await?.shards.remove(1);
    ledger.verify().await?;

    let ledger = cluster.ledger(Workload::confirmed());
    ledger.progress().await?;
    cluster[crashed.primary].redis.kill();
    cluster.successor(&crashed).await?;
    cluster[crashed.primary].redis.restart(Disk::Wiped).await?;
    cluster.converged().await?;
    ledger.verify_confirmed().await?;

    let ledger = cluster.ledger(Workload::default());
    cluster.set_spec(2, 2).await?;
    cluster.attache(&["wait", "--for", "drained"]).await?.success()?;
    let mut spares: Vec<_> = cluster.converged().await?.outsiders.iter().map(|&node| cluster[node].index).collect();
    spares.sort_unstable();
    ensure!(spares == [4, 5], "the spares have the indexes {spares:?}");
    ledger.verify().await?;
    every_copy_is_exact(cluster, dataset).await
}

/// A replica that missed the removal of moved keys would bring them back one day.
async fn every_copy_is_exact(cluster: &Cluster, dataset: Dataset) -> Result<()> {
    dataset.verify(&mut cluster.client()).await?;
    eventually("each replica to hold as many keys as its primary", async || {
        for shard in cluster.shape().await?.shards {
            let expected = cluster[shard.primary].redis.key_count().await?;
            for replica in shard.replicas {
                let found = cluster[replica].redis.key_count().await?;
                ensure!(found == expected, "node {replica} has {found} keys, and its primary {expected}");
            }
        }
        Ok(())
    })
    .await
}
