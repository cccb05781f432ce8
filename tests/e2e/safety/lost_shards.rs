//! Every copy of some slots is gone, or too many primaries for an election: attache waits for the operator's word.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::ledger::Promise;
use lab::redis::{SLOTS, slot_of};
use lab::{Cluster, Dataset, Disk, Ledger, Workload, throughout};

use crate::ATTACHE;

const KEYS: usize = 1_000;
/// Well past the agents' grace period.
const A_WHILE: Duration = Duration::from_secs(5);

#[tokio::test]
async fn a_lost_shard_is_named_and_stays_lost_until_the_operator_accepts_it() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shard = cluster.resize(3, 3).await?.shards.remove(1);
    let ledger = cluster.traffic(KEYS, Workload::default()).await?;

    replace_at_once(&mut cluster, &shard.nodes()).await?;
    assert_waits_on_the_loss_of(&cluster, &shard.slots).await?;
    assert_eq!(cluster.attache(&["recover"]).await?.code, Some(2));
    cluster.attache(&["recover", "--accept-data-loss"]).await?.success()?;

    assert_serves_again_without(&cluster, &shard.slots, ledger).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_lost_shard_is_recreated_if_the_spec_says_so() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shard = cluster.resize(3, 3).await?.shards.remove(1);
    cluster.set_spec_with(3, 3, "on-data-loss: recreate").await?;
    let ledger = cluster.traffic(KEYS, Workload::default()).await?;

    replace_at_once(&mut cluster, &shard.nodes()).await?;
    cluster.end_sessions(shard.nodes()).await?;

    assert_serves_again_without(&cluster, &shard.slots, ledger).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_cluster_that_is_lost_whole_is_not_formed_anew_until_the_operator_accepts_it() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(2, 2).await?;
    let ledger = cluster.traffic(KEYS, Workload::default()).await?;
    let all = (0..SLOTS as u16).collect();

    replace_at_once(&mut cluster, &[0, 1, 2, 3]).await?;
    assert_waits_on_the_loss_of(&cluster, &all).await?;
    cluster.attache(&["recover", "--accept-data-loss"]).await?.success()?;

    assert_serves_again_without(&cluster, &all, ledger).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_cluster_that_is_lost_whole_is_recreated_once_the_spec_says_so() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(2, 2).await?;
    let ledger = cluster.traffic(KEYS, Workload::default()).await?;

    replace_at_once(&mut cluster, &[0, 1, 2, 3]).await?;
    cluster.end_sessions(0..4).await?;
    cluster.condition("slots-lost").await?;
    cluster.set_spec_with(2, 2, "on-data-loss: recreate").await?;

    assert_serves_again_without(&cluster, &(0..SLOTS as u16).collect(), ledger).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_shard_that_is_only_away_is_not_recreated_and_returns_with_its_data() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.persistent = true;
    let before = cluster.resize(3, 3).await?;
    cluster.set_spec_with(3, 3, "on-data-loss: recreate").await?;
    let ledger = cluster.traffic(KEYS, Workload::confirmed()).await?;
    let shard = &before.shards[1];

    shard.nodes().into_iter().rev().for_each(|node| cluster[node].kill());
    cluster.condition("slots-unavailable").await?;
    assert_nobody_takes(&cluster, &shard.slots).await?;
    for node in shard.nodes() {
        cluster[node].redis.restart(Disk::Kept).await?;
        cluster.start_agent(node)?;
    }

    assert_eq!(cluster.converged().await?.slot_layout(), before.slot_layout());
    ledger.verify_confirmed().await?;
    cluster.finish()
}

#[tokio::test]
async fn with_most_primaries_gone_a_replica_takes_over_on_the_word_of_the_operator() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(3, 3).await?;
    let ledger = cluster.traffic(KEYS, Workload::confirmed()).await?;
    let shards = &before.shards[1..];

    // A kill waits for its process to end, and between two the cluster would still have a quorum.
    shards.iter().for_each(|shard| cluster[shard.primary].redis.pause());
    shards.iter().for_each(|shard| cluster[shard.primary].kill());
    let stuck = cluster.condition("no-quorum").await?;
    assert!(stuck.remedy.contains("attache failover"), "{stuck}");
    assert_nobody_takes(&cluster, &(&shards[0].slots | &shards[1].slots)).await?;

    // One takeover restores the quorum, with which Redis elects the other replica itself.
    let replica = cluster[shards[0].replicas[0]].redis.addr().to_string();
    cluster.attache(&["failover", &replica]).await?.success()?;
    for shard in shards {
        cluster.successor(shard).await?;
        cluster.add_replacement(shard.primary).await?;
        cluster.end_session(shard.primary).await?;
    }

    assert_eq!(cluster.converged().await?.slot_layout(), before.slot_layout());
    ledger.verify_confirmed().await?;
    cluster.finish()
}

/// Kills the nodes before any of them can step in for another, and starts empty ones in their places.
async fn replace_at_once(cluster: &mut Cluster, nodes: &[usize]) -> Result<()> {
    nodes.iter().for_each(|&node| cluster[node].agent().kill());
    nodes.iter().for_each(|&node| cluster[node].redis.kill());
    cluster.add_nodes(nodes.len()).await.map(drop)
}

/// The status says which slots are lost and what the choices are, and nothing is done about them.
async fn assert_waits_on_the_loss_of(cluster: &Cluster, slots: &BTreeSet<u16>) -> Result<()> {
    let lost = cluster.condition("slots-lost").await?;
    let range = slots.first().zip(slots.last()).map(|(first, last)| format!("{first}-{last}")).unwrap_or_default();
    assert!(lost.message.contains(&range), "{lost}");
    assert!(lost.remedy.contains("recover --accept-data-loss") && lost.remedy.contains("on-data-loss"), "{lost}");
    assert_nobody_takes(cluster, slots).await
}

async fn assert_nobody_takes(cluster: &Cluster, slots: &BTreeSet<u16>) -> Result<()> {
    throughout(A_WHILE, "the slots have no live owner", async || {
        let shape = cluster.shape().await?;
        ensure!(shape.shards.iter().all(|shard| shard.slots.is_disjoint(slots)), "one has taken them:\n{shape}");
        Ok(())
    })
    .await
}

/// The cluster converges and takes writes, and exactly the keys of the `lost` slots are gone.
async fn assert_serves_again_without(cluster: &Cluster, lost: &BTreeSet<u16>, ledger: Ledger) -> Result<()> {
    cluster.converged().await?;
    ledger.progress().await?;
    let (report, client) = (ledger.stop().await, &mut cluster.client());
    let elsewhere = report.lost_in(client, Promise::Acknowledged, |slot| !lost.contains(&slot)).await?;
    assert_eq!(elsewhere, [""; 0]);
    let expected: Vec<_> = (0..KEYS).map(Dataset::key).filter(|key| lost.contains(&slot_of(key.as_bytes()))).collect();
    assert_eq!(Dataset::new(KEYS).damaged(client).await?, expected);
    Ok(())
}
