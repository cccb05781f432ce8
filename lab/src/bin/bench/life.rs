//! The cases besides resharding: forming, outages, the agent at rest, and large clusters.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lab::stand_ins::StandIns;
use lab::{Cluster, Server, Workload, eventually_within, process};

use crate::results::{Figures, figures};
use crate::watch::until;

const REST: Duration = Duration::from_secs(30);
const MANY_NODES: usize = 100;

/// From six servers that have just started to a whole 3+3, as the nodes themselves tell it.
pub async fn form(attache: bool, binary: &Path) -> Result<Figures> {
    let mut cluster = Cluster::new(binary).await?;
    cluster.set_spec(3, 3).await?;
    let mut create = process::command(Server::default().cli()?);
    let nodes = cluster.add_servers(6).await?;
    let start = Instant::now();
    if attache {
        cluster.start_agents(nodes)?;
        until("convergence", async || cluster.check_converged(3, 3).await).await?;
    } else {
        create.args(["--cluster", "create"]).args(nodes.map(|node| cluster[node].redis.addr().to_string()));
        create.args(["--cluster-replicas", "1", "--cluster-yes"]);
        process::run(create).await?.success()?;
        until("a whole cluster", async || cluster.shape().await?.check(3, 3)).await?;
    }
    let took = start.elapsed();
    cluster.finish()?;
    Ok(figures([("form_s", took.as_secs_f64())]))
}

/// The longest that a write waits when a primary of 3+3 is stopped or killed.
pub async fn outage(crash: bool, attache: bool, binary: &Path) -> Result<Figures> {
    let mut cluster = Cluster::new(binary).await?;
    let shape = if attache { cluster.resize(3, 3).await? } else { cluster.form_by_hand(3, 3).await? };
    let workload = Workload { writers: 4, pause: Some(Duration::from_millis(1)), ..Workload::default() };
    let ledger = cluster.traffic(10_000, workload).await?;
    let shard = &shape.shards[fastrand::usize(..3)];
    let primary = &cluster[shard.primary];
    match (crash, attache) {
        (true, _) => primary.redis.kill(),
        (false, true) => primary.stop().await?,
        (false, false) => drop(primary.redis.stop().await?),
    }
    cluster.successor(shard).await?;
    ledger.progress().await?;
    let report = if attache && !crash { ledger.verify().await? } else { ledger.stop().await };
    cluster.finish()?;
    Ok(figures([("outage_ms", report.longest_outage.as_secs_f64() * 1e3)]))
}

/// The memory and processor time of the agents of a converged 3+3.
pub async fn rest(binary: &Path) -> Result<Figures> {
    let mut cluster = Cluster::new(binary).await?;
    cluster.resize(3, 3).await?;
    let measured = at_rest(&cluster).await?;
    cluster.finish()?;
    Ok(measured)
}

/// Forms a cluster of four fifths of the nodes, grows it to all of them, lets it rest, and shrinks it back.
pub async fn scale(binary: &Path) -> Result<Figures> {
    let mut cluster = Cluster::new(binary).await?;
    // Redis's default. Every node pings every other twice in this time, and here they share one machine.
    cluster.defaults.redis.node_timeout = Duration::from_secs(15);
    cluster.defaults.flags.unset("--grace");
    let (fewer, all) = (MANY_NODES * 2 / 5, MANY_NODES / 2);
    let formed = resize(&mut cluster, fewer).await?;
    let dataset = cluster.load(100_000).await?;
    let grown = resize(&mut cluster, all).await?;
    let mut measured = at_rest(&cluster).await?;
    let ledger = cluster.ledger(Workload::default()).covering(dataset);
    let shrunk = resize(&mut cluster, fewer).await?;
    ledger.verify().await?;
    measured.extend(figures([("form_s", formed), ("grow_s", grown), ("shrink_s", shrunk)]));
    cluster.finish()?;
    Ok(measured)
}

/// What the leader, another agent and Consul spend on a cluster of stand-ins at rest.
pub async fn stand_ins(nodes: usize, binary: &Path) -> Result<Figures> {
    let mut cluster = Cluster::new(binary).await?;
    let stand_ins = StandIns::start(&mut cluster, nodes / 2).await?;
    cluster.attache(&["wait", "--stable", "5s"]).await?.success()?;
    let index = cluster.status().await?["leader"]["index"].as_u64().context("no agent leads")? as usize;
    let (leader, other) = (&stand_ins.agents[index], &stand_ins.agents[usize::from(index == 0)]);
    let (start, cpu, bytes) = (Instant::now(), leader.cpu_time()?, cluster.consul_bytes()?);
    tokio::time::sleep(REST).await;
    let (span, bytes) = (start.elapsed(), cluster.consul_bytes()? - bytes);
    let stored =
        async |key| anyhow::Ok(cluster.consul.get(&cluster.key(key)).await?.unwrap_or_default().len() as f64 / 1e3);
    let measured = figures([
        ("leader_cpu_percent", 100.0 * (leader.cpu_time()? - cpu).div_duration_f64(span)),
        ("leader_resident_mb", leader.resident()? as f64 / 1e6),
        ("leader_peak_mb", leader.peak_resident()? as f64 / 1e6),
        ("follower_resident_mb", other.resident()? as f64 / 1e6),
        ("consul_kb_s", bytes as f64 / 1e3 / span.as_secs_f64()),
        ("record_kb", stored("attache/record").await?),
        ("status_kb", stored("attache/status").await?),
    ]);
    ensure!(cluster.status().await?.is_converged(), "the cluster did not stay at rest");
    stand_ins.ensure_all_are_shown(&cluster, nodes / 2).await?;
    drop(stand_ins);
    cluster.finish()?;
    Ok(measured)
}

async fn resize(cluster: &mut Cluster, shards: usize) -> Result<f64> {
    let added = cluster.add_servers((2 * shards).saturating_sub(cluster.nodes().len())).await?;
    let start = Instant::now();
    cluster.set_spec(shards, shards).await?;
    cluster.start_agents(added)?;
    let converged = async || cluster.check_converged(shards, shards).await;
    eventually_within(Duration::from_secs(300), &format!("{shards}+{shards}"), converged).await?;
    Ok(start.elapsed().as_secs_f64())
}

/// The leader's figures, the highest among the others, and the load that all put on the servers.
async fn at_rest(cluster: &Cluster) -> Result<Figures> {
    let leader = cluster.leader().await?;
    let cpu_times = || cluster.nodes().iter().map(|node| node.agent().cpu_time()).collect::<Result<Vec<_>>>();
    let (start, before) = (Instant::now(), cpu_times()?);
    let load = cluster.load_during(REST).await?;
    let (after, span) = (cpu_times()?, start.elapsed());
    ensure!(cluster.status().await?.is_converged(), "the cluster did not stay at rest");
    let mut measured = figures([
        ("consul_bytes_per_node_s", load.consul_bytes),
        ("redis_bytes_per_node_s", load.redis_bytes),
        ("redis_commands_per_node_s", load.redis_commands),
    ]);
    for (number, node) in cluster.nodes().iter().enumerate() {
        let cpu = 100.0 * after[number].saturating_sub(before[number]).div_duration_f64(span);
        for (figure, value) in [("cpu_percent", cpu), ("resident_mb", node.agent().resident()? as f64 / 1e6)] {
            let role = if number == leader { "leader" } else { "follower" };
            let highest = measured.entry(format!("{role}_{figure}")).or_default();
            *highest = highest.max(value);
        }
    }
    Ok(measured)
}
