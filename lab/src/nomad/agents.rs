//! Starts Nomad's server and clients, and asks them things.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::Uid;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::config;
use super::config::HOST;
use super::programs::{Programs, open_folder};
use super::user::NOBODY;
use super::volumes::{VOLUMES, host_volumes};
use crate::consul::Consul;
use crate::docker::Engine;
use crate::password::password;
use crate::pki::http_client;
use crate::ports;
use crate::process::{self, Output, Process};
use crate::servers::{Server, Tool};
use crate::vault::Vault;
use crate::wait::{PATIENCE, eventually};
use crate::workspace::Workspace;

const DOCKER_SOCKET: &str = "/var/run/docker.sock";

/// Whether Nomad's ACLs are on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acls {
    Off,
    On,
}

/// A server, with or without clients. Dropping it ends them, and all their tasks.
#[derive(Debug)]
pub struct Nomad {
    programs: Programs,
    agents: Vec<Process>,
    /// With the Docker driver. After the agents, which would start their containers again.
    pub(super) engine: Option<Engine>,
    /// Nomad's clients would remove each other's services from a Consul agent that they shared.
    consul_agents: Vec<Consul>,
    workspace: Workspace,
    folder: PathBuf,
    url: String,
    /// The management token, if ACLs are on.
    token: Option<String>,
    http: reqwest::Client,
}

impl Nomad {
    /// Starts a server and a client on whose PATH are `attache` and `redis-server`, and waits until it can run a job.
    pub async fn start(consul: &Consul, attache: &Path) -> Result<Self> {
        let nomad = Self::without_agents(consul.workspace())?;
        nomad.programs.add("attache", attache)?;
        nomad.programs.add("redis-server", &Server::default().path()?)?;
        nomad.with_client(consul, "raw_exec").await
    }

    /// Like [`start`](Self::start), with so many clients, named `host-0` and so on, that have no volumes of their own.
    /// Given a Vault, their tasks log in to it by workload identity.
    pub async fn start_clients(
        consul: &Consul,
        attache: &Path,
        count: usize,
        acls: Acls,
        vault: Option<&Vault>,
    ) -> Result<Self> {
        let mut nomad = Self::without_agents(consul.workspace())?;
        nomad.programs.add("attache", attache)?;
        nomad.programs.add("redis-server", &Server::default().path()?)?;
        let others = futures::future::try_join_all((1..count).map(|_| consul.start_client()));
        let (rpc_port, others) = futures::try_join!(nomad.spawn_server(acls), others)?;
        if let Some(vault) = vault {
            vault.trust(&nomad.url).await?;
        }
        let vault = vault.map(config::vault).unwrap_or_default();
        for (number, consul) in [consul].into_iter().chain(&others).enumerate() {
            let name = format!("host-{number}");
            let config = config::client(&name, rpc_port, consul, "raw_exec", "")? + &vault;
            nomad.spawn(&name, &(config + if acls == Acls::On { config::ACLS } else { "" }))?;
        }
        nomad.consul_agents = others;
        nomad.clients_ready(count, "raw_exec").await.map(|()| nomad)
    }

    /// Starts a server and a client with the Docker driver, whose containers are this engine's to remove.
    pub(super) async fn start_with_docker(consul: &Consul, engine: Engine) -> Result<Self> {
        let mut nomad = Self::without_agents(consul.workspace())?;
        nomad.engine = Some(engine);
        nomad.with_client(consul, "docker").await
    }

    /// Starts a server alone, which checks jobs and runs none.
    pub async fn start_server(workspace: &Workspace) -> Result<Self> {
        let mut nomad = Self::without_agents(workspace)?;
        nomad.spawn_server(Acls::Off).await?;
        Ok(nomad)
    }

    /// Makes the folder, with the `nomad` program in it.
    pub(crate) fn without_agents(workspace: &Workspace) -> Result<Self> {
        let folder = workspace.path().join(workspace.next_name("nomad"));
        open_folder(workspace.path())?;
        open_folder(&folder)?;
        let programs = Programs::new(&folder)?;
        programs.add("nomad", &Tool::Nomad.path()?)?;
        let (url, http, workspace) = (String::new(), http_client(None)?, workspace.clone());
        Ok(Self {
            programs,
            agents: Vec::new(),
            engine: None,
            consul_agents: Vec::new(),
            workspace,
            folder,
            url,
            token: None,
            http,
        })
    }

    /// Waits for a server with ACLs that the caller has started, and makes its management token.
    pub(crate) async fn bootstrap(&mut self, url: String) -> Result<()> {
        self.url = url;
        self.token = Some(password()?);
        eventually("Nomad's server to have its keys", async || {
            // It refuses all but the first. The token's use then shows whether that one took effect.
            let secret = json!({ "BootstrapSecret": self.token });
            self.http.put(format!("{}/v1/acl/bootstrap", self.url)).json(&secret).send().await?;
            ensure!(self.json("operator/keyring/keys").await?[0].is_object(), "it has none");
            Ok(())
        })
        .await
    }

