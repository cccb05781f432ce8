//! Somebody changes the cluster with `redis-cli` while the agents run.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use futures::future::{join_all, try_join_all};
use lab::{Cluster, Dataset, Server, Shape, Workload, eventually, eventually_within, process, throughout};

use crate::ATTACHE;
use crate::scenario::by_hand::set_slot;
use crate::scenario::keys::{ensure_served, fill_slot, replicated};
use crate::scenario::waits::{A_WHILE, SOON};

#[tokio::test]
async fn a_reshard_by_redis_cli_is_left_alone_until_it_has_ended() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    // The reshard then lasts for several of the leader's looks.
    cluster.defaults.redis.delay = Duration::from_millis(1);
    cluster.form_led_by(3, 3, 3).await?;
    let ledger = cluster.traffic(10_000, Workload { keys_per_writer: 100, ..Workload::patient() }).await?;
    let mut reshard = process::command(Server::default().cli()?);
    reshard.args(["--cluster", "reshard", &cluster[0].redis.announced().to_string(), "--cluster-yes"]);
    reshard.args(["--cluster-from", &cluster[0].redis.id().await?, "--cluster-to", &cluster[1].redis.id().await?]);
    reshard.args(["--cluster-slots", "300"]);
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).map(|since| since.as_millis() as u64);

    let start = now()?;
    let output = tokio::time::timeout(2 * SOON, process::run(reshard)).await.context("waiting for redis-cli")??;
    let span = start..now()?;

    let last_words: Vec<_> = output.stdout.lines().rev().take(3).chain(output.stderr.lines()).collect();
    ensure!(output.code == Some(0), "redis-cli exited with {:?}: {last_words:?}", output.code);
    cluster.converged().await?;
    let history = cluster.history().await?;
    let meddling: Vec<_> =
        history.iter().filter(|step| span.contains(&step.started_at)).map(|step| &step.what).collect();
    ensure!(meddling.is_empty(), "{} steps began while redis-cli ran, as: {}", meddling.len(), meddling[0]);
    ledger.verify().await?;
    cluster.finish()
}

/// What is done to a converged 3+3. Each starts from the first shard, whichever nodes are in it by then.
#[derive(Clone, Copy, Debug)]
enum Slip {
    Failover,
    Takeover,
    ForgetReplicaOnOne,
    ForgetReplicaOnAll,
    ForgetPrimaryOnOne,
    ReplicateAnother,
    ResetReplica,
    DeleteSlotsOnOwner,
    DeleteSlotsOnAll,
    Importing,
    Migrating,
    AssignOnBystander,
    AssignOnTarget,
    BumpEpoch,
}

#[tokio::test]
async fn roles_that_are_changed_by_hand_settle_with_every_key() -> Result<()> {
    assert_settled(&[Slip::Failover, Slip::Takeover, Slip::ReplicateAnother, Slip::ResetReplica, Slip::BumpEpoch]).await
}

#[tokio::test]
async fn slots_that_are_marked_or_assigned_on_one_node_settle_with_every_key() -> Result<()> {
    assert_settled(&[Slip::Importing, Slip::Migrating, Slip::AssignOnBystander, Slip::AssignOnTarget]).await
}

#[tokio::test]
async fn a_slot_that_is_deleted_by_hand_goes_back_to_the_node_that_has_its_keys() -> Result<()> {
    assert_settled(&[Slip::DeleteSlotsOnOwner, Slip::DeleteSlotsOnAll]).await
}

/// Redis bans a forgotten ID for a minute, and from 7.2 spreads the ban, so each of these has a cluster of its own.
#[tokio::test]
async fn a_live_node_that_is_forgotten_by_hand_is_taken_back_or_the_cause_is_named() -> Result<()> {
    let run = async |slip| {
        let (cluster, shape, dataset) = loaded().await?;
        commit(&cluster, &shape, slip, 0).await?;

        eventually_within(SOON, &format!("{slip:?} to be settled or named"), async || {
            let status = cluster.status().await?;
            if !status.conditions().iter().any(|condition| condition.to_string().contains("CLUSTER FORGET")) {
                at_rest(&cluster, A_WHILE).await.with_context(|| format!("the status was {status}"))?;
            }
            Ok(())
        })
        .await?;

        let mut keys = 0;
        for primary in cluster.shape().await?.primaries() {
            keys += cluster[primary].redis.key_count().await?;
        }
        assert_eq!(keys, dataset.keys, "after {slip:?}");
        cluster.finish()
    };
    try_join_all([Slip::ForgetReplicaOnOne, Slip::ForgetReplicaOnAll, Slip::ForgetPrimaryOnOne].map(run))
        .await
        .map(drop)
}

