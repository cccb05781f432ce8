//! Makes a replica a primary without an election, with exact slots and marks, and reads back what it has become.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::epoch::Outranks;
use crate::execute::recheck::{FailoverConnection, StepError};
use crate::model::SlotSet;
use crate::redis::{Fault, Mark, Nodes, Takeover, WriteHold};

/// A mark is refused while the node does not know its other end as a primary, which gossip soon mends.
const MARKING: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(20);

/// Whether the successor's writes are held as it takes over.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Writes {
    HeldFor(Duration),
    Free,
}

/// Where the successor cannot be held after all, `writes` comes back as `Free`, on an error too.
pub(super) async fn perform(
    replica: &FailoverConnection,
    outranks: Outranks,
    slots: &SlotSet,
    marks: &[(SlotSet, Mark)],
    writes: &mut Writes,
) -> Result<(), StepError> {
    let Outranks::OnTakeover(connection) = outranks else {
        *writes = Writes::Free;
        return Ok(());
    };
    let claim = replica.nodes.own.follows.and_then(|primary| replica.nodes.view.peers.get(&primary));
    let foreign = &claim.map(|row| row.slots.minus(slots)).unwrap_or_default();
    // Such a server gives the slots up only after TAKEOVER, and before Valkey 9 it may have told the others by then.
    if !foreign.is_empty() && replica.version.claims_slots_by_its_keys() && replica.version.major < 9 {
        return Err(StepError::ForeignSlots(foreign.clone()));
    }
    let hold = if let Writes::HeldFor(span) = *writes { Some(span) } else { None };
    let taken = connection.take_over(Takeover { version: replica.version, foreign, marks, hold }).await;
    if matches!(&taken, Err(error) if matches!(error.fault, Fault::TooLate)) {
        *writes = Writes::Free;
    }
    let (mut now, refusal) = taken?;
    if now.own.follows.is_some() {
        return Err(refusal.map_or(StepError::NotPromoted, StepError::from));
    } else if now.own.slots.overlaps(foreign) {
        return Err(StepError::NotAsPlanned(format!(
            "claims {} of another shard",
            now.own.slots.intersect(foreign).describe()
        )));
    }
    let (connection, deadline) = (replica.connection.unleased(), Instant::now() + MARKING);
    while let Some((slots, mark)) = lacking(marks, &now).first() {
        if *writes != Writes::Free && replica.version.takes_marks_for_writes() {
            *writes = Writes::Free;
            WriteHold::on(&connection).release().await?;
        }
        let refusal = connection.mark(slots, *mark).await.err();
        now = connection.nodes().await?;
        if Instant::now() >= deadline && !lacking(marks, &now).is_empty() {
            let why = refusal.map(|error| format!(" ({})", error.fault)).unwrap_or_default();
            return Err(StepError::NotAsPlanned(format!(
                "lacks the marks of {}, which are half moved{why}",
                slots.describe()
            )));
        } else if refusal.is_some() {
            sleep(POLL).await;
        }
    }
    Ok(())
}

/// Those of the marks that a node lacks. Valkey replicates them.
pub(super) fn lacking(marks: &[(SlotSet, Mark)], node: &Nodes) -> Vec<(SlotSet, Mark)> {
    let has = |mark| match mark {
        Mark::Migrating(id) => node.migrating.get(&id),
        Mark::Importing(id) => node.importing.get(&id),
        _ => None,
    };
    let lacking = |(slots, mark): &(SlotSet, Mark)| (has(*mark).map_or(slots.clone(), |has| slots.minus(has)), *mark);
    marks.iter().map(lacking).filter(|(slots, _)| !slots.is_empty()).collect()
}