    /// Returns the port at which clients reach the server.
    async fn spawn_server(&mut self, acls: Acls) -> Result<u16> {
        let (http_port, rpc_port) = (ports::one()?, ports::one()?);
        self.url = format!("http://127.0.0.1:{http_port}");
        self.spawn(
            "server",
            &(config::server(http_port, rpc_port)? + if acls == Acls::On { config::ACLS } else { "" }),
        )?;
        if acls == Acls::On {
            self.bootstrap(self.url.clone()).await?;
        }
        self.until("Nomad's server to have its keys", "operator/keyring/keys", |keys| keys[0].is_object()).await?;
        Ok(rpc_port)
    }

    async fn with_client(mut self, consul: &Consul, driver: &str) -> Result<Self> {
        // In one process, the client can register before the server has its keys, and then waits 15 s to try again.
        let rpc_port = self.spawn_server(Acls::Off).await?;
        let volumes = host_volumes(&self.volume_dir(), &self.volume_dir(), 0..VOLUMES)?;
        self.spawn("client", &config::client(HOST, rpc_port, consul, driver, &volumes)?)?;
        self.clients_ready(1, driver).await?;
        Ok(self)
    }

    /// Waits until so many clients can run tasks with this driver.
    pub(crate) async fn clients_ready(&self, count: usize, driver: &str) -> Result<()> {
        let ready = |node: &&Value| node["Status"] == "ready" && node["Drivers"][driver]["Healthy"] == true;
        let all_ready = |nodes: &Value| nodes.as_array().into_iter().flatten().filter(ready).count() == count;
        self.until("Nomad's clients to be ready", "nodes", all_ready).await
    }

    fn spawn(&mut self, role: &str, config: &str) -> Result<()> {
        let (folder, bin) = (&self.folder, self.programs.bin());
        let file = folder.join(format!("{role}.hcl"));
        fs::write(&file, config)?;
        let mut command = process::command(bin.join("nomad"));
        command.arg("agent").arg("-config").arg(&file).arg("-data-dir").arg(folder.join(role).join("nomad"));
        // The path of a socket of the Task API may have 107 bytes.
        command.arg("-alloc-dir").arg(folder.join("alloc"));
        command.current_dir(folder).env_clear().env("HOME", folder).env("TMPDIR", folder);
        command.env("PATH", format!("{}:/usr/bin:/bin:/usr/sbin:/sbin", bin.display()));
        if Uid::effective().is_root() {
            for path in [folder, &file] {
                chown(path, Some(NOBODY), Some(NOBODY))?;
            }
            let uses_docker = role == "client" && self.engine.is_some();
            let group = if uses_docker { fs::metadata(DOCKER_SOCKET).context(DOCKER_SOCKET)?.gid() } else { NOBODY };
            ensure!(group != 0, "{DOCKER_SOCKET} needs a group other than root's, for a client that is not root");
            command.uid(NOBODY).gid(group);
        }
        let name = self.workspace.next_name(&format!("nomad-{role}"));
        self.agents.push(Process::spawn(&self.workspace, &name, command)?);
        Ok(())
    }

    /// Waits until the JSON at `path` passes `check`, but no longer than the agents live.
    async fn until(&self, what: &str, path: &str, check: impl Fn(&Value) -> bool) -> Result<()> {
        eventually(what, async || {
            if self.agents.iter().all(Process::is_running) {
                let answer = self.json(path).await?;
                ensure!(check(&answer), "{path} is {answer}");
            }
            Ok(())
        })
        .await?;
        self.agents.iter().try_for_each(Process::ensure_alive)
    }

    /// The running tasks: for each `<task>-<allocation ID>`, as the Docker driver names a container, and its process ID.
    pub(super) async fn tasks(&self) -> Result<Vec<(String, u32)>> {
        if let Some(engine) = &self.engine {
            return engine.containers().await;
        }
        let processes = self.programs.running().await?;
        let find = |pid| processes.iter().find(|process| process.pid == pid);
        // A task is the child of an executor, whose arguments name a log file in `alloc/<allocation ID>/<task>/`. Redis
        // has its script between the two.
        let task = |pid, parent| {
            let executor =
                find(parent).and_then(|parent| if parent.is_script() { find(parent.parent) } else { Some(parent) })?;
            let mut folders = executor.args.split_once("/alloc/")?.1.split('/');
            let (id, task) = (folders.next()?, folders.next()?);
            Some((format!("{task}-{id}"), pid))
        };
        Ok(processes
            .iter()
            .filter(|process| !process.is_script())
            .filter_map(|process| task(process.pid, process.parent))
            .collect())
    }

