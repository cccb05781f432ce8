//! What the scheduler does with a cluster: start its nodes and their agents. Clients find them here.

use std::ops::{Index, IndexMut, Range};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use futures::future::try_join_all;

use super::node::{Node, NodeConfig};
use super::shape::Shape;
use crate::agent::{Agent, Flags};
use crate::client::{Client, Seeds};
use crate::consul::{Consul, ConsulConfig};
use crate::dataset::Dataset;
use crate::ledger::{Ledger, Workload};
use crate::redis::Redis;
use crate::wait::{PATIENCE, eventually};
use crate::workspace::Workspace;

/// Nodes are numbered in the order of their arrival and never renumbered: `cluster[2]` is the third.
pub struct Cluster {
    pub(super) nodes: Vec<Node>,
    pub(super) name: String,
    pub(super) attache: PathBuf,
    seeds: Seeds,
    /// The counts that were last written with [`set_spec`](Self::set_spec).
    pub(super) counts: Option<(usize, usize)>,
    pub consul: Consul,
    /// How agents and operator commands reach Consul. A node's own flags win over these.
    pub consul_flags: Flags,
    /// What nodes that are added from now on are made with.
    pub defaults: NodeConfig,
}

impl Cluster {
    /// Starts a Consul in a new workspace, for a cluster named `cache` that has no spec and no nodes yet.
    pub async fn new(attache: impl AsRef<Path>) -> Result<Self> {
        let consul = Consul::new(&Workspace::new()?, ConsulConfig::default())?;
        consul.start().await?;
        Ok(Self::on(consul, "cache", attache))
    }

    /// A cluster with no spec and no nodes on the caller's Consul, which need not be running.
    pub fn on(consul: Consul, name: &str, attache: impl AsRef<Path>) -> Self {
        let mut consul_flags = Flags::default();
        consul_flags.set("--cluster", name).set("--consul-addr", consul.url());
        if let Some(identity) = &consul.config().tls {
            consul_flags.identity("consul", identity);
        }
        let (name, attache, defaults) = (name.to_owned(), attache.as_ref().to_owned(), NodeConfig::default());
        Self { nodes: Vec::new(), name, attache, seeds: Seeds::default(), counts: None, consul, consul_flags, defaults }
    }

    /// The cluster's name in Consul.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Gives the agents and commands that start from now on another `--cluster`.
    pub fn rename(&mut self, name: &str) {
        self.name = name.to_owned();
        self.consul_flags.set("--cluster", name);
    }

    /// The folder that holds every log and data file.
    pub fn workspace(&self) -> &Workspace {
        self.consul.workspace()
    }

