//! Backups: what they hold, what is refused, and what happens when things fail in the middle.

mod faults;
mod instant;
mod refusals;
mod round_trip;

use anyhow::{Context, Result};
use lab::{Cluster, Output, Process, process};
use serde_json::Value;

use crate::ATTACHE;

/// A folder for backups, as a command takes it. It need not exist yet.
fn folder(cluster: &Cluster) -> String {
    cluster.workspace().path().join("my backups").display().to_string()
}

async fn run(cluster: &Cluster, args: &[&str]) -> Result<Output> {
    let output = tokio::time::timeout(lab::wait::PATIENCE, process::run(cluster.command_with_server(args)?)).await;
    output.with_context(|| format!("waiting for attache {}", args[0]))?
}

/// Starts a command whose output goes to a log of this name.
fn start(cluster: &Cluster, name: &str, args: &[&str]) -> Result<Process> {
    Process::spawn(cluster.workspace(), name, cluster.command_with_server(args)?)
}

/// `attache backups --json` with these further arguments: its exit status, and the backups.
async fn listed(cluster: &Cluster, from: &str, more: &[&str]) -> Result<(Option<i32>, Vec<Value>)> {
    // It takes no --cluster, but needs the variables.
    let (mut command, full) = (process::command(ATTACHE), cluster.command_with_server(&[])?);
    command.envs(full.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.args(["backups", "--json", "--from", from]).args(more);
    let output = process::run(command).await?;
    let document: Value = serde_json::from_str(&output.stdout).with_context(|| output.text())?;
    Ok((output.code, document["backups"].as_array().cloned().unwrap_or_default()))
}

/// Asserts that a command fails, and that its last line has all these parts.
#[track_caller]
fn assert_fails(output: &Output, parts: &[&str]) {
    let last = output.stderr.lines().last().unwrap_or_default();
    assert!(output.code == Some(1) && parts.iter().all(|part| last.contains(part)), "{parts:?} are not in {output:?}");
}

async fn key_count(cluster: &Cluster) -> Result<usize> {
    let mut keys = 0;
    for primary in cluster.shape().await?.primaries() {
        keys += cluster[primary].redis.key_count().await?;
    }
    Ok(keys)
}

async fn flush(cluster: &Cluster) -> Result<()> {
    for primary in cluster.shape().await?.primaries() {
        cluster[primary].redis.run(&["FLUSHALL"]).await?;
    }
    Ok(())
}