async fn loaded() -> Result<(Cluster, Shape, Dataset)> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.node_timeout = Duration::from_secs(3);
    let shape = cluster.form_led_by(2, 3, 3).await?;
    let dataset = cluster.load(600).await?;
    Ok((cluster, shape, dataset))
}

/// Fails unless the cluster stays converged, since a slip can take a moment to spread.
async fn at_rest(cluster: &Cluster, span: Duration) -> Result<Shape> {
    throughout(span, "it stays converged", async || cluster.check_converged(3, 3).await.map(drop)).await?;
    cluster.check_converged(3, 3).await
}

/// After each slip the cluster converges by itself, with every key.
async fn assert_settled(slips: &[Slip]) -> Result<()> {
    let ((cluster, mut shape, dataset), mut keys) = (loaded().await?, Vec::new());
    for &slip in slips {
        let slot = *shape.shards[0].slots.last().context("the shard has no slots")?;
        keys.extend(fill_slot(&cluster, slot, 10).await?);
        for shard in &shape.shards {
            replicated(&cluster, shard.primary, shard.replicas[0]).await?;
        }

        commit(&cluster, &shape, slip, slot).await?;

        shape = eventually_within(SOON, &format!("{slip:?} to be settled"), async || {
            let status = cluster.status().await?;
            at_rest(&cluster, Duration::from_secs(1)).await.with_context(|| format!("the status was {status}"))
        })
        .await?;
        dataset.verify(&mut cluster.client()).await.with_context(|| format!("after {slip:?}"))?;
        ensure_served(&cluster, &keys).await.with_context(|| format!("after {slip:?}"))?;
    }
    cluster.finish()
}

/// `full` is a slot of the first shard that has keys.
async fn commit(cluster: &Cluster, shape: &Shape, slip: Slip, full: u16) -> Result<()> {
    let shard = &shape.shards[0];
    let [primary, other, third] = [0, 1, 2].map(|shard| &cluster[shape.shards[shard].primary].redis);
    let replica = &cluster[shard.replicas[0]].redis;
    let (primary_id, replica_id, other_id) = (primary.id().await?, replica.id().await?, other.id().await?);
    let mut empty = full;
    for &slot in &shard.slots {
        if primary.key_count_in(slot).await? == 0 {
            empty = slot;
            break;
        }
    }
    let on_all_but = async |spared: Option<usize>, words: &[&str]| {
        let nodes = shape.members().into_iter().filter(|&node| Some(node) != spared);
        // Gossip may have been quicker on some.
        let replies = join_all(nodes.map(|node| cluster[node].redis.run(words))).await;
        ensure!(replies.iter().any(Result::is_ok), "every node refused: {replies:?}");
        Ok(())
    };
    match slip {
        Slip::Failover => cluster.fail_over_by_hand(shard.replicas[0]).await.map(drop),
        Slip::Takeover => {
            replica.run(&["CLUSTER", "FAILOVER", "TAKEOVER"]).await?;
            eventually("the primary to step down", async || {
                ensure!(primary.view().await?.myself().primary.is_some(), "it has not");
                Ok(())
            })
            .await
        }
        Slip::ForgetReplicaOnOne => other.run(&["CLUSTER", "FORGET", &replica_id]).await,
        Slip::ForgetReplicaOnAll => on_all_but(Some(shard.replicas[0]), &["CLUSTER", "FORGET", &replica_id]).await,
        Slip::ForgetPrimaryOnOne => other.run(&["CLUSTER", "FORGET", &primary_id]).await,
        Slip::ReplicateAnother => replica.run(&["CLUSTER", "REPLICATE", &other_id]).await,
        Slip::ResetReplica => replica.run(&["CLUSTER", "RESET", "SOFT"]).await,
        Slip::DeleteSlotsOnOwner => primary.run(&["CLUSTER", "DELSLOTS", &full.to_string()]).await,
        Slip::DeleteSlotsOnAll => on_all_but(None, &["CLUSTER", "DELSLOTS", &full.to_string()]).await,
        Slip::Importing => set_slot(other, full, &["IMPORTING", &primary_id]).await,
        Slip::Migrating => set_slot(primary, full, &["MIGRATING", &other_id]).await,
        Slip::AssignOnBystander => set_slot(third, empty, &["NODE", &other_id]).await,
        Slip::AssignOnTarget => set_slot(other, empty, &["NODE", &other_id]).await,
        Slip::BumpEpoch => {
            replica.run(&["CLUSTER", "BUMPEPOCH"]).await?;
            other.run(&["CLUSTER", "BUMPEPOCH"]).await
        }
    }
}
