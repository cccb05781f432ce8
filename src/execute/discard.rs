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
    let start = Instant::now();
    if is_recorded(observation, node, slots) {
        // Only a node that imports a slot deletes its keys.
        recheck(observation, node).await?.0.mark(slots, Mark::Importing(owner)).await?;
    }
    let (connection, vitals, now) = still_old(observation, node, owner, slots).await?;
    // A node ignores news of a slot that it imports, and takes no command while it names a dead node as an owner.
    let owner_in_view = now.view.peers.get(&owner).ok_or(StepError::Outdated)?;
    connection.mark(&slots.minus(&owner_in_view.slots), Mark::Owner(owner)).await?;
    ensure(vitals.state_ok)?;
    let mut left = slots.clone();
    while !left.is_empty() && start.elapsed() < LONGEST {
        let page = left.clone().take(SLOTS_AT_ONCE);
        let lists = connection.list_keys(&page.iter().map(|slot| (slot, KEYS_PER_SLOT)).collect::<Vec<_>>()).await?;
        // Keys that were listed before this look cannot have come by a move that has begun since.
        let connection = connection.until(look_ends());
        still_old(observation, node, owner, &page).await?;
        if lists.iter().all(Vec::is_empty) {
            connection.mark(&page, Mark::Stable).await?;
            left = left.minus(&page);
        } else {
            connection.discard_copies(lists.iter().flatten().map(Vec::as_slice)).await?;
        }
    }
    Ok(())
}

fn is_recorded(observation: &Observation, node: NodeId, slots: &SlotSet) -> bool {
    observation.snapshot.old_copies.get(&node).is_some_and(|recorded| slots.minus(recorded).is_empty())
}

/// No move has brought the node keys of these slots: it has received none at all, or their owner has moved none.
async fn still_old<'a>(
    observation: &'a Observation,
    node: NodeId,
    owner: NodeId,
    slots: &SlotSet,
) -> Result<(&'a Connection, Vitals, Nodes), StepError> {
    let (connection, vitals, now) = recheck(observation, node).await?;
    ensure(slots.minus(&now.importing.values().collect()).is_empty())?;
    if is_recorded(observation, node, slots) {
        let owner = recheck(observation, owner).await?.2;
        ensure(slots.minus(&owner.own.slots).is_empty() && !owner.migrating.values().any(|open| open.overlaps(slots)))?;
    } else {
        ensure(!vitals.has_received)?;
    }
    Ok((connection, vitals, now))
}
