//! Gets rid of the keys that a node outside the cluster has kept from its time in it.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::recheck::{StepError, ensure, look_ends, reach, recheck};
use crate::model::NodeId;
use crate::observe::Observation;
use crate::redis::{Connection, Signs};

/// An empty node writes its files in an instant, and notices that it has within a tenth of a second.
const LONGEST_WRITE: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// Has an empty node write its dump and its append-only file anew. It sheds its ID last, so whoever is cut off part of
/// the way leaves a node that the record still lists.
pub async fn disk(observation: &Observation, node: NodeId) -> Result<(), StepError> {
    let still_empty = async || {
        let (connection, vitals, now) = recheck(observation, node).await?;
        ensure(vitals.keys == 0 && now.own.slots.is_empty() && now.view.peers.len() == 1)?;
        // A child from before the reset is still writing the old keys, and must have its turn first.
        ensure(!vitals.signs.has_child)?;
        Ok::<_, StepError>((connection, vitals.signs))
    };
    let (connection, signs) = still_empty().await?;
    if signs.is_appending {
        connection.start_rewrite().await?;
        written(connection, "append-only file", |signs| signs.rewrite_fails).await?;
    }
    connection.start_snapshot().await?;
    written(connection, "dump", |signs| signs.snapshot_fails).await?;
    still_empty().await?;
    Ok(connection.reset().await?)
}

async fn written(connection: &Connection, file: &'static str, failed: fn(&Signs) -> bool) -> Result<(), StepError> {
    let start = Instant::now();
    while start.elapsed() < LONGEST_WRITE {
        sleep(LOOK_EVERY).await;
        match connection.vitals().await?.signs {
            signs if signs.has_child || signs.is_rewrite_due => {}
            signs if failed(&signs) => break,
            _ => return Ok(()),
        }
    }
    Err(StepError::NotWritten(file))
}

/// Drops the keys and the slots that a primary has read from an old disk, and resets it.
pub async fn memory(observation: &Observation, node: NodeId) -> Result<(), StepError> {
    let (planned_on, deadline) = (reach(observation, node)?.0, look_ends());
    // The present owner of its slots may have died since, leaving it the only copy.
    let snapshot = &observation.snapshot;
    let owners = snapshot.nodes.values().filter(|owner| owner.slots.overlaps(&planned_on.slots));
    for owner in owners.filter(|owner| snapshot.record.get().is_some_and(|record| record.nodes.contains_key(&owner.id)))
    {
        recheck(observation, owner.id).await?;
    }
    let (connection, vitals, now) = recheck(observation, node).await?;
    ensure(now.own.epoch == planned_on.epoch && now.own.slots.minus(&planned_on.slots).is_empty())?;
    if vitals.keys > 0 {
        connection.until(deadline).flush().await?;
    }
    connection.reset().await?;
    Ok(connection.close_subscribers().await?)
}
