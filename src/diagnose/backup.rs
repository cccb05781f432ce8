//! What a backup or a restore holds up, has left to do, or can bring back.

use std::time::Duration;

use crate::model::{Condition, Fuller, Hold, Reason, Restore, Snapshot, Work, quoted};

pub fn held(snapshot: &Snapshot) -> Condition {
    let by =
        snapshot.backups.hold.as_ref().map(|Hold { work, host }| format!(" for a {work} that runs on {host:.60?}"));
    Reason::HeldForBackup.blocks(
        format!("moves and planned failovers wait{}", by.unwrap_or_default()),
        "Wait. If that command has died, its hold ends within 20 s",
    )
}

pub fn unfinished(snapshot: &Snapshot, restore: &Restore) -> Condition {
    let source = restore.id.as_ref().unwrap_or(&restore.location);
    match snapshot.backups.hold.as_ref().filter(|hold| hold.work == Work::Restore) {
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
    }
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
