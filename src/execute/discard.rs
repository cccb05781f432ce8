//! Deletes a primary's old copies of keys in slots that another owns. It has read them from its disk, or had missed their
//! move as a replica.

use std::time::Duration;

use tokio::time::Instant;

use super::recheck::{StepError, ensure, look_ends, recheck};
use crate::model::{NodeId, SlotSet};
use crate::observe::Observation;
use crate::redis::{Connection, Mark, Nodes, Vitals};

const SLOTS_AT_ONCE: usize = 64;
const KEYS_PER_SLOT: u64 = 64;
/// The leader has other work. The next plan goes on with what is left.
const LONGEST: Duration = Duration::from_secs(1);

pub async fn perform(observation: &Observation, node: NodeId, owner: NodeId, slots: &SlotSet) -> Result<(), StepError> {
    let is_recorded = observation.snapshot.old_copies.get(&node).is_some_and(|known| slots.minus(known).is_empty());
    let discard = Discard { observation, node, owner, is_recorded, deadline: Instant::now() + LONGEST };
    let (connection, vitals, now) = recheck(observation, node).await?;
    ensure(is_recorded || came_from_disk(&vitals, &now, slots))?;
    // A node ignores news of a slot that it imports, and takes no command while it names a dead node as an owner.
    let owner_in_view = now.view.peers.get(&owner).ok_or(StepError::Outdated)?;
    connection.mark(&slots.minus(&owner_in_view.slots), Mark::Owner(owner)).await?;
    ensure(vitals.state_ok)?;
    let mut left = slots.clone();
    while !left.is_empty() && Instant::now() < discard.deadline {
        let page = left.take(SLOTS_AT_ONCE);
        if is_recorded {
            // Only a node that imports a slot deletes its keys. A mark that was left behind could pass for a move's.
            discard.ensure_unmoved(&page).await?;
            connection.mark(&page, Mark::Importing(owner)).await?;
        }
        let is_empty = discard.empty(connection, &page).await?;
        if is_empty || is_recorded {
            connection.until(look_ends()).mark(&page, Mark::Stable).await?;
        }
    }
    Ok(())
}

struct Discard<'a> {
    observation: &'a Observation,
    node: NodeId,
    owner: NodeId,
    /// The record knows these keys to be old. Otherwise they came from the node's disk, with their marks.
    is_recorded: bool,
    deadline: Instant,
}

impl Discard<'_> {
    /// Tells whether the slots were emptied in time.
    async fn empty(&self, connection: &Connection, page: &SlotSet) -> Result<bool, StepError> {
        loop {
            let lists =
                connection.list_keys(&page.iter().map(|slot| (slot, KEYS_PER_SLOT)).collect::<Vec<_>>()).await?;
            // Keys that were listed before this look cannot have come by a move that has begun since.
            let connection = connection.until(look_ends());
            self.ensure_unmoved(page).await?;
            if lists.iter().all(Vec::is_empty) || Instant::now() >= self.deadline {
                return Ok(lists.iter().all(Vec::is_empty));
            }
            connection.discard_copies(lists.iter().flatten().map(Vec::as_slice)).await?;
        }
    }

    /// No move has brought the node keys of these slots: their owner has moved none, or it has received none at all.
    async fn ensure_unmoved(&self, slots: &SlotSet) -> Result<(), StepError> {
        let (_, vitals, now) = recheck(self.observation, if self.is_recorded { self.owner } else { self.node }).await?;
        ensure(match self.is_recorded {
            true => slots.minus(&now.own.slots).is_empty() && !now.migrating.values().any(|open| open.overlaps(slots)),
            false => came_from_disk(&vitals, &now, slots),
        })
    }
}

/// The node has received no key, and still has the marks that it set on finding these in its files.
fn came_from_disk(vitals: &Vitals, now: &Nodes, slots: &SlotSet) -> bool {
    !vitals.has_received && slots.minus(&now.importing.values().collect()).is_empty()
}
