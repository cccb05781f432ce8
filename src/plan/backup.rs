//! Keeps the cluster still for a backup or a restore, and says what those have left to do.

use std::time::Duration;

use super::cluster::Cluster;
use super::draft::Draft;
use crate::model::{Fuller, Hold, Planned, Proof, Purpose, Reason, Snapshot, Step, TransferKind, Work, quoted};

/// Under a hold, halts the moves, and drops new ones and planned failovers. A stop, a crash and a repair go first.
pub fn obey(cluster: &Cluster, draft: &mut Draft) {
    let Some(Hold { work, host }) = &cluster.snapshot.backups.hold else { return };
    let wanted = draft.steps.len();
    draft.steps.retain(|Planned { step, purpose }| match step {
        Step::Move(_) | Step::Promote { proof: Proof::WritesHeld, .. } => {
            matches!(purpose, Purpose::Handover | Purpose::Disk | Purpose::Repair)
        }
        _ => true,
    });
    let mut is_waiting = draft.steps.len() < wanted;
    let fresh = cluster.snapshot.moving.iter().filter(|transfer| transfer.kind == TransferKind::Fresh);
    for transfer in fresh.filter(|transfer| !cluster.is_leaving(transfer.from)) {
        let halt = Step::Halt { from: transfer.from, to: transfer.to };
        draft.steps.retain(|planned| planned.step != halt);
        draft.take(halt, Purpose::Hold);
        is_waiting = true;
    }
    if is_waiting {
        draft.note(Reason::HeldForBackup.blocks(
            format!("moves and planned failovers wait for a {work} that runs on {host:.60?}"),
            "Wait. If that command has died, its hold ends within 20 s",
        ));
    }
}

pub fn report(snapshot: &Snapshot, draft: &mut Draft) {
    let Some(restore) = &snapshot.backups.restore else { return };
    let source = restore.id.as_ref().unwrap_or(&restore.location);
    draft.note(match snapshot.backups.hold.as_ref().filter(|hold| hold.work == Work::Restore) {
        Some(Hold { host, .. }) => Reason::RestoreUnfinished.blocks(
            format!("{source:.200} is being restored from {host:.60?}, so keys are still missing"),
            "Wait for that command",
        ),
        None => Reason::RestoreUnfinished.blocks(
            format!("the restore of {source:.200} has stopped part of the way, so keys are missing"),
            format!(
                "Go on with `{}`. To do without the rest, delete the cluster's Consul key attache/restore",
                restore.command()
            ),
        ),
    });
}

/// The sentence that offers the latest backup for lost slots.
pub fn offer(snapshot: &Snapshot) -> String {
    let Some((backup, age)) = &snapshot.backups.last else {
        return "No backup of this cluster is on record".to_owned();
    };
    // Coarse, so that the text seldom changes.
    let unit = [24 * 3600, 3600].into_iter().find(|unit| age.as_secs() >= 2 * unit).unwrap_or(60);
    let age = humantime::format_duration(Duration::from_secs(age.as_secs().div_ceil(unit).max(1) * unit));
    let command =
        |id| format!("attache recover --accept-data-loss --from {} --id {}", quoted(&backup.location), quoted(id));
    let latest = format!("The latest backup, {}, is up to {age} old", backup.id);
    match &backup.fuller {
        None => format!("{latest}; `{}` puts their keys back from it", command(&backup.id)),
        Some(Fuller { id, .. }) => format!(
            "{latest}, but has far fewer keys than {id} before it; `{}` puts their keys back from that one",
            command(id)
        ),
    }
}
