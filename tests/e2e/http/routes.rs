//! An agent's HTTP routes: what they answer, and that neither Consul nor other clients can hold them up.

use std::io::ErrorKind;

use anyhow::{Result, ensure};
use lab::{Agent, Cluster, Disk, eventually};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::ATTACHE;

const CHECKS: [&str; 5] = ["/live", "/ready", "/clusterinfo/state/ok", "/primary", "/replica"];

#[tokio::test]
async fn each_check_passes_only_when_it_should_and_a_refusal_says_why() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.set_spec(1, 1).await?;
    cluster.add_nodes(1).await?;
    passes_only(cluster[0].agent(), &["/live"]).await?;

    let shard = cluster.resize(1, 1).await?.shards.remove(0);
    let (primary, replica) = (&cluster[shard.primary], &cluster[shard.replicas[0]]);
    passes_only(primary.agent(), &["/live", "/ready", "/clusterinfo/state/ok", "/primary"]).await?;
    passes_only(replica.agent(), &["/live", "/ready", "/clusterinfo/state/ok", "/replica"]).await?;
    assert!(replica.agent().get("/primary").await?.1.ends_with("is a replica"));

    replica.redis.kill();
    passes_only(replica.agent(), &["/live"]).await?;
    assert!(replica.agent().get("/clusterinfo/state/ok").await?.1.ends_with("does not answer"));
    cluster.finish()
}

#[tokio::test]
async fn only_the_leader_exposes_the_clusters_series_and_every_route_outlives_consul() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(1, 1).await?;
    let leads = cluster.leader().await?;
    let (leader, follower) = (cluster[leads].agent(), cluster[1 - leads].agent());
    follower.ready().await?;

    assert_eq!(leader.metric("attache_cluster_desired_nodes", "primary").await?, Some(1.0));
    assert_eq!(leader.metric("attache_cluster_serving_nodes", "").await?, Some(2.0));
    assert!(leader.metric("attache_steps_total", r#"kind="replicate",outcome="done""#).await? >= Some(1.0));
    assert_eq!(follower.metric("attache_leader", "").await?, Some(0.0));
    assert!(!follower.ok("/metrics").await?.contains("attache_cluster_"));
    eventually("the follower to show the leader's status", async || {
        let status = follower.status().await?;
        ensure!(status["cluster_status"]["converged"] == true && status["cluster_status"]["stale"] == false);
        Ok(())
    })
    .await?;

    // A Consul that hangs is worse than one that is gone: connections to it open, and nothing comes back.
    cluster.consul.process().expect("Consul was started").pause();
    eventually("the follower to miss Consul", async || {
        for route in ["/live", "/ready", "/clusterinfo/state/ok", "/"] {
            assert_eq!(follower.get(route).await?.0, 200, "{route}");
        }
        ensure!(follower.status().await?["cluster_status"].is_null());
        ensure!(follower.metric("attache_consul_reachable", "").await? == Some(0.0));
        Ok(())
    })
    .await?;
    cluster.finish()
}

#[tokio::test]
async fn an_agent_stops_saying_that_a_peer_is_missing_when_nothing_but_the_link_has_changed() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_led_by(0, 1, 2).await?;
    let until_it_misses = async |cluster: &Cluster, misses: bool| {
        eventually("the agent to say what its node sees", async || {
            let status = cluster[1].agent().status().await?;
            ensure!(status["node_sees"].to_string().contains("node-missing") == misses, "{status}");
            Ok(())
        })
        .await
    };
    cluster[2].redis.kill();
    until_it_misses(&cluster, true).await?;

    // A new record would have it look again.
    cluster.consul.kill();
    cluster[2].redis.restart(Disk::Kept).await?;

    until_it_misses(&cluster, false).await?;
    cluster.finish()
}

#[tokio::test]
async fn slow_and_oversized_requests_do_not_keep_out_a_health_check() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(1, 0).await?;
    let agent = cluster[0].agent();
    agent.ready().await?;

    // Several times as many as the agent keeps open. Each ends unanswered, pushed out or timed out.
    let mut stalled = Vec::new();
    for number in 0..400 {
        stalled.push(send(agent, ["", "GET /ready HTTP/1.1\r\nHost: slow"][number % 2]).await?);
        if number % 50 == 49 {
            agent.ok("/ready").await?;
            let files = std::fs::read_dir(format!("/proc/{}/fd", agent.pid()))?.count();
            assert!(files < 200, "the agent has {files} files open");
        }
    }
    for stream in stalled {
        assert_eq!(answer(stream).await?, "");
    }

    let long_header = format!("GET /ready HTTP/1.1\r\nCookie: {}\r\n\r\n", "x".repeat(100_000));
    let endless_body = "POST /ready HTTP/1.1\r\nContent-Length: 9000000000\r\n\r\nx";
    for (request, code) in
        [(&*long_header, 431), (endless_body, 405), ("\x16\x03\x01", 400), ("GET /no HTTP/1.0\r\n\r\n", 404)]
    {
        let answer = answer(send(agent, request).await?).await?;
        assert_eq!(answer.split(' ').nth(1), Some(&*code.to_string()), "{answer}");
    }
    agent.ok("/ready").await?;
    cluster.finish()
}

async fn passes_only(agent: &Agent, passing: &[&str]) -> Result<()> {
    eventually(&format!("only {passing:?} to pass"), async || {
        for route in CHECKS {
            let (code, body) = agent.get(route).await?;
            let right = if passing.contains(&route) {
                (code, &*body) == (200, "ok")
            } else {
                code == 503 && body.contains(' ')
            };
            ensure!(right, "{route} answers {code}: {body}");
        }
        Ok(())
    })
    .await
}

async fn send(agent: &Agent, request: &str) -> Result<TcpStream> {
    let mut stream = TcpStream::connect(agent.addr().to_string()).await?;
    // The agent may refuse a long request before all of it is sent.
    let _ = stream.write_all(request.as_bytes()).await;
    Ok(stream)
}

/// All that the agent sends until it closes the connection.
async fn answer(mut stream: TcpStream) -> Result<String> {
    let mut bytes = Vec::new();
    match tokio::time::timeout(lab::wait::PATIENCE, stream.read_to_end(&mut bytes)).await? {
        Err(error) if error.kind() != ErrorKind::ConnectionReset => Err(error.into()),
        _ => Ok(String::from_utf8(bytes)?),
    }
}
