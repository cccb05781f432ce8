//! The files in example/monitoring, with `promtool` and with a real Prometheus that scrapes a real cluster.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use lab::{Cluster, Pki, Process, Server, Tool, eventually, ports, process};
use serde_json::{Value, json};

use crate::ATTACHE;

fn shipped(name: &str) -> PathBuf {
    lab::servers::checkout().join("example/monitoring").join(name)
}

#[tokio::test]
async fn the_alert_rules_are_well_formed_and_pass_their_tests() -> Result<()> {
    for (args, file) in [(["check", "rules"], "alerts.yml"), (["test", "rules"], "alerts.test.yml")] {
        let mut command = process::command(Tool::Promtool.path()?);
        command.args(args).arg(shipped(file));
        process::run(command).await?.success()?;
    }
    Ok(())
}

#[tokio::test]
async fn prometheus_finds_the_agents_and_every_dashboard_query_has_data() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = Server::Redis8;
    cluster.defaults.redis.access.tls = Some(Pki::new(cluster.workspace())?.issue("node")?);
    cluster.defaults.redis.extra.push("maxmemory 64mb".into());
    cluster.resize(1, 1).await?;
    cluster.load(4_000).await?;
    register(&cluster).await?;
    let prometheus = Prometheus::start(&cluster)?;
    prometheus.has_data(r#"attache_cluster_converged{cluster="cache"} == 1"#).await?;

    cluster.set_spec_with(2, 2, "max-keys-per-second: 300").await?;
    prometheus.has_data(r#"attache_conditions{reason="too-few-nodes"}"#).await?;
    cluster.add_nodes(2).await?;
    register(&cluster).await?;
    prometheus.has_data("attache_cluster_move_remaining_slots > 0").await?;
    for node in cluster.nodes() {
        let exposition = cluster.workspace().write("metrics.txt", node.agent().ok("/metrics").await?)?;
        let mut command = process::command(Tool::Promtool.path()?);
        command.args(["check", "metrics"]).stdin(File::open(exposition)?);
        process::run(command).await?.success()?;
    }
    cluster.resize(2, 2).await?;

    let dashboard: Value = serde_json::from_slice(&fs::read(shipped("dashboard.json"))?)?;
    let panels = dashboard["panels"].as_array().context("the dashboard has no panels")?;
    for panel in panels {
        for target in panel["targets"].as_array().context("a panel has no queries")? {
            let query = target["expr"].as_str().context("a query has no text")?;
            prometheus.has_data(&query.replace("$cluster", "cache").replace("$__rate_interval", "5s")).await?;
        }
    }
    assert_eq!(dashboard["templating"]["list"][1]["query"], "label_values(attache_build_info, cluster)");
    prometheus.has_data(r#"count(attache_build_info{cluster="cache"}) == 4"#).await?;
    prometheus.has_data("sum(attache_moved_slots_total) == 8192").await?;
    prometheus.has_data("abs(sum(attache_moved_keys_total) - 2000) < 200").await?;

    let shard = cluster.shape().await?.shards.remove(1);
    shard.nodes().into_iter().for_each(|node| cluster[node].redis.kill());
    for node in shard.nodes() {
        cluster[node].redis.restart(lab::Disk::Wiped).await?;
    }
    prometheus.has_data(r#"ALERTS{alertname="AttacheSlotsLost", cluster="cache", alertstate="firing"}"#).await?;
    let rules = prometheus.get("rules", &[]).await?;
    let rules = rules["groups"][0]["rules"].as_array().context("no rules were loaded")?;
    assert!(rules.iter().all(|rule| rule["health"] == "ok"), "{rules:?}");
    cluster.finish()
}

/// Registers the agents in Consul as the job in nomad/ has Nomad do it.
async fn register(cluster: &Cluster) -> Result<()> {
    for (number, node) in cluster.nodes().iter().enumerate() {
        let addr = node.agent().addr();
        let service = json!({
            "ID": format!("agent-{number}"),
            "Name": "cache-agent",
            "Tags": ["attache"],
            "Address": addr.host,
            "Port": addr.port,
            "Meta": { "cluster": "cache", "metrics_addr": addr.to_string() },
        });
        let request = cluster.consul.request("PUT".parse()?, "agent/service/register");
        request.json(&service).send().await?.error_for_status()?;
    }
    Ok(())
}

struct Prometheus {
    process: Process,
    addr: String,
    started: u64,
}

impl Prometheus {
    /// Runs the shipped configuration, with this Consul's address and shorter intervals.
    fn start(cluster: &Cluster) -> Result<Self> {
        let workspace = cluster.workspace();
        let config = fs::read_to_string(shipped("prometheus.yml"))?;
        let server = "server: 127.0.0.1:8500";
        ensure!(config.contains(server), "prometheus.yml names another Consul");
        let ours = format!("server: {}\n        refresh_interval: 1s", cluster.consul.addr());
        let config = workspace.write("prometheus.yml", config.replace(server, &ours).replace("15s", "1s"))?;
        workspace.write("alerts.yml", fs::read(shipped("alerts.yml"))?)?;
        let addr = format!("127.0.0.1:{}", ports::one()?);
        let mut command = process::command(Tool::Prometheus.path()?);
        command.arg("--config.file").arg(config).args(["--web.listen-address", &addr]);
        command.arg("--storage.tsdb.path").arg(workspace.folder("prometheus")?);
        Ok(Self { process: Process::spawn(workspace, "prometheus", command)?, addr, started: now()? })
    }

    async fn get(&self, route: &str, query: &[(&str, &str)]) -> Result<Value> {
        self.process.ensure_alive()?;
        let request = lab::pki::http_client(None)?.get(format!("http://{}/api/v1/{route}", self.addr)).query(query);
        let mut reply: Value = request.send().await?.json().await?;
        ensure!(reply["status"] == "success", "{reply}");
        Ok(reply["data"].take())
    }

    /// Waits until the query has had a value at some time since the start.
    async fn has_data(&self, query: &str) -> Result<()> {
        eventually(&format!("data for {query}"), async || {
            let (start, end) = (self.started.to_string(), now()?.to_string());
            let data =
                self.get("query_range", &[("query", query), ("start", &start), ("end", &end), ("step", "1")]).await?;
            ensure!(!data["result"][0].is_null(), "there is none");
            Ok(())
        })
        .await
    }
}

fn now() -> Result<u64> {
    Ok(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs())
}
