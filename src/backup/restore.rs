//! A restore: checks all that can be checked, records itself, and then writes file by file.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::future::try_join_all;
use tokio_util::sync::CancellationToken;

use super::archive::Location;
use super::hold::Held;
use super::inspect::Needs;
use super::pour::Owners;
pub use super::pour::Poured;
use super::source::{Part, Source};
use super::topology::{Access, Shard, is_lasting};
use crate::consul::Key;
use crate::model::{NodeId, Restore, Scope, SlotSet, Standing, Status, Work};
use crate::redis::{self, Existing, Fault, Scratch};
use crate::report;

/// How often a file is sent that a failover has interrupted.
const ATTEMPTS: usize = 4;
/// A large key takes its time, and a handover holds writes.
const REPLY_WITHIN: Duration = Duration::from_secs(60);

/// What the operator has asked for.
pub struct Wanted {
    pub from: Location,
    pub id: Option<String>,
    pub scope: Scope,
    /// The program that loads the files.
    pub server: PathBuf,
}

/// A restore whose files have been found good.
pub struct Restoration<'a> {
    access: &'a Access,
    source: Source,
    server: PathBuf,
    restore: Restore,
    /// The `ModifyIndex` of the recorded restore; 0 until there is one.
    index: u64,
    needs: Needs,
    /// The file that was checked last, which need not be loaded again.
    loaded: Option<(String, Scratch)>,
}

impl<'a> Restoration<'a> {
    /// Finds the backup and loads each of its files. It changes nothing.
    pub async fn prepare(access: &'a Access, wanted: Wanted, status: &Status) -> Result<Self> {
        let stored = access.store.read::<Restore>(Key::Restore, 0).await?;
        let (location, earlier) = (wanted.from.to_string(), stored.value?);
        let is_same = |earlier: &&Restore| {
            earlier.location == location && wanted.id.as_ref().is_none_or(|id| Some(id) == earlier.id.as_ref())
        };
        let id = earlier.as_ref().filter(is_same).map_or(wanted.id.clone(), |earlier| earlier.id.clone());
        let source = Source::find(&wanted.from, id.as_deref(), &access.store.cluster).await?;
        let missing = status.nodes.iter().filter(|node| node.role == Standing::Missing);
        let (id, lost_with) = (source.id().map(str::to_owned), missing.filter_map(|node| node.id).collect());
        let fresh =
            Restore { location, id, scope: wanted.scope, files_done: Vec::new(), written_to: Vec::new(), lost_with };
        let mut restore = match earlier {
            Some(earlier) => resumed(earlier, fresh, &access.store.path(Key::Restore))?,
            None => fresh,
        };
        if let Some(manifest) = &source.manifest {
            (access.say)(&format!("Restoring {}, taken at {}.", source.id().unwrap_or_default(), manifest.taken_at));
            manifest
                .not_one_instant_because
                .iter()
                .for_each(|why| (access.say)(&format!("It is not of one instant: {why}.")));
        }
        let remains = |nodes: &Vec<NodeId>| {
            status.nodes.iter().any(|row| row.version.is_some() && row.id.is_some_and(|id| nodes.contains(&id)))
        };
        if !restore.written_to.iter().all(remains) {
            restore.files_done.clear();
        }
        let (server, index, needs) = (wanted.server, stored.index, Needs::new());
        let mut this = Self { access, source, server, restore, index, needs, loaded: None };
        this.inspect(status).await.context("nothing was written")?;
        Ok(this)
    }

    async fn inspect(&mut self, status: &Status) -> Result<()> {
        let nodes = || status.nodes.iter().filter_map(|node| Some((node, node.version?)));
        for recorded in self.source.parts.iter().filter_map(|part| part.recorded.as_ref()) {
            if let Some((node, version)) = nodes().find(|(_, version)| !recorded.server.can_send_to(*version)) {
                bail!(
                    "the backup is too new: it is from {}, and {} runs {version}",
                    recorded.server,
                    report::name(node)
                );
            }
        }
        let has_limits = status.nodes.iter().any(|node| node.memory.max.is_some());
        for (part, slots) in pending(&self.source, &self.restore).into_iter().rev() {
            self.loaded = None;
            let scratch = self.source.load(part, &self.server, &self.access.bar).await?;
            if let Some((node, version)) = nodes().find(|(_, version)| !scratch.version.can_send_to(*version)) {
                bail!(
                    "--redis-server is {}, whose keys are too new for the {version} of {}. Give one of the cluster's release",
                    scratch.version,
                    report::name(node)
                );
            }
            self.needs.add(&scratch, part).await?;
            if has_limits {
                self.needs.weigh(&scratch, &slots).await?;
            }
            self.loaded = Some((part.file.clone(), scratch));
        }
        Ok(())
    }

