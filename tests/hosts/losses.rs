//! The shipped job when a host falls silent, and when it returns.

use anyhow::{Result, ensure};
use lab::hosts::{Direction, Hosts};
use lab::nomad::Allocation;
use lab::{Workload, eventually};

use crate::{ATTACHE, serve, traffic};

#[tokio::test]
async fn a_frozen_hosts_nodes_are_replaced_while_it_is_still_frozen() -> Result<()> {
    let mut hosts = Hosts::start(ATTACHE, 3).await?;
    let ledger = serve(&mut hosts, Workload::confirmed()).await?;
    let frozen = hosts.allocations_on(1).await?;

    hosts[1].freeze().await?;
    hosts.seen_as(1, "disconnected").await?;
    hosts.job.converged_to(3, 3).await?;
    ledger.progress().await?;

    hosts[1].thaw().await?;
    are_back(&hosts, 1, &frozen).await?;
    ledger.verify_confirmed().await?;
    hosts.finish()
}

#[tokio::test]
async fn a_host_that_loses_power_is_replaced_on_new_volumes_and_its_stale_ones_harm_nothing() -> Result<()> {
    let mut hosts = Hosts::start(ATTACHE, 3).await?;
    hosts.job.up_to(3, 3, &[]).await?;
    let (ledger, before) = (traffic(&hosts, Workload::confirmed()).await?, hosts.job.shape().await?);

    let cut = std::time::Instant::now();
    hosts[2].power_off().await?;
    hosts.seen_as(2, "disconnected").await?;
    hosts.job.converged_to(3, 3).await?;
    println!("Every shard had its replica again {:.0?} after the power cut.", cut.elapsed());
    ledger.progress().await?;
    assert_eq!(hosts.job.nomad.volumes().await?.len(), 8);

    hosts[2].power_on().await?;
    hosts.job.spread_over(3, 3, 3).await?;
    assert_eq!(hosts.job.shape().await?.slot_layout(), before.slot_layout());
    ledger.verify_confirmed().await?;
    hosts.finish()
}

#[tokio::test]
async fn nodes_that_serve_while_nomad_has_lost_every_host_are_kept() -> Result<()> {
    let mut hosts = Hosts::start(ATTACHE, 3).await?;
    hosts.job.up_to(3, 3, &[]).await?;
    let ledger = traffic(&hosts, Workload::patient()).await?;
    let before = hosts.job.allocations().await?;

    hosts.servers[0].cut(Direction::Both, hosts.all()).await?;
    for host in 0..3 {
        hosts.seen_as(host, "disconnected").await?;
    }
    ledger.progress().await?;
    hosts.servers[0].mend().await?;

    eventually("the same processes to be the job again", async || {
        let after = hosts.job.allocations().await?;
        ensure!(after == before, "{before:?} became {after:?}");
        Ok(())
    })
    .await?;
    hosts.job.converged_to(3, 3).await?;
    ledger.verify().await?;
    hosts.finish()
}

/// Waits until a host runs the indexes that it had, and the cluster has converged on them.
async fn are_back(hosts: &Hosts, host: usize, had: &[Allocation]) -> Result<()> {
    let indexes = |allocations: &[Allocation]| allocations.iter().map(|a| a.index).collect::<Vec<_>>();
    eventually("the host to run its allocations again", async || {
        let has = hosts.allocations_on(host).await?;
        ensure!(indexes(&has) == indexes(had), "it has {has:?}");
        Ok(())
    })
    .await?;
    hosts.job.converged_to(3, 3).await.map(drop)
}
