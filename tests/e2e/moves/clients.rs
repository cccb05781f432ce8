//! Clients that are slow to hear of a move or a failover. `make clients` runs the real libraries.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Cluster, Server, Signal, eventually, throughout};
use redis::aio::MultiplexedConnection;

use super::{cluster_of, tag};

/// Longer than a node stays when no client comes.
const LONG_ENOUGH: Duration = Duration::from_secs(5);

async fn client_of(library: &str, cluster: &Cluster, node: usize) -> Result<MultiplexedConnection> {
    let mut connection = cluster[node].redis.connect().await?;
    redis::cmd("CLIENT").arg(("SETINFO", "LIB-NAME", library)).exec_async(&mut connection).await?;
    Ok(connection)
}

/// Fails unless the node answers `MOVED` for the slot.
async fn redirects(connection: &mut MultiplexedConnection, slot: u16) -> Result<()> {
    let answer = redis::Cmd::get(tag(slot)).exec_async(connection).await;
    ensure!(answer.as_ref().is_err_and(|error| error.code() == Some("MOVED")), "it answers {answer:?}");
    Ok(())
}

#[tokio::test]
async fn slots_are_opened_one_at_a_time_until_redis_py_has_found_the_new_primary() -> Result<()> {
    for server in [Server::Redis72, Server::Valkey9] {
        let mut cluster = cluster_of(server, "keys").await?;
        cluster.resize(1, 0).await?;
        let keys = cluster.load(20_000).await?;
        let _at_the_source = client_of("redis-py", &cluster, 0).await?;

        cluster.set_spec(2, 0).await?;
        cluster.add_nodes(1).await?;
        let mut seen = Vec::new();
        eventually("three slots to have moved", async || {
            let (source, target) = (cluster[0].redis.view().await?, cluster[1].redis.view().await?);
            seen.push((source.myself().open_slots.len(), target.myself().slot_count()));
            ensure!(target.myself().slot_count() >= 3, "fewer have");
            Ok(())
        })
        .await?;
        assert!(seen.iter().all(|(open, moved)| *open <= 1 && *moved < 128), "open and moved: {seen:?}");

        let _at_the_target = client_of("redis-py", &cluster, 1).await?;
        cluster.converged_to(2, 0).await?;
        // Each window is closed under a new epoch.
        let windows = cluster[1].redis.times_called("cluster|bumpepoch").await?;
        assert!(windows < 100, "the rest went in {windows} windows");
        keys.verify(&mut cluster.client()).await?;
        cluster.finish()?;
    }
    Ok(())
}

#[tokio::test]
async fn a_stop_in_the_middle_of_a_grow_is_not_slowed_for_redis_py() -> Result<()> {
    let mut cluster = cluster_of(Server::Redis72, "keys").await?;
    cluster.resize(1, 0).await?;
    let keys = cluster.load(2_000).await?;
    let _at_the_source = client_of("redis-py", &cluster, 0).await?;
    cluster.set_spec(2, 0).await?;
    cluster.add_nodes(1).await?;
    cluster.shape_where("the first slot to move", |shape| shape.shards.len() == 2).await?;

    assert!(cluster[0].agent().stop().await?.success());

    assert_eq!(cluster[1].redis.view().await?.myself().slot_count(), lab::redis::SLOTS);
    let windows = cluster[1].redis.times_called("cluster|bumpepoch").await?;
    assert!(windows < 100, "they went in {windows} windows");
    keys.verify(&mut cluster.client()).await?;
    cluster.finish()
}

#[tokio::test]
async fn an_emptied_primary_answers_moved_until_its_clients_have_gone() -> Result<()> {
    let mut cluster = cluster_of(Server::Redis72, "auto").await?;
    let slot = *cluster.resize(2, 0).await?.shard_of(1)?.slots.first().context("it has no slots")?;
    let mut client = cluster[1].redis.connect().await?;

    cluster.set_spec(1, 0).await?;
    eventually("the slot to move", async || redirects(&mut client, slot).await).await?;
    eventually("the status to say what the reset waits for", async || {
        redirects(&mut client, slot).await?;
        let condition = cluster.status().await?.condition("node-leaving").context("it does not")?;
        ensure!(condition.message.contains("MOVED"), "it says {}", condition.message);
        Ok(())
    })
    .await?;
    throughout(LONG_ENOUGH, "the client is sent on", async || redirects(&mut client, slot).await).await?;

    cluster.converged_to(1, 0).await?;
    assert_eq!(cluster[1].redis.view().await?.known(), 1);
    cluster.finish()
}

#[tokio::test]
async fn an_emptied_primary_is_not_reset_while_valkey_glide_is_connected_however_quiet() -> Result<()> {
    let mut cluster = cluster_of(Server::Redis72, "auto").await?;
    cluster.add_servers(2).await?;
    let glide = client_of("GlidePySync", &cluster, 1).await?;
    cluster.set_spec(2, 0).await?;
    cluster.start_agents(0..2)?;
    cluster.converged().await?;

    cluster.set_spec(1, 0).await?;
    cluster.condition("node-leaving").await?;
    throughout(LONG_ENOUGH, "it stays in the cluster", async || {
        ensure!(cluster[1].redis.view().await?.known() == 2, "it has been reset");
        Ok(())
    })
    .await?;

    drop(glide);
    cluster.converged_to(1, 0).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_primary_that_has_handed_over_stays_until_its_clients_have_gone_or_its_time_is_up() -> Result<()> {
    for do_they_go in [true, false] {
        let mut cluster = cluster_of(Server::Redis72, "auto").await?;
        cluster.defaults.flags.set("--stop-timeout", if do_they_go { "60s" } else { "15s" });
        let primary = cluster.resize(1, 1).await?.shards[0].primary;
        let (agent, mut client) = (cluster[primary].agent(), cluster[primary].redis.connect().await?);

        agent.signal(Signal::SIGTERM);
        eventually("the handover", async || redirects(&mut client, 0).await).await?;
        throughout(LONG_ENOUGH, "the agent holds up the stop", async || {
            agent.ensure_alive()?;
            redirects(&mut client, 0).await
        })
        .await?;

        eventually("the agent to exit", async || {
            if !do_they_go {
                redirects(&mut client, 0).await?;
            }
            agent.ensure_alive().err().context("it runs").map(drop)
        })
        .await?;
        assert!(agent.exited().await?.success());
        cluster.finish()?;
    }
    Ok(())
}
