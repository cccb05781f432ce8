//! The cluster that is struck: how each fault is dealt, and how the scheduler undoes it.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::excuse::HalfMovedKeys;
use super::schedule::Fault;
use crate::cluster::{Cluster, Shard};
use crate::process::Signal;
use crate::proxy::Proxy;
use crate::redis::Disk;
use crate::servers::Server;
use crate::wait::{eventually, eventually_within};

/// Each has as many replicas as primaries, and a quorum that survives one crash.
const SHARD_COUNTS: [usize; 3] = [3, 4, 5];
/// Makes a move last long enough to be struck. It is lifted when the faults end, since the keys grow with the run.
const RATE_LIMIT: &str = "max-keys-per-second: 150";
/// A guard against hangs. On a busy machine a move alone can take minutes.
const RECOVERY: Duration = Duration::from_secs(300);

pub(super) struct Injector {
    pub cluster: Cluster,
    /// The keys that were half moved when a primary last crashed.
    pub half_moved: Option<HalfMovedKeys>,
    shards: usize,
    /// Each node's way to Consul.
    proxies: Vec<Proxy>,
    /// The nodes that the scheduler runs.
    placed: BTreeSet<usize>,
    /// The node that has been told to stop.
    stopping: Option<usize>,
    /// The node whose Redis was killed, its shard if it was a primary, and what its disk will hold.
    crashed: Option<(usize, Option<Shard>, Disk)>,
}

impl Injector {
    pub async fn new(attache: &Path, server: Server) -> Result<Self> {
        let mut cluster = Cluster::new(attache).await?;
        cluster.defaults.redis.server = server;
        // A handover may have to wait for a frozen leader's session to end.
        cluster.defaults.flags.set("--stop-timeout", "80s");
        let (half_moved, proxies, placed) = Default::default();
        let shards = SHARD_COUNTS[0];
        let mut injector = Self { cluster, half_moved, shards, proxies, placed, stopping: None, crashed: None };
        injector.scale().await?;
        injector.cluster.converged().await?;
        Ok(injector)
    }

    /// Deals one fault, and names its victim. Gives `None` if it has none at present.
    pub async fn strike(&mut self, fault: Fault, choice: usize) -> Result<Option<String>> {
        match fault {
            Fault::Scale => {
                let others: Vec<_> = SHARD_COUNTS.into_iter().filter(|count| *count != self.shards).collect();
                self.shards = others[choice % others.len()];
                self.scale().await?;
                Ok(Some(format!("to {0}+{0}", self.shards)))
            }
            Fault::KillConsul | Fault::PauseConsul | Fault::WipeConsul => self.strike_consul(fault).await,
            Fault::KillAgent | Fault::PauseAgent => {
                let agents = self.agents();
                Ok(choice.checked_rem(agents.len()).map(|position| self.strike_agent(fault, agents[position])))
            }
            Fault::KillLeader | Fault::PauseLeader | Fault::CutOffLeader | Fault::DelayLeader => {
                Ok(self.leader().await.map(|node| self.strike_agent(fault, node)))
            }
            _ => self.strike_node(fault, choice).await,
        }
    }

    async fn strike_consul(&mut self, fault: Fault) -> Result<Option<String>> {
        let Some(process) = self.cluster.consul.process().filter(|process| process.is_running()) else {
            return Ok(None);
        };
        match fault {
            Fault::KillConsul => process.kill(),
            Fault::PauseConsul => process.pause(),
            _ => self.cluster.consul.restart(Disk::Wiped).await?,
        }
        Ok(Some("the server".into()))
    }

    fn strike_agent(&self, fault: Fault, node: usize) -> String {
        match fault {
            Fault::KillAgent | Fault::KillLeader => self.cluster[node].agent().kill(),
            Fault::PauseAgent | Fault::PauseLeader => self.cluster[node].agent().pause(),
            Fault::CutOffLeader => self.proxies[node].cut(),
            _ => self.proxies[node].freeze(),
        }
        format!("node {node}")
    }

    /// Strikes a shard that has a replica in sync; one that is moving slots, if there is one.
    async fn strike_node(&mut self, fault: Fault, choice: usize) -> Result<Option<String>> {
        let shape = eventually("the nodes to answer", async || self.cluster.shape().await).await?;
        let (moving, agents, mut shards) = (shape.with_open_slots(), self.agents(), Vec::new());
        for shard in &shape.shards {
            if let Some(&replica) = shard.replicas.first()
                && self.cluster[replica].redis.is_in_sync().await?
                && (fault != Fault::Replace || shard.nodes().iter().all(|node| agents.contains(node)))
            {
                shards.push(shard);
            }
        }
        if shards.iter().any(|shard| moving.contains(&shard.primary)) {
            shards.retain(|shard| moving.contains(&shard.primary));
        }
        let Some(shard) = choice.checked_rem(shards.len()).map(|position| shards[position]) else { return Ok(None) };
        let node = if fault == Fault::KillReplica { shard.replicas[0] } else { shard.primary };
        let disk = if (choice / 8).is_multiple_of(2) { Disk::Kept } else { Disk::Wiped };
        let redis = &self.cluster[node].redis;
        match fault {
            Fault::CutClients => redis.run(&["CLIENT", "KILL", "TYPE", "normal"]).await?,
            Fault::CutReplication => redis.run(&["CLIENT", "KILL", "TYPE", "replica"]).await?,
            Fault::Replace => {
                self.cluster[node].agent().signal(Signal::SIGTERM);
                self.stopping = Some(node);
            }
            Fault::KillReplica => {
                redis.kill();
                self.crashed = Some((node, None, disk));
            }
            Fault::PausePrimary => self.freeze(shard).await?,
            Fault::KillPrimary => {
                self.freeze(shard).await?;
                self.cluster[node].redis.kill();
                self.crashed = Some((node, Some(shard.clone()), disk));
            }
            _ => {
                self.freeze(shard).await?;
                self.cluster[node].kill();
                self.replace(node).await?;
            }
        }
        Ok(Some(format!("node {node}")))
    }

