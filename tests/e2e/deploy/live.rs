//! `attache users` and `attache up` change users, passwords and certificates under the shipped job, and restart nothing.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use lab::nomad::{Acls, Job};
use lab::servers::checkout;
use lab::{Access, Consul, ConsulConfig, Ledger, Login, Process, Workload, Workspace, eventually};
use serde_json::Value;

use super::{refused, site, turns_strangers_away};
use crate::ATTACHE;

async fn users(job: &Job, args: &[&str]) -> Result<String> {
    job.attache(&[&["users"], args].concat()).await?.success()
}

/// The login that `attache credentials` gives.
async fn access(job: &Job, user: &str) -> Result<Access> {
    let said: Value = serde_json::from_str(&job.attache(&["credentials", "--json", "--user", user]).await?.success()?)?;
    let password = said["password"].as_str().context("it gives no password")?.into();
    Ok(Access { login: Some(Login { user: user.into(), password }), ..job.access.clone() })
}

/// Fails unless every node takes this login, or every node refuses it.
async fn login_works(job: &Job, access: &Access, works: bool) -> Result<()> {
    for allocation in job.allocations().await? {
        let reply = access.connect(&allocation.addr).await;
        ensure!(reply.is_ok() == works, "{} says {reply:?}", allocation.addr);
    }
    Ok(())
}

async fn item(job: &Job, variable: &str, item: &str) -> Result<String> {
    let items = job.nomad.json(&format!("var/nomad/jobs/{variable}")).await?["Items"].take();
    Ok(items[item].as_str().with_context(|| format!("{variable} has no {item}"))?.to_owned())
}

async fn rotate(job: &Job, user: &str) -> Result<()> {
    let old = access(job, user).await?;
    let waits = users(job, &["rotate", user]).await?.contains("--finish");
    ensure!(waits == ["app", "admin"].contains(&user), "the rotation of {user} waits: {waits}");
    let new = access(job, user).await?;
    login_works(job, &new, true).await?;
    if waits {
        login_works(job, &old, true).await?;
        users(job, &["rotate", user, "--finish"]).await?;
        login_works(job, &new, true).await?;
    }
    login_works(job, &old, false).await
}

async fn saw_no_error(ledger: Ledger) -> Result<()> {
    let report = ledger.verify().await?;
    ensure!(report.errors.is_empty() && report.acknowledged > 0, "{report}");
    Ok(())
}

#[tokio::test]
async fn users_come_and_go_every_password_is_rotated_and_the_certificate_is_renewed() -> Result<()> {
    let mut job = site(2).await?;
    job.up_to(1, 1, &["--tls", "--var=backup_to=/srv/backups"]).await?;
    let (before, ledger) = (job.allocations().await?, Ledger::start(job.client(), Workload::patient()));

    users(&job, &["add", "reports", "-@all ~report:* +@read", "--timeout=3m"]).await?;
    let reports = access(&job, "reports").await?;
    login_works(&job, &reports, true).await?;
    assert!(users(&job, &["list"]).await?.contains("~report:* +@read"));
    let secret = item(&job, "cache", "redis_conf").await?;
    refused(&job, &["users", "add", "reports", "+nonesuch"], "is as it was before").await?;
    refused(&job, &["users", "add", "attache", "+info"], "could no longer run").await?;
    refused(&job, &["users", "remove", "replication"], "attache itself logs in").await?;
    assert!(item(&job, "cache", "redis_conf").await? == secret);
    users(&job, &["remove", "reports"]).await?;
    login_works(&job, &reports, false).await?;

    for user in ["attache", "attache-config", "replication", "backup", "app"] {
        rotate(&job, user).await?;
    }
    let backup = access(&job, "backup").await?.login.context("no login")?;
    assert!(item(&job, "cache-backup", "redis_password").await? == backup.password);
    saw_no_error(ledger).await?;

    job.access = access(&job, "app").await?;
    let (first, ledger) = (item(&job, "cache", "redis_cert").await?, Ledger::start(job.client(), Workload::patient()));
    rotate(&job, "admin").await?;
    assert!(job.up(&["--renew-certificate"]).await?.contains("renew the certificate"));
    let renewed = item(&job, "cache", "redis_cert").await?;
    assert!(renewed != first && item(&job, "cache-backup", "redis_cert").await? == renewed);
    for allocation in &before {
        job.access.ensure_presented(&allocation.addr, &renewed).await?;
    }
    job.attache(&["cli", "--", "PING"]).await?.success()?;
    saw_no_error(ledger).await?;
    assert_eq!(job.allocations().await?, before);
    job.finish()
}

