//! The shipped job with `steer`, on one Nomad client without ACLs. tests/hosts has the policy, and several hosts.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use lab::nomad::Job;
use lab::{Impairment, Ledger, Proxy, Workload, eventually, ports, throughout};
use serde_json::json;

use crate::ATTACHE;
use crate::scenario::waits::A_WHILE;

async fn scale(job: &Job, primaries: usize, replicas: usize) -> Result<String> {
    let (primaries, replicas) = (primaries.to_string(), replicas.to_string());
    job.operator.attache(&["scale", "--primaries", &primaries, "--replicas", &replicas]).await?.success()
}

async fn steered() -> Result<Job> {
    let mut job = Job::new("cache", ATTACHE).await?;
    job.variables.insert("steer", "true".into());
    Ok(job)
}

#[tokio::test]
async fn scale_is_the_only_step_and_an_update_after_a_grow_keeps_the_count() -> Result<()> {
    let mut job = steered().await?;
    job.resize(1, 1).await?;
    let first = job.allocations().await?;
    let ledger = Ledger::start(job.client(), Workload::default());
    ledger.progress().await?;

    let said = scale(&job, 2, 2).await?;
    assert!(said.contains("The leader sets the job's count to 4"), "{said}");
    job.converged_to(2, 2).await?;
    assert_eq!(job.allocations().await?[..2], first);

    // With the variables of the first run, as a file of them would have it.
    job.variables.insert("revision", "2".into());
    job.run(2).await?;
    job.converged_to(2, 2).await?;
    let updated = job.allocations().await?;
    assert_ne!(updated[0].id, first[0].id);

    scale(&job, 1, 1).await?;
    job.converged_to(1, 1).await?;
    assert_eq!(job.allocations().await?, updated[..2]);
    let history = job.operator.attache(&["history"]).await?.success()?;
    assert!(history.contains("set the job's count to 2"), "{history}");
    ledger.verify().await?;
    job.finish()
}

#[tokio::test]
async fn the_status_says_why_nomad_places_no_more_and_how_to_end_the_deployment() -> Result<()> {
    let mut job = steered().await?;
    job.variables.insert("distinct_hosts", "true".into());
    job.resize(1, 0).await?;

    scale(&job, 1, 1).await?;
    let pending = eventually("the cause to be named", async || {
        let pending = job.operator.condition("allocation-pending").await?;
        ensure!(pending.message.contains("distinct_hosts"), "{}", pending.message);
        Ok(pending)
    });
    assert!(pending.await?.remedy.contains("`nomad job status cache`"));

    scale(&job, 1, 0).await?;
    let remedy = job.operator.condition("deployment-running").await?.remedy;
    let command: Vec<_> = remedy.split('`').nth(1).unwrap_or_default().split(' ').skip(1).collect();
    job.nomad.cli(&command).await?;
    eventually("the count to fall", async || {
        let count = &job.nomad.json("job/cache").await?["TaskGroups"][0]["Count"];
        ensure!(*count == 1, "it is {count}");
        Ok(())
    })
    .await?;
    job.finish()
}

#[tokio::test]
async fn when_nomad_cannot_be_reached_doctor_prints_the_commands_and_they_work() -> Result<()> {
    let mut job = steered().await?;
    let nowhere = format!("http://127.0.0.1:{}", ports::one()?);
    job.variables.insert("agent_env", json!({ "ATTACHE_NOMAD_ADDR": nowhere }).to_string());
    job.resize(1, 0).await?;
    assert!(job.operator.condition("nomad-unreachable").await?.message.contains(&nowhere));

    for (replicas, count) in [(1, "2"), (0, "1")] {
        scale(&job, 1, replicas).await?;
        eventually("doctor to print the command", async || {
            let said = job.operator.attache(&["doctor"]).await?.text();
            ensure!(said.contains(&format!("`nomad job scale cache node {count}`")), "{said}");
            ensure!(said.contains("`nomad job stop cache` would lose every key"), "{said}");
            Ok(())
        })
        .await?;
        job.nomad.cli(&["job", "scale", "cache", "node", count]).await?.success()?;
        job.converged_to(1, replicas).await?;
    }
    job.finish()
}

#[tokio::test]
async fn a_leader_whose_lease_has_lapsed_sends_nomad_no_order() -> Result<()> {
    /// A lease ends sooner than this after the leader's last pulse.
    const SESSION_TTL: Duration = Duration::from_secs(10);
    static DROPS_PULSES: AtomicBool = AtomicBool::new(false);
    let drop_pulses = |request: &str| {
        let is_pulse = !request.starts_with("GET") && request.contains("attache/pulse");
        (is_pulse && DROPS_PULSES.load(Ordering::Relaxed)).then_some("")
    };
    let impairment = Impairment { answer: Some(drop_pulses), ..Impairment::default() };
    let mut job = steered().await?;
    let to_consul = Proxy::with(job.operator.consul.addr().clone(), impairment).await?;
    let to_nomad = Proxy::start(job.nomad.url().trim_start_matches("http://").parse()?).await?;
    job.variables.insert("consul_addr", format!("http://{}", to_consul.addr()));
    let nomad_addr = format!("http://{}", to_nomad.addr());
    job.variables.insert("agent_env", json!({ "ATTACHE_NOMAD_ADDR": nomad_addr }).to_string());
    job.resize(1, 0).await?;
    let count_is = async |expected: usize| {
        let count = &job.nomad.json("job/cache").await?["TaskGroups"][0]["Count"];
        ensure!(*count == expected, "it is {count}");
        Ok(())
    };

    // The leader knows that the count must rise, and lacks only a way to Nomad.
    to_nomad.cut();
    scale(&job, 1, 1).await?;
    eventually("the leader to have the spec, and to miss Nomad", async || {
        let status = job.operator.status().await?;
        ensure!(status.desired() == Some((1, 1)) && status.condition("nomad-unreachable").is_some(), "{status}");
        Ok(())
    })
    .await?;
    // Its session and its watches go on, so nothing but the lease tells it to stop.
    DROPS_PULSES.store(true, Ordering::Relaxed);
    eventually("the lease to have lapsed", async || {
        let pulse = job.operator.consul.json(&format!("kv/{}?raw", job.operator.key("attache/pulse"))).await?;
        let sent = UNIX_EPOCH + Duration::from_millis(pulse["at"].as_u64().context("there is no pulse")?);
        ensure!(sent.elapsed()? > SESSION_TTL, "the last pulse is {pulse}");
        Ok(())
    })
    .await?;

    to_nomad.mend();
    throughout(A_WHILE, "the count stays", async || count_is(1).await).await?;

    DROPS_PULSES.store(false, Ordering::Relaxed);
    eventually("the count to rise under a new lease", async || count_is(2).await).await?;
    job.finish()
}
