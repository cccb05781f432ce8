//! What an operator does with hosts: drain them, wait for Nomad's verdict on them, and see what runs where.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::fleet::Hosts;
use crate::nomad::Allocation;
use crate::wait::eventually;

/// For each shard, the numbers of the hosts of its copies, the primary's first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement(pub Vec<Vec<usize>>);

impl Placement {
    /// Whether no shard has two copies on one host.
    pub fn copies_are_apart(&self) -> bool {
        self.0.iter().all(|hosts| hosts.iter().collect::<BTreeSet<_>>().len() == hosts.len())
    }

    /// How many primaries a host has.
    pub fn primaries_on(&self, host: usize) -> usize {
        self.0.iter().filter(|hosts| hosts[0] == host).count()
    }
}

impl Hosts {
    /// Drains a host as docs/maintenance.md says, and returns when it is empty. It stays ineligible.
    pub async fn drain(&self, host: usize) -> Result<()> {
        self.job.nomad.drain(&self[host].name).await
    }

    /// Lets Nomad place allocations on a host, or keeps it from that.
    pub async fn set_eligible(&self, host: usize, eligible: bool) -> Result<()> {
        self.job.nomad.set_eligible(&self[host].name, eligible).await
    }

    /// Waits until Nomad gives a host this status: `ready`, `disconnected` or `down`.
    pub async fn seen_as(&self, host: usize, status: &str) -> Result<()> {
        eventually(&format!("Nomad to call host {host} {status}"), async || {
            let node = self.node(host).await?;
            ensure!(node["Status"] == status, "it is {}", node["Status"]);
            Ok(())
        })
        .await
    }

    /// The allocations on a host, by index.
    pub async fn allocations_on(&self, host: usize) -> Result<Vec<Allocation>> {
        let mut allocations = self.job.allocations().await?;
        allocations.retain(|allocation| allocation.host == self[host].name);
        Ok(allocations)
    }

    /// The number of the host that runs an allocation.
    pub fn host_of(&self, allocation: &Allocation) -> Result<usize> {
        self.hosts.iter().position(|host| host.name == allocation.host).context("it runs on no known host")
    }

    /// Where the copies are, as Redis and Nomad tell it.
    pub async fn placement(&self) -> Result<Placement> {
        let (allocations, shape) = (self.job.allocations().await?, self.job.shape().await?);
        let host = |index| self.host_of(allocations.iter().find(|a| a.index == index).context("an allocation ended")?);
        let shards = shape.shards.iter().map(|shard| shard.nodes().into_iter().map(host).collect());
        shards.collect::<Result<_>>().map(Placement)
    }

    async fn node(&self, host: usize) -> Result<Value> {
        let nodes = self.job.nomad.json("nodes").await?;
        let node = nodes.as_array().into_iter().flatten().find(|node| node["Name"] == self[host].name.as_str());
        node.cloned().with_context(|| format!("Nomad does not know host {host}"))
    }
}
