//! One backup, from the cut to its manifest.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures::future::{join_all, try_join_all};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::archive::Archive;
use super::cut::{self, Cut, PastAttempts, Snapshot, Writes};
use super::hold::ClusterHold;
use super::manifest::{Manifest, ShardFile, file_name};
use super::topology::{Access, Shard, is_lasting};
use super::upload::Upload;
use crate::consul::Key;
use crate::model::{LastBackup, NodeId, Reason, Record, Restore, Work};

/// How often a cut or a transfer is tried that a failover or a busy moment has spoilt.
const ATTEMPTS: usize = 8;
/// For a store that has just failed to drop what it was sent. An operator who has pressed Ctrl-C is waiting.
const CLEAN_UP: Duration = Duration::from_secs(3);
/// Writers get this long between two holds.
const BETWEEN_HOLDS: Duration = Duration::from_millis(300);
const BEGUN_AT_ONCE: usize = 16;

/// What to do if the shards cannot be taken in one instant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Skew {
    Refuse,
    Accept,
}

/// A backup that is whole.
pub struct Taken {
    pub id: String,
    pub manifest: Manifest,
    pub held_for: Duration,
}

/// A backup under way.
struct BackupRun<'a> {
    access: &'a Access,
    archive: &'a Archive,
    skew: Skew,
    tries_left: usize,
    past_attempts: PastAttempts,
    /// The rest is what the present attempt has left in Consul and in the archive.
    hold: ClusterHold,
    id: Option<String>,
    files: Vec<String>,
    uploads: Vec<Upload>,
}

/// Marks an error that came from the cluster, and that the next attempt may not meet. It may name the node at fault.
#[derive(Debug, thiserror::Error)]
#[error("the snapshots were spoilt")]
struct Retryable(Option<NodeId>);

/// Takes a backup. If it fails or `stop` is cancelled, nothing of it stays.
pub async fn take(access: &Access, archive: &Archive, skew: Skew, stop: &CancellationToken) -> Result<Taken> {
    let (hold, (past_attempts, id, files, uploads)) = (ClusterHold::new(&access.store), Default::default());
    let mut run = BackupRun { access, archive, skew, tries_left: ATTEMPTS, past_attempts, hold, id, files, uploads };
    loop {
        run.tries_left -= 1;
        let error = match stop.run_until_cancelled(run.attempt()).await {
            Some(Ok(taken)) => return Ok(taken),
            Some(Err(error)) => error,
            None => anyhow!("interrupted"),
        };
        run.clear().await;
        match error.downcast_ref::<Retryable>().filter(|_| run.tries_left > 0 && !is_lasting(&error)) {
            Some(Retryable(node)) => node.iter().for_each(|node| run.past_attempts.avoid(*node)),
            None => return Err(error.context("no backup was taken")),
        }
        let cause = error.root_cause().to_string();
        (access.say)(&format!("Trying again: {}.", cause.split("; ").next().unwrap_or_default()));
        sleep(BETWEEN_HOLDS).await;
    }
}

