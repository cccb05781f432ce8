//! Nothing waits in silence: not a move, not a step, not a subscriber, and not an agent that is given a huge spec.

use anyhow::{Context, Result, ensure};
use lab::{Cluster, Server, Workload, eventually};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::said;
use crate::ATTACHE;

#[tokio::test]
async fn an_atomic_migration_that_hangs_is_named_cancelled_and_done_by_key() -> Result<()> {
    for server in [Server::Redis8, Server::Valkey9] {
        let mut cluster = Cluster::new(ATTACHE).await?;
        cluster.defaults.redis.server = server;
        cluster.resize(1, 0).await?;
        let ledger = cluster.traffic(500, Workload::patient()).await?;
        // The source's child process sleeps for half an hour after its first key.
        cluster[0].redis.run(&["CONFIG", "SET", "rdb-key-save-delay", "1800000000"]).await?;

        cluster.resize(2, 0).await?;

        let history = cluster.attache(&["history"]).await?.success()?;
        assert!(history.contains("atomic migration made no progress"), "{history}");
        assert!(cluster[0].agent().log().contains("reason=stalled"));
        assert_ne!(cluster.times_called("restore-asking").await?, 0);
        ledger.verify().await?;
        cluster.finish()?;
    }
    Ok(())
}

#[tokio::test]
async fn a_slow_atomic_migration_is_left_to_finish() -> Result<()> {
    for server in [Server::Redis8, Server::Valkey9] {
        let mut cluster = Cluster::new(ATTACHE).await?;
        cluster.defaults.redis.server = server;
        cluster.resize(1, 0).await?;
        lab::Dataset { keys: 560, value_size: 20_000 }.load(&mut cluster.client()).await?;
        // Fourteen seconds for the half that moves.
        cluster[0].redis.run(&["CONFIG", "SET", "rdb-key-save-delay", "50000"]).await?;

        cluster.resize(2, 0).await?;

        assert_eq!(cluster.times_called("restore-asking").await?, 0, "on {server}");
        cluster.finish()?;
    }
    Ok(())
}

#[tokio::test]
async fn a_newcomer_whose_bus_cannot_be_reached_is_named() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(2, 0).await?;
    let nowhere = lab::ports::one()?;

    cluster.set_spec(2, 1).await?;
    let new = cluster.add_node(|node| node.redis.extra.push(format!("cluster-announce-bus-port {nowhere}"))).await?;

    said(&cluster, "blocking", "stalled", &["introduce", "bus ports"]).await?;
    cluster[new].redis.run(&["CONFIG", "SET", "cluster-announce-bus-port", "0"]).await?;
    cluster.converged().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_node_that_becomes_a_spare_closes_its_clients_and_subscribers_that_return() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_led_by(0, 2, 1).await?;
    let open = async |cluster: &Cluster, node: usize, command: &str| {
        let mut stream = TcpStream::connect(cluster[node].redis.addr().to_string()).await?;
        stream.write_all(format!("{command}\r\n").as_bytes()).await?;
        stream.read_u8().await?;
        anyhow::Ok(stream)
    };
    let is_closed = async |mut stream: TcpStream| {
        let closed = tokio::time::timeout(lab::wait::PATIENCE, stream.read_to_end(&mut Vec::new())).await;
        closed.map(drop).context("the connection is still open")
    };
    let mut clients = Vec::new();
    for node in [1, 2] {
        for command in ["SUBSCRIBE news", "PSUBSCRIBE *", "PING"] {
            clients.push(open(&cluster, node, command).await?);
        }
    }
    let mut staying = open(&cluster, 0, "SUBSCRIBE news").await?;

    cluster.resize(1, 0).await?;

    for client in clients {
        is_closed(client).await?;
    }
    is_closed(open(&cluster, 1, "SUBSCRIBE news").await?).await?;
    assert_eq!(cluster[0].redis.call::<u8>(&["PUBLISH", "news", "hello"]).await?, 1);
    assert_ne!(staying.read(&mut [0; 64]).await?, 0);
    cluster.finish()
}

#[tokio::test]
async fn a_spec_past_the_limits_costs_an_agent_little_and_scale_mends_it() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.set_spec_with(1, 0, "on-data-loss: RECREATE").await?;
    cluster.add_nodes(1).await?;
    cluster.converged().await?;
    let (key, agent) = (cluster.key("scaling"), cluster[0].agent());
    let before = agent.peak_resident()?;

    for document in [format!("a: &a [{}]\nb: [{}]", "1,".repeat(15_000), "*a,".repeat(10_000)), "[".repeat(65_000)] {
        cluster.consul.put(&key, document.clone()).await?;
        assert!(agent.condition("spec-invalid").await?.message.contains("nested over 32 deep"));

        let mut scale = cluster.command(&["scale", "--primaries", "1", "--replicas", "0"]);
        scale.env("TMPDIR", cluster.workspace().path());
        let scale = lab::process::run(scale).await?;

        let saved = scale.stderr.trim_end().trim_end_matches('.').rsplit(' ').next().unwrap_or_default();
        assert_eq!(std::fs::read_to_string(saved)?, document);
        assert_eq!(
            cluster.consul.get(&key).await?.unwrap_or_default(),
            "primary-count: 1\nreplica-count: 0\non-data-loss: recreate\n"
        );
        eventually("the agent to take the new spec", async || {
            ensure!(agent.status().await?.condition("spec-invalid").is_none());
            Ok(())
        })
        .await?;
    }
    let grown = agent.peak_resident()? - before;
    assert!(grown < 8 << 20, "the agent's peak memory grew by {grown} bytes");
    cluster.finish()
}
