//! What docs/maintenance.md tells an operator to do, on three hosts.

use anyhow::{Context, Result, ensure};
use lab::client::Seeds;
use lab::hosts::Hosts;
use lab::nomad::{Allocation, VOLUME, healthy};
use lab::{Access, Client, Dataset, Workload, eventually};

use crate::{ATTACHE, serve};

#[tokio::test]
async fn a_drain_loses_nothing_and_a_stopped_allocation_moves_to_the_empty_host() -> Result<()> {
    let mut hosts = Hosts::start(ATTACHE, 3).await?;
    let ledger = serve(&mut hosts, Workload::patient()).await?;
    assert!(hosts.placement().await?.copies_are_apart());

    hosts.drain(0).await?;
    let shape = hosts.job.converged_to(3, 3).await?;
    hosts.set_eligible(0, true).await?;
    assert_eq!(hosts.allocations_on(0).await?, []);

    let replica = hosts.job.allocations().await?.swap_remove(shape.replicas()[0]);
    hosts.job.nomad.cli(&["alloc", "stop", "-detach", &replica.id]).await?.success()?;
    eventually("the allocation to move", async || {
        let arrived = hosts.allocations_on(0).await?;
        ensure!(arrived.iter().map(|allocation| allocation.index).eq([replica.index]), "host 0 has {arrived:?}");
        Ok(())
    })
    .await?;

    assert_eq!(hosts.job.converged_to(3, 3).await?.slot_layout(), shape.slot_layout());
    ledger.verify().await?;
    hosts.finish()
}

#[tokio::test]
async fn with_volumes_each_host_is_patched_in_turn_and_gets_its_own_nodes_back() -> Result<()> {
    let mut hosts = Hosts::start(ATTACHE, 3).await?;
    hosts.job.variables.insert("volume", VOLUME.into());
    let ledger = serve(&mut hosts, Workload::patient()).await?;
    let before = hosts.job.shape().await?;

    for host in 0..3 {
        // Their replacements can go nowhere else, so a drain would wait for them for ever.
        hosts.set_eligible(host, false).await?;
        for allocation in hosts.allocations_on(host).await? {
            hosts.job.nomad.cli(&["alloc", "stop", "-detach", &allocation.id]).await?.success()?;
            eventually("the allocation to end", async || {
                ensure!(hosts.allocations_on(host).await?.iter().all(|left| left.id != allocation.id), "it runs");
                Ok(())
            })
            .await?;
        }
        hosts[host].power_off().await?;
        ledger.progress().await?;
        hosts[host].power_on().await?;
        hosts.set_eligible(host, true).await?;
        hosts.job.converged_to(3, 3).await?;
    }

    assert_eq!(hosts.job.shape().await?.slot_layout(), before.slot_layout());
    assert!(hosts.placement().await?.copies_are_apart());
    ledger.verify().await?;
    hosts.finish()
}

#[tokio::test]
async fn with_volumes_and_a_port_prefix_the_job_can_be_stopped_and_run_again() -> Result<()> {
    let mut hosts = Hosts::start(ATTACHE, 3).await?;
    hosts.job.variables.extend([("volume", VOLUME.into()), ("port_prefix", "637".into())]);
    hosts.job.resize(3, 3).await?;
    let ports: Vec<_> = hosts.job.allocations().await?.iter().map(|allocation| allocation.addr.port).collect();
    assert_eq!(ports, [6370, 6371, 6372, 6373, 6374, 6375]);
    stop_and_run(hosts, 3, 3).await
}

#[tokio::test]
async fn with_volumes_and_one_port_the_job_can_be_stopped_and_run_again() -> Result<()> {
    let mut hosts = Hosts::start(ATTACHE, 2).await?;
    hosts.job.variables.extend([("volume", VOLUME.into()), ("port", "6379".into())]);
    hosts.job.resize(1, 1).await?;
    assert!(hosts.job.allocations().await?.iter().all(|allocation| allocation.addr.port == 6379));
    stop_and_run(hosts, 1, 1).await
}

/// The client is told one address, once, and never looks in Consul.
async fn stop_and_run(hosts: Hosts, primaries: usize, replicas: usize) -> Result<()> {
    let addrs = |allocations: Vec<Allocation>| allocations.into_iter().map(|a| a.addr).collect::<Vec<_>>();
    let (job, seeds, dataset) = (&hosts.job, Seeds::default(), Dataset::new(2_000));
    let before = addrs(job.allocations().await?);
    eventually("Consul to list the fixed addresses", async || {
        let listed = healthy(&job.operator.consul, "cache").await?;
        ensure!(before.iter().all(|addr| listed.contains(addr)), "it lists {listed:?}");
        Ok(())
    })
    .await?;
    seeds.set([before.first().context("nothing runs")?.clone()]);
    let mut client = Client::new(seeds, Access::default());
    dataset.load(&mut client).await?;

    job.stop().await?;
    job.run(primaries + replicas).await?;
    job.converged_to(primaries, replicas).await?;

    assert_eq!(addrs(job.allocations().await?), before);
    dataset.verify(&mut client).await?;
    hosts.finish()
}
