//! Lowering the counts and trading replicas for primaries, with the surplus nodes left as spares.

use std::ops::Range;

use anyhow::{Context, Result};
use lab::{Cluster, Dataset, Workload};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::ATTACHE;

#[tokio::test]
async fn the_highest_indexes_are_drained_whatever_roles_they_had() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(5, 5).await?;
    let ledger = cluster.traffic(500, Workload::default()).await?;
    for high in [9, 8] {
        let shard = cluster.converged().await?.shard_of(high)?.clone();
        if shard.primary != high {
            cluster.fail_over_by_hand(high).await?;
        }
    }

    cluster.set_spec(3, 3).await?;
    cluster.attache(&["wait", "--for", "drained"]).await?.success()?;
    assert_spares(&cluster, 6..10).await?;

    futures::future::try_join_all(cluster.nodes()[6..].iter().map(lab::Node::stop)).await?;
    cluster.converged().await?;
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn fewer_replicas_move_no_slot() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let formed = cluster.resize(3, 6).await?;
    let ledger = cluster.traffic(500, Workload::default()).await?;
    if formed.replicas().contains(&8) {
        cluster.fail_over_by_hand(8).await?;
    }

    let after = cluster.resize(3, 3).await?;

    assert_spares(&cluster, 6..9).await?;
    assert_eq!(after.slot_layout(), formed.slot_layout());
    assert_eq!(cluster.times_called("migrate").await?, 0);
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_replica_becomes_a_primary_when_the_total_stays_the_same() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(3, 6).await?;
    let ledger = cluster.traffic(500, Workload::default()).await?;

    let after = cluster.resize(4, 5).await?;

    assert_eq!(after.members(), Vec::from_iter(0..9));
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn replicas_come_and_go_and_come_again_without_a_slot_moving() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(3, 0).await?;
    let ledger = cluster.traffic(500, Workload::patient()).await?;

    cluster.resize(3, 3).await?;
    cluster.resize(3, 0).await?;
    assert_spares(&cluster, 3..6).await?;
    let after = cluster.resize(3, 3).await?;

    assert_eq!(after.slots_moved_since(&before), 0);
    assert_eq!(ledger.verify().await?.errors, [].into());
    cluster.finish()
}

#[tokio::test]
async fn a_cluster_shrinks_to_one_node_and_grows_again() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(3, 3).await?;
    let ledger = cluster.traffic(500, Workload::default()).await?;

    cluster.resize(1, 0).await?;
    assert_spares(&cluster, 1..6).await?;
    cluster.resize(3, 3).await?;

    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_shrink_can_be_taken_back_in_the_middle_of_its_move() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(4, 4).await?;
    let ledger = cluster.traffic(1_000, Workload::default()).await?;
    cluster.set_spec_with(3, 3, "max-keys-per-second: 30").await?;
    assert_eq!(cluster.mid_move(&before).await?.shards.len(), 4);

    let after = cluster.resize(4, 4).await?;

    assert_eq!(after.members(), before.members());
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_growth_can_turn_into_a_shrink_in_the_middle_of_its_move() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(3, 1).await?;
    let ledger = cluster.traffic(1_000, Workload::default()).await?;
    cluster.set_spec_with(5, 1, "max-keys-per-second: 30").await?;
    cluster.add_nodes(2).await?;
    cluster.mid_move(&before).await?;

    cluster.resize(2, 2).await?;

    assert_spares(&cluster, 4..6).await?;
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_shrink_that_would_not_fit_in_memory_is_refused_with_the_figures() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(2, 0).await?;
    let data = Dataset { keys: 2_000, value_size: 20_000 };
    data.load(&mut cluster.client()).await?;
    cluster.configure("maxmemory", "32mb").await?;
    let ledger = cluster.ledger(Workload::default()).covering(data);

    cluster.set_spec(1, 0).await?;
    let refusal = cluster.condition("would-not-fit").await?;
    assert!(refusal.message.contains("32.0 MiB"), "{refusal}");
    let wait = cluster.attache(&["wait", "--for", "drained", "--timeout", "3s"]).await?;
    assert_eq!(wait.code, Some(1), "{}", wait.text());
    assert_eq!(cluster.shape().await?.shards, before.shards);

    cluster.configure("maxmemory", "256mb").await?;
    cluster.converged().await?;
    ledger.verify().await?;
    cluster.finish()
}

/// Exactly these nodes are outside the cluster, empty and remembered by no member, and their agents become ready.
async fn assert_spares(cluster: &Cluster, spares: Range<usize>) -> Result<()> {
    let shape = cluster.shape().await?;
    assert_eq!(shape.outsiders, Vec::from_iter(spares.clone()));
    for member in shape.members() {
        assert_eq!(shape.view(member)?.known(), shape.members().len(), "node {member} remembers a spare");
    }
    for spare in spares.clone() {
        assert_eq!(shape.view(spare)?.rows.len(), 1, "spare {spare} knows other nodes");
        assert_eq!(cluster[spare].redis.key_count().await?, 0);
    }
    for spare in spares {
        cluster[spare].agent().ready().await?;
    }
    Ok(())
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
