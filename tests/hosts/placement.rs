//! Placement heals after drains, by trades alone and by steering Nomad.

use anyhow::{Result, ensure};
use lab::hosts::Hosts;
use lab::servers::checkout;
use lab::{Workload, eventually};
use serde_json::json;

use crate::{ATTACHE, serve, traffic};

/// Three hosts, and agents that wait less than the usual 30 s for calm.
async fn three_hosts() -> Result<Hosts> {
    let mut hosts = Hosts::start(ATTACHE, 3).await?;
    hosts.job.variables.insert("agent_env", json!({ "ATTACHE_GRACE": "8s" }).to_string());
    Ok(hosts)
}

/// The command at the top of the policy.
async fn allow_steering(hosts: &Hosts) -> Result<()> {
    let policy = checkout().join("example/nomad/steer.hcl").display().to_string();
    let command = "acl policy apply -namespace default -job cache -group node -task attache attache-cache";
    hosts.job.nomad.cli(&command.split(' ').chain([&*policy]).collect::<Vec<_>>()).await?.success().map(drop)
}

#[tokio::test]
async fn each_drained_host_gets_its_share_back_with_new_volumes() -> Result<()> {
    let mut hosts = Hosts::start(ATTACHE, 3).await?;
    hosts.job.up_to(3, 3, &[]).await?;
    let (ledger, before) = (traffic(&hosts, Workload::patient()).await?, hosts.job.shape().await?);

    for host in 0..3 {
        hosts.drain(host).await?;
        hosts.job.converged_to(3, 3).await?;
        hosts.set_eligible(host, true).await?;
        hosts.job.spread_over(3, 3, 3).await?;
    }

    assert_eq!(hosts.job.operator.status().await?["fatal_hosts"], json!([]));
    assert_eq!(hosts.job.shape().await?.slot_layout(), before.slot_layout());
    ledger.verify().await?;
    hosts.finish()
}

#[tokio::test]
async fn without_steering_the_status_names_the_risk_and_doctors_commands_end_it() -> Result<()> {
    let mut hosts = three_hosts().await?;
    let ledger = serve(&mut hosts, Workload::patient()).await?;
    hosts.drain(0).await?;
    hosts.job.converged_to(3, 3).await?;
    hosts.set_eligible(0, true).await?;
    assert!(hosts.placement().await?.copies_are_apart());
    let status = hosts.job.operator.attache(&["status"]).await?.success()?;
    assert!(status.lines().next().is_some_and(|first| first.ends_with("would stop it")), "{status}");

    loop {
        let said = hosts.job.operator.attache(&["doctor"]).await?.text();
        let Some(command) = said.split('`').find_map(|part| part.strip_prefix("nomad alloc stop ")) else { break };
        let arrived = hosts.allocations_on(0).await?.len();
        hosts.job.nomad.cli(&["alloc", "stop", "-detach", command]).await?.success()?;
        eventually("the allocation to move", async || {
            ensure!(hosts.allocations_on(0).await?.len() > arrived, "it is not on the empty host");
            Ok(())
        })
        .await?;
        hosts.job.converged_to(3, 3).await?;
    }

    assert_eq!(hosts.job.operator.status().await?["fatal_hosts"], json!([]));
    assert!(hosts.placement().await?.copies_are_apart());
    ledger.verify().await?;
    hosts.finish()
}

#[tokio::test]
async fn the_policy_is_needed_and_is_enough_to_scale() -> Result<()> {
    let mut hosts = three_hosts().await?;
    hosts.job.variables.insert("steer", "true".into());
    hosts.job.resize(1, 1).await?;
    hosts.job.operator.set_spec(1, 2).await?;
    assert!(hosts.job.operator.condition("nomad-denied").await?.remedy.contains("steer.hcl"));
    assert_eq!(hosts.job.allocations().await?.len(), 2);

    allow_steering(&hosts).await?;

    hosts.job.converged_to(1, 2).await?;
    hosts.finish()
}
