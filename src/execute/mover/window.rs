//! The slots that a job has open, and the check that their two ends are still who they were.

use std::time::Duration;

use tokio::time::Instant;

use super::error::Cause;
use super::pair::Pair;
use crate::model::SlotSet;

/// A node that has kept the mover waiting may have been failed over meanwhile, which takes longer than this.
const TRUSTED_FOR: Duration = Duration::from_secs(1);

pub(super) struct Window {
    pub slots: SlotSet,
    /// When the last look at the two ends began.
    pub checked: Instant,
}

impl Window {
    /// Checks, unless the last check is recent.
    pub async fn recheck(&mut self, pair: &Pair<'_>) -> Result<(), Cause> {
        if self.checked.elapsed() > TRUSTED_FOR { self.check(pair).await } else { Ok(()) }
    }

    /// A node that was failed over without hearing of it would send old values, or drop those that it is sent. And a
    /// count of zero proves nothing on it, or on a source whose marks were cleared: closing would then make the slots'
    /// real holder delete its keys.
    pub async fn check(&mut self, pair: &Pair<'_>) -> Result<(), Cause> {
        // If one end was slow to answer, the other's answer is old.
        for _ in 0..3 {
            self.checked = Instant::now();
            self.compare(pair).await?;
            if self.checked.elapsed() <= TRUSTED_FOR {
                return Ok(());
            }
        }
        Err(Cause::Slow)
    }

    async fn compare(&self, pair: &Pair<'_>) -> Result<(), Cause> {
        let (from, to) = (pair.job.source.id, pair.job.target.id);
        let (source, target) = pair.views().await?;
        let has_all = |slots: Option<&SlotSet>| slots.is_some_and(|slots| self.slots.minus(slots).is_empty());
        let source_slots = target.view.peers.get(&from).map(|peer| peer.slots.union(&target.own.slots));
        let imports = target.importing.get(&from).into_iter().chain([&target.own.slots]).collect();
        let undisturbed = has_all(source.migrating.get(&to))
            && has_all(Some(&source.own.slots))
            && has_all(source_slots.as_ref())
            && has_all(Some(&imports))
            && !target.view.shows_successor(from, &source.view)
            && !source.view.shows_successor(to, &target.view);
        if undisturbed { Ok(()) } else { Err(Cause::Reassigned) }
    }
}
