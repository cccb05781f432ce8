//! Closes open slots whose target has no room for the rest of their keys: forwards where the source has none left, and
//! otherwise backwards, taking back the keys that the target has.
//!
//! An owner that marks a slot as migrating turns away the keys that it lacks, also from `MIGRATE`. So for one batch at
//! a time the source disowns the slot, and neither end serves it. Valkey's target would take the slot at that, with
//! half its keys, so there a slot that has keys on both ends stays open.

use super::batch;
use super::error::Cause;
use super::pair::Pair;
use super::survey::within;
use crate::model::{Flavor, SlotSet};
use crate::redis::{Key, Mark};

/// So few that a node reads the commands for them in one piece.
const SLOTS_AT_ONCE: usize = 32;
const KEYS_AT_ONCE: u64 = 1_024;
const BYTES_AT_ONCE: u64 = 4 << 20;

/// Of these open slots, leaves with the source all that it can. The source must own them all.
pub(super) async fn close_backwards(pair: &Pair<'_>, open: &SlotSet) -> Result<(), Cause> {
    let filled = close_untouched(pair, open).await?;
    if pair.job.source.version.flavor == Flavor::Valkey || pair.job.target.version.flavor == Flavor::Valkey {
        return Ok(());
    }
    for slot in filled.iter().filter(|_| pair.job.target.version.can_send_to(pair.job.source.version)) {
        while !close_untouched(pair, &SlotSet::from_iter([slot])).await?.is_empty() {
            take_back(pair, slot).await.map_err(|cause| cause.in_slot(slot))?;
        }
    }
    Ok(())
}

/// Takes the marks off the slots of which the target has no key, and gives the others.
async fn close_untouched(pair: &Pair<'_>, slots: &SlotSet) -> Result<SlotSet, Cause> {
    let counts = pair.target.count_keys(slots.iter()).await?;
    let mut filled: SlotSet = counts.into_iter().filter(|(_, count)| *count > 0).map(|(slot, _)| slot).collect();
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

/// Moves one batch of a slot's keys from the target to the source.
async fn take_back(pair: &Pair<'_>, slot: u16) -> Result<(), Cause> {
    let names = pair.target.list_keys(&[(slot, KEYS_AT_ONCE)]).await?.concat();
    let keys = pair.target.weigh_imported(names).await?;
    // Of a key that both have, clients have only ever seen the source's.
    let held = pair.source.weigh_keys(keys.iter().map(|key| key.name.as_slice())).await?;
    let (copies, keys): (Vec<_>, Vec<_>) = keys.into_iter().zip(held).partition(|(_, held)| held.is_some());
    pair.target.discard_copies(copies.iter().map(|(key, _)| key.name.as_slice())).await?;
    let keys: Vec<Key> = keys.into_iter().map(|(key, _)| key).collect();
    let keys = within(&keys, BYTES_AT_ONCE, |key| key.bytes);
    let bytes = keys.iter().map(|key| key.bytes).sum();
    batch::ensure_sendable(pair, bytes).await?;
    let memory = pair.source.vitals().await?.memory;
    if memory.max.is_some_and(|max| memory.used.saturating_add(bytes) > max) && !memory.evicts {
        return Err(Cause::BothFull);
    }
    let (to, slots) = (pair.job.target.id, SlotSet::from_iter([slot]));
    let _turns = (pair.source_queue.alone().await, pair.target_queue.alone().await);
    let _busy = pair.job.busy.lock().await;
    pair.source.disown(slot, to).await?;
    let sent = batch::send_back(pair, keys).await;
    pair.source.unleased().reown(&slots, to).await?;
    sent
}