    /// Pauses a primary, which holds its moves still while the other nodes say where the keys are.
    async fn freeze(&mut self, shard: &Shard) -> Result<()> {
        let primary = &self.cluster[shard.primary].redis;
        let id = primary.id().await?;
        primary.pause();
        self.half_moved = HalfMovedKeys::of(&self.cluster, shard, &id).await?;
        Ok(())
    }

    /// Undoes every fault.
    pub async fn heal(&mut self) -> Result<()> {
        self.proxies.iter().for_each(Proxy::mend);
        match self.cluster.consul.process().filter(|process| process.exit_status().is_none()) {
            Some(process) => process.resume(),
            None => self.cluster.consul.start().await?,
        }
        eventually("Consul to take the spec", async || self.cluster.set_spec(self.shards, self.shards).await).await?;
        for node in self.placed.clone().into_iter().filter(|node| Some(*node) != self.stopping).collect::<Vec<_>>() {
            self.cluster[node].redis.resume();
            self.cluster[node].agent().resume();
            if let Some(status) = self.cluster[node].agent().exit_status() {
                ensure!(status.code().is_none(), "the agent of node {node} ended by itself, with {status}");
                self.cluster.start_agent(node)?;
            }
        }
        if let Some(node) = self.stopping.take() {
            let status = self.cluster[node].agent().exited().await?;
            ensure!(status.success(), "told to stop, the agent of node {node} ended with {status}");
            self.cluster[node].redis.stop().await?;
            self.replace(node).await?;
        }
        if let Some((node, shard, disk)) = self.crashed.take() {
            // The job's restart delay outlasts a failover.
            if let Some(shard) = shard {
                self.succeeded(&shard).await?;
            }
            self.cluster[node].redis.restart(disk).await?;
        }
        self.cluster.leader().await.map(drop)
    }

    /// Waits for convergence, and stops the spares.
    pub async fn settle(&mut self) -> Result<()> {
        let (cluster, shards) = (&self.cluster, self.shards);
        let converged = async || cluster.check_converged(shards, shards).await;
        for spare in eventually_within(RECOVERY, "the cluster to converge", converged).await?.outsiders {
            self.cluster[spare].stop().await?;
            self.placed.remove(&spare);
        }
        Ok(())
    }

    /// Waits until no node follows a shard's dead primary.
    async fn succeeded(&self, shard: &Shard) -> Result<()> {
        let port = self.cluster[shard.primary].redis.addr().port.to_string();
        eventually(&format!("node {} to be succeeded", shard.primary), async || {
            for node in self.cluster.running() {
                let replication = self.cluster[node].redis.info("replication").await?;
                ensure!(replication.get("master_port") != Some(&port), "node {node} still follows it");
            }
            Ok(())
        })
        .await
    }

    async fn scale(&mut self) -> Result<()> {
        self.cluster.set_spec_with(self.shards, self.shards, RATE_LIMIT).await?;
        let before = self.placed.len();
        for _ in before..2 * self.shards {
            self.place(None).await?;
        }
        Ok(())
    }

    async fn replace(&mut self, old: usize) -> Result<()> {
        self.placed.remove(&old);
        self.place(Some(self.cluster[old].index)).await
    }

    async fn place(&mut self, index: Option<usize>) -> Result<()> {
        let proxy = Proxy::start(self.cluster.consul.addr().clone()).await?;
        let node = self.cluster.add_node(|config| {
            config.index = index;
            config.flags.set("--consul-addr", format!("http://{}", proxy.addr()));
        });
        self.placed.insert(node.await?);
        self.proxies.push(proxy);
        Ok(())
    }

    /// The nodes whose agents run, and have not been told to stop.
    fn agents(&self) -> Vec<usize> {
        let runs = |node: &usize| self.cluster[*node].agent().is_running() && Some(*node) != self.stopping;
        self.placed.iter().copied().filter(runs).collect()
    }

    async fn leader(&self) -> Option<usize> {
        for node in self.agents() {
            if self.cluster[node].agent().status().await.is_ok_and(|status| status["leader"] == true) {
                return Some(node);
            }
        }
        None
    }
}
