//! Keeps out of the way of somebody else's move.

use super::cluster::Cluster;
use super::draft::Draft;
use crate::model::{Planned, Proof, Purpose, Reason, Step, TransferKind};

/// While slots are moved by hand, halts attache's own moves, and drops every step that marks or moves a slot or fails
/// over as planned. A stop and a failed disk go first.
pub fn give_way(cluster: &Cluster, draft: &mut Draft) {
    if !cluster.snapshot.is_moved_by_hand {
        return;
    }
    draft.steps.retain(|Planned { step, purpose }| match step {
        Step::Move(_)
        | Step::Mark { .. }
        | Step::Clear { .. }
        | Step::Discard { .. }
        | Step::Promote { proof: Proof::WritesHeld, .. } => {
            matches!(purpose, Purpose::Handover | Purpose::Disk | Purpose::Recover)
                || (*purpose == Purpose::Request && matches!(step, Step::Clear { .. }))
        }
        // A slot that is just changing hands can show as closed on one end alone.
        Step::Assign { .. } => {
            *purpose != Purpose::Repair || cluster.nodes.values().all(|node| node.importing.is_empty())
        }
        Step::Reset { .. } | Step::Replicate { .. } => !matches!(purpose, Purpose::Retire | Purpose::Spread),
        _ => true,
    });
    let fresh = cluster.snapshot.moving.iter().filter(|transfer| transfer.kind == TransferKind::Fresh);
    for transfer in fresh.filter(|transfer| !cluster.is_leaving(transfer.from)) {
        let halt = Step::Halt { from: transfer.from, to: transfer.to };
        draft.steps.retain(|planned| planned.step != halt);
        draft.take(halt, Purpose::Replan);
    }
    draft.note(Reason::SlotsOpen.blocks(
        "slots are being moved by hand, so moves, repairs and planned failovers wait",
        "Wait for that move to end. The shards are then evened again, unless you run `attache pause` first",
    ));
}
