//! Forming a cluster from empty nodes, and adopting one that already runs.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Cluster, Disk, Host, Shape, Workload, throughout};

use crate::ATTACHE;

#[tokio::test]
async fn agents_that_start_in_the_same_instant_form_one_cluster_and_fall_quiet() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shape = cluster.resize(3, 3).await?;
    cluster.traffic(500, Workload::default()).await?.verify().await?;

    for (number, node) in cluster.nodes().iter().enumerate() {
        node.agent().ready().await?;
        node.agent().ok("/clusterinfo/state/ok").await?;
        node.agent().ok(if shape.primaries().contains(&number) { "/primary" } else { "/replica" }).await?;
    }
    let logs = || cluster.nodes().iter().map(|node| node.agent().log()).collect::<Vec<_>>();
    let settled = logs();
    throughout(Duration::from_secs(6), "the cluster is at rest", async || {
        ensure!(logs() == settled, "an agent has logged something");
        cluster.check_converged(3, 3).await.map(drop)
    })
    .await?;
    cluster.finish()
}

#[tokio::test]
async fn agents_that_start_first_wait_for_redis_then_consul_then_the_spec() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let nodes = cluster.add_servers(4).await?;
    cluster.consul.kill();
    cluster.nodes().iter().for_each(lab::Node::kill);

    cluster.start_agents(nodes.clone())?;
    cluster[0].agent().condition("redis-unreachable").await?;
    for node in nodes {
        cluster[node].redis.restart(Disk::Wiped).await?;
    }
    for agent in cluster.nodes().iter().map(lab::Node::agent) {
        assert!(agent.condition("consul-unreachable").await?.message.contains(&cluster.consul.url()));
        agent.ok("/live").await?;
        assert_eq!(agent.get("/ready").await?.0, 503);
    }
    cluster.consul.restart(Disk::Wiped).await?;
    cluster.condition("spec-missing").await?;
    assert_eq!(cluster[0].agent().get("/ready").await?.0, 503);
    assert_eq!(cluster.shape().await?.shards, []);

    cluster.set_spec(2, 2).await?;
    cluster.converged().await?;
    cluster.finish()
}

#[tokio::test]
async fn nothing_forms_until_the_last_redis_has_started() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.set_spec(3, 0).await?;
    cluster.add_nodes(2).await?;
    cluster.condition("too-few-nodes").await?;
    let late = cluster.add_servers(1).await?.start;
    cluster[late].kill();
    cluster.start_agent(late)?;
    cluster[late].agent().condition("redis-unreachable").await?;
    assert_eq!(cluster.shape().await?.shards, []);

    cluster[late].redis.restart(Disk::Wiped).await?;
    cluster.converged().await?;
    cluster.finish()
}

#[tokio::test]
async fn nodes_may_be_given_by_ipv6_address() -> Result<()> {
    forms_and_moves_keys_on(Host::Ipv6).await
}

#[tokio::test]
async fn nodes_may_be_given_by_host_name() -> Result<()> {
    forms_and_moves_keys_on(Host::Name).await
}

async fn forms_and_moves_keys_on(host: Host) -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.host = host;
    cluster.resize(2, 1).await?;
    let ledger = cluster.traffic(500, Workload::default()).await?;
    cluster.resize(3, 1).await?;
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn two_clusters_on_one_consul_never_touch_each_other() -> Result<()> {
    let mut cache = Cluster::new(ATTACHE).await?;
    // One name starts with the other, which a careless prefix query would mix up.
    let mut cache2 = Cluster::on(cache.consul.clone(), "cache2", ATTACHE);
    let (before, _) = tokio::try_join!(cache.resize(2, 1), cache2.resize(3, 0))?;
    let ledger = cache.traffic(500, Workload::default()).await?;

    let shrunk = cache2.resize(2, 0).await?;
    cache.set_spec(2, 2).await?;
    cache.condition("too-few-nodes").await?;

    assert_eq!(cache.shape().await?.shards, before.shards);
    assert_eq!(cache2.converged().await?.outsiders, shrunk.outsiders, "the spare is not for the other cluster to take");
    assert_eq!(cache2[0].redis.key_count().await?, 0);
    ledger.verify().await?;
    cache2.finish().and(cache.finish())
}

#[tokio::test]
async fn a_running_cluster_is_adopted_as_it_is() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_by_hand(3, 3).await?;
    let before = cluster.fail_over_by_hand(5).await?;
    let ledger = cluster.traffic(500, Workload::patient()).await?;
    for node in cluster.nodes() {
        node.redis.run(&["CONFIG", "RESETSTAT"]).await?;
    }

    cluster.set_spec(3, 3).await?;
    cluster.start_agents(0..6)?;

    assert_eq!(cluster.converged().await?.shards, before.shards);
    for change in ["cluster|setslot", "cluster|replicate", "cluster|failover", "cluster|forget", "cluster|reset"] {
        assert_eq!(cluster.times_called(change).await?, 0, "{change}");
    }
    assert_eq!(ledger.verify().await?.errors, [].into());
    cluster.finish()
}

#[tokio::test]
async fn empty_primaries_become_whatever_the_spec_lacks() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_by_hand(2, 1).await?;
    for empty in cluster.add_servers(2).await? {
        cluster[empty].redis.meet(&cluster[0].redis).await?;
    }
    let knows_all = |shape: &Shape, node| shape.view(node).is_ok_and(|view| view.rows.len() == 5);
    cluster.shape_where("all to have met", |shape| (0..5).all(|node| knows_all(shape, node))).await?;
    let ledger = cluster.traffic(1_000, Workload::default()).await?;

    cluster.start_agents(0..5)?;

    assert_eq!(cluster.resize(3, 2).await?.members(), [0, 1, 2, 3, 4]);
    ledger.verify().await?;
    cluster.finish()
}
