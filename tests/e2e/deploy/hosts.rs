//! Volumes follow their allocations from host to host. tests/hosts drains every host in turn, and loses one.

use std::path::Path;

use anyhow::{Context, Result};
use lab::nomad::{Acls, Job};
use lab::secure::example;
use lab::{Consul, ConsulConfig, Dataset, Ledger, Workload, Workspace, password, process};
use reqwest::Method;
use serde_json::{Value, json};

use super::{SMALL, fill, site, state};
use crate::ATTACHE;

/// Three clients, with Nomad's ACLs on and Consul at default-deny. The commands have both management tokens.
async fn guarded_site() -> Result<Job> {
    let (workspace, management) = (Workspace::new()?, password()?);
    let mut settings: Value = serde_json::from_str(&example("consul/server.json")?)?;
    settings["acl"]["tokens"] = json!({ "master": management, "agent": management });
    let consul =
        Consul::new(&workspace, ConsulConfig { extra: Some(settings), tls: None, token: Some(management.clone()) })?;
    consul.start().await?;
    let mut job = Job::on_clients(consul, "cache", Path::new(ATTACHE), 3, Acls::On).await?;
    job.operator.consul_flags.env("CONSUL_HTTP_TOKEN", management);
    Ok(job)
}

/// A Nomad token that may do all that a namespace allows, and read the clients.
async fn limited_token(job: &Job) -> Result<String> {
    let rules = r#"
        namespace "*" {
          policy = "write"
          variables {
            path "*" { capabilities = ["read", "write"] }
          }
        }
        host_volume "*" { policy = "write" }
        node { policy = "read" }"#;
    let post = async |path, body: Value| {
        anyhow::Ok(job.nomad.request(Method::POST, path).json(&body).send().await?.error_for_status()?)
    };
    post("acl/policy/team", json!({ "Name": "team", "Rules": rules })).await?;
    let token: Value = post("acl/token", json!({ "Type": "client", "Policies": ["team"] })).await?.json().await?;
    Ok(token["SecretID"].as_str().context("no token")?.to_owned())
}

#[tokio::test]
async fn under_both_acls_a_drained_host_gives_up_its_volumes_and_gets_its_share_back() -> Result<()> {
    let mut job = guarded_site().await?;
    let (before, team) = (state(&job).await?, limited_token(&job).await?);
    let up_with = async |job: &Job, variable: &str, token: &str| {
        let mut up = job.command(&["up", "--primaries=2", "--replicas=1"])?;
        up.env(variable, token);
        anyhow::Ok(process::run(up).await?.text())
    };
    for (variable, token, words) in [
        ("NOMAD_TOKEN", "", "Set NOMAD_TOKEN"),
        ("NOMAD_TOKEN", team.as_str(), "only a management token can make the namespace attache-cache"),
        ("CONSUL_HTTP_TOKEN", "", "denied access to service/cache/job"),
    ] {
        let said = up_with(&job, variable, token).await?;
        assert!(said.contains(words), "{said}");
    }
    assert_eq!(state(&job).await?, before);

    job.up_to(1, 2, &[]).await?;
    assert_eq!(job.namespace().await?, "attache-cache");
    job.spread_over(3, 1, 2).await?;
    let dataset = Dataset::new(2_000);
    dataset.load(&mut job.client()).await?;
    let ledger = Ledger::start(job.client(), Workload::patient()).covering(dataset);

    let host = job.allocations().await?.swap_remove(job.shape().await?.shards[0].primary).host;
    job.nomad.drain(&host).await?;
    job.converged_to(1, 2).await?;
    job.nomad.set_eligible(&host, true).await?;
    job.spread_over(3, 1, 2).await?;

    let said = up_with(&job, "NOMAD_TOKEN", &team).await?;
    assert!(said.contains("cache is converged: 2 primaries"), "{said}");
    ledger.verify().await?;

    job.attache(&["down", "--delete-data"]).await?.success()?;
    assert_eq!(state(&job).await?, before);
    let left = [
        job.nomad.json("acl/policies").await?,
        job.nomad.json("namespaces").await?,
        job.operator.consul.json("acl/policies").await?,
        job.operator.consul.json("acl/tokens").await?,
    ];
    assert!(left.iter().all(|list| !list.to_string().contains("attache-cache")), "{left:?}");
    job.finish()
}

#[tokio::test]
async fn an_only_copy_that_fits_nowhere_else_waits_for_its_drained_host() -> Result<()> {
    let mut job = site(3).await?;
    job.up_to(3, 0, &[SMALL, "--var=stop_seconds=2"]).await?;
    let (dataset, volumes) = (fill(&job, 3).await?, job.nomad.volumes().await?);

    job.nomad.drain("host-1").await?;
    let awaited = job.operator.condition("volume-awaited").await?;
    assert!(awaited.message.contains("on host-1, which takes no allocations"), "{awaited}");
    assert_eq!(job.nomad.volumes().await?, volumes);
    let command: Vec<_> = awaited.remedy.split('`').nth(1).unwrap_or_default().split(' ').skip(1).collect();
    job.nomad.cli(&command).await?.success()?;

    job.converged_to(3, 0).await?;
    dataset.verify(&mut job.client()).await?;
    job.finish()
}
