//! On a real Nomad: `attache up`, the shipped job, OpenTofu, and the Go tool's jobs.

mod dropin;
mod first_cluster;
mod hosts;
mod job;
mod job_file;
mod live;
mod opentofu;
mod operator_mistakes;
mod release;
mod steering;
mod users;

use std::path::Path;

use anyhow::{Result, ensure};
use lab::nomad::{Acls, Job};
use lab::{Access, Consul, ConsulConfig, Dataset, Workspace};
use serde_json::Value;

use crate::ATTACHE;

/// With it, `maxmemory` is 12 MiB.
const SMALL: &str = "--var=redis_memory_mb=20";

/// A Consul, and a Nomad with so many clients. Nothing is known of the cluster yet.
async fn site(clients: usize) -> Result<Job> {
    let consul = Consul::new(&Workspace::new()?, ConsulConfig::default())?;
    consul.start().await?;
    Job::on_clients(consul, "cache", Path::new(ATTACHE), clients, Acls::Off).await
}

/// Fills [`SMALL`] shards so far that none could take another's slots, which would hide a loss.
async fn fill(job: &Job, shards: usize) -> Result<Dataset> {
    let dataset = Dataset { keys: 6_000 * shards, value_size: 1_000 };
    dataset.load(&mut job.client()).await?;
    job.operator.attache(&["wait", "--stable", "2s"]).await?.success()?;
    for node in job.operator.status().await?["nodes"].as_array().into_iter().flatten() {
        let share = node["memory"]["used"].as_f64().zip(node["memory"]["max"].as_f64()).map(|(used, max)| used / max);
        ensure!(share > Some(0.65), "a node is only {share:?} full");
    }
    Ok(dataset)
}

/// Fails unless the command does, with these words.
async fn refused(job: &Job, args: &[&str], words: &str) -> Result<()> {
    let output = job.attache(args).await?;
    ensure!(output.code != Some(0) && output.stderr.contains(words), "{args:?} said: {}", output.text());
    Ok(())
}

/// All that `up` can change, with the indexes of its last changes.
async fn state(job: &Job) -> Result<Vec<Value>> {
    let mut state = Vec::new();
    for path in ["vars", "volumes"] {
        state.push(job.nomad.json(&format!("{path}?namespace=*&type=host")).await?);
    }
    let jobs = job.nomad.json("jobs?namespace=*").await?;
    state.extend(jobs.as_array().into_iter().flatten().map(|one| one["JobModifyIndex"].clone()));
    for key in ["scaling", "job"] {
        state.push(job.operator.consul.json(&format!("kv/{}", job.operator.key(key))).await?);
    }
    Ok(state)
}

async fn turns_strangers_away(job: &Job) -> Result<()> {
    for allocation in job.allocations().await? {
        let stranger = Access { login: None, ..job.access.clone() };
        let answer = stranger.call::<()>(&allocation.addr, &["FLUSHALL"]).await;
        ensure!(answer.as_ref().is_err_and(|error| format!("{error:#}").contains("NOAUTH")), "{answer:?}");
    }
    Ok(())
}
