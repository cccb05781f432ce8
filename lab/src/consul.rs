//! A Consul server with a data folder, and the few calls that tests make to it.

use std::fs;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use reqwest::{Method, RequestBuilder, StatusCode};
use serde_json::{Value, json};

use crate::addr::Addr;
use crate::pki::{Identity, http_client};
use crate::ports;
use crate::process::{self, Process};
use crate::redis::Disk;
use crate::servers::Tool;
use crate::wait::eventually;
use crate::workspace::Workspace;

/// What sets a server apart from the plain one.
#[derive(Clone, Debug, Default)]
pub struct ConsulConfig {
    /// A second configuration file, which Consul merges over the lab's.
    pub extra: Option<Value>,
    /// Serve HTTPS alone, with this identity, and demand client certificates.
    pub tls: Option<Identity>,
    /// The token that the lab's own requests carry.
    pub token: Option<String>,
}

/// A handle to one server, running or not. It keeps its ports across restarts, and dies with the last handle.
#[derive(Clone, Debug)]
pub struct Consul(Arc<Server>);

#[derive(Debug)]
struct Server {
    process: Mutex<Option<Arc<Process>>>,
    workspace: Workspace,
    name: String,
    config: ConsulConfig,
    addr: Addr,
    settings: Value,
    http: reqwest::Client,
}

impl Consul {
    /// A single server that has its address but is not yet started.
    pub fn new(workspace: &Workspace, config: ConsulConfig) -> Result<Self> {
        let gossip = ports::one()?;
        Self::among(workspace, config, gossip, &[gossip])
    }

    /// A handle to a server that something else runs.
    pub fn elsewhere(workspace: &Workspace, addr: Addr) -> Result<Self> {
        let (name, http, workspace) = (workspace.next_name("consul"), http_client(None)?, workspace.clone());
        let (config, settings) = (ConsulConfig::default(), Value::Null);
        Ok(Self(Arc::new(Server { process: Mutex::default(), workspace, name, config, addr, settings, http })))
    }

    /// Starts `count` servers that form one datacenter, and waits until they have a leader.
    pub async fn start_group(workspace: &Workspace, config: ConsulConfig, count: usize) -> Result<Vec<Self>> {
        let gossip = (0..count).map(|_| ports::one()).collect::<Result<Vec<_>>>()?;
        let servers = gossip.iter().map(|&own| Self::among(workspace, config.clone(), own, &gossip));
        let servers = servers.collect::<Result<Vec<_>>>()?;
        try_join_all(servers.iter().map(Self::start)).await?;
        Ok(servers)
    }

    /// Starts a client agent of this server.
    pub async fn start_client(&self) -> Result<Self> {
        let (own, server) = (ports::one()?, serde_json::from_value(self.0.settings["ports"]["serf_lan"].clone())?);
        let mut config = self.0.config.clone();
        let extra = config.extra.get_or_insert_with(|| json!({}));
        (extra["server"], extra["bootstrap_expect"]) = (json!(false), json!(0));
        let client = Self::among(&self.0.workspace, config, own, &[own, server])?;
        client.start().await.map(|()| client)
    }

    fn among(workspace: &Workspace, config: ConsulConfig, gossip: u16, group: &[u16]) -> Result<Self> {
        let name = workspace.next_name("consul");
        let addr = Addr::loopback(ports::one()?);
        let peers: Vec<_> =
            group.iter().filter(|&&port| port != gossip).map(|port| format!("127.0.0.1:{port}")).collect();
        let mut settings = json!({
            "server": true,
            "bootstrap_expect": group.len(),
            "retry_join": peers,
            "retry_interval": "1s",
            "node_name": name,
            "data_dir": workspace.path().join(&name),
            "bind_addr": "127.0.0.1",
            "client_addr": "127.0.0.1",
            "disable_update_check": true,
            "performance": { "raft_multiplier": 1 },
            // Every agent in the lab connects from the same address.
            "limits": { "http_max_conns_per_client": 10_000 },
            "ports": { "http": addr.port, "server": ports::one()?, "serf_lan": gossip, "serf_wan": -1, "dns": -1 },
        });
        if let Some(identity) = &config.tls {
            settings["ports"]["http"] = json!(-1);
            settings["ports"]["https"] = json!(addr.port);
            settings["verify_incoming_https"] = json!(true);
            settings["ca_file"] = json!(identity.ca_file);
            settings["cert_file"] = json!(identity.cert_file);
            settings["key_file"] = json!(identity.key_file);
        }
        let (http, workspace) = (http_client(config.tls.as_ref())?, workspace.clone());
        Ok(Self(Arc::new(Server { process: Mutex::default(), workspace, name, config, addr, settings, http })))
    }

