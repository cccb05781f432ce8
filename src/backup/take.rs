//! One backup, from the cut to its manifest.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::future::try_join_all;
use object_store::ObjectStoreExt;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::archive::{Archive, Upload, path};
use super::catalog;
use super::cut::{self, Cut, Writes};
use super::hold::Held;
use super::manifest::{Manifest, ShardFile, file_name};
use super::topology::{Access, Shard, is_lasting};
use crate::consul::Key;
use crate::model::{LastBackup, Reason, Restore, Work};
use crate::redis;

/// How often a cut or a transfer is tried that a failover or a busy moment has spoilt.
const ATTEMPTS: usize = 4;
/// For a store that has just failed to drop what it was sent.
const CLEAN_UP: Duration = Duration::from_secs(5);

/// A backup that is whole.
pub struct Taken {
    pub id: String,
    pub manifest: Manifest,
    pub held_for: Duration,
}

/// What an attempt has left in Consul and in the archive.
#[derive(Default)]
struct Traces {
    hold: Option<Held>,
    id: Option<String>,
    files: Vec<String>,
    uploads: Vec<Upload>,
}

/// Takes a backup, and records it in Consul. If it fails or `stop` is cancelled, nothing of it stays.
pub async fn take(access: &Access, archive: &Archive, stop: &CancellationToken) -> Result<Taken> {
    // A store that refuses should do so before any node has forked.
    archive.store.list_with_delimiter(None).await.map_err(|error| archive.failure("list", error))?;
    let mut tries_left = ATTEMPTS;
    let taken = loop {
        tries_left -= 1;
        let mut traces = Traces::default();
        let outcome = stop.run_until_cancelled(attempt(access, archive, tries_left == 0, &mut traces)).await;
        let error = match outcome.unwrap_or_else(|| Err(anyhow!("interrupted"))) {
            Ok(taken) => break taken,
            Err(error) => error,
        };
        timeout(CLEAN_UP, traces.clear(archive)).await.ok();
        if tries_left == 0 || !error.is::<Spoilt>() || is_lasting(&error) {
            return Err(error.context("no backup was taken"));
        }
        (access.say)(&format!("Trying again: {}.", error.root_cause()));
    };
    let (id, Manifest { taken_at, one_instant, .. }) = (taken.id.clone(), &taken.manifest);
    let last =
        LastBackup { id, location: archive.location.to_string(), taken_at: *taken_at, one_instant: *one_instant };
    record(access, &last)
        .await
        .with_context(|| format!("the backup {} is whole, but Consul does not know of it", last.id))?;
    Ok(taken)
}

/// Marks an error that came from the cluster, and that the next attempt may not meet.
#[derive(Debug, thiserror::Error)]
#[error("the snapshots were spoilt")]
struct Spoilt;

async fn attempt(access: &Access, archive: &Archive, is_last: bool, traces: &mut Traces) -> Result<Taken> {
    ensure_no_restore(access).await?;
    traces.hold = Some(Held::take(&access.store, Work::Backup).await?);
    let (shards, status) = access.still_shards(&access.connector.for_backup(), can_fork).await?;
    // Agents of the first release do not close a backup's connections before they hold writes.
    let is_risky =
        status.generation.is_none() || status.conditions.iter().any(|one| one.reason == Reason::WritesPaused);
    let writes = if is_risky { Writes::Leave } else { Writes::Hold };
    let Cut { at, mut feeds, flaw, held_for } = cut::take(&access.connector, &shards, writes).await.context(Spoilt)?;
    if let Some(flaw) = flaw.clone().filter(|flaw| flaw.may_pass() && !is_last) {
        return Err(flaw).context(Spoilt);
    }
    // A recovery may have given lost slots an empty owner while this waited for them. It cannot end under our hold.
    ensure_no_restore(access).await?;
    if let Some(hold) = traces.hold.take() {
        hold.release().await;
    }

    let mut manifest = Manifest::new(access.store.cluster.clone(), at, flaw.map(|flaw| flaw.to_string()), Vec::new());
    let id = catalog::name(&manifest);
    archive.make_folder(&id)?;
    traces.id = Some(id.clone());
    traces.files = shards.iter().map(|shard| file_name(&shard.name)).collect();
    for (file, (_, vitals)) in traces.files.iter().zip(&feeds) {
        traces.uploads.push(archive.begin(&id, file, vitals.memory.used).await?);
    }
    access.bar.set_message("Copying the shards");
    access.bar.set_position(0);
    access.bar.set_length(feeds.iter().map(|(_, vitals)| vitals.memory.data).sum());
    let copies = feeds.iter_mut().zip(&mut traces.uploads).map(|((feed, _), upload)| copy(access, feed, upload));
    let sums = try_join_all(copies).await?;
    for ((shard, (_, vitals)), (bytes, sha256)) in shards.iter().zip(&feeds).zip(sums) {
        let (file, slots, server) = (file_name(&shard.name), shard.slots().clone(), cut::source(shard).vitals.version);
        let (keys, volatile_keys) = (vitals.keys, vitals.signs.volatile_keys);
        manifest.shards.push(ShardFile { file, slots, server, keys, volatile_keys, bytes, sha256 });
    }
    let written = archive.store.put(&path(&id, Manifest::FILE)?, serde_json::to_vec_pretty(&manifest)?.into()).await;
    written.map_err(|error| archive.failure("write to", error))?;
    Ok(Taken { id, manifest, held_for })
}

/// A backup would lack keys during a restore, and `--keep` could remove the one that is being restored.
pub async fn ensure_no_restore(access: &Access) -> Result<()> {
    let Some(restore) = access.store.read::<Restore>(Key::Restore, 0).await?.value? else { return Ok(()) };
    let (key, command) = (access.store.path(Key::Restore), restore.command());
    bail!(
        "a restore has not ended, so keys are missing. Let `{command} --cluster {}` end, or delete {key}",
        access.store.cluster
    )
}

/// A server has one child process at a time, so its snapshot would begin only after the hold.
fn can_fork(shards: &[Shard]) -> Result<()> {
    let busy = shards.iter().find(|shard| cut::source(shard).vitals.signs.has_child);
    busy.map_or(Ok(()), |shard| {
        Err(anyhow!("the node of shard {} is saving, or rewriting its append-only file", shard.name))
    })
}

async fn copy(access: &Access, feed: &mut redis::SnapshotFeed, upload: &mut Upload) -> Result<(u64, String)> {
    while let Some(part) = feed.next().await.context(Spoilt)? {
        upload.write(&part).await?;
        access.bar.inc(part.len() as u64);
    }
    upload.finish().await
}

async fn record(access: &Access, last: &LastBackup) -> Result<()> {
    let stored = access.store.read::<LastBackup>(Key::LastBackup, 0).await?;
    if stored.value?.is_none_or(|other| other.taken_at < last.taken_at) {
        ensure!(access.store.write(Key::LastBackup, last, stored.index).await?, "another ended in the same moment");
    }
    Ok(())
}

impl Traces {
    async fn clear(mut self, archive: &Archive) {
        if let Some(hold) = self.hold {
            hold.release().await;
        }
        futures::future::join_all(self.uploads.iter_mut().map(Upload::abort)).await;
        if let Some(id) = self.id {
            archive.remove(&id, [Manifest::FILE].into_iter().chain(self.files.iter().map(String::as_str))).await.ok();
        }
    }
}
