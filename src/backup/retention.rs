//! Which of a cluster's backups may go, and which is the last from before something happened to its keys.

use std::num::NonZeroUsize;

use anyhow::Result;

use super::archive::Archive;
use super::catalog::{self, Entry, KEEP_FILE};
use super::manifest::Manifest;
use crate::model::{ClusterName, Fall, Fuller, Timestamp};
use crate::report;

/// One cluster's backups in one place, the newest first. One that has been renamed, or whose manifest cannot be read,
/// is somebody else's.
pub struct BackupSeries(Vec<Backup>);

struct Backup {
    id: String,
    manifest: Manifest,
    is_whole: bool,
    /// Its folder says that it is kept.
    is_marked: bool,
    /// What happened between it and the next whole one.
    before: Option<Disruption>,
}

/// What makes a backup worth more than those that follow it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
enum Disruption {
    #[error("the cluster was formed anew")]
    Formed,
    #[error("the keys fell {}", report::fall(.0))]
    Fall(Fall),
    #[error("the cluster gave up data that it had lost")]
    Loss,
}

/// What became of a backup that `--keep` has no place for.
pub enum Kept {
    Not,
    /// For this reason.
    Because(String),
    /// It could not be removed.
    Stuck(anyhow::Error),
}

impl Disruption {
    fn between(earlier: &Manifest, later: &Manifest) -> Option<Self> {
        let is_another = earlier.identity.zip(later.identity).is_some_and(|(one, other)| one != other);
        let has_lost = later.last_loss.is_some() && later.last_loss != earlier.last_loss;
        let fall = earlier.census().fall_to(&later.census()).map(Self::Fall);
        is_another.then_some(Self::Formed).or(fall).or(has_lost.then_some(Self::Loss)).filter(|_| earlier.keys() > 0)
    }
}

impl Backup {
    fn why_kept(&self) -> Option<String> {
        let found = self.before.as_ref().map(|what| format!("it is the last backup from before {what}"));
        found.or_else(|| self.is_marked.then(|| format!("its folder has a {KEEP_FILE}, which says why")))
    }
}

impl BackupSeries {
    pub async fn read(archive: &Archive, cluster: &ClusterName) -> Result<Self> {
        Ok(Self::of(&catalog::list(archive).await?, cluster))
    }

    pub(super) fn of(entries: &[Entry], cluster: &ClusterName) -> Self {
        let mut backups: Vec<Backup> = Vec::new();
        for Entry { id, manifest, fault, is_kept } in entries.iter().cloned() {
            let Some(manifest) = manifest.filter(|one| one.cluster == *cluster && id == one.id()) else { continue };
            let next = backups.iter().rev().find(|later| later.is_whole && fault.is_none());
            let before = next.and_then(|next| Disruption::between(&manifest, &next.manifest));
            backups.push(Backup { id, manifest, is_whole: fault.is_none(), is_marked: is_kept, before });
        }
        Self(backups)
    }

    /// The backup from before a steep fall in keys that `later` has not made good. Of several it is the fullest.
    pub fn fuller_than(&self, later: &Manifest) -> Option<(Fuller, Fall)> {
        let earlier = self.0.iter().filter(|one| one.manifest.taken_at < later.taken_at);
        let kept = earlier.filter(|one| one.is_whole && one.why_kept().is_some());
        let fallen = kept.filter_map(|one| Some((one, one.manifest.census().fall_to(&later.census())?)));
        // One that is itself no steep fall from the fullest is as good, and newer.
        let fallen: Vec<_> = fallen.collect();
        let fullest = fallen.iter().map(|(one, _)| &one.manifest).max_by_key(|one| one.keys())?.census();
        let (one, fall) = fallen.into_iter().find(|(one, _)| fullest.fall_to(&one.manifest.census()).is_none())?;
        Some((Fuller { id: one.id.clone(), keys: one.manifest.census() }, fall))
    }

    /// Those beyond the newest `keep` whole ones. Only one that is older than `own` can be among them, so a run that
    /// ends late never costs a later one its backup.
    fn surplus(&self, keep: NonZeroUsize, own: &Manifest, now: Timestamp) -> impl Iterator<Item = &Backup> {
        let mut whole = 0;
        self.0.iter().filter(move |one| {
            let is_surplus = whole >= keep.get() && one.manifest.taken_at < own.taken_at;
            // One that a wrong clock has put in the future would hold its place for ever.
            whole += usize::from(one.is_whole && one.manifest.taken_at <= now);
            is_surplus
        })
    }

