//! Shards of two copies that are spread over the hosts, for faults that strike a known primary.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::fleet::Hosts;
use crate::cluster::Shard;
use crate::nomad::Allocation;
use crate::pinned::PinnedClient;
use crate::wait::eventually;

/// Where a shard's two copies run.
#[derive(Clone, Debug)]
pub struct Placed {
    pub primary: Allocation,
    pub replica: Allocation,
    /// The number of the primary's host.
    pub host: usize,
    /// One of its slots.
    pub slot: u16,
}

impl Placed {
    /// A client that stays with the primary, once that has taken a write.
    pub async fn at_primary(&self) -> Result<PinnedClient> {
        let client = PinnedClient::start(&self.primary.addr, self.slot).await?;
        client.progress().await.map(|_| client)
    }

    /// A client that stays with the replica, and so gets no write through until that is a primary.
    pub async fn at_replica(&self) -> Result<PinnedClient> {
        PinnedClient::start(&self.replica.addr, self.slot).await
    }
}

impl Hosts {
    /// Runs the job with so many shards, each with a replica, and then adds a `host-timeout` to the spec.
    pub async fn form(&mut self, shards: usize, node_timeout: Duration, host_timeout: &str) -> Result<Vec<Placed>> {
        self.job.variables.insert("redis_config", format!(r#"["cluster-node-timeout {}"]"#, node_timeout.as_millis()));
        self.job.operator.set_spec_with(shards, shards, &format!("host-timeout: {host_timeout}")).await?;
        self.job.run(2 * shards).await?;
        self.spread(shards).await
    }

    /// Waits until the shards have converged with their copies apart, and no host has half the primaries.
    pub async fn spread(&self, shards: usize) -> Result<Vec<Placed>> {
        eventually("the shards to be spread", async || {
            let placement = self.placement().await?;
            let is_even = (0..self.all().len()).all(|host| 2 * placement.primaries_on(host) < shards);
            ensure!(placement.copies_are_apart() && is_even, "they are on {placement:?}");
            Ok(())
        })
        .await?;
        self.job.operator.attache(&["wait", "--stable", "2s"]).await?.success()?;
        let (shape, allocations) = (self.job.converged_to(shards, shards).await?, self.job.allocations().await?);
        let find = |index| allocations.iter().find(|one| one.index == index).cloned().context("an allocation ended");
        let place = |shard: &Shard| {
            let (primary, replica) = (find(shard.primary)?, find(shard.replicas[0])?);
            let slot = *shard.slots.first().context("a shard has no slots")?;
            Ok(Placed { host: self.host_of(&primary)?, primary, replica, slot })
        };
        shape.shards.iter().map(place).collect()
    }

    /// How many failovers the history puts down to a silent host.
    pub async fn elections_on_silence(&self) -> Result<usize> {
        let events = self.job.operator.failovers().await?;
        Ok(events.iter().filter(|event| event.why.contains("host-timeout") && event.outcome == "done").count())
    }
}
