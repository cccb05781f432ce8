//! What `doctor` and the page find in a status: its conditions, and the risks that a converged cluster can still run.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Serialize;

use super::shards::Layout;
use super::skew;
use super::words::{self, name};
use crate::model::{Disk, NodeStatus, Reason, Risk, RiskName, Severity, Standing, Status, Timestamp, quoted};

const MEMORY_NEARLY_FULL: f64 = 0.85;
const CERTIFICATE_NOTICE: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// A day, and time for a daily backup to be late.
const BACKUP_OVERDUE: Duration = Duration::from_secs(26 * 60 * 60);

/// A message and a remedy, if the risk is there.
type Check = fn(&Status, Timestamp) -> Option<(String, String)>;

const CHECKS: [(&str, Check); 10] = [
    ("few-primaries", few_primaries),
    ("unreplicated", unreplicated),
    ("memory", memory),
    ("large-shard", skew::large_shard),
    ("hot-shard", skew::hot_shard),
    ("mixed-versions", mixed_versions),
    ("certificate", certificate),
    ("backup-old", backup_old),
    ("keys-fallen", keys_fallen),
    ("surplus-nodes", surplus_nodes),
];

/// What a cluster may be meant to do without. These are named like findings, and do not change the exit status.
const CAUTIONS: [(&str, Check); 2] = [("no-password", no_password), ("no-volume", no_volume)];

#[derive(Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub name: String,
    pub message: String,
    pub remedy: String,
}

/// The name of every finding.
pub fn names() -> impl Iterator<Item = String> {
    let leaders = RiskName::ALL.iter().map(RiskName::to_string).chain(Reason::all().map(|one| one.to_string()));
    CHECKS.iter().chain(&CAUTIONS).map(|(name, _)| (*name).to_owned()).chain(leaders)
}

/// The conditions, and then the risks.
pub fn all(status: &Status, now: Timestamp) -> Vec<Finding> {
    let raised = status.conditions.iter().cloned().map(|condition| Finding {
        severity: condition.severity,
        name: condition.reason.to_string(),
        message: condition.sentence(),
        remedy: condition.remedy,
    });
    let complete = |finding: Finding| Finding { remedy: status.cluster.complete(&finding.remedy), ..finding };
    raised.map(complete).chain(risks(status, now)).collect()
}

pub fn cautions(status: &Status, now: Timestamp) -> Vec<Finding> {
    warnings(&CAUTIONS, status, now).collect()
}

/// What no condition says.
pub fn risks(status: &Status, now: Timestamp) -> Vec<Finding> {
    let foreseen = status.risks.iter().cloned().map(|Risk { name, message, remedy }| Finding {
        severity: Severity::Warning,
        name: name.to_string(),
        message: message + ".",
        remedy,
    });
    let complete = |finding: Finding| Finding { remedy: status.cluster.complete(&finding.remedy), ..finding };
    foreseen.chain(warnings(&CHECKS, status, now)).map(complete).collect()
}

fn warnings(checks: &[(&str, Check)], status: &Status, now: Timestamp) -> impl Iterator<Item = Finding> {
    checks.iter().filter_map(move |(name, check)| {
        let (message, remedy) = check(status, now)?;
        Some(Finding { severity: Severity::Warning, name: (*name).to_owned(), message: message + ".", remedy })
    })
}

fn no_password(status: &Status, _: Timestamp) -> Option<(String, String)> {
    let nodes = match status.open_nodes {
        0 => return None,
        1 => "1 node takes".to_owned(),
        count => format!("{count} nodes take"),
    };
    Some((
        format!("{nodes} commands without a login, so whoever can connect can read or delete every key"),
        format!(
            "Run `attache up --cluster {} --var insecure=false`. Clients must log in from then on, and --dry-run lists those that do not",
            status.cluster
        ),
    ))
}

fn no_volume(status: &Status, _: Timestamp) -> Option<(String, String)> {
    let job = status.job.as_ref().filter(|job| matches!(job.disk, Some(Disk::Ephemeral | Disk::Sticky)))?;
    Some((
        format!("the job has no volume, so {} would lose every key", job.name.command("job stop", &[&job.name.id])),
        format!("Run `attache up --cluster {} --var ephemeral=false`", status.cluster),
    ))
}

fn few_primaries(status: &Status, _: Timestamp) -> Option<(String, String)> {
    let spec = status.spec.filter(|spec| spec.primaries < 3)?;
    Some((
        format!("with {spec}, Redis has no majority to replace a primary whose host fails together with its agent"),
        format!(
            "Run at least 3 primaries, as with `attache scale --primaries 3 --replicas {}`",
            3 * (spec.copies() - 1)
        ),
    ))
}