    /// Every node that was ever added, by number.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The numbers of the nodes whose Redis runs and is not paused.
    pub fn running(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&node| self[node].redis.is_running()).collect()
    }

    /// Writes the spec, starts the nodes that are missing for it, and waits until the cluster has converged. Surplus
    /// nodes are left running.
    pub async fn resize(&mut self, primaries: usize, replicas: usize) -> Result<Shape> {
        self.set_spec(primaries, replicas).await?;
        self.add_nodes((primaries + replicas).saturating_sub(self.running().len())).await?;
        self.converged().await
    }

    /// Starts `count` empty nodes, and then all their agents in the same instant.
    pub async fn add_nodes(&mut self, count: usize) -> Result<Range<usize>> {
        let added = self.add_servers(count).await?;
        self.start_agents(added.clone())?;
        Ok(added)
    }

    /// Starts one empty node with its agent, after `adjust` has changed its settings.
    pub async fn add_node(&mut self, adjust: impl FnOnce(&mut NodeConfig)) -> Result<usize> {
        let mut config = self.defaults.clone();
        adjust(&mut config);
        let redis = Redis::start(self.workspace(), config.redis.clone()).await?;
        let node = self.enlist(redis, config);
        self.start_agent(node)?;
        Ok(node)
    }

    /// Starts an empty node with the allocation index of `old`, as a scheduler's replacement for it.
    pub async fn add_replacement(&mut self, old: usize) -> Result<usize> {
        let index = self[old].index;
        self.add_node(|config| config.index = Some(index)).await
    }

    /// Starts `count` empty nodes without agents.
    pub async fn add_servers(&mut self, count: usize) -> Result<Range<usize>> {
        let first = self.nodes.len();
        let starts = (0..count).map(|_| Redis::start(self.workspace(), self.defaults.redis.clone()));
        for redis in try_join_all(starts).await? {
            self.enlist(redis, self.defaults.clone());
        }
        Ok(first..self.nodes.len())
    }

    /// Takes in a server that the caller has started. It has no agent yet.
    pub fn add_server(&mut self, redis: Redis) -> usize {
        self.enlist(redis, self.defaults.clone())
    }

    fn enlist(&mut self, redis: Redis, config: NodeConfig) -> usize {
        let taken: Vec<_> = self.running().into_iter().map(|node| self[node].index).collect();
        let lowest_free = (0..taken.len()).find(|index| !taken.contains(index)).unwrap_or(taken.len());
        let index = config.index.unwrap_or(lowest_free);
        let host = config.host.unwrap_or_else(|| format!("host-{}", self.nodes.len()));
        let NodeConfig { zone, flags, attache, .. } = config;
        self.nodes.push(Node { agent: None, redis, index, host, zone, flags, attache });
        self.publish_seeds();
        self.nodes.len() - 1
    }

    /// Starts a node's agent with the node's present address and settings. One that still runs is killed first.
    pub fn start_agent(&mut self, node: usize) -> Result<()> {
        self[node].agent = None;
        let mut flags = self.consul_flags.clone();
        flags.extend(&self[node].agent_flags(self.workspace())?);
        let name = format!("agent-{}-{node}", self.name);
        let attache = self[node].attache.as_ref().unwrap_or(&self.attache);
        self[node].agent = Some(Agent::spawn(self.workspace(), &name, attache, &flags)?);
        self.publish_seeds();
        Ok(())
    }

    /// Starts the agents of several nodes in the same instant.
    pub fn start_agents(&mut self, nodes: impl IntoIterator<Item = usize>) -> Result<()> {
        nodes.into_iter().try_for_each(|node| self.start_agent(node))
    }

    /// Starts one node's agent and, once it leads, those of all other running nodes, and waits until it knows them. Set
    /// a spec that changes the shape only after this, or the leader plans for the agents that it has seen so far.
    pub async fn start_agents_led_by(&mut self, leader: usize) -> Result<()> {
        self.start_agent(leader)?;
        ensure!(self.leader().await? == leader, "another agent leads already");
        self.start_agents(self.running().into_iter().filter(|&node| node != leader))?;
        eventually("the leader to know every agent", async || {
            let status = self.status().await?;
            let rows = status["nodes"].as_array().into_iter().flatten();
            let known = rows.filter(|row| row["agent"] == true && row["id"].is_string()).count();
            ensure!(known == self.running().len(), "it knows {known}");
            Ok(())
        })
        .await
    }

    /// Makes a cluster by hand and has agents adopt it, so that the roles are known: the primaries are the first nodes,
    /// and the replicas are dealt out to them in turn.
    pub async fn form_led_by(&mut self, leader: usize, primaries: usize, replicas: usize) -> Result<Shape> {
        self.form_by_hand(primaries, replicas).await?;
        self.set_spec(primaries, replicas).await?;
        self.start_agents_led_by(leader).await?;
        for node in self.running() {
            self[node].agent().ready().await?;
        }
        self.converged().await
    }

    /// Tells the clients of the running nodes' addresses. Starting a node or an agent does so by itself.
    pub fn publish_seeds(&self) {
        self.seeds.set(self.running().into_iter().map(|node| self[node].redis.addr().clone()));
    }

    /// A client that learns of new nodes and new addresses as their agents start.
    pub fn client(&self) -> Client {
        Client::new(self.seeds.clone(), self.defaults.redis.access.clone())
    }

    /// Loads so many keys of 100 bytes.
    pub async fn load(&self, keys: usize) -> Result<Dataset> {
        let dataset = Dataset::new(keys);
        dataset.load(&mut self.client()).await?;
        Ok(dataset)
    }

    /// Starts clients that write until they are stopped.
    pub fn ledger(&self, workload: Workload) -> Ledger {
        Ledger::start(self.client(), workload)
    }

    /// Loads so many keys and starts a ledger that also covers them. Writes are under way when this returns.
    pub async fn traffic(&self, keys: usize, workload: Workload) -> Result<Ledger> {
        let dataset = self.load(keys).await?;
        let ledger = self.ledger(workload).covering(dataset);
        ledger.progress().await?;
        Ok(ledger)
    }

    /// Sets a node timeout that outlasts every wait, so that whatever failover follows is attache's and not Redis's.
    pub async fn disable_redis_failover(&mut self) -> Result<()> {
        let timeout = PATIENCE * 2;
        self.defaults.redis.node_timeout = timeout;
        self.nodes.iter_mut().for_each(|node| node.redis.config.node_timeout = timeout);
        self.configure("cluster-node-timeout", &timeout.as_millis().to_string()).await
    }

    /// How many times the running nodes have run a command, named as for [`Redis::times_called`].
    pub async fn times_called(&self, command: &str) -> Result<u64> {
        let counts = self.running().into_iter().map(|node| self[node].redis.times_called(command));
        Ok(try_join_all(counts).await?.into_iter().sum())
    }

    /// `CONFIG SET` on every running node.
    pub async fn configure(&self, setting: &str, value: &str) -> Result<()> {
        for node in self.running() {
            self[node].redis.run(&["CONFIG", "SET", setting, value]).await?;
        }
        Ok(())
    }

    /// Ends a run that went well: fails if an agent has panicked, and otherwise lets the workspace go.
    pub fn finish(self) -> Result<()> {
        for (number, agent) in self.nodes.iter().enumerate().filter_map(|(n, node)| Some((n, node.agent.as_ref()?))) {
            ensure!(!agent.log().contains("panicked at"), "the agent of node {number} panicked");
        }
        self.workspace().finish();
        Ok(())
    }
}

impl Index<usize> for Cluster {
    type Output = Node;

    fn index(&self, node: usize) -> &Node {
        &self.nodes[node]
    }
}

impl IndexMut<usize> for Cluster {
    fn index_mut(&mut self, node: usize) -> &mut Node {
        &mut self.nodes[node]
    }
}
