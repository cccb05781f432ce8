//! Deletes the old copies that a restarted primary has read from its disk, of keys in slots that it has given away.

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
    let (connection, vitals, now) = still_old(observation, node, slots).await?;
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
        still_old(observation, node, &page).await?;
        if lists.iter().all(Vec::is_empty) {
            connection.mark(&page, Mark::Stable).await?;
            left = left.minus(&page);
        } else {
            connection.discard_copies(lists.iter().flatten().map(Vec::as_slice)).await?;
        }
    }
    Ok(())
}

async fn still_old<'a>(
    observation: &'a Observation,
    node: NodeId,
    slots: &SlotSet,
) -> Result<(&'a Connection, Vitals, Nodes), StepError> {
    let (connection, vitals, now) = recheck(observation, node).await?;
    ensure(!vitals.has_received && slots.minus(&now.importing.values().collect()).is_empty())?;
    Ok((connection, vitals, now))
}
