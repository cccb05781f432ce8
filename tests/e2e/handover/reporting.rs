//! What a stop leaves behind is reported truly, by the agent's exit status and by `converged`.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::{Cluster, throughout};

use crate::ATTACHE;

#[tokio::test]
async fn an_agent_that_cannot_hand_over_uses_all_its_time_and_exits_with_1() -> Result<()> {
    const STOP_TIMEOUT: Duration = Duration::from_secs(6);
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.flags.set("--stop-timeout", humantime::format_duration(STOP_TIMEOUT).to_string());
    let shard = cluster.form_led_by(1, 2, 2).await?.shards.remove(0);
    cluster[shard.replicas[0]].stop().await?;
    cluster.consul.process().expect("Consul runs").pause();

    let start = Instant::now();
    let status = cluster[shard.primary].agent().stop().await?;

    assert_eq!(status.code(), Some(1), "it ended after {:.1?}", start.elapsed());
    assert!(start.elapsed() >= STOP_TIMEOUT, "it gave up after {:.1?}", start.elapsed());
    cluster.finish()
}

#[tokio::test]
async fn a_replica_whose_agent_was_stopped_is_no_longer_counted() -> Result<()> {
    assert_unconverged_until_replaced(0).await
}

#[tokio::test]
async fn a_replica_whose_agent_led_and_was_stopped_is_no_longer_counted() -> Result<()> {
    assert_unconverged_until_replaced(1).await
}

/// Stops the agent of the one replica, and leaves its Redis up for a while, as Nomad does.
async fn assert_unconverged_until_replaced(leader: usize) -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.node_timeout = Duration::from_secs(2);
    cluster.form_led_by(leader, 1, 1).await?;

    assert!(cluster[1].agent().stop().await?.success());

    throughout(Duration::from_secs(4), "the cluster is not converged", async || {
        let status = cluster.status().await?;
        ensure!(!status.is_converged(), "the status is {status}");
        Ok(())
    })
    .await?;
    cluster.condition("node-leaving").await?;
    cluster[1].redis.stop().await?;
    let successor = cluster.add_replacement(1).await?;
    assert_eq!(cluster.converged().await?.replicas(), [successor]);
    cluster.finish()
}
