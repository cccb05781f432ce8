//! Consul fails in each way that it can. No agent exits or turns unhealthy, and the cluster keeps its shape.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Cluster, Consul, ConsulConfig, Disk, Proxy, Shape, Workload, Workspace, eventually, throughout};

use crate::ATTACHE;

/// Long enough for a mistaken leader to have been elected and to have acted.
const WATCH: Duration = Duration::from_secs(5);

/// Forms a cluster, and waits until every agent has earned its health.
async fn form(cluster: &mut Cluster, primaries: usize, replicas: usize) -> Result<Shape> {
    let shape = cluster.resize(primaries, replicas).await?;
    for node in cluster.nodes() {
        node.agent().ready().await?;
    }
    Ok(shape)
}

/// Fails if a scheduler would have a reason to restart a member, or if any node's role or slots have changed.
async fn undisturbed(cluster: &Cluster, before: &Shape) -> Result<()> {
    for node in before.members() {
        for route in ["/live", "/ready"] {
            cluster[node].agent().ok(route).await.with_context(|| format!("node {node}"))?;
        }
        // This route reports one slow read at once. `/ready` fails if the silence lasts.
        let (code, why) = cluster[node].agent().get("/clusterinfo/state/ok").await?;
        ensure!(code == 200 || why.contains("does not answer"), "node {node}: {why}");
    }
    let now = cluster.shape().await?;
    ensure!(now.shards == before.shards, "the shards have changed:\n{now}");
    Ok(())
}

/// Waits until a status that was written from now on says that the cluster has converged.
async fn converged_anew(cluster: &Cluster) -> Result<Shape> {
    let written = async || cluster.status().await.ok().and_then(|status| status["updated_at"].as_u64());
    let old = written().await;
    eventually("a new status", async || written().await.filter(|&new| Some(new) != old).context("there is none"))
        .await?;
    cluster.converged().await
}

/// Only a real Consul shows that sessions expire, and what it answers for one that has.
#[tokio::test]
async fn agents_whose_sessions_expire_behind_a_partition_come_back() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let proxy = Proxy::start(cluster.consul.addr().clone()).await?;
    cluster.defaults.flags.set("--consul-addr", format!("http://{}", proxy.addr()));
    let before = form(&mut cluster, 2, 1).await?;

    proxy.freeze();
    let expired = eventually("every session to expire", async || {
        let sessions = cluster.consul.json("session/list").await?;
        ensure!(sessions.as_array().is_some_and(Vec::is_empty), "some are left");
        proxy.mend();
        Ok(())
    });
    undisturbed_while(&cluster, &before, async { expired.await.and(converged_anew(&cluster).await) }).await?;

    cluster.resize(2, 2).await?;
    cluster.finish()
}

async fn undisturbed_while<T>(cluster: &Cluster, before: &Shape, work: impl Future<Output = Result<T>>) -> Result<T> {
    let watch = throughout(Duration::MAX, "the cluster is undisturbed", async || undisturbed(cluster, before).await);
    tokio::select! {
        done = work => done,
        Err(error) = watch => Err(error),
    }
}

#[tokio::test]
async fn a_consul_that_lost_its_data_is_filled_again_and_the_spares_form_no_second_cluster() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.add_nodes(4).await?;
    let before = form(&mut cluster, 1, 1).await?;
    let ledger = cluster.traffic(200, Workload::patient()).await?;

    // The worst order: the spares, which are enough for the spec, find the empty Consul before any member does.
    before.members().into_iter().for_each(|node| cluster[node].agent().pause());
    cluster.consul.restart(Disk::Wiped).await?;
    cluster[before.outsiders[0]].agent().condition("spec-missing").await?;
    cluster.set_spec(1, 1).await?;
    cluster.leader().await?;
    throughout(WATCH, "the spares stay empty", async || {
        ensure!(cluster.shape().await?.shards == before.shards, "they have formed a cluster");
        Ok(())
    })
    .await?;
    before.members().into_iter().for_each(|node| cluster[node].agent().resume());

    converged_anew(&cluster).await?;
    // An agent that was frozen in the middle of a look at its node takes the node for silent until the next.
    eventually("the cluster to be as before", async || undisturbed(&cluster, &before).await).await?;
    cluster.consul.get(&cluster.key("attache/record")).await?.context("the record was not rebuilt")?;
    assert_eq!(ledger.verify().await?.errors, [].into());
    cluster.finish()
}