#[tokio::test]
async fn a_rotation_that_is_interrupted_after_each_edit_is_run_again_beside_a_node_that_restarts() -> Result<()> {
    let mut job = site(2).await?;
    job.up_to(1, 1, &[]).await?;
    let ledger = Ledger::start(job.client(), Workload::patient());
    let index = async |job: &Job| anyhow::Ok(job.nomad.json("var/nomad/jobs/cache").await?["ModifyIndex"].take());

    for user in ["attache", "replication"] {
        let old = access(&job, user).await?;
        for edit in 0..2 {
            let (last, command) = (index(&job).await?, job.command(&["users", "rotate", user])?);
            let rotation = Process::spawn(job.operator.workspace(), &format!("rotate-{user}-{edit}"), command)?;
            eventually("an edit", async || (index(&job).await? != last).then_some(()).context("there is none")).await?;
            rotation.kill();
        }
        let replica = job.allocations().await?.remove(job.shape().await?.shards[0].replicas[0]);
        job.nomad.cli(&["alloc", "restart", "-all-tasks", &replica.id]).await?.success()?;
        users(&job, &["rotate", user, "--finish"]).await?;
        job.converged_to(1, 1).await?;
        login_works(&job, &old, false).await?;
        login_works(&job, &access(&job, user).await?, true).await?;
    }

    saw_no_error(ledger).await?;
    job.finish()
}

#[tokio::test]
async fn an_open_cluster_is_closed_with_no_restart_after_its_strangers_are_named() -> Result<()> {
    let mut job = site(2).await?;
    job.up_to(1, 1, &["--insecure"]).await?;
    let (before, ledger) = (job.allocations().await?, Ledger::start(job.client(), Workload::patient()));
    let mut stranger = Access::default().connect(&before[0].addr).await?;
    redis::cmd("CLIENT").arg(("SETNAME", "old-shop")).exec_async(&mut stranger).await?;

    let said = job.up(&["--var=insecure=false", "--dry-run"]).await?;
    assert!(said.contains("127.0.0.1 (old-shop): 1 connection") && said.matches("127.0.0.1").count() == 1, "{said}");
    redis::cmd("PING").exec_async(&mut stranger).await?;
    assert!(job.up(&["--var=insecure=false"]).await?.contains("old-shop"));

    turns_strangers_away(&job).await?;
    assert!(redis::cmd("PING").exec_async(&mut stranger).await.is_err());
    assert_eq!(job.allocations().await?, before);
    assert!(job.up(&[]).await?.contains("Nothing changes"));
    saw_no_error(ledger).await?;

    job.attache(&["down"]).await?.success()?;
    refused(&job, &["users", "add", "shop", "~*", "+@reed"], "no node can try these rules").await?;
    job.finish()
}

#[tokio::test]
async fn an_edit_in_vault_reaches_every_node() -> Result<()> {
    const PATH: &str = "secret/data/default/cache";
    let consul = Consul::new(&Workspace::new()?, ConsulConfig::default())?;
    consul.start().await?;
    let mut job = Job::with_vault(consul, "cache", Path::new(ATTACHE), 1, Acls::Off).await?;
    let shipped = std::fs::read_to_string(checkout().join("nomad/users.conf"))?;
    let items = |users: String| {
        BTreeMap::from([("redis_conf".into(), users), ("redis_password".into(), "AGENT_PASSWORD".into())])
    };
    let login = |user: &str, password: &str| Access {
        tls: None,
        login: Some(Login { user: user.into(), password: password.into() }),
    };
    job.vault.as_ref().context("no Vault")?.put_items(PATH, &items(shipped.clone())).await?;
    job.variables.remove("insecure");
    job.variables.insert("secrets", r#"["redis_conf", "redis_password"]"#.into());
    job.access = login("admin", "ADMIN_PASSWORD");
    job.resize(1, 1).await?;
    let (before, ledger) = (job.allocations().await?, Ledger::start(job.client(), Workload::patient()));

    job.vault.as_ref().context("no Vault")?.put_items(PATH, &items(shipped + "user shop on >first +ping")).await?;
    eventually("the new user", async || login_works(&job, &login("shop", "first"), true).await).await?;
    users(&job, &["remove", "shop"]).await?;
    login_works(&job, &login("shop", "first"), false).await?;

    assert_eq!(job.allocations().await?, before);
    saw_no_error(ledger).await?;
    job.finish()
}
