//! Tests that need a Docker engine: the job on several machines, and with the Docker driver. `make test-hosts` runs
//! them, one at a time, and `cargo test` leaves them out.

mod docker;
mod faults;
mod libraries;
mod losses;
mod maintenance;
mod placement;
mod silence;

use anyhow::Result;
use lab::hosts::Hosts;
use lab::{Dataset, Ledger, Workload};

/// The binary under test.
const ATTACHE: &str = env!("CARGO_BIN_EXE_attache");

/// Forms 3+3, loads keys, and starts clients whose ledger covers those keys as well.
async fn serve(hosts: &mut Hosts, workload: Workload) -> Result<Ledger> {
    hosts.job.resize(3, 3).await?;
    traffic(hosts, workload).await
}

/// The same, on a cluster that runs.
async fn traffic(hosts: &Hosts, workload: Workload) -> Result<Ledger> {
    let dataset = Dataset::new(2_000);
    dataset.load(&mut hosts.job.client()).await?;
    let ledger = Ledger::start(hosts.job.client(), workload).covering(dataset);
    ledger.progress().await?;
    Ok(ledger)
}