#[tokio::test]
async fn a_consul_that_lost_the_spec_leaves_the_last_good_one_in_force() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = form(&mut cluster, 2, 1).await?;

    undisturbed_while(&cluster, &before, async {
        cluster.consul.restart(Disk::Wiped).await?;
        cluster.condition("spec-missing").await
    })
    .await?;
    throughout(WATCH, "the cluster is undisturbed", async || undisturbed(&cluster, &before).await).await?;

    assert_eq!(cluster.status().await?.desired(), Some((2, 1)));
    cluster.resize(2, 2).await?;
    cluster.finish()
}

#[tokio::test]
async fn an_older_snapshot_shrinks_nothing_until_the_spec_is_written_again() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    form(&mut cluster, 1, 1).await?;
    let snapshot = cluster.consul.snapshot().await?;
    let before = form(&mut cluster, 2, 2).await?;
    let ledger = cluster.traffic(200, Workload::default()).await?;

    undisturbed_while(&cluster, &before, async {
        cluster.consul.restore(&snapshot).await?;
        assert!(cluster.condition("spec-rewound").await?.message.contains(&cluster.key("scaling")));
        Ok(())
    })
    .await?;
    // A leader that never saw the newer spec must hold back as well.
    let leader = cluster.leader().await?;
    cluster[leader].agent().kill();
    cluster.start_agent(leader)?;
    cluster[leader].agent().ready().await?;
    cluster.leader().await?;
    throughout(WATCH, "the cluster is undisturbed", async || undisturbed(&cluster, &before).await).await?;

    assert_eq!(cluster.resize(2, 1).await?.slot_layout(), before.slot_layout());
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn three_consul_servers_may_lose_their_leader() -> Result<()> {
    // At the lab's usual timing, a stall of half a second would change the leader before the test does.
    let extra = Some(serde_json::json!({ "performance": { "raft_multiplier": 4 } }));
    let servers = Consul::start_group(&Workspace::new()?, ConsulConfig { extra, ..Default::default() }, 3).await?;
    let mut followers = Vec::new();
    for server in &servers {
        if server.json("agent/self").await?["Stats"]["consul"]["leader"] == "false" {
            followers.push(server);
        }
    }
    let mut cluster = Cluster::on(followers[0].clone(), "cache", ATTACHE);
    cluster.add_node(|node| _ = node.flags.set("--consul-addr", followers[1].url())).await?;
    let before = form(&mut cluster, 2, 1).await?;
    let ledger = cluster.traffic(200, Workload::patient()).await?;
    let old_leader = cluster.consul.json("status/leader").await?;

    undisturbed_while(&cluster, &before, async {
        servers
            .iter()
            .filter(|server| followers.iter().all(|other| other.addr() != server.addr()))
            .for_each(Consul::kill);
        eventually("Consul to elect another leader", async || {
            let leader = cluster.consul.json("status/leader").await?;
            ensure!(leader != old_leader && leader != "", "its leader is {leader}");
            Ok(())
        })
        .await?;
        converged_anew(&cluster).await
    })
    .await?;

    cluster.resize(2, 2).await?;
    assert_eq!(ledger.verify().await?.errors, [].into());
    cluster.finish()
}

#[tokio::test]
async fn past_a_bound_on_retries_the_agent_exits_with_the_cause_and_hands_nothing_over() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.set_spec(2, 2).await?;
    // Only the cap lets the first agent use up its attempts within the test.
    let by_attempts = [("--retry-attempts", "5"), ("--retry-initial", "1h"), ("--retry-max", "200ms")];
    let before = cluster.form_by_hand(2, 2).await?;
    for (flag, value) in by_attempts {
        cluster[0].flags.set(flag, value);
    }
    cluster[1].flags.set("--retry-timeout", "8s");
    cluster.start_agents(0..4)?;
    form(&mut cluster, 2, 2).await?;

    cluster.consul.kill();

    for primary in before.primaries() {
        assert_eq!(cluster[primary].agent().exited().await?.code(), Some(1));
        let log = cluster[primary].agent().log();
        assert!(log.lines().last().is_some_and(|line| line.contains(&cluster.consul.url())), "{log}");
    }
    assert_eq!(cluster.shape().await?.shards, before.shards);
    for replica in before.replicas() {
        cluster[replica].agent().ok("/ready").await?;
    }
    cluster.finish()
}