    /// Has Consul remember the restore, so that it shows until it has ended.
    pub async fn record(&mut self) -> Result<()> {
        let store = &self.access.store;
        ensure!(
            store.write(Key::Restore, &self.restore, self.index).await?,
            "another restore of {} is running",
            store.cluster
        );
        self.index = store.read::<Restore>(Key::Restore, 0).await?.index;
        Ok(())
    }

    /// Writes the keys. If it fails or `stop` is cancelled after the first, the same command goes on from there.
    pub async fn run(mut self, stop: &CancellationToken) -> Result<Poured> {
        let hold = Held::take(&self.access.store, Work::Restore).await?;
        let outcome = stop.run_until_cancelled(self.write()).await.unwrap_or_else(|| Err(anyhow!("interrupted")));
        hold.release().await;
        outcome.with_context(|| match self.index {
            0 => "nothing was written".to_owned(),
            _ => self
                .access
                .store
                .cluster
                .complete(&format!("the restore has not ended, and `{}` goes on with it", self.restore.command())),
        })
    }

    async fn write(&mut self) -> Result<Poured> {
        let mut shards = self.shards().await?;
        self.ensure_still_lost(&shards).await?;
        self.check(&shards).await?;
        self.record().await?;
        let (mut total, scope) = (Poured::default(), scope(&self.restore));
        let existing = if self.restore.scope == Scope::Replace { Existing::Replace } else { Existing::Keep };
        while let Some((part, slots)) = pending(&self.source, &self.restore).into_iter().next() {
            let scratch = match self.loaded.take() {
                Some((file, scratch)) if file == part.file => scratch,
                _ => self.source.load(part, &self.server, &self.access.bar).await?,
            };
            self.access.bar.set_message(format!("Writing the keys of {}", part.file));
            let mut tries_left = ATTEMPTS;
            let poured = loop {
                tries_left -= 1;
                match Owners::new(&shards, existing).pour(&scratch, &slots, &scope, &self.access.bar).await {
                    Ok(poured) => break poured,
                    Err(error) if tries_left == 0 || !may_pass(&error) => return Err(error),
                    Err(error) => (self.access.say)(&format!("Sending {} again: {error:#}.", part.file)),
                }
                shards = self.shards().await?;
            };
            total = Poured { written: total.written + poured.written, kept: total.kept + poured.kept };
            self.restore.files_done.push(part.file.clone());
            let nodes =
                |shard: &Shard| [&shard.primary].into_iter().chain(&shard.replicas).map(|node| node.nodes.id).collect();
            self.restore.written_to = shards.iter().map(nodes).collect();
            self.record().await?;
        }
        let store = &self.access.store;
        ensure!(
            store.client.delete_if(&store.path(Key::Restore), self.index).await?,
            "its record was changed meanwhile"
        );
        Ok(total)
    }

    async fn shards(&self) -> Result<Vec<Shard>> {
        let (mut shards, _) = self.access.still_shards(&self.access.connector, |_| Ok(())).await?;
        shards
            .iter_mut()
            .for_each(|shard| shard.primary.connection = shard.primary.connection.with_timeout(REPLY_WITHIN));
        Ok(shards)
    }

    /// Ends a recovery whose slots were never given up. It would bring back the keys that were deleted since the backup.
    async fn ensure_still_lost(&mut self, shards: &[Shard]) -> Result<()> {
        let Scope::Lost(slots) = &self.restore.scope else { return Ok(()) };
        let is_back = |shard: &&Shard| self.restore.lost_with.contains(&shard.primary.nodes.id);
        let back: SlotSet = shards.iter().filter(is_back).map(Shard::slots).collect();
        let left = slots.minus(&back);
        if left.is_empty() {
            let store = &self.access.store;
            store.client.delete_if(&store.path(Key::Restore), std::mem::take(&mut self.index)).await?;
            bail!("the lost slots are back with their own keys, so the recovery is given up");
        }
        self.restore.scope = Scope::Lost(left);
        Ok(())
    }

