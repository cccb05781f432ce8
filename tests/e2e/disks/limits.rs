//! A node is started again, as by a rolling update, with a `maxmemory` that may be too low for its shard.

use anyhow::{Result, ensure};
use lab::{Cluster, Dataset, Server, eventually};

use super::{has_written_its_files, persistent, start_on_its_disk};

/// One shard that has been sent 12 MB under this policy.
async fn filled(replicas: usize, maxmemory: &str, policy: &str) -> Result<Cluster> {
    let mut cluster = persistent(Server::Redis72).await?;
    cluster.defaults.redis.extra = vec![format!("maxmemory-policy {policy}"), format!("maxmemory {maxmemory}")];
    cluster.resize(1, replicas).await?;
    Dataset { keys: 600, value_size: 20_000 }.load(&mut cluster.client()).await?;
    Ok(cluster)
}

async fn update(cluster: &mut Cluster, node: usize, maxmemory: &str) -> Result<()> {
    has_written_its_files(cluster, node).await?;
    cluster[node].stop().await?;
    cluster[node].redis.config.extra.push(format!("maxmemory {maxmemory}"));
    start_on_its_disk(cluster, node).await
}

async fn is_held_up(cluster: &Cluster, node: usize) -> Result<()> {
    let condition = cluster.condition("maxmemory-too-low").await?;
    assert!(condition.message.contains(&cluster[node].redis.addr().to_string()), "{condition}");
    assert!(condition.severity == "blocking" && condition.remedy.contains("redis_memory_mb"), "{condition}");
    eventually("/ready to name maxmemory", async || {
        let (code, why) = cluster[node].agent().get("/ready").await?;
        ensure!(code == 503 && why.contains("maxmemory"), "{code} {why}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_full_cache_rolls_at_equal_limits_and_stops_at_the_first_replica_with_a_lower_one() -> Result<()> {
    let mut cluster = filled(1, "10mb", "allkeys-lru").await?;
    assert_ne!(cluster[0].redis.info("stats").await?["evicted_keys"], "0");
    update(&mut cluster, 1, "10mb").await?;
    cluster[1].agent().ready().await?;
    cluster.converged().await?;

    update(&mut cluster, 1, "6mb").await?;

    is_held_up(&cluster, 1).await?;
    eventually("the failover to be refused for that", async || {
        let refused = cluster.fail_over_to(1).await?;
        assert_eq!(refused.code, Some(1));
        ensure!(refused.stderr.contains("maxmemory is below"), "{refused:?}");
        Ok(())
    })
    .await?;
    cluster[1].redis.run(&["CONFIG", "SET", "maxmemory", "10mb"]).await?;
    cluster[1].agent().ready().await?;
    assert_eq!(cluster.converged().await?.primaries(), [0]);
    cluster.finish()
}

#[tokio::test]
async fn an_only_copy_that_restarts_under_a_lower_limit_is_not_ready_whether_or_not_it_evicts() -> Result<()> {
    let run = async |policy| {
        let mut cluster = filled(0, "20mb", policy).await?;

        update(&mut cluster, 0, "6mb").await?;

        is_held_up(&cluster, 0).await?;
        assert_eq!(cluster[0].redis.key_count().await? == 600, policy == "noeviction");
        if policy == "noeviction" {
            cluster[0].redis.run(&["CONFIG", "SET", "maxmemory", "18mb"]).await?;
        } else {
            cluster.set_spec_with(1, 0, "when-full: evict").await?;
        }
        cluster[0].agent().ready().await?;
        cluster.converged().await?;
        cluster.finish()
    };
    tokio::try_join!(run("noeviction"), run("allkeys-lru")).map(drop)
}
