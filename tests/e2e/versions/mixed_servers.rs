//! Servers of several releases in one cluster: data is sent only to one that can load it.

use anyhow::{Result, ensure};
use lab::{Cluster, Server, Signal, eventually, eventually_within, throughout};

use crate::ATTACHE;
use crate::scenario::by_hand::{adopt, open_slot};
use crate::scenario::keys::{ensure_served, fill_slot};
use crate::scenario::waits::{A_WHILE, SOON, meanwhile, soon};

/// One primary of each of these servers, with no replicas and no agents.
async fn primaries_of(servers: &[Server]) -> Result<Cluster> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.flags.set("--stop-timeout", "20s");
    for &server in servers {
        cluster.defaults.redis.server = server;
        cluster.add_servers(1).await?;
    }
    cluster.join_by_hand(&(0..servers.len()).map(|node| vec![node]).collect::<Vec<_>>()).await?;
    eventually("the nodes to agree", async || cluster.shape().await?.check(servers.len(), 0)).await?;
    Ok(cluster)
}

#[tokio::test]
async fn a_newer_primary_that_stops_with_no_replica_gives_all_its_slots_to_the_other_newer_one() -> Result<()> {
    let mut cluster = primaries_of(&[Server::Redis72, Server::Redis8, Server::Redis8]).await?;
    let before = adopt(&mut cluster, 0, 3, 0).await?;
    let dataset = cluster.load(600).await?;

    let status = cluster[2].agent().stop().await?;

    let after = cluster.shape().await?;
    ensure!(status.success(), "told to stop, the agent ended with {status}:\n{after}");
    ensure!(before.shard_of(2)?.slots.is_subset(&after.shard_of(1)?.slots), "some went elsewhere:\n{after}");
    cluster[2].redis.stop().await?;
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_slot_that_is_open_towards_an_older_server_is_closed_backwards() -> Result<()> {
    let mut cluster = primaries_of(&[Server::Redis8, Server::Redis72]).await?;
    let mut keys = fill_slot(&cluster, 7, 20).await?;
    open_slot(&cluster[0].redis, &cluster[1].redis, 7).await?;
    keys.extend(write_at_the_target(&cluster, &keys[0]).await?);

    cluster.set_spec(2, 0).await?;
    cluster.start_agents(0..2)?;

    let shape = eventually_within(SOON, "convergence", async || {
        let status = cluster.status().await?;
        ensure!(status.is_converged(), "the status is {status}");
        cluster.check_converged(2, 0).await
    })
    .await?;
    assert_eq!(shape.owner(7)?.primary, 0);
    assert_eq!((cluster[0].redis.key_count_in(7).await?, cluster[1].redis.key_count_in(7).await?), (keys.len(), 0));
    ensure_served(&cluster, &keys).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_valkey_node_that_replaces_a_redis_8_replica_is_kept_out_with_advice_to_go_back() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = Server::Redis8;
    cluster.form_led_by(0, 2, 2).await?;
    let dataset = cluster.load(200).await?;
    cluster[3].stop().await?;

    cluster.defaults.redis.server = Server::Valkey9;
    let newcomer = cluster.add_replacement(3).await?;

    let (id, port) = (cluster[newcomer].redis.id().await?, cluster[newcomer].redis.addr().port);
    let is_unknown = async || {
        for node in 0..3 {
            let view = cluster[node].redis.view().await?;
            ensure!(!view.rows.iter().any(|row| row.id == id || row.addr.port == port), "node {node} lists it");
        }
        ensure!(cluster[newcomer].redis.view().await?.rows.len() == 1, "it lists others");
        Ok(())
    };
    let named = soon("version-order", cluster.condition("version-order"));
    let condition = meanwhile(named, "the newcomer is kept out", is_unknown).await?;
    throughout(A_WHILE, "the newcomer is kept out", is_unknown).await?;
    assert!(condition.remedy.contains("Go back") && !condition.remedy.contains("Finish the upgrade"), "{condition}");
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_newer_primary_that_stops_with_a_slot_open_towards_an_older_server_loses_no_key() -> Result<()> {
    let mut cluster = primaries_of(&[Server::Redis8, Server::Redis72, Server::Redis8]).await?;
    let before = adopt(&mut cluster, 1, 3, 0).await?;
    let (dataset, mut keys) = (cluster.load(600).await?, fill_slot(&cluster, 7, 20).await?);
    // No leader closes the slot before the stop.
    cluster[1].agent().pause();
    open_slot(&cluster[0].redis, &cluster[1].redis, 7).await?;
    keys.extend(write_at_the_target(&cluster, &keys[0]).await?);

    cluster[0].agent().signal(Signal::SIGTERM);
    cluster[1].agent().resume();
    let status = cluster[0].agent().exited().await?;

    let after = cluster.shape().await?;
    ensure!(status.success(), "told to stop, the agent ended with {status}:\n{after}");
    ensure!(before.shard_of(0)?.slots.is_subset(&after.shard_of(2)?.slots), "some went elsewhere:\n{after}");
    cluster[0].redis.stop().await?;
    dataset.verify(&mut cluster.client()).await?;
    ensure_served(&cluster, &keys).await?;
    cluster.finish()
}

/// Makes ten keys beside one of the open slot 7. Clients are sent to the target, node 1, for each.
async fn write_at_the_target(cluster: &Cluster, beside: &str) -> Result<Vec<String>> {
    let keys: Vec<_> = (0..10).map(|number| format!("{beside}:{number}")).collect();
    for key in &keys {
        cluster.client().call::<()>(&["SET", key, key]).await?;
    }
    assert_eq!(cluster[1].redis.key_count_in(7).await?, 10);
    Ok(keys)
}
