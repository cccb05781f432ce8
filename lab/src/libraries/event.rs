//! What happens to a cluster of 3+3 on three hosts that `attache up` has made, while the libraries write.
//! Each event ends with 3+3 or 4+4 again.

use std::fmt;

use anyhow::{Context, Result, ensure};

use crate::hosts::Hosts;
use crate::wait::eventually;

/// In the order in which they can follow each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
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
    pub async fn happen(self, hosts: &Hosts) -> Result<()> {
        let job = &hosts.job;
        match self {
            Self::Grow => _ = job.attache(&["scale", "--primaries=4", "--replicas=4"]).await?.success()?,
            Self::Shrink => _ = job.attache(&["scale", "--primaries=3", "--replicas=3"]).await?.success()?,
            Self::RollingUpdate => {
                _ = job.up(&[&format!("--var=revision={}", job.operator.workspace().next_name("revision"))]).await?
            }
            Self::Crash => crash(hosts).await?,
            Self::Drain => {
                let host = hosts.placement().await?.0[0][0];
                for other in 0..hosts.all().len() {
                    hosts.set_eligible(other, true).await?;
                }
                hosts.drain(host).await?;
            }
        }
        let count = if self == Self::Grow { 4 } else { 3 };
        job.converged_to(count, count).await.map(drop)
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
    .await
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
