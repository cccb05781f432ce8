//! What happens to a cluster of 3+3 on three hosts while the libraries write. Each event ends with 3+3 or 4+4 again.

use std::fmt;

use anyhow::{Context, Result, ensure};

use crate::hosts::Hosts;
use crate::wait::eventually;

/// In the order in which they can follow each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Grow,
    Shrink,
    RollingUpdate,
    /// `kill -9` of a primary's Redis.
    Crash,
    /// Of a host that has a primary.
    Drain,
}

impl Event {
    pub const ALL: [Self; 5] = [Self::Grow, Self::Shrink, Self::RollingUpdate, Self::Crash, Self::Drain];

    /// Returns when the cluster has converged again.
    pub async fn happen(self, hosts: &mut Hosts) -> Result<()> {
        match self {
            Self::Grow => hosts.job.resize(4, 4).await.map(drop),
            Self::Shrink => hosts.job.resize(3, 3).await.map(drop),
            Self::RollingUpdate => hosts.job.roll(3, 3).await.map(drop),
            Self::Crash => crash(hosts).await,
            Self::Drain => {
                hosts.drain(hosts.placement().await?.0[0][0]).await?;
                hosts.job.converged_to(3, 3).await.map(drop)
            }
        }
    }
}

async fn crash(hosts: &Hosts) -> Result<()> {
    let primary = hosts.job.shape().await?.shards[0].primary;
    let redis = async || {
        let allocation = hosts.job.allocations().await?.into_iter().find(|allocation| allocation.index == primary);
        anyhow::Ok(allocation.context("the allocation is gone")?.redis)
    };
    let victim = redis().await?;
    victim.kill()?;
    eventually("Nomad to start Redis again", async || {
        ensure!(redis().await?.pid.is_some_and(|pid| Some(pid) != victim.pid), "it has not");
        Ok(())
    })
    .await?;
    hosts.job.converged_to(3, 3).await.map(drop)
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Grow => "grow",
            Self::Shrink => "shrink",
            Self::RollingUpdate => "rolling update",
            Self::Crash => "crash",
            Self::Drain => "drain",
        })
    }
}
