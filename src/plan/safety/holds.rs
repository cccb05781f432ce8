//! What keeps the whole cluster still, and what goes on all the same: the operator's pause, a backup, somebody else's
//! move, and two servers with one ID.

use super::guard;
use super::waiting::Waiting;
use crate::model::{Planned, Proof, Purpose, Step, TransferKind};
use crate::plan::facts::{Cluster, consent};
use crate::plan::proposal::{Proposal, RecordChange};

/// The hold that forbids a proposal, if one does. None forbids a halt.
pub fn against(cluster: &Cluster, proposal: &Proposal) -> Option<Waiting> {
    let snapshot = cluster.snapshot;
    let steps = || proposal.steps.iter().filter(|planned| !matches!(planned.step, Step::Halt { .. }));
    let mut named = steps().flat_map(|planned| planned.step.names());
    // A node is forgotten by all or by none.
    let forgets = proposal.record_changes.iter().any(|change| matches!(change, RecordChange::Forget(_)));
    let gives_up = |change: &RecordChange| matches!(change, RecordChange::GiveUpAhead(_) | RecordChange::Abandon(_));
    let is_unasked = proposal.record_changes.iter().any(gives_up) && consent::pending(snapshot).is_none();
    if let Some(twin) = named.find_map(|node| guard::is_unique(cluster, node).err()) {
        Some(twin)
    } else if let Some(twin) = snapshot.twins.keys().next().filter(|_| forgets) {
        Some(Waiting::Duplicate(*twin))
    } else if snapshot.is_moved_by_hand && !steps().all(|planned| goes_beside_a_move_by_hand(cluster, planned)) {
        Some(Waiting::MovedByHand)
    } else if snapshot.backups.hold.is_some() && !steps().all(goes_beside_a_backup) {
        Some(Waiting::HeldForBackup)
    } else {
        let is_held = || forgets || is_unasked || !steps().all(|planned| goes_in_a_pause(cluster, planned));
        (snapshot.pause.is_some() && is_held()).then_some(Waiting::Paused)
    }
}

/// No slot is marked or moved, and no failover is taken that can wait.
fn goes_beside_a_move_by_hand(cluster: &Cluster, Planned { step, purpose }: &Planned) -> bool {
    match step {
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
        Step::Reset { .. } | Step::Replicate { .. } | Step::Wake { .. } => {
            !matches!(purpose, Purpose::Retire | Purpose::Spread)
        }
        _ => true,
    }
}

/// A stop, a crash, a failed disk and a repair go before a backup.
fn goes_beside_a_backup(Planned { step, purpose }: &Planned) -> bool {
    !matches!(step, Step::Move(_) | Step::Promote { proof: Proof::WritesHeld, .. })
        || matches!(purpose, Purpose::Handover | Purpose::Disk | Purpose::Repair)
}

/// Only what a stop, a crash, a failed disk or a request needs goes on. A reset is brought to its end.
fn goes_in_a_pause(cluster: &Cluster, Planned { step, purpose }: &Planned) -> bool {
    match purpose {
        Purpose::Handover | Purpose::Crash | Purpose::Disk | Purpose::Request | Purpose::Wipe => true,
        // A move that was halted on a full target has yet to close its slots.
        Purpose::Join | Purpose::Repair => {
            consent::pending(cluster.snapshot).is_some()
                || cluster.serving().any(|shard| cluster.is_leaving(shard.id))
                || matches!(step, Step::Move(transfer) if !transfer.direction.is_forward())
        }
        Purpose::Forget => matches!(step, Step::Forget { node, .. } if guard::could_undo_a_choice(cluster, *node)),
        _ => false,
    }
}

/// Halts the moves that a hold does not allow to go on.
pub fn halts(cluster: &Cluster) -> Vec<Proposal> {
    let (snapshot, mut proposals) = (cluster.snapshot, Vec::new());
    let may_wait =
        snapshot.moving.iter().filter(|one| one.kind == TransferKind::Fresh && !cluster.is_leaving(one.from));
    let halts: Vec<_> = may_wait.map(|transfer| Step::Halt { from: transfer.from, to: transfer.to }).collect();
    for (applies, purpose, waiting) in [
        (snapshot.pause.is_some() && !snapshot.moving.is_empty(), Purpose::Pause, Waiting::Paused),
        (snapshot.backups.hold.is_some() && !halts.is_empty(), Purpose::Hold, Waiting::HeldForBackup),
        (snapshot.is_moved_by_hand, Purpose::Replan, Waiting::MovedByHand),
    ] {
        if applies {
            proposals.extend(halts.iter().map(|halt| Proposal::step(halt.clone(), purpose)));
            proposals.push(Proposal::wait(waiting));
        }
    }
    for transfer in &snapshot.moving {
        if [transfer.from, transfer.to].into_iter().any(|end| guard::is_unique(cluster, end).is_err()) {
            proposals.push(Proposal::step(Step::Halt { from: transfer.from, to: transfer.to }, Purpose::Replan));
        }
    }
    proposals
}
