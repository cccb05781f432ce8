//! Whose node it is: a wrong `--cluster`, a reused address and a copied data folder each change nothing.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use lab::{Agent, Cluster, Workload, throughout};

use crate::ATTACHE;
use crate::scenario::changes::Changes;
use crate::scenario::conditions::condition_where;
use crate::scenario::waits::A_WHILE;

#[tokio::test]
async fn an_agent_with_another_name_beside_a_node_changes_nothing_and_both_sides_say_so() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.form_led_by(1, 2, 1).await?;
    let ledger = cluster.traffic(200, Workload::default()).await?;
    let changes = Changes::so_far(&cluster, 0..3).await?;
    let mut other = Cluster::on(cluster.consul.clone(), "orders", ATTACHE);
    other.set_spec(1, 0).await?;

    let mut flags = other.consul_flags.clone();
    flags.set("--redis-addr", cluster[0].redis.addr().to_string()).set("--index", "0").set("--stop-timeout", "3s");
    let stray = Agent::spawn(cluster.workspace(), "agent-orders", ATTACHE.as_ref(), &flags)?;
    let theirs = condition_where(&other, &["other-cluster"], |condition| condition.message.contains("cache"));
    changes.none_until(&cluster, theirs).await?;
    let ours = condition_where(&cluster, &["other-cluster"], |condition| condition.message.contains("orders"));
    assert_eq!(changes.none_until(&cluster, ours).await?.severity, "warning");
    stray.stop().await?;

    changes.ensure_no_more(&cluster).await?;
    let recorded = other.consul.get(&other.key("attache/record")).await?.unwrap_or_default();
    assert!(!recorded.contains(&cluster[1].redis.id().await?), "the other name has adopted the nodes: {recorded}");
    assert_eq!(cluster.converged().await?.shards, before.shards);
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_cluster_whose_agents_were_all_stopped_is_adopted_under_a_new_name() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(2, 0).await?;
    let ledger = cluster.traffic(200, Workload::default()).await?;
    try_join_all(cluster.nodes().iter().map(|node| node.agent().stop())).await?;

    cluster.rename("orders");
    cluster.set_spec(2, 0).await?;
    cluster.start_agents(0..2)?;

    assert_eq!(cluster.converged().await?.primaries(), before.primaries());
    assert!(cluster.status().await?.condition("other-cluster").is_none());
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn an_empty_node_of_another_cluster_on_a_dead_replicas_address_is_left_to_that_cluster() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.node_timeout = Duration::from_secs(2);
    cluster.form_led_by(0, 1, 1).await?;
    let ledger = cluster.traffic(200, Workload::default()).await?;
    let mut other = Cluster::on(cluster.consul.clone(), "orders", ATTACHE);
    other.set_spec(2, 0).await?;

    cluster[1].kill();
    let newcomer = other.add_server(cluster[1].redis.start_another_here().await?);
    other.start_agent(newcomer)?;
    // It stays empty while its own cluster lacks a node, and the dead agent's session still names its address.
    throughout(A_WHILE, "nobody meets the newcomer", async || {
        ensure!(other[newcomer].redis.view().await?.known() == 1, "it was met");
        Ok(())
    })
    .await?;
    cluster.end_session(1).await?;
    let replacement = cluster.add_replacement(1).await?;

    other.resize(2, 0).await?;
    assert_eq!(cluster.converged().await?.members(), [0, replacement]);
    ledger.verify().await?;
    other.finish()?;
    cluster.finish()
}

#[tokio::test]
async fn a_copy_of_a_live_primary_is_named_and_nothing_is_built_on_either() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.persistent = true;
    let before = cluster.form_led_by(1, 2, 1).await?;
    cluster.disable_redis_failover().await?;
    let dataset = cluster.load(200).await?;
    let changes = Changes::so_far(&cluster, 0..3).await?;

    let copy = cluster.add_server(cluster[0].redis.start_copy().await?);
    cluster[copy].flags.set("--stop-timeout", "2s");
    cluster.start_agent(copy)?;
    let id = cluster[0].redis.id().await?;
    let names = [id[..8].to_owned(), cluster[0].redis.addr().to_string(), cluster[copy].redis.addr().to_string()];
    let named =
        condition_where(&cluster, &["duplicate-node"], |twins| names.iter().all(|name| twins.message.contains(name)));
    assert_eq!(changes.none_until(&cluster, named).await?.severity, "blocking");

    cluster[copy].agent().stop().await?;
    cluster[copy].redis.stop().await?;
    changes.none_for(&cluster, Duration::from_secs(2)).await?;
    assert_eq!(cluster.converged().await?.shards, before.shards);
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}