fn unreplicated(status: &Status, _: Timestamp) -> Option<(String, String)> {
    let spec = status.spec.filter(|spec| spec.replicas < spec.primaries)?;
    let layout = Layout::of(status);
    let is_fleeting = status.job.as_ref().is_some_and(|job| job.disk == Some(Disk::Ephemeral));
    let update = if is_fleeting { ". Until then an update can lose them, since the job has no volume" } else { "" };
    let alone = layout.shards.iter().filter(|shard| shard.nodes.len() == 1).map(|shard| name(shard.nodes[0]));
    Some((
        format!("the spec leaves these primaries with the only copy of their keys: {}", list(alone)?),
        format!(
            "Raise replica-count to {0} with `attache scale --primaries {0} --replicas {0}`, and the job's count with it{update}",
            spec.primaries
        ),
    ))
}

fn memory(status: &Status, _: Timestamp) -> Option<(String, String)> {
    let spec = status.spec?;
    let full = status.nodes.iter().filter(|node| words::fullness(node) >= Some(MEMORY_NEARLY_FULL));
    let full = list(full.map(|node| format!("{} uses {}", name(node), words::memory(node))))?;
    Some((
        format!("memory is near maxmemory: {full}"),
        format!(
            "Raise maxmemory, or add primaries; `attache plan --primaries {} --replicas {}` shows how much would move",
            spec.primaries + 1,
            spec.replicas + spec.copies() - 1
        ),
    ))
}

fn mixed_versions(status: &Status, _: Timestamp) -> Option<(String, String)> {
    let versions: BTreeSet<_> = status.nodes.iter().filter_map(|node| node.version).collect();
    let running = |version| status.nodes.iter().filter(|node| node.version == Some(version)).count();
    let listed = list(versions.iter().map(|version| format!("{} on {version}", running(*version))))?;
    (versions.len() > 1).then(|| {
        let remedy = "Finish the upgrade: data cannot move from a newer release to an older one";
        (format!("the nodes run different servers: {listed}"), remedy.to_owned())
    })
}

fn certificate(status: &Status, now: Timestamp) -> Option<(String, String)> {
    let expiring = |node: &NodeStatus| {
        let expiry = node.certificate_expiry.filter(|expiry| expiry.since(now) < CERTIFICATE_NOTICE)?;
        Some(format!("{} {} at {expiry}", name(node), if expiry <= now { "expired" } else { "expires" }))
    };
    Some((
        format!("the certificate that a node presents, or one of its agent's, is running out: {}", list(status.nodes.iter().filter_map(expiring))?),
        "Replace the certificate and key in the secret, or run `attache up` if that has made them. No restart is needed, unless node-behind says so".to_owned(),
    ))
}

fn backup_old(status: &Status, now: Timestamp) -> Option<(String, String)> {
    let last = status.last_backup.as_ref().filter(|last| now.since(last.taken_at) > BACKUP_OVERDUE)?;
    Some((
        format!("the latest backup is {} old", words::age(last.taken_at, now)),
        format!("Read the log of the job that takes them, or run `attache backup --to {}`", quoted(&last.location)),
    ))
}

fn keys_fallen(status: &Status, _: Timestamp) -> Option<(String, String)> {
    let ((id, fall), from) = (words::fall_since_backup(status)?, quoted(&status.last_backup.as_ref()?.location));
    let remedy = format!(
        "`attache restore --from {from} --id {} --missing` puts them back. If they are meant to be gone, rename or \
         delete that backup's folder, and take a new backup",
        quoted(id)
    );
    Some((fall, remedy))
}

fn surplus_nodes(status: &Status, _: Timestamp) -> Option<(String, String)> {
    let total = status.spec?.total();
    let spares = list(status.nodes.iter().filter(|node| node.role == Standing::Spare).map(name))?;
    let command = status.job.as_ref().map(|job| format!(" with {}", job.name.scale_command(total))).unwrap_or_default();
    Some((
        format!("the spec needs {total} nodes, and these stand idle as spares: {spares}"),
        format!(
            "Lower the job's count to {total}{command} after `attache wait --for drained`, or raise the spec's counts"
        ),
    ))
}

/// The first few items; `None` if there are none.
fn list(items: impl Iterator<Item = String>) -> Option<String> {
    Some(crate::model::list(items.collect(), |item| item)).filter(|text| !text.is_empty())
}
