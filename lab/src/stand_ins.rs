//! Stand-ins for the nodes and agents of a cluster that is too large for one machine. They answer as an empty cluster at
//! rest does, on a real Consul and beside a few real agents.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::redis::SLOTS;
use crate::{Agent, Cluster, Redis, RedisConfig, eventually};

/// So many of the nodes, the first, have a real agent.
const REAL_AGENTS: usize = 3;

/// Dropping it closes the nodes' ports and kills the agents.
pub struct StandIns {
    pub agents: Vec<Agent>,
    _servers: JoinSet<Result<()>>,
}

/// Primaries, and then a replica for each.
struct Nodes {
    ids: Vec<String>,
    ports: Vec<u16>,
    /// The lines of `CLUSTER NODES`, with no `myself`.
    view: String,
    /// A real server's `INFO`. Fields that are added to it win.
    info: String,
}

impl StandIns {
    /// Waits until `status`, `plan`, `doctor`, `backup` and every real agent's page have each shown the whole cluster.
    pub async fn ensure_all_are_shown(&self, cluster: &Cluster, shards: usize) -> Result<()> {
        let status: Value = serde_json::from_str(&cluster.attache(&["status", "--json"]).await?.stdout)?;
        let rows = status["nodes"].as_array().map_or(0, Vec::len);
        ensure!(rows == 2 * shards && status["nodes_omitted"] == 0, "the status has {rows} rows");
        let fewer = (shards - 1).to_string();
        for command in
            [&["plan", "--primaries", &fewer, "--replicas", &fewer][..], &["doctor", "--ignore=crowded-primaries"]]
        {
            eventually(command[0], async || cluster.attache(command).await?.success()).await?;
        }
        let (folder, mut backup) = (cluster.workspace().folder("backups")?, crate::process::command("sh"));
        let attache = cluster.command(&["backup", "--to", &folder.to_string_lossy()]);
        backup.args(["-c", r#"ulimit -Sn 256 && exec "$@""#, "sh"]).arg(attache.get_program()).args(attache.get_args());
        backup.envs(attache.get_envs().filter_map(|(name, value)| Some((name, value?))));
        crate::process::run(backup).await?.success()?;
        let files =
            std::fs::read_dir(std::fs::read_dir(folder)?.next().context("there is no backup")??.path())?.count();
        ensure!(files == shards + 1, "the backup has {files} files");
        for agent in &self.agents {
            eventually("every row on the page", async || {
                let rows = agent.ok("/").await?.matches("<tr id=\"node-").count();
                (rows == 2 * shards).then_some(()).with_context(|| format!("it has {rows}"))
            })
            .await?;
        }
        Ok(())
    }

    /// Gives a cluster with no nodes so many shards of two, and the spec for them.
    pub async fn start(cluster: &mut Cluster, shards: usize) -> Result<Self> {
        let mut listeners = Vec::new();
        for _ in 0..2 * shards {
            listeners.push(TcpListener::bind("127.0.0.1:0").await?);
        }
        let ports = listeners.iter().map(|listener| Ok(listener.local_addr()?.port())).collect::<Result<Vec<_>>>()?;
        let ids = ports.iter().map(|_| format!("{:032x}{:08x}", fastrand::u128(..), fastrand::u32(..))).collect();
        let info = Redis::start(cluster.workspace(), RedisConfig::default()).await?.call(&["INFO"]).await?;
        let mut nodes = Nodes { ids, ports, view: String::new(), info };
        nodes.view = (0..2 * shards).map(|node| nodes.line(node)).collect();
        let (nodes, mut servers) = (Arc::new(nodes), JoinSet::new());
        listeners
            .into_iter()
            .enumerate()
            .for_each(|(node, listener)| _ = servers.spawn(serve(listener, nodes.clone(), node)));

        cluster.set_spec(shards, shards).await?;
        nodes.announce(cluster).await?;
        let agent = |node: usize| {
            let mut flags = cluster.consul_flags.clone();
            flags.set("--redis-addr", nodes.address(node)).set("--index", node.to_string());
            flags.set("--host", host(node)).set("--zone", nodes.zone(node));
            Agent::spawn(
                cluster.workspace(),
                &format!("agent-{node}"),
                cluster.command(&[]).get_program().as_ref(),
                &flags,
            )
        };
        Ok(Self { agents: (0..REAL_AGENTS).map(agent).collect::<Result<_>>()?, _servers: servers })
    }
}

fn host(node: usize) -> String {
    format!("ip-10-20-{}-{}.eu-west-1.compute.internal", node / 200, node % 200)
}

impl Nodes {
    fn shards(&self) -> usize {
        self.ids.len() / 2
    }

    fn address(&self, node: usize) -> String {
        format!("127.0.0.1:{}", self.ports[node])
    }

    fn zone(&self, node: usize) -> String {
        format!("eu-west-1{}", ["a", "b", "c"][(node % self.shards() + node / self.shards()) % 3])
    }

    fn line(&self, node: usize) -> String {
        let (shards, shard) = (self.shards(), node % self.shards());
        let (role, slots) = match node == shard {
            true => {
                ("master -".to_owned(), format!(" {}-{}", SLOTS * shard / shards, SLOTS * (shard + 1) / shards - 1))
            }
            false => (format!("slave {}", self.ids[shard]), String::new()),
        };
        format!("{} {}@1 {role} 0 1 {} connected{slots}\n", self.ids[node], self.address(node), shard + 1)
    }

    /// Enters the agents that are not real in the roster.
    async fn announce(&self, cluster: &Cluster) -> Result<()> {
        let put = async |path, body: Value| {
            let response = cluster.consul.request(Method::PUT, path).json(&body).send().await?;
            anyhow::Ok(response.error_for_status()?.json::<Value>().await?)
        };
        let session = put("session/create", json!({ "Checks": [] })).await?["ID"].take();
        let lock = |node: usize| {
            let agent = &self.ids[node][..16];
            let member = json!({
                "version": 1, "agent": agent, "address": self.address(node), "node": self.ids[node], "host": host(node),
                "zone": self.zone(node), "index": node, "allocation": self.ids[node][32..], "page": self.address(node), "live": {},
            });
            let (key, value) =
                (cluster.key(&format!("attache/members/{agent}")), BASE64_STANDARD.encode(member.to_string()));
            json!({ "KV": { "Verb": "lock", "Key": key, "Value": value, "Session": session } })
        };
        for some in (REAL_AGENTS..self.ids.len()).map(lock).collect::<Vec<_>>().chunks(64) {
            put("txn", some.into()).await?;
        }
        Ok(())
    }

    fn answer(&self, node: usize, command: &[&str]) -> String {
        let (shard, id) = (node % self.shards(), &self.ids[node]);
        let text = match command {
            ["CLUSTER", "NODES"] => {
                let own = format!("{id} {}@1 ", self.address(node));
                self.view.replacen(&own, &format!("{own}myself,"), 1)
            }
            ["CLUSTER", "INFO"] => format!("cluster_state:ok\r\ncluster_current_epoch:{}\r\n", self.shards()),
            ["INFO"] => {
                let role = match node == shard {
                    true => "role:master\r\nconnected_slaves:1".to_owned(),
                    false => format!(
                        "role:slave\r\nmaster_host:127.0.0.1\r\nmaster_port:{}\r\nmaster_link_status:up",
                        self.ports[shard]
                    ),
                };
                let stream =
                    format!("master_replid:{}\r\nmaster_repl_offset:100\r\nrepl_backlog_active:1", self.ids[shard]);
                format!("{}run_id:{id}\r\n{stream}\r\n{role}\r\n", self.info)
            }
            ["INFO", _] | ["CLIENT", "LIST", ..] => String::new(),
            ["CONFIG", "GET", _] | ["ACL", "LIST"] | ["FUNCTION", "LIST", ..] => return "*0\r\n".into(),
            ["CLUSTER", "COUNTKEYSINSLOT", _] => return ":0\r\n".into(),
            ["HELLO", _] => return "-NOPROTO unsupported protocol version\r\n".into(),
            ["PING"] => return "+PONG\r\n".into(),
            ["CLIENT", "SETNAME" | "PAUSE" | "UNPAUSE", ..] | ["REPLCONF", ..] => return "+OK\r\n".into(),
            // A backup does not read its files.
            ["PSYNC", ..] => return format!("+FULLRESYNC {} 100\r\n$9\r\nREDIS0011", self.ids[shard]),
            _ => return "-ERR a stand-in changes nothing\r\n".into(),
        };
        format!("${}\r\n{text}\r\n", text.len())
    }
}

async fn serve(listener: TcpListener, nodes: Arc<Nodes>, node: usize) -> Result<()> {
    let mut clients = JoinSet::new();
    loop {
        clients.spawn(talk(listener.accept().await?.0, nodes.clone(), node));
    }
}

async fn talk(client: TcpStream, nodes: Arc<Nodes>, node: usize) -> Result<()> {
    client.set_nodelay(true)?;
    let mut client = BufReader::new(client);
    loop {
        let first = line(&mut client).await?;
        let mut words = Vec::new();
        // No word of the agents' has a line end in it.
        for _ in 0..first.strip_prefix('*').map_or(Ok(0), str::parse)? {
            line(&mut client).await?;
            words.push(line(&mut client).await?);
        }
        let command: Vec<_> =
            if words.is_empty() { first.split(' ').collect() } else { words.iter().map(String::as_str).collect() };
        client.write_all(nodes.answer(node, &command).as_bytes()).await?;
    }
}

async fn line(client: &mut BufReader<TcpStream>) -> Result<String> {
    let mut line = String::new();
    client.read_line(&mut line).await?;
    Ok(line.strip_suffix("\r\n").context("the client has gone")?.to_owned())
}
