//! A replica that Redis would not let stand, or that lacks writes, is promoted only on the operator's word.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Cluster, Condition, Disk, Shard, Workload, eventually};

use crate::ATTACHE;
use crate::scenario::changes::Changes;
use crate::scenario::conditions::{condition_where, failover_command};

/// Longer than a replica's link may have been down for it to count as in sync at the crash.
const BEHIND_SECONDS: u64 = 5;

#[tokio::test]
async fn a_replica_that_fell_behind_is_not_promoted_and_its_primary_returns_with_every_write() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.persistent = true;
    let shard = cluster.form_led_by(1, 3, 1).await?.shards.remove(0);
    cluster.disable_redis_failover().await?;
    let ledger = cluster.traffic(200, Workload::default()).await?;
    cut_link(&cluster, &shard).await?;
    fallen_behind(&cluster, &shard).await?;

    assert_waits_after_crash(&cluster, &shard, gives_the_age).await?;
    cluster[shard.primary].redis.restart(Disk::Kept).await?;
    cluster[shard.replicas[0]].redis.run(&["CONFIG", "SET", "masterauth", ""]).await?;

    assert_eq!(cluster.converged().await?.shards[0].primary, shard.primary);
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_replica_that_is_barred_from_failover_or_behind_is_promoted_when_the_operator_says_so() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shards = cluster.form_led_by(2, 3, 2).await?.shards;
    let (barred, behind) = (&shards[0], &shards[1]);
    cluster.disable_redis_failover().await?;
    let dataset = cluster.load(200).await?;
    let heir = &cluster[barred.replicas[0]].redis;
    heir.run(&["CONFIG", "SET", "cluster-replica-no-failover", "yes"]).await?;
    eventually("the replicas to have the keys", async || {
        for shard in [barred, behind] {
            let [primary, replica] = [shard.primary, shard.replicas[0]].map(|node| &cluster[node].redis);
            ensure!(replica.key_count().await? == primary.key_count().await?, "one lacks some");
        }
        ensure!(heir.view().await?.myself().is("nofailover"), "the setting does not show yet");
        Ok(())
    })
    .await?;
    cut_link(&cluster, behind).await?;

    let names_the_setting = |condition: &Condition| condition.message.contains("cluster-replica-no-failover");
    assert_waits_after_crash(&cluster, barred, names_the_setting).await?;
    cluster.fail_over_to(barred.replicas[0]).await?.success()?;
    cluster.successor(barred).await?;

    fallen_behind(&cluster, behind).await?;
    assert_waits_after_crash(&cluster, behind, gives_the_age).await?;
    cluster.fail_over_to(behind.replicas[0]).await?.success()?;
    cluster.successor(behind).await?;

    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}

async fn cut_link(cluster: &Cluster, shard: &Shard) -> Result<()> {
    cluster[shard.replicas[0]].redis.run(&["CONFIG", "SET", "masterauth", "wrong"]).await?;
    cluster[shard.primary].redis.run(&["CLIENT", "KILL", "TYPE", "replica"]).await
}

async fn fallen_behind(cluster: &Cluster, shard: &Shard) -> Result<()> {
    eventually("the link to have been down for a while", async || {
        let replication = cluster[shard.replicas[0]].redis.info("replication").await?;
        let down: u64 = replication.get("master_link_down_since_seconds").context("it is up")?.parse()?;
        ensure!(down >= BEHIND_SECONDS, "it has for {down} s");
        Ok(())
    })
    .await
}

/// Kills a shard's primary. Its replica is left as it is, and the status says why and how to overrule that.
async fn assert_waits_after_crash(
    cluster: &Cluster,
    shard: &Shard,
    says_why: impl Fn(&Condition) -> bool,
) -> Result<()> {
    let changes = Changes::so_far(cluster, shard.replicas.clone()).await?;
    let command = failover_command(cluster, shard.replicas[0]);
    cluster[shard.primary].redis.kill();
    let explained = |condition: &Condition| says_why(condition) && condition.remedy.contains(&command);
    changes.none_until(cluster, condition_where(cluster, &["primary-down"], explained)).await?;
    changes.none_for(cluster, Duration::from_secs(2)).await
}

/// Whether the message has a number of seconds, as in `5s`, `5 s` or `5 seconds`.
fn gives_the_age(condition: &Condition) -> bool {
    let message = condition.message.replace(" seconds", "s").replace(" s", "s ");
    let mut words = message.split_whitespace().map(|word| word.trim_matches(|c: char| c.is_ascii_punctuation()));
    words.any(|word| word.strip_suffix('s').and_then(|number| number.parse::<f64>().ok()).is_some_and(|age| age >= 3.0))
}