    /// Holds the programs, and a folder for each agent.
    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// The value for the job's variable `volume_dir`, on the one client of [`start`](Self::start).
    pub fn volume_dir(&self) -> PathBuf {
        self.folder.join("volumes")
    }

    /// The dynamic host volumes of every namespace, each as its name and the name of its host, in order.
    pub async fn volumes(&self) -> Result<Vec<(String, String)>> {
        let (volumes, nodes) = (self.json("volumes?type=host&namespace=*").await?, self.json("nodes").await?);
        let place = |volume: &Value| {
            let node = nodes.as_array()?.iter().find(|node| node["ID"] == volume["NodeID"])?;
            Some((volume["Name"].as_str()?.to_owned(), node["Name"].as_str()?.to_owned()))
        };
        let mut volumes: Vec<_> = volumes.as_array().into_iter().flatten().filter_map(place).collect();
        volumes.sort();
        Ok(volumes)
    }

    /// Where the one dynamic host volume of this name lies.
    pub async fn volume_path(&self, name: &str) -> Result<PathBuf> {
        let nodes = self.json("nodes").await?;
        let path = nodes.as_array().into_iter().flatten().find_map(|node| node["HostVolumes"][name]["Path"].as_str());
        Ok(path.with_context(|| format!("no client has the volume {name}"))?.into())
    }

    /// The ID of the client with this name.
    pub async fn node_id(&self, name: &str) -> Result<String> {
        let nodes = self.json("nodes").await?;
        let node = nodes.as_array().into_iter().flatten().find(|node| node["Name"] == name);
        Ok(node.and_then(|node| node["ID"].as_str()).with_context(|| format!("Nomad does not know {name}"))?.to_owned())
    }

    /// Drains a client as docs/maintenance.md says, and returns when it is empty. It stays ineligible.
    pub async fn drain(&self, name: &str) -> Result<()> {
        let args = ["node", "drain", "-enable", "-no-deadline", "-yes", &self.node_id(name).await?];
        let drained = tokio::time::timeout(PATIENCE * 2, self.cli(&args)).await;
        drained.with_context(|| format!("waiting for the drain of {name}"))??.success().map(drop)
    }

    /// Lets Nomad place allocations on a client, or keeps it from that.
    pub async fn set_eligible(&self, name: &str, eligible: bool) -> Result<()> {
        let (flag, id) = (if eligible { "-enable" } else { "-disable" }, self.node_id(name).await?);
        self.cli(&["node", "eligibility", flag, &id]).await?.success().map(drop)
    }

    /// Lets tasks run another program, and returns the path by which they reach it.
    pub fn add_program(&self, name: &str, program: &Path) -> Result<PathBuf> {
        self.programs.add(name, program)
    }

    /// The API's address, as `NOMAD_ADDR` takes it.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The management token, as `NOMAD_TOKEN` takes it, if ACLs are on.
    pub fn token(&self) -> Option<&str> {
        self.token.as_deref()
    }

    /// A request for `/v1/<path>`, with the management token.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}/v1/{path}", self.url));
        self.token.iter().fold(request, |request, token| request.header("X-Nomad-Token", token))
    }

    /// The JSON at `/v1/<path>`.
    pub async fn json(&self, path: &str) -> Result<Value> {
        Ok(self.request(Method::GET, path).send().await?.error_for_status()?.json().await?)
    }

    /// The `nomad` command, pointed at the server.
    pub fn command(&self) -> Result<Command> {
        let mut command = process::command(Tool::Nomad.path()?);
        command.env("NOMAD_ADDR", &self.url).env("NOMAD_CLI_NO_COLOR", "1").env("CHECKPOINT_DISABLE", "1");
        command.envs(self.token.iter().map(|token| ("NOMAD_TOKEN", token)));
        Ok(command)
    }

    /// Runs `nomad` with these arguments.
    pub async fn cli(&self, args: &[impl AsRef<str>]) -> Result<Output> {
        let mut command = self.command()?;
        command.args(args.iter().map(AsRef::as_ref));
        process::run(command).await
    }
}

impl Drop for Nomad {
    /// Puts the tasks' logs where the workspace shows them after a failure.
    fn drop(&mut self) {
        let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
        let on_hosts = entries(self.folder.clone()).flat_map(|host| entries(host.path().join("nomad/alloc")));
        for allocation in entries(self.folder.join("alloc")).chain(on_hosts) {
            let id = allocation.file_name().to_string_lossy().into_owned();
            for (task, shown) in [("attache", "agent"), ("redis", "redis")] {
                let read = |stream| fs::read(allocation.path().join(format!("alloc/logs/{task}.{stream}.0")));
                let log = [read("stdout").unwrap_or_default(), read("stderr").unwrap_or_default()].concat();
                let _ = self.workspace.write(&format!("{shown}-{id:.8}.log"), log);
            }
        }
    }
}
