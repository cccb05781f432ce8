//! The backups and restores that run among the faults. One that fails must say so, and one that succeeds must be whole.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use redis::Cmd;

use super::schedule::BackupCommand;
use crate::cluster::Cluster;
use crate::dataset::Dataset;
use crate::process;
use crate::process::Process;
use crate::wait::eventually;

pub(super) struct BackupRunner {
    dataset: Dataset,
    /// A backup from before the first fault. It has none of the ledgers' keys, whose deletes a restore would undo.
    first: String,
    /// Where the later ones go.
    place: String,
    /// A cluster that no fault strikes, into which they are restored.
    drill: Cluster,
    running: Option<(BackupCommand, Process)>,
    /// A backup has succeeded, and has not been restored yet.
    is_unproved: bool,
}

impl BackupRunner {
    pub async fn new(attache: &Path, cluster: &Cluster, dataset: Dataset) -> Result<Self> {
        let [first, place] = ["first", "later"].map(|name| cluster.workspace().path().join(name).display().to_string());
        cluster.attache(&["backup", "--to", &first]).await?.success()?;
        let mut drill = Cluster::new(attache).await?;
        drill.defaults.redis.server = cluster.defaults.redis.server;
        drill.resize(1, 0).await?;
        Ok(Self { dataset, first, place, drill, running: None, is_unproved: false })
    }

    /// Before the faults: deletes the old keys that a restore is to bring back.
    pub async fn prepare(&self, cluster: &Cluster, backup: BackupCommand) -> Result<()> {
        let keys = (0..self.dataset.keys).step_by(2).map(Dataset::key).filter(|_| backup == BackupCommand::Restore);
        cluster.client().pipeline(&keys.map(|key| (key.clone(), Cmd::del(key))).collect::<Vec<_>>()).await.map(drop)
    }

    pub fn start(&mut self, cluster: &Cluster, backup: BackupCommand) -> Result<()> {
        let name = cluster.workspace().next_name("backup");
        self.running = Some((backup, Process::spawn(cluster.workspace(), &name, self.command(cluster, backup)?)?));
        Ok(())
    }

    fn command(&self, cluster: &Cluster, backup: BackupCommand) -> Result<std::process::Command> {
        cluster.command_with_server(&match backup {
            BackupCommand::Backup => ["backup", "--to", &self.place, "--keep=2", "--timeout=1m"],
            BackupCommand::Restore => ["restore", "--from", &self.first, "--missing", "--timeout=1m"],
        })
    }

    /// After the faults: waits for the command, runs it again if it has failed, and tells whether it had succeeded. So
    /// the old keys must all be there on the word of an exit status alone.
    pub async fn end(&mut self, cluster: &Cluster) -> Result<bool> {
        let (backup, command) = self.running.take().context("no backup was started")?;
        let status = command.exited().await?;
        ensure!(matches!(status.code(), Some(0 | 1)), "the {backup:?} ended with {status}: {}", command.log());
        if !status.success() {
            let again = async || process::run(self.command(cluster, backup)?).await?.success();
            eventually(&format!("the {backup:?} to succeed without faults"), again).await?;
        }
        self.is_unproved = backup == BackupCommand::Backup;
        Ok(status.success())
    }

    /// Restores a new backup elsewhere. It must have every old key but the `excused`, which the cluster itself lost.
    pub async fn audit(&mut self, excused: &[String]) -> Result<()> {
        if !std::mem::take(&mut self.is_unproved) {
            return Ok(());
        }
        self.drill[0].redis.run(&["FLUSHALL"]).await?;
        process::run(self.drill.command_with_server(&["restore", "--from", &self.place])?).await?.success()?;
        let mut lacking = self.dataset.damaged(&mut self.drill.client()).await?;
        lacking.retain(|key| !excused.contains(key));
        ensure!(lacking.is_empty(), "the backup lacks {} old keys, such as {}", lacking.len(), lacking[0]);
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.drill.finish()
    }
}
