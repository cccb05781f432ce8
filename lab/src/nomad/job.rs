//! The job file in nomad/, run as an operator would run it, and its allocations.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;
use serde::Deserialize;
use serde_json::Value;
use tokio::task::JoinSet;

use super::agents::{Acls, Nomad};
use super::images;
use crate::addr::Addr;
use crate::client::{Client, Seeds};
use crate::cluster::{Cluster, Shape};
use crate::consul::{Consul, ConsulConfig};
use crate::docker::Engine;
use crate::process::Signal;
use crate::redis::Access;
use crate::servers::checkout;
use crate::vault::Vault;
use crate::wait::{PATIENCE, eventually};
use crate::workspace::Workspace;

/// The shipped job.
pub fn job_file() -> PathBuf {
    checkout().join("nomad/redis.nomad.hcl")
}

/// A Consul, a Nomad, and one cluster that Nomad schedules. Its nodes are numbered by allocation index.
pub struct Job {
    _discovery: JoinSet<()>,
    seeds: Seeds,
    pub nomad: Nomad,
    /// Only for a job made by [`with_vault`](Self::with_vault).
    pub vault: Option<Vault>,
    /// The cluster's keys and operator commands. It has no nodes of its own.
    pub operator: Cluster,
    /// The shipped job, or another with the tasks `redis` and `attache` and the port `redis`.
    pub file: PathBuf,
    /// The job's variables for a run by hand, other than `cluster` and `count`. At first they do without passwords,
    /// volumes and steering.
    pub variables: BTreeMap<&'static str, String>,
    /// What the lab connects to Redis with.
    pub access: Access,
}

/// An allocation whose tasks have not all ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub id: String,
    pub index: usize,
    /// The name of its Nomad client.
    pub host: String,
    pub addr: Addr,
    pub redis: Task,
    pub agent: Task,
}

/// One of an allocation's two tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task {
    /// `None` while the task is not running.
    pub pid: Option<u32>,
    pub restarts: u64,
}

impl Task {
    /// `kill -9`, behind Nomad's back.
    pub fn kill(self) -> Result<()> {
        self.signal(Signal::SIGKILL)
    }

    pub fn signal(self, signal: Signal) -> Result<()> {
        let pid = self.pid.context("the task is not running")?;
        Ok(nix::sys::signal::kill(Pid::from_raw(pid.cast_signed()), signal)?)
    }
}

impl Job {
    /// Starts Consul and Nomad in a new workspace. The cluster has no spec yet, and the job is not yet submitted.
    pub async fn new(name: &str, attache: impl AsRef<Path>) -> Result<Self> {
        Self::within(&Workspace::new()?, name, attache.as_ref()).await
    }

    /// Like [`new`](Self::new), in the caller's workspace.
    pub async fn within(workspace: &Workspace, name: &str, attache: &Path) -> Result<Self> {
        let consul = Consul::new(workspace, ConsulConfig::default())?;
        consul.start().await?;
        Self::on(consul, name, attache).await
    }

    /// Like [`new`](Self::new), on the caller's running Consul.
    pub async fn on(consul: Consul, name: &str, attache: &Path) -> Result<Self> {
        let nomad = Nomad::start(&consul, attache).await?;
        Ok(Self::of(consul, nomad, name, attache))
    }

    /// Like [`on`](Self::on), with so many clients, which have no volumes of their own.
    pub async fn on_clients(consul: Consul, name: &str, attache: &Path, count: usize, acls: Acls) -> Result<Self> {
        let nomad = Nomad::start_clients(&consul, attache, count, acls, None).await?;
        Ok(Self::of(consul, nomad, name, attache))
    }

    /// Like [`on_clients`](Self::on_clients), with a Vault in which a job may read `secret/data/<namespace>/<job>`.
    pub async fn with_vault(consul: Consul, name: &str, attache: &Path, count: usize, acls: Acls) -> Result<Self> {
        let vault = Vault::start(consul.workspace()).await?;
        let nomad = Nomad::start_clients(&consul, attache, count, acls, Some(&vault)).await?;
        let mut job = Self::of(consul, nomad, name, attache);
        job.vault = Some(vault);
        // Without a namespace, the job's default path is one that the policy does not allow.
        job.variables.extend([("secrets_from", "vault".into()), ("namespace", "default".into())]);
        Ok(job)
    }

