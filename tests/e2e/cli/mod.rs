//! The operator commands, as a person or a script runs them.

mod changing;
mod reading;
mod usage;
mod waiting;

use anyhow::{Context, Result, ensure};
use lab::{Cluster, Process, eventually};
use serde_json::Value;

/// Runs a command that must succeed, and gives what it printed.
async fn done(cluster: &Cluster, args: &[&str]) -> Result<String> {
    cluster.attache(args).await?.success()
}

/// Runs a command that must exit with `code`, and gives its last line on standard error.
async fn fails(cluster: &Cluster, code: i32, args: &[&str]) -> Result<String> {
    let output = cluster.attache(args).await?;
    ensure!(output.code == Some(code), "{args:?} exited with {:?}:\n{}", output.code, output.text());
    Ok(output.stderr.lines().last().context("it said nothing")?.to_owned())
}

/// What a command prints with `--json`, whatever its exit status.
pub async fn json(cluster: &Cluster, args: &[&str]) -> Result<Value> {
    let output = cluster.attache(&[args, &["--json"]].concat()).await?;
    serde_json::from_str(&output.stdout).with_context(|| output.text())
}

fn items(list: &Value) -> &[Value] {
    list.as_array().expect("a list")
}

/// Starts a command in the background.
fn start(cluster: &Cluster, args: &[&str]) -> Result<Process> {
    Process::spawn(cluster.workspace(), &cluster.workspace().next_name(args[0]), cluster.command(args))
}

async fn printed(process: &Process, text: &str) -> Result<()> {
    eventually(&format!("{text:?} to be printed"), async || {
        ensure!(process.log().contains(text), "so far:\n{}", process.log());
        Ok(())
    })
    .await
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
