//! What an operator does with a cluster: write its spec, run commands, look at it and wait for it.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::scheduler::Cluster;
use super::shape::{Shape, Shard};
use crate::process::{self, Output};
use crate::status::{Condition, Status};
use crate::wait::{PATIENCE, eventually};

impl Cluster {
    /// The full name of one of the cluster's keys, such as `scaling` or `attache/record`.
    pub fn key(&self, name: &str) -> String {
        format!("service/{}/{name}", self.name)
    }

    /// Writes the counts, which [`converged`](Self::converged) then waits for.
    pub async fn set_spec(&mut self, primaries: usize, replicas: usize) -> Result<()> {
        self.set_spec_with(primaries, replicas, "").await
    }

    /// Writes the counts and further lines of YAML, such as `max-keys-per-second: 500`.
    pub async fn set_spec_with(&mut self, primaries: usize, replicas: usize, more: &str) -> Result<()> {
        self.counts = Some((primaries, replicas));
        let spec = format!("primary-count: {primaries}\nreplica-count: {replicas}\n{more}");
        self.consul.put(&self.key("scaling"), spec).await
    }

    /// `attache` with these arguments and the flags that name this cluster, not yet run.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = process::command(&self.attache);
        self.consul_flags.apply(command.args(args));
        command
    }

    /// Runs an operator command, such as `["wait", "--for", "drained"]`, to its end.
    pub async fn attache(&self, args: &[&str]) -> Result<Output> {
        let output = tokio::time::timeout(PATIENCE, process::run(self.command(args))).await;
        output.with_context(|| format!("waiting for attache {}", args.join(" ")))?
    }

    /// Runs `attache failover` to a node.
    pub async fn fail_over_to(&self, node: usize) -> Result<Output> {
        self.attache(&["failover", &self[node].redis.addr().to_string()]).await
    }

    /// An operator command that may load a backup's files, with this cluster's kind of server to do that.
    pub fn command_with_server(&self, args: &[&str]) -> Result<Command> {
        let mut command = self.command(args);
        command
            .env("ATTACHE_REDIS_SERVER", self.defaults.redis.server.path()?)
            .env("TMPDIR", self.workspace().folder("tmp")?);
        Ok(command)
    }

    /// What the leader last published.
    pub async fn status(&self) -> Result<Status> {
        let text = self.consul.get(&self.key("attache/status")).await?.context("no leader has published a status")?;
        let status = Status(serde_json::from_str(&text)?);
        self.workspace().note(&format!("the last status of {}", self.name), status.to_string());
        Ok(status)
    }

    /// Waits until the leader reports a condition with this reason, such as `slots-lost`.
    pub async fn condition(&self, reason: &str) -> Result<Condition> {
        let present = async || self.status().await?.condition(reason).context("the status has no such condition");
        eventually(&format!("the condition {reason}"), present).await
    }

    /// Waits until a running agent says that it leads, and returns its node.
    pub async fn leader(&self) -> Result<usize> {
        eventually("a leader", async || {
            for (number, node) in self.nodes.iter().enumerate() {
                if let Some(agent) = node.agent.as_ref().filter(|agent| agent.is_running())
                    && agent.status().await?["leader"] == true
                {
                    return Ok(number);
                }
            }
            anyhow::bail!("no running agent leads")
        })
        .await
    }

    /// Asks every running Redis about the cluster.
    pub async fn shape(&self) -> Result<Shape> {
        self.shape_of(self.running()).await
    }

    /// Asks only these nodes about the cluster.
    pub async fn shape_of(&self, nodes: impl IntoIterator<Item = usize>) -> Result<Shape> {
        let node = |number: usize| (number, self[number].redis.addr(), &self[number].redis.config.access);
        let shape = Shape::observe(nodes.into_iter().map(node)).await?;
        self.workspace().note(&format!("the nodes of {}, as last seen", self.name), shape.to_string());
        Ok(shape)
    }

    /// Waits until the Redis nodes pass `check`.
    pub async fn shape_where(&self, what: &str, check: impl Fn(&Shape) -> bool) -> Result<Shape> {
        eventually(what, async || Some(self.shape().await?).filter(&check).context("the nodes say otherwise")).await
    }

    /// Waits until some slots have left the primaries that had them `before`, and more are open.
    pub async fn mid_move(&self, before: &Shape) -> Result<Shape> {
        let moving = |shape: &Shape| shape.slot_layout() != before.slot_layout() && !shape.with_open_slots().is_empty();
        self.shape_where("a move to be under way", moving).await
    }

    /// Waits until one of a shard's replicas has taken over its slots, and returns that node.
    pub async fn successor(&self, shard: &Shard) -> Result<usize> {
        let promoted = |shape: &Shape| shape.primaries().into_iter().find(|node| shard.replicas.contains(node));
        let what = format!("a replica to succeed node {}", shard.primary);
        eventually(&what, async || promoted(&self.shape().await?).context("none has")).await
    }

    /// Waits for [`converged_to`](Self::converged_to) the counts of the last [`set_spec`](Self::set_spec).
    pub async fn converged(&self) -> Result<Shape> {
        let (primaries, replicas) = self.counts.context("no spec was set")?;
        self.converged_to(primaries, replicas).await
    }

    /// Waits for [`check_converged`](Self::check_converged).
    pub async fn converged_to(&self, primaries: usize, replicas: usize) -> Result<Shape> {
        let what = format!("{} to converge to {primaries}+{replicas}", self.name);
        let converged = eventually(&what, async || self.check_converged(primaries, replicas).await).await;
        if converged.is_err() {
            // For the note that it leaves.
            let _ = self.shape().await;
        }
        converged
    }

    /// Fails unless the leader reports that it has converged to these counts, and the Redis nodes bear it out.
    pub async fn check_converged(&self, primaries: usize, replicas: usize) -> Result<Shape> {
        let status = self.status().await?;
        ensure!(status.desired() == Some((primaries, replicas)), "the leader's spec is {:?}", status.desired());
        ensure!(status.is_converged(), "the leader has not converged");
        let shape = self.shape().await?;
        shape.check(primaries, replicas).context("the leader says that it has converged")?;
        Ok(shape)
    }
}
