//! A restore: checks all that can be checked, records itself, writes file by file, and proves that the keys are there.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::future::try_join_all;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::archive::Archive;
use super::checklist::Tally;
use super::fit;
use super::hold::ClusterHold;
use super::inspect::Survey;
use super::location::Location;
use super::owners::{Evictions, Owners, ShardHistories};
use super::resume::resumed;
use super::source::{Loader, Source};
use super::topology::{Access, Changed, Shard, is_lasting};
use crate::consul::Key;
use crate::model::{Restore, Scope, SlotSet, Standing, Status, Work};
use crate::redis::{self, Existing, Fault, Scratch};
use crate::report;

/// How often a step is tried that a failover has interrupted, and how often lost keys are written again.
const ATTEMPTS: usize = 5;
/// A large key takes its time, and a handover holds writes. After this a node may have been replaced.
const REPLY_WITHIN: Duration = Duration::from_secs(60);
const WATCH_EVERY: Duration = Duration::from_millis(100);
/// A wait for the replicas that lasts longer is told of.
const QUIET_WAIT: Duration = Duration::from_secs(2);

/// What the operator has asked for.
pub struct Wanted {
    pub from: Location,
    pub id: Option<String>,
    pub scope: Scope,
    /// The program that loads the files.
    pub server: PathBuf,
}

/// How many of the backup's keys are on the nodes: those that were written, and those that were there already.
#[derive(Clone, Copy, Debug)]
pub struct Restored {
    pub written: u64,
    pub kept: u64,
}

/// A restore whose files have been found good.
pub struct Restoration<'a> {
    access: &'a Access,
    source: Source,
    loader: Loader,
    restore: Restore,
    /// The `ModifyIndex` of the recorded restore; 0 until there is one.
    index: u64,
    survey: Survey,
    /// The file that was loaded last, by its position.
    loaded: Option<(usize, Scratch)>,
}

/// The cluster while it is written to.
struct Target {
    shards: Vec<Shard>,
    evictions: Evictions,
}

impl<'a> Restoration<'a> {
    /// Finds the backup and loads each of its files. It changes nothing.
    pub async fn prepare(access: &'a Access, wanted: Wanted, status: &Status) -> Result<Self> {
        let (stored, key) = (access.store.read::<Restore>(Key::Restore, 0).await?, access.store.path(Key::Restore));
        let (location, earlier) = (wanted.from.to_string(), stored.value?);
        let is_same = |earlier: &&Restore| {
            earlier.location == location && wanted.id.as_ref().is_none_or(|id| Some(id) == earlier.id.as_ref())
        };
        let id = earlier.as_ref().filter(is_same).map_or(wanted.id.clone(), |earlier| earlier.id.clone());
        let archive = Archive::open(wanted.from, access.patience)?;
        let source = Source::find(archive, id.as_deref(), &access.store.cluster).await?;
        let missing = status.nodes.iter().filter(|node| node.role == Standing::Missing);
        let (id, lost_with) = (source.id().map(str::to_owned), missing.filter_map(|node| node.id).collect());
        let fresh =
            Restore { location, id, scope: wanted.scope, files_done: Vec::new(), written_by: Vec::new(), lost_with };
        let restore = match earlier {
            Some(earlier) => resumed(earlier, fresh, &key)?,
            None => fresh,
        };
        announce(access, &source);
        let loader = Loader { server: wanted.server, patience: access.patience, bar: access.bar.clone() };
        let survey = Survey::new(status.shards.iter().map(|shard| shard.slots.clone()))?;
        let mut this = Self { access, source, loader, restore, index: stored.index, survey, loaded: None };
        this.inspect(status).await.context("nothing was written")?;
        Ok(this)
    }