    /// Like [`on`](Self::on), with the Docker driver and images that are built on the spot.
    pub async fn in_docker(consul: Consul, name: &str, attache: &Path) -> Result<Self> {
        let engine = Engine::connect(consul.workspace()).await?;
        let (redis, agent) = futures::try_join!(images::redis(&engine), images::attache(&engine, attache))?;
        let nomad = Nomad::start_with_docker(&consul, engine).await?;
        let mut job = Self::of(consul, nomad, name, attache);
        job.variables.extend([("driver", "docker".into()), ("redis_image", redis), ("attache_image", agent)]);
        Ok(job)
    }

    pub(crate) fn of(consul: Consul, nomad: Nomad, name: &str, attache: &Path) -> Self {
        let variables = BTreeMap::from([
            ("consul_addr", consul.url()),
            ("min_consul_version", "1.7.0".into()),
            ("min_healthy_time", "1s".into()),
            ("disk_mb", "150".into()),
            ("insecure", "true".into()),
            ("ephemeral", "true".into()),
            ("steer", "false".into()),
        ]);
        let (seeds, mut discovery) = (Seeds::default(), JoinSet::new());
        discovery.spawn(discover(consul.clone(), name.to_owned(), seeds.clone()));
        let operator = Cluster::on(consul, name, attache);
        Self {
            _discovery: discovery,
            seeds,
            nomad,
            vault: None,
            operator,
            file: job_file(),
            variables,
            access: Access::default(),
        }
    }

    /// Changes the counts in the safe order: the spec, the drain, the job, and then waits until all have converged.
    pub async fn resize(&mut self, primaries: usize, replicas: usize) -> Result<Shape> {
        self.operator.set_spec(primaries, replicas).await?;
        self.operator.attache(&["wait", "--for", "drained"]).await?.success()?;
        self.run(primaries + replicas).await?;
        self.converged_to(primaries, replicas).await
    }

    /// `nomad job run`, which returns when the deployment has succeeded.
    pub async fn run(&self, count: usize) -> Result<()> {
        let args = [vec!["job".into(), "run".into()], self.arguments(count)].concat();
        let output = tokio::time::timeout(PATIENCE * 2, self.nomad.cli(&args)).await;
        if output.is_err() {
            // For the note that it leaves.
            let _ = self.operator.status().await;
        }
        output.context("waiting for the deployment")??.success().map(drop)
    }

    /// Replaces the allocations one at a time, and waits until these counts have converged again.
    pub async fn roll(&mut self, primaries: usize, replicas: usize) -> Result<Shape> {
        self.variables.insert("revision", self.operator.workspace().next_name("revision"));
        self.run(primaries + replicas).await?;
        self.converged_to(primaries, replicas).await
    }

    /// `nomad job stop`, and then waits until every task has ended.
    pub async fn stop(&self) -> Result<()> {
        self.nomad.cli(&["job", "stop", "-detach", self.operator.name()]).await?.success()?;
        eventually("the tasks to end", async || {
            let allocations = self.allocations().await?;
            ensure!(allocations.is_empty(), "these still run: {allocations:?}");
            Ok(())
        })
        .await
    }

    /// What follows `nomad job run`.
    fn arguments(&self, count: usize) -> Vec<String> {
        let mut variables = self.variables.clone();
        variables.extend([("cluster", self.operator.name().to_owned()), ("count", count.to_string())]);
        let variables = variables.iter().map(|(name, value)| format!("-var={name}={value}"));
        let is_steered = self.variables.get("steer").is_some_and(|value| value == "true");
        variables
            .chain(is_steered.then(|| "-preserve-counts".to_owned()))
            .chain([self.file.display().to_string()])
            .collect()
    }

