//! The operator's pause.

use super::cluster::Cluster;
use super::consent;
use super::draft::Draft;
use crate::model::{Planned, Purpose, Reason, Step, TransferKind};

/// Under a pause, drops every step that no stop, crash, failed disk or request needs, and halts the moves. A reset is
/// brought to its end.
pub fn obey(cluster: &Cluster, draft: &mut Draft) {
    let Some(pause) = &cluster.snapshot.pause else { return };
    let urgent =
        consent::pending(cluster.snapshot).is_some() || cluster.serving().any(|shard| cluster.is_leaving(shard.id));
    let wanted = draft.steps.len();
    draft.steps.retain(|Planned { step, purpose }| match purpose {
        Purpose::Handover | Purpose::Crash | Purpose::Disk | Purpose::Request | Purpose::Wipe => true,
        // A move that was halted on a full target has yet to close its slots.
        Purpose::Join | Purpose::Repair => {
            urgent || matches!(step, Step::Move(transfer) if !transfer.direction.is_forward())
        }
        _ => matches!(step, Step::Halt { .. }),
    });
    let held_back = draft.steps.len() < wanted || !draft.forgotten.is_empty();
    draft.forgotten.clear();
    if consent::pending(cluster.snapshot).is_none() {
        (draft.overruled, draft.abandoned) = Default::default();
    }
    let steps = &draft.steps;
    draft.promoted.retain(|node| steps.iter().any(|planned| planned.step.changes().contains(node)));
    for transfer in cluster
        .snapshot
        .moving
        .iter()
        .filter(|transfer| transfer.kind == TransferKind::Fresh && !cluster.is_leaving(transfer.from))
    {
        let halt = Step::Halt { from: transfer.from, to: transfer.to };
        draft.steps.retain(|planned| planned.step != halt);
        draft.take(halt, Purpose::Pause);
    }
    let (message, remedy) = (format!("paused since {}: {}", pause.since, pause.reason), "Go on with `attache resume`");
    let blocking = held_back || !cluster.snapshot.moving.is_empty();
    draft.note(if blocking { Reason::Paused.blocks(message, remedy) } else { Reason::Paused.warns(message, remedy) });
}