    async fn inspect(&mut self, status: &Status) -> Result<()> {
        let nodes = || status.nodes.iter().filter_map(|node| Some((report::name(node), node.version?)));
        for recorded in self.source.parts.iter().filter_map(|part| part.recorded.as_ref()) {
            if let Some((node, version)) = nodes().find(|(_, version)| !recorded.server.can_send_to(*version)) {
                bail!("the backup is too new: it is from {}, and {node} runs {version}", recorded.server);
            }
        }
        // The first file comes last, and so need not be loaded again.
        for (position, slots) in self.parts().into_iter().rev() {
            let (scratch, name) = (self.load(position).await?, &self.source.parts[position].name);
            if let Some((node, version)) = nodes().find(|(_, version)| !scratch.version.can_send_to(*version)) {
                bail!(
                    "--redis-server is {}, whose keys are too new for the {version} of {node}. Give one of the cluster's release",
                    scratch.version
                );
            }
            if scratch.was_cut_short() {
                (self.access.say)(&format!("warning: {name} ends in the middle of a command, which is left out."));
            }
            self.survey.add(&scratch, position, &slots).await?;
            self.loaded = Some((position, scratch));
        }
        for index in &self.survey.indexes {
            let remedy = "If the cluster lacks it, run its FT.CREATE again, and it takes in the keys";
            (self.access.say)(&format!("warning: the search index {index:?} is not restored. {remedy}."));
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
    pub async fn run(mut self, stop: &CancellationToken) -> Result<Restored> {
        let (access, mut hold) = (self.access, ClusterHold::new(&self.access.store));
        let work = async {
            hold.take(access, Work::Restore).await?;
            self.write().await
        };
        let outcome = stop.run_until_cancelled(work).await.unwrap_or_else(|| Err(anyhow!("interrupted")));
        hold.release().await;
        let command = |scope: &Scope| Restore { scope: scope.clone(), ..self.restore.clone() }.command();
        let (kept, Tally { found, missing, example, .. }) = outcome.with_context(|| match self.index {
            0 => "nothing was written".to_owned(),
            _ => access.store.cluster.complete(&format!(
                "the restore has not ended, and `{}` goes on with it",
                command(&self.restore.scope)
            )),
        })?;
        // To write them again unasked would undo a client's delete, or hand out a job twice.
        ensure!(
            missing == 0,
            "the restore has ended, but {} of its {} keys are gone again, such as {:.100?}. No node has restarted, failed \
             over, evicted or been flushed, so clients have deleted them. {}",
            report::count(missing),
            report::count(found + missing),
            String::from_utf8_lossy(&example),
            match self.restore.scope {
                // That command would also bring back what was deleted in the shards that were never lost.
                Scope::Lost(_) => "If clients are meant to delete such keys, nothing is left to do".to_owned(),
                _ => access
                    .store
                    .cluster
                    .complete(&format!("`{}` writes every key that is missing", command(&Scope::Missing))),
            }
        );
        Ok(Restored { written: found.saturating_sub(kept), kept: kept.min(found) })
    }

    /// Gives the number of keys that were there already, and what the nodes have at the end.
    async fn write(&mut self) -> Result<(u64, Tally)> {
        let shards = self.shards().await?;
        self.ensure_still_lost(&shards).await?;
        let keys: u64 = shards.iter().map(|shard| shard.primary.vitals.keys).sum();
        ensure!(
            keys == 0 || self.restore.scope != Scope::Fill || self.index != 0,
            "{} holds {} keys. With --replace, the backup's keys overwrite those of the same names; with --missing, only \
             those that the cluster lacks are written. Either way the others stay",
            self.access.store.cluster,
            report::count(keys)
        );
        fit::check(self.access, &self.survey, &shards, &self.restore.scope.slots()).await?;
        let histories = ShardHistories::read(&shards).await?;
        // That a key exists does not show that it was overwritten.
        // Nor does a path show that its file is still the same.
        let is_same = self.restore.written_by == histories.primaries() && self.restore.id.is_some();
        if self.existing() == Existing::Replace && !is_same {
            self.restore.files_done.clear();
        }
        self.restore.written_by = histories.primaries();
        self.record().await?;

        let mut target = Target { evictions: Evictions::of(&shards), shards };
        let (mut kept, mut unwatched) = (0, SlotSet::default());
        self.load_libraries(&mut target).await?;
        for (position, slots) in self.parts() {
            let name = self.source.parts[position].name.clone();
            if self.restore.files_done.contains(&name) {
                unwatched = unwatched.union(&slots);
                continue;
            }
            kept += self.send_keys(&mut target, position, &slots, self.existing()).await?;
            self.restore.files_done.push(name);
            self.record().await?;
        }
        let tally = self.prove(&mut target, histories, unwatched).await?;
        let store = &self.access.store;
        ensure!(
            store.client.delete_if(&store.path(Key::Restore), self.index).await?,
            "its record was changed meanwhile"
        );
        Ok((kept, tally))
    }

    /// Asks the nodes for every key, and writes again what a shard has lost, until one whole check has passed in which
    /// no shard was disturbed. `doubted` are the slots that may have been so before `histories` were read.
    async fn prove(
        &mut self,
        target: &mut Target,
        mut histories: ShardHistories,
        mut doubted: SlotSet,
    ) -> Result<Tally> {
        let scope = self.restore.scope.slots();
        for _ in 0..ATTEMPTS {
            let check = async |shards: &[Shard], evictions: &Evictions| {
                self.access.bar.set_message("Checking the keys");
                try_join_all(shards.iter().filter(|one| one.slots().overlaps(&scope)).map(|one| self.confirm(one)))
                    .await?;
                let mut owners = Owners::connect(self.access, shards, &scope, self.reply_within()).await?;
                let tally = self.survey.checklist.check(&mut owners, &scope, &self.access.bar).await?;
                evictions.ensure_none(shards, &scope).await?;
                Ok((tally, ShardHistories::read(shards).await?))
            };
            let (tally, now) = self.with_retries(target, "Checking the keys", check).await?;
            let disturbed = now.disturbed_since(&histories).intersect(&scope);
            doubted = doubted.union(&disturbed);
            let (to_replace, parts) = (self.existing() == Existing::Replace, self.parts());
            if disturbed.is_empty() && parts.iter().all(|(position, _)| !tally.gaps(*position).overlaps(&doubted)) {
                return Ok(tally);
            }
            if tally.missing > 0 {
                (self.access.say)(&format!(
                    "Writing again: {} keys are not on the nodes.",
                    report::count(tally.missing)
                ));
            }
            self.load_libraries(target).await?;
            for (position, slots) in parts {
                let replaced = if to_replace { slots.intersect(&disturbed) } else { SlotSet::default() };
                let gaps = tally.gaps(position).intersect(&doubted).minus(&replaced);
                for (slots, existing) in [(replaced, Existing::Replace), (gaps, Existing::Keep)] {
                    if !slots.is_empty() {
                        self.send_keys(target, position, &slots, existing).await?;
                    }
                }
            }
            // A shard may have been disturbed just after its keys were seen.
            (histories, doubted) = (now, disturbed);
        }
        bail!("shards keep restarting, failing over or being flushed, so the keys cannot be shown to be there")
    }

    /// Returns once a failover can no longer lose what the shard has been sent.
    async fn confirm(&self, shard: &Shard) -> Result<()> {
        // `WAIT` would not cover the keys that an earlier attempt wrote.
        let ahead = shard.primary.connection.vitals().await?;
        let why = format!("the replicas of shard {} have not confirmed its keys", shard.name);
        let all = try_join_all(shard.replicas.iter().map(|replica| replica.catch_up(&ahead)));
        let mut all = std::pin::pin!(timeout(self.access.patience, all));
        let outcome = match timeout(QUIET_WAIT, &mut all).await {
            Ok(outcome) => outcome,
            Err(_) => {
                (self.access.say)(&format!("Waiting: {why}."));
                // A replica of a primary that has been replaced never catches up.
                let watch = async {
                    loop {
                        shard.ensure_unchanged().await?;
                        sleep(WATCH_EVERY).await;
                    }
                };
                tokio::select! { outcome = all => outcome, changed = watch => return changed }
            }
        };
        Ok(outcome.map_err(|_| self.access.gave_up(&why))?.map(drop).map_err(|error| Changed(error.to_string()))?)
    }

    async fn load_libraries(&self, target: &mut Target) -> Result<()> {
        let load = async |shards: &[Shard], _: &Evictions| {
            let owners = Owners::connect(self.access, shards, &self.restore.scope.slots(), self.reply_within()).await?;
            owners.load_libraries(&self.survey.libraries, self.existing()).await
        };
        if self.survey.libraries.is_empty() {
            Ok(())
        } else {
            self.with_retries(target, "Sending the functions", load).await
        }
    }

    /// Writes a file's keys of `slots`, and gives the number that were there already.
    async fn send_keys(
        &mut self,
        target: &mut Target,
        position: usize,
        slots: &SlotSet,
        existing: Existing,
    ) -> Result<u64> {
        let (scratch, name) = (self.load(position).await?, &self.source.parts[position].name);
        self.access.bar.set_message(format!("Writing the keys of {name}"));
        let send_keys = async |shards: &[Shard], evictions: &Evictions| {
            let mut owners = Owners::connect(self.access, shards, slots, self.reply_within()).await?;
            let watch = async {
                loop {
                    sleep(WATCH_EVERY).await;
                    evictions.ensure_none(shards, slots).await?;
                }
            };
            let batch = |names: &[Vec<u8>]| self.survey.weights.batch(names);
            tokio::select! {
                kept = owners.send_keys(&scratch, slots, existing, batch, &self.access.bar) => kept,
                evicted = watch => evicted,
            }
        };
        let kept = self.with_retries(target, &format!("Sending {name}"), send_keys).await?;
        self.loaded = Some((position, scratch));
        Ok(kept)
    }

    /// Does `work` again, on the shards as they then are, if a failover or a move may be what stopped it.
    async fn with_retries<T>(
        &self,
        target: &mut Target,
        what: &str,
        work: impl AsyncFn(&[Shard], &Evictions) -> Result<T>,
    ) -> Result<T> {
        let (mut tries_left, mut stalled) = (ATTEMPTS, Duration::ZERO);
        loop {
            tries_left -= 1;
            let error = match work(&target.shards, &target.evictions).await {
                Ok(done) => return Ok(done),
                Err(error) => error,
            };
            if let Some(redis::Error { address, fault: Fault::TimedOut }) = error.downcast_ref() {
                stalled += self.reply_within();
                let why = format!("the primary at {address} takes no keys; it may be stalled, or its writes paused");
                ensure!(stalled < self.access.patience, self.access.gave_up(why));
            }
            if tries_left == 0 || !may_pass(&error) {
                return Err(error);
            }
            (self.access.say)(&format!("{what} again: {error:#}."));
            target.shards = self.shards().await?;
        }
    }

    /// One scratch server runs at a time, so the last is stopped first.
    async fn load(&mut self, position: usize) -> Result<Scratch> {
        match self.loaded.take().filter(|(loaded, _)| *loaded == position) {
            Some((_, scratch)) => Ok(scratch),
            None => self.source.load(&self.source.parts[position], &self.loader).await,
        }
    }

    /// The position of each file of which keys are wanted, with their slots.
    fn parts(&self) -> Vec<(usize, SlotSet)> {
        let scope = self.restore.scope.slots();
        let wanted = self.source.parts.iter().map(|part| part.slots.intersect(&scope));
        wanted.enumerate().filter(|(_, slots)| !slots.is_empty()).collect()
    }

    fn existing(&self) -> Existing {
        if self.restore.scope == Scope::Replace { Existing::Replace } else { Existing::Keep }
    }

    fn reply_within(&self) -> Duration {
        REPLY_WITHIN.min(self.access.patience)
    }

    async fn shards(&self) -> Result<Vec<Shard>> {
        let (mut shards, _) = self.access.still_shards(&self.access.connector, |_| Ok(())).await?;
        for primary in shards.iter_mut().map(|shard| &mut shard.primary) {
            primary.connection = primary.connection.with_timeout(self.reply_within());
        }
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
}

fn announce(access: &Access, source: &Source) {
    source.instead.iter().for_each(|why| (access.say)(why));
    match (&source.backup, source.parts.as_slice()) {
        (Some((id, manifest)), _) => {
            (access.say)(&format!("Restoring {id}, taken at {}.", manifest.taken_at));
            let flaw = manifest.not_one_instant_because.iter();
            flaw.for_each(|why| (access.say)(&format!("It is not of one instant: {why}.")));
        }
        (None, [only]) => (access.say)(&format!("Restoring from {}.", only.name)),
        (None, parts) => (access.say)(&format!("Restoring from the files of {} primaries.", parts.len())),
    }
}

/// A failover or a move can cause it. A node that is full or cannot read a key will say the same again.
fn may_pass(error: &anyhow::Error) -> bool {
    match error.downcast_ref::<redis::Error>().map(|error| &error.fault) {
        Some(Fault::Reply { code, .. }) => {
            ["MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN", "READONLY", "UNBLOCKED", "MISCONF", "NOREPLICAS"]
                .contains(&code.as_str())
        }
        Some(_) => !is_lasting(error),
        None => error.is::<Changed>(),
    }
}
