//! Backup and restore of a 3+3, beside what `redis-cli` offers.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::{Cluster, Process, Redis, RedisConfig, Server, Workload, process};

use crate::results::{Figures, figures};

/// Takes a backup under a writing client, empties the cluster, and restores it.
pub async fn run(keys: usize, attache: bool, binary: &Path) -> Result<Figures> {
    let mut cluster = Cluster::new(binary).await?;
    let shape = cluster.resize(3, 3).await?;
    let dataset = cluster.load(keys).await?;
    let (folder, node) = (cluster.workspace().folder("backups")?, cluster[0].redis.addr().to_string());
    let (place, cli) = (folder.display().to_string(), Server::default().cli()?);
    let peer = |args: &[&str]| {
        let mut command = process::command(&cli);
        command.arg("--cluster").args(args);
        command
    };

    let ledger = cluster.ledger(Workload { pause: Some(Duration::from_millis(1)), ..Workload::default() });
    ledger.progress().await?;
    let backup = if attache { cluster.command(&["backup", "--to", &place]) } else { peer(&["backup", &node, &place]) };
    let (backup_s, backup_mb, said) = timed(&cluster, "backup", backup).await?;
    let longest = ledger.verify().await?.longest_outage;
    let mut measured =
        figures([("backup_s", backup_s), ("backup_mb", backup_mb), ("longest_wait_ms", longest.as_secs_f64() * 1e3)]);
    let held = said.split("held for ").nth(1).and_then(|rest| rest.split(' ').next()?.parse().ok());
    measured.extend(held.map(|held| ("held_ms".to_owned(), held)));
    ensure!(!said.contains("not of one instant"), "{said}");

    for primary in shape.primaries() {
        cluster[primary].redis.run(&["FLUSHALL"]).await?;
    }
    let start = Instant::now();
    if attache {
        let (_, megabytes, _) =
            timed(&cluster, "restore", cluster.command_with_server(&["restore", "--from", &place])?).await?;
        measured.insert("restore_mb".to_owned(), megabytes);
    }
    for file in
        std::fs::read_dir(&folder)?.flatten().filter(|file| file.path().extension().is_some_and(|end| end == "rdb"))
    {
        let extra = vec![format!("cluster-enabled no\ndir {place}\ndbfilename {}", file.file_name().display())];
        let scratch = Redis::start(cluster.workspace(), RedisConfig { extra, ..RedisConfig::default() }).await?;
        timed(&cluster, "import", peer(&["import", &node, "--cluster-from", &scratch.addr().to_string()])).await?;
    }
    measured.insert("restore_s".to_owned(), start.elapsed().as_secs_f64());
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish().map(|()| measured)
}

/// Runs a command to its end, and gives its seconds, its own peak memory in megabytes, and its output.
async fn timed(cluster: &Cluster, name: &str, command: std::process::Command) -> Result<(f64, f64, String)> {
    let (start, process, mut peak) = (Instant::now(), Process::spawn(cluster.workspace(), name, command)?, 0);
    while process.exit_status().is_none() {
        peak = process.peak_resident().unwrap_or(peak);
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    let took = start.elapsed().as_secs_f64();
    ensure!(process.exited().await?.success(), "{name} failed");
    Ok((took, peak as f64 / 1e6, process.log()))
}