    /// Starts the server from whatever its data folder holds, and waits until it serves reads.
    pub async fn start(&self) -> Result<()> {
        let Server { workspace, name, config, settings, .. } = &*self.0;
        let mut command = process::command(Tool::Consul.path()?);
        command.args(["agent", "-config-file"]).arg(workspace.write(&format!("{name}.json"), settings.to_string())?);
        if let Some(extra) = &config.extra {
            command.arg("-config-file").arg(workspace.write(&format!("{name}-extra.json"), extra.to_string())?);
        }
        self.kill();
        let process = Arc::new(Process::spawn(workspace, name, command)?);
        *self.0.process.lock().unwrap() = Some(process.clone());
        eventually(&format!("{name} to have a leader"), async || {
            if process.exit_status().is_none() {
                // A session can only be made on a node that the leader has entered in the catalog.
                let node = self.request(Method::GET, &format!("catalog/node/{name}?consistent")).send().await?;
                ensure!(!node.error_for_status()?.json::<Value>().await?.is_null(), "it is not in the catalog");
            }
            Ok(())
        })
        .await?;
        process.ensure_alive()
    }

    /// Kills the server and starts it again, with its data or without.
    pub async fn restart(&self, disk: Disk) -> Result<()> {
        self.kill();
        if disk == Disk::Wiped {
            fs::remove_dir_all(self.0.workspace.folder(&self.0.name)?)?;
        }
        self.start().await
    }

    /// `kill -9`, if the server runs.
    pub fn kill(&self) {
        if let Some(process) = self.process() {
            process.kill();
        }
    }

    /// The server's latest process, if it was ever started.
    pub fn process(&self) -> Option<Arc<Process>> {
        self.0.process.lock().unwrap().clone()
    }

    /// The workspace that holds the server's files.
    pub fn workspace(&self) -> &Workspace {
        &self.0.workspace
    }

    /// What the server was made with.
    pub fn config(&self) -> &ConsulConfig {
        &self.0.config
    }

    /// Where the API listens.
    pub fn addr(&self) -> &Addr {
        &self.0.addr
    }

    /// The API's address with its scheme, as `--consul-addr` takes it.
    pub fn url(&self) -> String {
        format!("{}://{}", if self.0.config.tls.is_some() { "https" } else { "http" }, self.0.addr)
    }

    /// A request for `/v1/<path>`, with the lab's token.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.0.http.request(method, format!("{}/v1/{path}", self.url()));
        match &self.0.config.token {
            Some(token) => request.header("X-Consul-Token", token),
            None => request,
        }
    }

    /// The JSON at `/v1/<path>`, or null if there is nothing there.
    pub async fn json(&self, path: &str) -> Result<Value> {
        Ok(self.read(path).await?.map(|body| serde_json::from_slice(&body)).transpose()?.unwrap_or_default())
    }

    /// The value of a key.
    pub async fn get(&self, key: &str) -> Result<Option<String>> {
        Ok(self.read(&format!("kv/{key}?raw")).await?.map(String::from_utf8).transpose()?)
    }

    /// Writes a key.
    pub async fn put(&self, key: &str, value: impl AsRef<[u8]>) -> Result<()> {
        self.write(Method::PUT, &format!("kv/{key}"), value.as_ref()).await
    }

    /// Deletes a key.
    pub async fn delete(&self, key: &str) -> Result<()> {
        self.write(Method::DELETE, &format!("kv/{key}"), &[]).await
    }

    /// Starts a session that never expires, and returns its ID.
    pub async fn create_session(&self) -> Result<String> {
        let created = self.request(Method::PUT, "session/create").send().await?.error_for_status()?;
        Ok(serde_json::from_value(created.json::<Value>().await?["ID"].take())?)
    }

    /// Renews a session, which must exist.
    pub async fn renew_session(&self, session: &str) -> Result<()> {
        self.request(Method::PUT, &format!("session/renew/{session}")).send().await?.error_for_status()?;
        Ok(())
    }

    /// Writes a key and binds it to the session, unless another holds it. Tells whether it did.
    pub async fn acquire(&self, key: &str, value: &str, session: &str) -> Result<bool> {
        let request = self.request(Method::PUT, &format!("kv/{key}?acquire={session}")).body(value.to_owned());
        Ok(request.send().await?.error_for_status()?.json().await?)
    }

    /// Registers one instance of a service, with no checks.
    pub async fn register(&self, service: &str, id: &str, addr: &Addr) -> Result<()> {
        let instance = json!({ "Name": service, "ID": id, "Address": addr.host, "Port": addr.port });
        self.write(Method::PUT, "agent/service/register", instance.to_string().as_bytes()).await
    }

    /// Saves the datacenter's whole state.
    pub async fn snapshot(&self) -> Result<Vec<u8>> {
        Ok(self.request(Method::GET, "snapshot").send().await?.error_for_status()?.bytes().await?.into())
    }

    /// Takes the datacenter back to a [`snapshot`](Self::snapshot).
    pub async fn restore(&self, snapshot: &[u8]) -> Result<()> {
        self.write(Method::PUT, "snapshot", snapshot).await
    }

    async fn read(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let response = self.request(Method::GET, path).send().await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        Ok(Some(response.error_for_status()?.bytes().await?.into()))
    }

    async fn write(&self, method: Method, path: &str, body: &[u8]) -> Result<()> {
        let response = self.request(method, path).body(body.to_vec()).send().await?;
        let status = response.status();
        ensure!(status.is_success(), "Consul answered {status} for {path}: {}", response.text().await?);
        Ok(())
    }
}
