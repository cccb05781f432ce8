//! Backups: what they hold, what is refused, and what happens when things fail in the middle.

mod faults;
mod files;
mod instant;
mod proofs;
mod pruning;
mod refusals;
mod round_trip;
mod store;
mod waits;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use lab::{Cluster, Output, Process, eventually, process};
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

/// Takes a backup into a folder, with these further arguments, and gives its own folder and what the command said.
async fn back_up(cluster: &Cluster, to: &str, more: &[&str]) -> Result<(PathBuf, String)> {
    let output = run(cluster, &[&["backup", "--to", to], more].concat()).await?;
    let (said, stdout) = (output.text(), output.success()?);
    Ok((Path::new(to).join(stdout.split(' ').nth(1).context("it names no backup")?), said))
}

/// Waits until a command has said this.
async fn said(command: &Process, words: &str) -> Result<()> {
    eventually(&format!("the command to say {words:?}"), async || {
        ensure!(command.log().contains(words), "it has said {:?}", command.log());
        Ok(())
    })
    .await
}

/// Asserts that a command that was started exits with `code`, and that its last line has all these parts.
async fn assert_ends(command: &Process, code: i32, parts: &[&str]) -> Result<()> {
    let (status, log) = (command.exited().await?, command.log());
    let has_all = parts.iter().all(|part| log.lines().last().unwrap_or_default().contains(part));
    ensure!(status.code() == Some(code) && has_all, "expected {code} and {parts:?}, and got {status}: {log}");
    Ok(())
}

/// Waits until a node is sending a snapshot.
async fn sending(cluster: &Cluster, node: usize) -> Result<()> {
    eventually("the node to send its snapshot", async || {
        ensure!(cluster[node].redis.info("persistence").await?["rdb_bgsave_in_progress"] == "1");
        Ok(())
    })
    .await
}

/// Waits until a restore is stuck at a node whose writes the test holds.
async fn stuck_at(cluster: &Cluster, node: usize) -> Result<()> {
    eventually("the restore to wait", async || {
        ensure!(
            cluster[node]
                .redis
                .call::<String>(&["CLIENT", "LIST"])
                .await?
                .lines()
                .any(|line| line.contains("flags=b") && line.contains("cmd=restore "))
        );
        Ok(())
    })
    .await
}
