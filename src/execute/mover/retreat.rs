//! Closes open slots whose target cannot take the rest of their keys: forwards where the source has none left, and
//! otherwise backwards, taking back the keys that the target has.
//!
//! An owner that marks a slot as migrating turns away the keys that it lacks, also from `MIGRATE`. So for a stint
//! the source disowns the slot, and neither end serves it. Valkey's target would take the slot at that, with half its
//! keys, so there a slot that has keys on both ends stays open.
//!
//! A client that was told `ASK` may reach the target after its key has gone back, and would write a new one there. So
//! during a stint the target has its mark only inside our own pipelines.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::batch::{self, Batch};
use super::error::Cause;
use super::pair::Pair;
use super::survey::within;
use crate::model::SlotSet;
use crate::redis::{Connection, Key, Mark};

/// So few that a node reads the commands for them in one piece, and lets no client in between.
const SLOTS_AT_ONCE: usize = 32;
const KEYS_AT_ONCE: u64 = 100;
const NAMES_AT_ONCE: u64 = 4 << 10;
/// A handover waits for a stint to end.
const STINT: Duration = Duration::from_millis(400);
const BYTES_AT_ONCE: u64 = 4 << 20;

/// Of these open slots, leaves with the source all that it can. The source must own them all.
pub(super) async fn close_backwards(pair: &Pair<'_>, open: &SlotSet) -> Result<(), Cause> {
    let filled = close_untouched(pair, open).await?;
    for slot in filled.iter().filter(|_| pair.job.target.version.can_return_keys_to(pair.job.source.version)) {
        while !close_untouched(pair, &SlotSet::from_iter([slot])).await?.is_empty() {
            take_back(pair, slot).await.map_err(|cause| cause.in_slot(slot))?;
        }
    }
    Ok(())
}

/// Takes the marks off the slots of which the target has no key, and gives the others.
pub(super) async fn close_untouched(pair: &Pair<'_>, slots: &SlotSet) -> Result<SlotSet, Cause> {
    let mut filled = pair.target.filled(slots).await?;
    let mut left = slots.minus(&filled);
    while !left.is_empty() {
        let (page, _busy) = (left.take(SLOTS_AT_ONCE), pair.job.busy.lock().await);
        // The target goes first, or a client that was sent on earlier could still leave a key there.
        let written = pair.target.stop_importing(&page).await?;
        pair.target.mark(&written, Mark::Importing(pair.job.source.id)).await?;
        pair.source.mark(&page.minus(&written), Mark::Stable).await?;
        filled = filled.union(&written);
    }
    Ok(filled)
}

/// Moves a slot's keys from the target to the source, for one stint.
async fn take_back(pair: &Pair<'_>, slot: u16) -> Result<(), Cause> {
    // A refusal costs clients nothing if it comes before the slot is disowned.
    next_batch(pair, &pair.target, slot).await?;
    let (from, to, slots) = (pair.job.source.id, pair.job.target.id, SlotSet::from_iter([slot]));
    let _turns = (pair.source_queue.alone().await, pair.target_queue.alone().await);
    let _busy = pair.job.busy.lock().await;
    pair.source.disown(slot, to).await?;
    let (target, start) = (pair.target.importing_unseen(slot, from), Instant::now());
    let emptied = async {
        while start.elapsed() < STINT {
            let Some(keys) = next_batch(pair, &target, slot).await? else { return Ok(true) };
            let mut held = pair.source.weigh_imported(keys.iter().map(|key| key.name.clone()).collect()).await?;
            // Of a key that both have, clients have only ever seen the source's.
            held.retain(|key| key.bytes > 0);
            if held.is_empty() {
                batch::send_back(pair, &target, Batch { slot, keys: &keys }).await?;
            } else {
                target.discard_copies(held.iter().map(|key| key.name.as_slice())).await?;
            }
        }
        Ok(false)
    };
    let emptied: Result<bool, Cause> = emptied.await;
    if matches!(emptied, Ok(true)) {
        pair.source.unleased().reown(&slots, to).await?;
        return Ok(pair.source.mark(&slots, Mark::Stable).await?);
    }
    // The mark has to come back, so the clients that were sent to the target earlier get time to be turned away.
    sleep_until(start + STINT).await;
    let marked = pair.target.unleased().mark(&slots, Mark::Importing(from)).await;
    pair.source.unleased().reown(&slots, to).await?;
    emptied?;
    Ok(marked?)
}

/// Some of the keys that the target has, for which the source has room.
async fn next_batch(pair: &Pair<'_>, target: &Connection, slot: u16) -> Result<Option<Vec<Key>>, Cause> {
    let mut names = target.list_keys(&[(slot, KEYS_AT_ONCE)]).await?.concat();
    names.truncate(within(&names, NAMES_AT_ONCE, |name| name.len() as u64).len());
    let mut keys = target.weigh_imported(names).await?;
    keys.truncate(within(&keys, BYTES_AT_ONCE, |key| key.bytes).len());
    let bytes = keys.iter().map(|key| key.bytes).sum();
    batch::ensure_sendable(pair, bytes).await?;
    let memory = pair.source.vitals().await?.memory;
    if !keys.is_empty() && memory.max.is_some_and(|max| memory.used.saturating_add(bytes) > max) && !memory.evicts {
        return Err(Cause::BothFull);
    }
    Ok(Some(keys).filter(|keys| !keys.is_empty()))
}
