//! An agent that has lost the lock without knowing it must not act beside its successor.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Cluster, Proxy, eventually, throughout};

use crate::ATTACHE;

/// Only a real Consul shows that it takes the transaction which frees a lock from a live session.
#[tokio::test]
async fn a_frozen_leader_loses_the_lock_by_its_pulse_though_its_session_lives_on() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_led_by(0, 3, 0).await?;
    let lock = cluster.consul.json(&format!("kv/{}", cluster.key("attache/leader"))).await?;
    let session = lock[0]["Session"].as_str().context("the lock is free")?;

    cluster[0].agent().pause();
    eventually("a successor", async || {
        cluster.consul.renew_session(session).await?;
        ensure!(cluster.status().await?["leader"]["index"] != 0, "the old leader's status stands");
        Ok(())
    })
    .await?;
    cluster[0].agent().resume();

    steps_down(&cluster, 0).await?;
    cluster.resize(2, 1).await?;
    assert_ne!(cluster.leader().await?, 0);
    cluster.finish()
}

async fn steps_down(cluster: &Cluster, node: usize) -> Result<()> {
    eventually("the old leader to notice", async || {
        ensure!(cluster[node].agent().status().await?["leader"] == false, "it still says that it leads");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_dead_leaders_session_is_ended_by_another_agent_and_a_frozen_leaders_is_not() -> Result<()> {
    const ENDED: &str = "so its session is ended";
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_led_by(0, 3, 0).await?;
    let has_ended = || (1..3).any(|node| cluster[node].agent().log().contains(ENDED));
    let lock = cluster.consul.get(&cluster.key("attache/leader")).await?;

    cluster[0].agent().pause();
    for node in 1..3 {
        cluster[node].redis.run(&["CLIENT", "KILL", "TYPE", "normal"]).await?;
    }
    throughout(Duration::from_secs(3), "the lock stays", async || {
        ensure!(!has_ended() && cluster.consul.get(&cluster.key("attache/leader")).await? == lock);
        Ok(())
    })
    .await?;
    cluster[0].agent().resume();
    cluster.attache(&["wait", "--stable", "3s"]).await?.success()?;
    cluster[0].agent().kill();

    eventually("a successor", async || {
        ensure!(cluster.status().await?["leader"]["index"] != 0 && has_ended());
        Ok(())
    })
    .await?;
    cluster.finish()
}

#[tokio::test]
async fn a_leader_that_cannot_learn_of_its_lost_session_stops_when_it_meets_its_successor() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let proxy = Proxy::start(cluster.consul.addr().clone()).await?;
    let old = cluster.add_node(|node| _ = node.flags.set("--consul-addr", format!("http://{}", proxy.addr()))).await?;
    assert_eq!(cluster.leader().await?, old);
    cluster.resize(1, 1).await?;

    proxy.freeze();
    cluster.end_session(old).await?;

    let farewell = eventually("the old leader to stop", async || {
        let log = cluster[old].agent().log();
        log.lines().find(|line| line.contains("no longer the leader")).map(str::to_owned).context("it has not")
    })
    .await?;
    assert!(!farewell.contains("could not be renewed"), "it led until its lease ran out: {farewell}");
    assert_ne!(cluster.leader().await?, old);
    eventually("only the successor to be connected", async || {
        for node in cluster.nodes() {
            let clients: String = node.redis.call(&["CLIENT", "LIST"]).await?;
            let mut names: Vec<_> =
                clients.split(' ').filter(|field| field.starts_with("name=attache-leader:cache:")).collect();
            names.dedup();
            ensure!(names.len() == 1, "a node has the connections {names:?}");
        }
        Ok(())
    })
    .await?;
    proxy.mend();
    cluster.converged().await?;
    cluster.finish()
}
