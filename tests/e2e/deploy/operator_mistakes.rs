//! Slips of the operator, on shards that are too full for their slots to move away.

use anyhow::{Context, Result, ensure};
use lab::nomad::Job;
use lab::{Ledger, Server, Workload, eventually};

use super::{SMALL, fill, refused, site};

async fn node_ids(job: &Job) -> Result<Vec<String>> {
    let shape = job.shape().await?;
    shape.members().into_iter().map(|node| Ok(shape.view(node)?.myself().id.clone())).collect()
}

#[tokio::test]
async fn nodes_without_replicas_come_back_from_their_disks_through_an_update_and_a_bad_one() -> Result<()> {
    let mut job = site(3).await?;
    job.up_to(3, 0, &[SMALL]).await?;
    let (dataset, before, ids) = (fill(&job, 3).await?, job.shape().await?, node_ids(&job).await?);
    let ledger = Ledger::start(job.client(), Workload::patient()).covering(dataset);

    // Left out, the memory keeps its value.
    assert!(job.up(&["--var=revision=2"]).await?.contains("replace 3 nodes"));
    assert_eq!(job.operator.status().await?["nodes"][0]["memory"]["max"], 12 << 20);
    refused(&job, &["up", "--var=redis_memory_mb=10"], "Set redis_memory_mb to").await?;
    let older = format!("--var=redis_command={}", Server::Redis62.path()?.display());
    refused(&job, &["up", &older], "whose data Redis 6.2 cannot read").await?;

    let words = "'maxmemory-polcy allkeys-lru': Bad directive";
    refused(&job, &["up", r#"--var=redis_config=["maxmemory-polcy allkeys-lru"]"#], words).await?;
    eventually("the status to have Redis's words", async || {
        let condition = job.operator.condition("redis-unreachable").await?;
        ensure!(condition.message.contains(words), "{condition}");
        Ok(())
    })
    .await?;
    job.up(&["--var=redis_config=[]"]).await?;

    assert_eq!(job.converged_to(3, 0).await?.slot_layout(), before.slot_layout());
    assert_eq!(node_ids(&job).await?, ids);
    let history = job.operator.attache(&["history"]).await?.success()?;
    assert!(!history.contains("move"), "{history}");
    ledger.verify().await?;
    job.finish()
}

#[tokio::test]
async fn scale_is_the_only_step_and_a_stale_count_is_put_back() -> Result<()> {
    let mut job = site(3).await?;
    job.up_to(2, 2, &[SMALL]).await?;
    let first = job.allocations().await?;
    job.attache(&["scale", "--primaries=3", "--replicas=3"]).await?.success()?;
    job.converged_to(3, 3).await?;
    assert_eq!(job.allocations().await?[..4], first);
    job.up(&[]).await?;
    let (dataset, shape, grown) = (fill(&job, 3).await?, job.shape().await?, job.allocations().await?);
    let ledger = Ledger::start(job.client(), Workload::patient()).covering(dataset);

    job.nomad.cli(&["job", "revert", "-detach", "cache", "0"]).await?.success()?;
    eventually("the stopped nodes to be back in other allocations", async || {
        let info: String = job.access.call(&first[0].addr, &["CLUSTER", "INFO"]).await?;
        assert!(info.contains("cluster_state:ok"), "the other shards do not serve: {info}");
        let now = job.allocations().await?;
        let servers: Vec<_> = now.iter().filter(|one| one.redis.pid.is_some()).map(|one| one.index).collect();
        assert!(servers.windows(2).all(|pair| pair[0] != pair[1]), "two servers share a volume: {now:?}");
        ensure!(now.len() == 6 && now[4..].iter().all(|new| grown.iter().all(|old| old.id != new.id)), "{now:?}");
        job.shape().await?.check(3, 3)
    })
    .await?;

    assert_eq!(job.converged_to(3, 3).await?.slot_layout(), shape.slot_layout());
    assert_eq!(job.allocations().await?[..4], first);
    ledger.verify().await?;
    job.finish()
}

#[tokio::test]
async fn a_restart_of_the_job_hands_each_primary_over_first() -> Result<()> {
    let mut job = site(1).await?;
    job.up_to(1, 1, &[SMALL]).await?;
    let (dataset, before) = (fill(&job, 1).await?, job.allocations().await?);
    let ledger = Ledger::start(job.client(), Workload::patient()).covering(dataset);
    let primary = job.shape().await?.shards[0].primary;

    job.nomad.cli(&["alloc", "restart", "-all-tasks", &before[primary].id]).await?.success()?;
    eventually("Redis to run again", async || {
        let now = job.allocations().await?[primary].redis.pid.context("it does not run")?;
        ensure!(Some(now) != before[primary].redis.pid, "it is the same process");
        Ok(())
    })
    .await?;
    assert_ne!(job.converged_to(1, 1).await?.shards[0].primary, primary);
    for batch in ["-batch-size=1", "-batch-size=2"] {
        job.nomad.cli(&["job", "restart", "-yes", "-on-error=fail", batch, "cache"]).await?.success()?;
        job.attache(&["wait", "--stable", "2s"]).await?.success()?;
    }

    // A failover after Redis's death would be one of another kind.
    let failovers = job.operator.failovers().await?;
    assert!(!failovers.is_empty() && failovers.iter().all(|event| event.why.contains("stop")), "{failovers:?}");
    ledger.verify().await?;
    job.finish()
}