    /// Removes the surplus, but for the last backup from before each break, and tells what became of each. It fails
    /// only before it has removed any.
    pub async fn prune(
        &self,
        archive: &Archive,
        keep: NonZeroUsize,
        own: &Manifest,
        now: Timestamp,
    ) -> Result<Vec<(String, Kept)>> {
        // The backup that shows a break may be about to go.
        for one in self.0.iter().filter(|one| !one.is_marked) {
            let Some(why) = one.why_kept() else { continue };
            let note = format!("`attache backup --keep` leaves this backup alone: {why}.\n");
            archive.put(&one.id, KEEP_FILE, note.into()).await?;
        }
        let mut fates = Vec::new();
        for one in self.surplus(keep, own, now) {
            let fate = match one.why_kept() {
                Some(why) => Kept::Because(why),
                // Another run may have marked it since, or removed it.
                None if catalog::entry(archive, &one.id).await.is_none_or(|now| now.is_kept) => continue,
                None => {
                    // The manifest goes first, so that what is left after a failure is no backup.
                    let files = one.manifest.shards.iter().map(|shard| shard.file.as_str());
                    let removed = archive.remove(&one.id, [Manifest::FILE].into_iter().chain(files)).await;
                    removed.map_or_else(Kept::Stuck, |()| Kept::Not)
                }
            };
            fates.push((one.id.clone(), fate));
        }
        Ok(fates)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::NodeId;

    /// A backup of the first format, taken at this second.
    fn backup(second: u64, keys: u64) -> Manifest {
        let fixture = crate::testing::read_doc("tests/fixtures/backup/v1/manifest.json");
        let mut manifest =
            Manifest { taken_at: Timestamp(second * 1_000), ..Manifest::read(fixture.as_bytes()).unwrap() };
        manifest.shards.iter_mut().for_each(|shard| shard.keys = keys / 2);
        manifest
    }

    fn series(oldest_first: &[Manifest]) -> BackupSeries {
        let entry = |one: &Manifest| Entry { id: one.id(), manifest: Some(one.clone()), fault: None, is_kept: false };
        BackupSeries::of(&oldest_first.iter().rev().map(entry).collect::<Vec<_>>(), &oldest_first[0].cluster)
    }

    /// The seconds of those that go when the backup at position `own` is pruned for, at second 100.
    fn removed(oldest_first: &[Manifest], keep: usize, own: usize) -> Vec<u64> {
        let series = series(oldest_first);
        let surplus = series.surplus(keep.try_into().unwrap(), &oldest_first[own], Timestamp(100_000));
        surplus.filter(|one| one.why_kept().is_none()).map(|one| one.manifest.taken_at.0 / 1_000).collect()
    }

    #[test]
    fn a_run_that_ends_late_removes_neither_a_newer_backup_nor_its_own() {
        let backups = [1, 2, 3].map(|second| backup(second, 1_000));
        assert_eq!(removed(&backups, 1, 1), [1]);
        assert_eq!(removed(&backups, 1, 2), [2, 1]);
        assert_eq!(removed(&backups, 1, 0), [0; 0]);
    }

    #[test]
    fn a_backup_from_the_future_takes_no_other_ones_place() {
        assert_eq!(removed(&[1, 2, 3, 999].map(|second| backup(second, 1_000)), 2, 2), [1]);
    }

    #[test]
    fn the_last_backup_before_each_break_stays() {
        let wiped_twice = [(1, 1_000), (2, 1_000), (3, 0), (4, 10), (5, 0), (6, 0)].map(|(at, keys)| backup(at, keys));
        assert_eq!(removed(&wiped_twice, 1, 5), [5, 3, 1]);
        assert_eq!(series(&wiped_twice).fuller_than(&wiped_twice[5]).unwrap().0.id, wiped_twice[1].id());

        let node = |byte| Some(NodeId([byte; 20]));
        let of = |second, identity, last_loss| Manifest { identity, last_loss, ..backup(second, 1_000) };
        let as_full = [
            of(1, None, None),
            of(2, node(1), None),
            of(3, node(2), None),
            of(4, node(2), node(9)),
            of(5, node(2), node(9)),
        ];
        assert_eq!(removed(&as_full, 1, 4), [4, 1]);
        assert_eq!(series(&as_full).fuller_than(&as_full[4]), None);
    }
}
