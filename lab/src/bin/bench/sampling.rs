//! What the leader's measuring of the slots costs clients, beside the same clients at rest.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::{Cluster, Report, Workload, eventually};

use crate::case::MILLION;
use crate::results::{Figures, figures};
use crate::watch::{Watch, until};

const ROUNDS: usize = 2;

pub async fn run(binary: &Path) -> Result<Figures> {
    let mut cluster = Cluster::new(binary).await?;
    cluster.resize(3, 3).await?;
    cluster.load(MILLION).await?;
    let workload = || Workload { writers: 8, pause: Some(Duration::from_millis(1)), ..Workload::default() };
    let (mut resting, mut sampled, mut seconds) = (Report::default(), Report::default(), 0.0);
    let (mut watch, mut weighed) = (Watch::new(&cluster).await?, 0.0);
    for round in 0..ROUNDS {
        until_outdated(&cluster, false).await?;
        let (quiet, before) = (watch.counting().await?, watch.calls("memory|usage").await?);
        let ledger = cluster.ledger(workload());
        // One key comes and goes, which changes its shard by enough.
        let change: &[&str] =
            if round % 2 == 0 { &["SETRANGE", "ballast", "6000000", "x"] } else { &["DEL", "ballast"] };
        ledger.set_timed(false);
        cluster.client().call::<()>(change).await?;
        // The sizes are outdated also while the leader rests after its last measurement.
        until("the measurement to begin", async || {
            ensure!(watch.counting().await? > quiet, "no keys have been counted");
            Ok(())
        })
        .await?;
        let start = Instant::now();
        ledger.set_timed(true);
        until_outdated(&cluster, true).await?;
        until_outdated(&cluster, false).await?;
        let took = start.elapsed();
        sampled.latencies.extend(ledger.stop().await.latencies);
        seconds += took.as_secs_f64() / ROUNDS as f64;
        weighed += (watch.calls("memory|usage").await? - before) as f64 / ROUNDS as f64;

        let (ledger, start) = (cluster.ledger(workload()), Instant::now());
        // It reads the status as often as the other half does.
        eventually("as long again", async || {
            cluster.status().await?;
            ensure!(start.elapsed() >= took);
            Ok(())
        })
        .await?;
        resting.latencies.extend(ledger.stop().await.latencies);
    }
    let leader_mb = cluster[cluster.leader().await?].agent().resident()? as f64 / 1e6;
    let [resting, sampled] = [resting, sampled].map(|mut report| {
        report.latencies.sort();
        report.latency(0.99).as_secs_f64() * 1e3
    });
    cluster.finish()?;
    Ok(figures([
        ("sampling_s", seconds),
        ("keys_weighed", weighed),
        ("resting_p99_ms", resting),
        ("sampling_p99_ms", sampled),
        ("p99_ratio", sampled / resting),
        ("leader_resident_mb", leader_mb),
    ]))
}

async fn until_outdated(cluster: &Cluster, is_outdated: bool) -> Result<()> {
    eventually("the sizes", async || {
        ensure!(cluster.status().await?["sizes"]["outdated"] == is_outdated);
        Ok(())
    })
    .await
}
