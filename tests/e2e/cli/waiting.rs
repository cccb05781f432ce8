//! `wait`: what it takes for success, and what it says otherwise.

use anyhow::Result;
use lab::{Cluster, Disk};

use super::{assert_has, done, fails, json, printed, start};
use crate::ATTACHE;

#[tokio::test]
async fn drained_holds_at_once_before_the_first_start_but_needs_a_valid_spec() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.consul.put(&cluster.key("scaling"), "primary-count: 0\nreplica-count: 0").await?;
    let drained = ["wait", "--for", "drained", "--timeout", "6s"];
    assert_has(&fails(&cluster, 1, &drained).await?, &["timed out after 6s", "to be drained", "at least 1"]);
    cluster.set_spec(3, 3).await?;
    done(&cluster, &drained).await?;
    let told = json(&cluster, &drained).await?;
    assert!(told["cluster"] == "cache" && told["state"] == "drained", "{told}");
    assert!(told["spec"]["primaries"] == 3 && told["spec"]["replicas"] == 3, "{told}");
    assert_has(&fails(&cluster, 1, &["wait", "--timeout", "6s"]).await?, &["to be converged", "No agent"]);
    cluster.finish()
}

#[tokio::test]
async fn a_converged_status_counts_neither_for_a_newer_spec_nor_for_a_window_that_its_leader_did_not_see() -> Result<()>
{
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(1, 0).await?;
    done(&cluster, &["wait"]).await?;

    cluster[0].agent().pause();
    fails(&cluster, 1, &["wait", "--stable", "1s", "--timeout", "3s"]).await?;
    cluster.set_spec_with(1, 0, "# the same counts").await?;
    assert!(cluster.status().await?.is_converged());
    let why = fails(&cluster, 1, &["wait", "--timeout", "6s"]).await?;
    assert!(why.contains("not yet read the latest spec") || why.contains("is stale"), "{why}");

    cluster[0].agent().resume();
    done(&cluster, &["wait"]).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_lapse_starts_the_stability_window_again_or_fails_the_wait_if_asked() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.persistent = true;
    let replica = cluster.resize(1, 1).await?.replicas()[0];
    let patient = start(&cluster, &["wait", "--stable", "10s"])?;
    let strict = start(&cluster, &["wait", "--stable", "10s", "--fail-on-lapse"])?;
    let hurried = start(&cluster, &["wait", "--stable", "14s", "--timeout", "15s"])?;
    for wait in [&patient, &strict, &hurried] {
        printed(wait, "it must hold for").await?;
    }

    cluster[replica].redis.kill();
    assert_eq!(strict.exited().await?.code(), Some(1));
    let address = cluster[replica].redis.addr().to_string();
    assert_has(strict.log().lines().last().unwrap_or_default(), &["did not stay converged for 10s", &address]);
    for wait in [&patient, &hurried] {
        printed(wait, "no longer converged").await?;
    }
    let restarted = std::time::Instant::now();
    cluster[replica].redis.restart(Disk::Kept).await?;

    assert!(patient.exited().await?.success(), "{}", patient.log());
    assert!(restarted.elapsed().as_secs() >= 10, "the window did not start again:\n{}", patient.log());
    assert_eq!(hurried.exited().await?.code(), Some(1));
    assert_has(hurried.log().lines().last().unwrap_or_default(), &["timed out", "last broken by", &address]);
    cluster.finish()
}
