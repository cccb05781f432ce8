//! The shipped job with the Docker driver, and the agent in the image of the shipped Dockerfile.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use lab::client::Seeds;
use lab::nomad::{Job, VOLUME, valkey_image};
use lab::secure::{CLUSTER, Secure};
use lab::{Addr, Client, Consul, ConsulConfig, Dataset, Ledger, Workload, Workspace};

use crate::ATTACHE;

#[tokio::test]
async fn up_runs_valkeys_image_on_volumes_of_its_own_making_and_not_as_root() -> Result<()> {
    let consul = Consul::new(&Workspace::new()?, ConsulConfig::default())?;
    consul.start().await?;
    let mut job = Job::in_docker(consul, CLUSTER, Path::new(ATTACHE)).await?;
    let images = [("redis", valkey_image(&job.nomad).await?), ("attache", job.variables["attache_image"].clone())];
    let images = images.map(|(task, image)| format!("--var={task}_image={image}"));
    job.up_to(1, 1, &["--var=driver=docker", &images[0], &images[1]]).await?;
    let dataset = Dataset::new(2_000);
    dataset.load(&mut job.client()).await?;
    let ledger = Ledger::start(job.client(), Workload::patient()).covering(dataset);
    assert_eq!(fs::metadata(job.nomad.volume_path("cache[0]").await?.join("nodes.conf"))?.uid(), 999);

    let before = job.allocations().await?;
    for change in [&["config", "set", "hz", "20"][..], &["users", "add", "shop"], &["users", "rotate", "attache"]] {
        job.attache(change).await?.success()?;
    }
    for allocation in &before {
        assert_eq!(job.access.call::<Vec<String>>(&allocation.addr, &["CONFIG", "GET", "hz"]).await?, ["hz", "20"]);
        assert!(job.access.call::<Vec<String>>(&allocation.addr, &["ACL", "USERS"]).await?.contains(&"shop".into()));
    }
    assert_eq!(job.allocations().await?, before);

    job.up(&["--primaries=2", "--replicas=1"]).await?;
    job.nomad.cli(&["job", "restart", "-yes", "-on-error=fail", "cache"]).await?.success()?;
    job.converged_to(2, 1).await?;
    let failovers = job.operator.failovers().await?;
    assert!(!failovers.is_empty() && failovers.iter().all(|event| event.why.contains("stop")), "{failovers:?}");
    ledger.verify().await?;

    job.attache(&["down"]).await?.success()?;
    job.up(&[]).await?;
    dataset.verify(&mut job.client()).await?;
    job.finish()
}

#[tokio::test]
async fn up_renews_a_certificate_whose_files_the_agents_cannot_see() -> Result<()> {
    let consul = Consul::new(&Workspace::new()?, ConsulConfig::default())?;
    consul.start().await?;
    let mut job = Job::in_docker(consul, CLUSTER, Path::new(ATTACHE)).await?;
    let images = ["redis_image", "attache_image"].map(|image| format!("--var={image}={}", job.variables[image]));
    job.up_to(1, 1, &["--tls", "--var=driver=docker", &images[0], &images[1]]).await?;
    let (before, first) = (job.allocations().await?, job.nomad.json("var/nomad/jobs/cache").await?);

    job.up(&["--renew-certificate"]).await?;

    let renewed = job.nomad.json("var/nomad/jobs/cache").await?["Items"]["redis_cert"].take();
    assert_ne!(renewed, first["Items"]["redis_cert"]);
    for allocation in &before {
        job.access.ensure_presented(&allocation.addr, renewed.as_str().context("no certificate")?).await?;
    }
    assert_eq!(job.allocations().await?, before);
    job.finish()
}

#[tokio::test]
async fn with_volumes_and_secrets_containers_do_the_same_and_outlive_the_job() -> Result<()> {
    let secure = Secure::start(&Workspace::new()?, "dc1").await?;
    let mut job = secure.equip(Job::in_docker(secure.consul.clone(), CLUSTER, Path::new(ATTACHE)).await?).await?;
    // These ports are on this machine's loopback, so they keep clear of a Redis of its own.
    job.variables.extend([("volume", VOLUME.into()), ("port_prefix", "611".into())]);
    let dataset = life_cycle(&mut job).await?;

    let written = fs::metadata(job.nomad.volume_dir().join("0/nodes.conf"))?;
    assert_eq!(written.uid(), 999, "Redis does not run as the image's user");
    let agent = job.allocations().await?[0].agent.pid.context("the agent does not run")?;
    assert_eq!(fs::metadata(format!("/proc/{agent}"))?.uid(), 65_534);

    let seeds = Seeds::default();
    seeds.set([Addr::loopback(6110)]);
    let mut client = Client::new(seeds, job.access.clone());
    dataset.verify(&mut client).await?;
    job.stop().await?;
    job.run(2).await?;
    job.converged_to(1, 1).await?;
    dataset.verify(&mut client).await?;
    job.finish()
}

async fn life_cycle(job: &mut Job) -> Result<Dataset> {
    job.resize(1, 1).await?;
    let (first, dataset) = (job.allocations().await?, Dataset::new(2_000));
    dataset.load(&mut job.client()).await?;
    let ledger = Ledger::start(job.client(), Workload::patient()).covering(dataset);

    let grown = job.resize(2, 2).await?;
    let before = job.allocations().await?;
    assert_eq!(before[..2], first);

    assert_eq!(job.roll(2, 2).await?.slot_layout(), grown.slot_layout());
    let after = job.allocations().await?;
    assert!(before.iter().zip(&after).all(|(old, new)| old.id != new.id), "{before:?} became {after:?}");

    job.resize(1, 1).await?;
    assert_eq!(job.allocations().await?, after[..2]);
    ledger.verify().await?;
    Ok(dataset)
}