impl BackupRun<'_> {
    async fn attempt(&mut self) -> Result<Taken> {
        let Self { access, archive, .. } = *self;
        // A store that refuses should do so before any node has forked.
        archive.list("").await?;
        let (shards, mut manifest, Cut { mut snapshots, held_for, .. }) = self.cut().await?;
        let id = manifest.id();
        archive.make_folder(&id).await?;
        self.id = Some(id.clone());
        self.files = shards.iter().map(|shard| file_name(&shard.name)).collect();
        for (files, snapshots) in self.files.chunks(BEGUN_AT_ONCE).zip(snapshots.chunks(BEGUN_AT_ONCE)) {
            let sizes = snapshots.iter().map(|snapshot| snapshot.primary.memory.used);
            let begun = files.iter().zip(sizes).map(|(file, bytes)| Upload::begin(archive, &id, file, bytes));
            let (begun, failed): (Vec<_>, Vec<_>) = join_all(begun).await.into_iter().partition(Result::is_ok);
            self.uploads.extend(begun.into_iter().flatten());
            failed.into_iter().try_for_each(|failed| failed.map(drop))?;
        }
        access.bar.set_message("Copying the shards");
        access.bar.set_position(0);
        access.bar.set_length(snapshots.iter().map(|snapshot| snapshot.primary.memory.data).sum());
        let copies = shards.iter().zip(&mut snapshots).zip(&mut self.uploads);
        manifest.shards = try_join_all(copies.map(|((shard, from), to)| copy(access, shard, from, to))).await?;
        archive.put(&id, Manifest::FILE, serde_json::to_vec_pretty(&manifest)?.into()).await?;
        Ok(Taken { id, manifest, held_for })
    }

    /// Has the snapshots begin, while no slot moves. The manifest lacks only their files.
    async fn cut(&mut self) -> Result<(Vec<Shard>, Manifest, Cut)> {
        let access = self.access;
        ensure_no_restore(access).await?;
        self.hold.take(access, Work::Backup).await?;
        let (shards, status) = access.still_shards(&access.connector.for_backup(), can_fork).await?;
        let is_paused = status.conditions.iter().any(|one| one.reason == Reason::WritesPaused);
        let writes = if is_paused { Writes::Leave } else { Writes::Hold };
        let cut = cut::take(access, &shards, writes, &mut self.past_attempts).await.context(Retryable(None))?;
        match cut.flaw.clone() {
            Some(flaw) if self.tries_left > 0 && self.past_attempts.may_avoid(&flaw) => {
                return Err(flaw).context(Retryable(None));
            }
            Some(flaw) if self.skew == Skew::Refuse => {
                bail!("it would not be of one instant: {flaw}. With --allow-several-instants it is taken all the same")
            }
            _ => {}
        }
        // A recovery may have given lost slots an empty owner while this waited for them. It cannot end under our hold.
        ensure_no_restore(access).await?;
        let record = access.store.read::<Record>(Key::Record, 0).await?;
        self.hold.release().await;
        let flaw = cut.flaw.as_ref().map(ToString::to_string);
        let manifest = Manifest {
            identity: status.identity,
            last_loss: record.get().and_then(|record| record.last_loss),
            ..Manifest::new(access.store.cluster.clone(), cut.at, flaw, Vec::new())
        };
        Ok((shards, manifest, cut))
    }

    async fn clear(&mut self) {
        let (id, files, mut uploads) =
            (self.id.take(), std::mem::take(&mut self.files), std::mem::take(&mut self.uploads));
        let remove = async {
            join_all(uploads.iter_mut().map(Upload::abort)).await;
            let files = [Manifest::FILE].into_iter().chain(files.iter().map(String::as_str));
            self.archive.remove(&id?, files).await.ok()
        };
        _ = futures::join!(self.hold.release(), timeout(CLEAN_UP, remove));
    }
}

/// A backup would lack keys during a restore, and `--keep` could remove the one that is being restored.
pub async fn ensure_no_restore(access: &Access) -> Result<()> {
    let key = access.store.path(Key::Restore);
    let stored = access.store.read::<Restore>(Key::Restore, 0).await?.value;
    let stored =
        stored.map_err(|error| anyhow!("a restore may not have ended: {error}. If none runs, delete that key"));
    let Some(restore) = stored? else { return Ok(()) };
    bail!(
        "a restore has not ended, so keys are missing. Let `{} --cluster {}` end, or delete {key}",
        restore.command(),
        access.store.cluster
    )
}

/// A server has one child process at a time, so its snapshot would begin only after the hold.
fn can_fork(shards: &[Shard]) -> Result<()> {
    let is_busy =
        |shard: &&Shard| shard.replicas.iter().chain([&shard.primary]).all(|node| node.vitals.signs.has_child);
    shards.iter().find(is_busy).map_or(Ok(()), |shard| {
        Err(anyhow!("every node of shard {} is saving, or rewriting its append-only file", shard.name))
    })
}

async fn copy(access: &Access, shard: &Shard, from: &mut Snapshot, to: &mut Upload) -> Result<ShardFile> {
    let silent = |_| access.gave_up(format_args!("the node of shard {} sends no more of its snapshot", shard.name));
    while let Some(part) =
        timeout(access.patience, from.feed.next()).await.map_err(silent)?.context(Retryable(Some(from.node)))?
    {
        to.write(&part).await?;
        access.bar.inc(part.len() as u64);
    }
    let ((bytes, sha256), Snapshot { server, offset, primary, .. }) = (to.finish().await?, &*from);
    let (file, slots, offset) = (file_name(&shard.name), shard.slots().clone(), Some(*offset));
    let (keys, volatile_keys) = (primary.keys, primary.signs.volatile_keys);
    Ok(ShardFile { file, slots, server: *server, offset, keys, volatile_keys, bytes, sha256 })
}

/// Has Consul name this backup as the latest, unless it knows a later one. Gives the one that it named before.
pub async fn record(access: &Access, last: &LastBackup) -> Result<Option<LastBackup>> {
    let store = &access.store;
    for _ in 0..ATTEMPTS {
        // A value that cannot be read is replaced: it said nothing that the backups themselves do not.
        let stored = store.read::<LastBackup>(Key::LastBackup, 0).await?;
        if stored.get().is_some_and(|other| (last.taken_at..=crate::clock::now()).contains(&other.taken_at)) {
            return Ok(None);
        }
        if store.write(Key::LastBackup, last, stored.index).await? {
            return Ok(stored.get().cloned());
        }
    }
    bail!("others keep writing {}", store.path(Key::LastBackup))
}