    /// Fails unless the cluster can take the files.
    async fn check(&self, shards: &[Shard]) -> Result<()> {
        let keys: u64 = shards.iter().map(|shard| shard.primary.vitals.keys).sum();
        ensure!(
            keys == 0 || self.restore.scope != Scope::Fill || self.index != 0,
            "{} holds {} keys. With --replace, the backup's keys overwrite those of the same names, and the others stay",
            self.access.store.cluster,
            report::count(keys)
        );
        for database in self.needs.databases.iter().chain([&0]) {
            match try_join_all(shards.iter().map(|shard| shard.primary.connection.select(*database))).await {
                Err(redis::Error { fault: Fault::Reply { .. }, .. }) => bail!(
                    "there are keys in database {database}, which the cluster lacks. Move them to database 0 on the \
                     server that they come from, or use Valkey 9 with a higher cluster-databases"
                ),
                selected => drop(selected?),
            }
        }
        for shard in shards {
            let coming: u64 = shard.slots().iter().map(|slot| self.needs.bytes[usize::from(slot)]).sum();
            let memory = shard.primary.vitals.memory;
            let there = (coming as f64 * self.needs.share_held_by(shard).await?) as u64;
            let needed = coming.saturating_add(memory.used.saturating_sub(there.min(memory.data)));
            let limit =
                [&shard.primary].into_iter().chain(&shard.replicas).filter_map(|node| node.vitals.memory.max).min();
            if let Some(limit) = limit.filter(|limit| coming > 0 && needed > *limit) {
                let [needed, limit] = [needed, limit].map(report::bytes);
                bail!(
                    "the cluster is too small: shard {} would need about {needed}, and its maxmemory is {limit}. Raise that, or add primaries",
                    shard.name
                );
            }
        }
        Ok(())
    }
}

fn scope(restore: &Restore) -> SlotSet {
    match &restore.scope {
        Scope::Lost(slots) => slots.clone(),
        Scope::Fill | Scope::Replace => SlotSet::all(),
    }
}

/// The files that are still to be written, each with the slots whose keys are wanted of it.
fn pending<'s>(source: &'s Source, restore: &Restore) -> Vec<(&'s Part, SlotSet)> {
    let left = source.parts.iter().filter(|part| !restore.files_done.contains(&part.file));
    left.map(|part| (part, part.slots.intersect(&scope(restore)))).filter(|(_, slots)| !slots.is_empty()).collect()
}

/// What to do when `fresh` is asked for and `earlier` has not ended.
fn resumed(earlier: Restore, fresh: Restore, key: &str) -> Result<Restore> {
    let is_same = (&earlier.location, &earlier.id) == (&fresh.location, &fresh.id)
        || (earlier.id.is_some() && earlier.id == fresh.id);
    match (&earlier.scope, &fresh.scope) {
        (Scope::Lost(_), Scope::Lost(more)) if is_same && more.is_empty() => {
            Ok(Restore { location: fresh.location, ..earlier })
        }
        // Slots that are lost now may have been filled before.
        (Scope::Lost(slots), Scope::Lost(more)) if is_same => {
            Ok(Restore { scope: Scope::Lost(slots.union(more)), ..fresh })
        }
        (before, now) if is_same && before == now => Ok(Restore { location: fresh.location, ..earlier }),
        (_, Scope::Replace) => Ok(fresh),
        _ => bail!(
            "an earlier restore has not ended. Go on with `{}`, or give it up by deleting {key}",
            earlier.command()
        ),
    }
}

/// A failover or a move can cause it. A node that is full or cannot read a key will say the same again.
fn may_pass(error: &anyhow::Error) -> bool {
    match error.downcast_ref::<redis::Error>().map(|error| &error.fault) {
        Some(Fault::Reply { code, .. }) => {
            ["MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN", "READONLY", "UNBLOCKED", "MISCONF", "NOREPLICAS"]
                .contains(&code.as_str())
        }
        _ => !is_lasting(error),
    }
}
