//! Rolls a cluster under writes from one build of attache to another and back, a node at a time: first the agents
//! alone, then whole allocations. Half-way through each roll it grows under one build's leader and shrinks under the
//! other's.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use lab::cluster::Event;
use lab::{Cluster, Ledger, Server, Workload};
use serde_json::Value;

const SHARDS: usize = 3;
/// attache drops older events than the last so many.
const HISTORY_KEPT: usize = 200;
/// Each election is won by the wanted build about every other time.
const ELECTIONS: usize = 40;

#[derive(Parser)]
struct Args {
    /// The attache binary of the release
    release: PathBuf,
    /// The attache binary to upgrade to
    next: PathBuf,
    #[arg(long, value_enum, default_value_t)]
    server: Server,
}

#[derive(Clone, Copy)]
struct Build<'a> {
    name: &'static str,
    path: &'a Path,
}

/// What is replaced on each node.
#[derive(Clone, Copy, Debug)]
enum Unit {
    Agents,
    Allocations,
}

/// The cluster, and what it must still have after every stage.
struct Run {
    cluster: Cluster,
    ledger: Ledger,
    identity: Value,
    history: Vec<Event>,
    start: Instant,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let (release, next) = (std::path::absolute(args.release)?, std::path::absolute(args.next)?);
    let (release, next) = (Build { name: "the release", path: &release }, Build { name: "this build", path: &next });
    let mut run = Run::start(release, args.server).await?;
    for unit in [Unit::Agents, Unit::Allocations] {
        for (from, to) in [(release, next), (next, release)] {
            run.roll(unit, from, to).await.with_context(|| format!("rolling {unit:?} to {}", to.name))?;
        }
    }
    println!("No acknowledged write was lost: {}", run.ledger.verify().await?);
    run.cluster.finish()
}

impl Run {
    async fn start(build: Build<'_>, server: Server) -> Result<Self> {
        let (start, mut cluster) = (Instant::now(), Cluster::new(build.path).await?);
        cluster.defaults.redis.server = server;
        cluster.defaults.attache = Some(build.path.to_owned());
        cluster.resize(SHARDS, SHARDS).await?;
        let ledger = cluster.traffic(1_000, Workload { keys_per_writer: 500, ..Workload::default() }).await?;
        let identity = cluster.record().await?["identity"].take();
        let mut run = Self { cluster, ledger, identity, history: Vec::new(), start };
        run.check(&format!("formed by {}", build.name)).await?;
        Ok(run)
    }

    async fn roll(&mut self, unit: Unit, from: Build<'_>, to: Build<'_>) -> Result<()> {
        self.cluster.defaults.attache = Some(to.path.to_owned());
        for index in 0..2 * SHARDS {
            if index == SHARDS {
                self.resize_under(from, SHARDS + 1).await?;
                self.resize_under(to, SHARDS).await?;
            }
            let old = self.cluster.running().into_iter().find(|&node| self.cluster[node].index == index);
            let old = old.with_context(|| format!("no node has the index {index}"))?;
            match unit {
                Unit::Agents => self.restart_agent(old, to.path).await?,
                Unit::Allocations => {
                    self.cluster[old].stop().await?;
                    let new = self.cluster.add_replacement(old).await?;
                    self.cluster[new].agent().ready().await?;
                }
            }
            self.check(&format!("{unit:?}: index {index} runs {}", to.name)).await?;
        }
        Ok(())
    }

    async fn restart_agent(&mut self, node: usize, binary: &Path) -> Result<()> {
        let status = self.cluster[node].agent().stop().await?;
        ensure!(status.success(), "told to stop, the agent of node {node} ended with {status}");
        self.cluster[node].attache = Some(binary.to_owned());
        self.cluster.start_agent(node)?;
        self.cluster[node].agent().ready().await
    }

    async fn resize_under(&mut self, build: Build<'_>, shards: usize) -> Result<()> {
        let leader = self.elect(build).await?;
        let spares = self.cluster.resize(shards, shards).await?.outsiders;
        ensure!(self.cluster.leader().await? == leader, "the leader changed while it resized");
        for spare in spares {
            self.cluster[spare].stop().await?;
        }
        self.check(&format!("mixed agents went to {shards}+{shards}, led by {}", build.name)).await
    }

    /// Restarts the leader's agent until an agent of this build leads, on a node that a shrink keeps.
    async fn elect(&mut self, build: Build<'_>) -> Result<usize> {
        for _ in 0..ELECTIONS {
            let leader = self.cluster.leader().await?;
            let binary = self.cluster[leader].attache.clone().context("the leader's build is not known")?;
            if binary == build.path && self.cluster[leader].index < 2 * SHARDS {
                return Ok(leader);
            }
            self.restart_agent(leader, &binary).await?;
            self.cluster.converged().await?;
        }
        bail!("{} won none of {ELECTIONS} elections", build.name)
    }

    /// The cluster converges and serves, every agent reads every stored value, and nothing stored is lost.
    async fn check(&mut self, stage: &str) -> Result<()> {
        let cluster = &self.cluster;
        cluster.converged().await?;
        self.ledger.progress().await?;
        let mut statuses = vec![cluster.status().await?];
        for node in cluster.running() {
            statuses.push(cluster[node].agent().status().await?);
        }
        if let Some(condition) = statuses.iter().find_map(|status| status.condition("unreadable-value")) {
            bail!("{stage}, and a status has {condition}");
        }
        for (number, node) in cluster.nodes().iter().enumerate() {
            ensure!(
                !node.agent().log().contains("unreadable-value"),
                "{stage}, and agent {number} could not read a value"
            );
        }
        ensure!(cluster.record().await?["identity"] == self.identity, "{stage}, and the cluster has a new identity");

        let history = cluster.history().await?;
        // A release keeps a step of a kind that it does not know, and calls the kind `unknown`.
        let is_same =
            |old: &Event, new: &Event| *new == *old || *new == Event { kind: "unknown".into(), ..old.clone() };
        let is_new = |new: &&Event| !self.history.iter().any(|old| is_same(old, new));
        let may_be_dropped = (self.history.len() + history.iter().filter(is_new).count()).saturating_sub(HISTORY_KEPT);
        // A failure that is retried replaces its earlier entry.
        let mut kept = self.history.iter().skip(may_be_dropped).filter(|event| event.outcome != "failed");
        if let Some(event) = kept.find(|old| !history.iter().any(|new| is_same(old, new))) {
            bail!("{stage}, and the history has lost {event:?}");
        }
        println!("{:>6.1?}  {stage}; {} events in the history", self.start.elapsed(), history.len());
        self.history = history;
        Ok(())
    }
}