    /// The allocations that are starting, running or stopping, by index. Those of a client that Nomad has lost touch with
    /// are left out.
    pub async fn allocations(&self) -> Result<Vec<Allocation>> {
        let listed = self.nomad.json("allocations?resources=true&namespace=*").await?;
        let tasks = self.nomad.tasks().await?;
        let prefix = self.variables.get("port_prefix").map(String::as_str);
        let live = |listed: &&Value| listed["ClientStatus"] == "pending" || listed["ClientStatus"] == "running";
        let is_node = |listed: &&Value| listed["JobType"] != "batch";
        let listed = listed.as_array().into_iter().flatten().filter(live).filter(is_node);
        let allocations =
            listed.map(|listed| allocation(listed, &tasks, prefix).with_context(|| format!("in {listed}")));
        let mut allocations = allocations.collect::<Result<Vec<_>>>()?;
        allocations.sort_by_key(|allocation| allocation.index);
        Ok(allocations)
    }

    /// Asks the Redis of every allocation about the cluster.
    pub async fn shape(&self) -> Result<Shape> {
        self.shape_of(&self.allocations().await?).await
    }

    async fn shape_of(&self, allocations: &[Allocation]) -> Result<Shape> {
        let shape = Shape::observe(allocations.iter().map(|a| (a.index, &a.addr, &self.access))).await?;
        self.operator.workspace().note("the allocations' nodes, as last seen", shape.to_string());
        Ok(shape)
    }

    /// Waits until exactly these nodes run, the leader reports that they have converged, and they bear it out.
    pub async fn converged_to(&self, primaries: usize, replicas: usize) -> Result<Shape> {
        let converged = eventually(&format!("the job to converge to {primaries}+{replicas}"), async || {
            // The status comes first, since listing the allocations reads the whole process table.
            let status = self.operator.status().await?;
            ensure!(status.is_converged() && status.desired() == Some((primaries, replicas)), "{status}");
            let allocations = self.allocations().await?;
            let whole = allocations.iter().all(|a| a.redis.pid.is_some() && a.agent.pid.is_some());
            ensure!(whole && allocations.len() == primaries + replicas, "the allocations are {allocations:?}");
            let shape = self.shape_of(&allocations).await?;
            shape.check(primaries, replicas)?;
            Ok(shape)
        })
        .await;
        if converged.is_err() {
            // For the note that it leaves.
            let _ = self.shape().await;
        }
        converged
    }

    /// A client that finds the cluster as the job means it to: by the healthy instances of its Consul service.
    pub fn client(&self) -> Client {
        Client::new(self.seeds.clone(), self.access.clone())
    }

    /// Ends a run that went well.
    pub fn finish(self) -> Result<()> {
        self.operator.finish()
    }
}

/// The addresses of a service's instances whose checks pass.
pub async fn healthy(consul: &Consul, service: &str) -> Result<Vec<Addr>> {
    let entries = consul.json(&format!("health/service/{service}?passing")).await?;
    let addr = |entry: &Value| {
        let (host, port) = (&entry["Service"]["Address"], &entry["Service"]["Port"]);
        Ok(Addr { host: String::deserialize(host)?, port: u16::deserialize(port)? })
    };
    entries.as_array().into_iter().flatten().map(addr).collect()
}

async fn discover(consul: Consul, service: String, seeds: Seeds) {
    loop {
        if let Some(addrs) = healthy(&consul, &service).await.ok().filter(|addrs| !addrs.is_empty()) {
            seeds.set(addrs);
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

fn allocation(listed: &Value, tasks: &[(String, u32)], port_prefix: Option<&str>) -> Option<Allocation> {
    let id = listed["ID"].as_str()?;
    let index = listed["Name"].as_str()?.rsplit_once('[')?.1.strip_suffix(']')?.parse().ok()?;
    let ports = listed["AllocatedResources"]["Shared"]["Ports"].as_array()?;
    let port = match ports.iter().find(|port| port["Label"] == "redis") {
        Some(port) => u16::deserialize(&port["Value"]).ok()?,
        None => format!("{}{index}", port_prefix?).parse().ok()?,
    };
    let addr = Addr { host: ports.first()?["HostIP"].as_str()?.into(), port };
    let task = |name: &str| {
        let pid = tasks.iter().find(|(task, _)| *task == format!("{name}-{id}")).map(|&(_, pid)| pid);
        Task { pid, restarts: listed["TaskStates"][name]["Restarts"].as_u64().unwrap_or_default() }
    };
    let host = listed["NodeName"].as_str()?.into();
    Some(Allocation { id: id.into(), index, host, addr, redis: task("redis"), agent: task("attache") })
}
