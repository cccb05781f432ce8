//! `attache doctor`: the leader's conditions, and the risks that a converged cluster can still run.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;

use super::connect::Target;
use super::output::{Format, Text};
use super::{read, skew};
use crate::clock;
use crate::diagnose::GRANT_RIGHTS;
use crate::model::{Disk, NodeStatus, Reason, Right, Risk, RiskName, Severity, Standing, Status, Timestamp, quoted};
use crate::report::{self, Layout, name};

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

/// Look for trouble, present and to come, and give a remedy for each finding.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache doctor --cluster cache
  attache doctor --cluster cache --ignore few-primaries,shared-location --json

Exits with 0 if it finds nothing, and with 1 if it finds anything or the status is stale.
no-password and no-volume are shown, and do not change the exit status.")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    format: Format,
    /// Findings to leave out, by name, with commas between them
    #[arg(long, env = "ATTACHE_IGNORE", value_name = "NAMES", value_delimiter = ',', value_parser = known)]
    ignore: Vec<String>,
}

#[derive(Serialize)]
struct Finding {
    severity: Severity,
    name: String,
    message: String,
    remedy: String,
}

/// The name of every finding.
pub fn names() -> impl Iterator<Item = String> {
    let leaders = RiskName::ALL.iter().map(RiskName::to_string).chain(Reason::all().map(|one| one.to_string()));
    CHECKS.iter().chain(&CAUTIONS).map(|(name, _)| (*name).to_owned()).chain(leaders)
}

fn known(text: &str) -> Result<String, String> {
    let nearest = names().min_by_key(|name| strsim::damerau_levenshtein(name, text)).unwrap_or_default();
    if nearest == text { Ok(nearest) } else { Err(format!("no finding has this name; did you mean {nearest:?}?")) }
}

pub async fn run(args: Args) -> Result<()> {
    let store = args.target.store()?;
    let (report, _) = read::measured(&store).await?;
    let mut findings = examine(&report.status, clock::now());
    findings.retain(|finding| !args.ignore.contains(&finding.name));
    let mut cautions: Vec<_> = warnings(&CAUTIONS, &report.status, clock::now()).collect();
    cautions.retain(|caution| !args.ignore.contains(&caution.name));
    let notes = Vec::from_iter([last_backup(&report.status)].into_iter().chain(unchecked(&report.status)));
    let json = json!({ "stale": report.stale.is_some(), "findings": findings, "cautions": cautions, "notes": notes });
    args.format.print(&json, || {
        let mut text = Text::default();
        for Finding { severity, name, message, remedy } in findings.iter().chain(&cautions) {
            text.problem(*severity, name, message, remedy);
        }
        if findings.is_empty() && report.stale.is_none() {
            let rest = if cautions.is_empty() { "" } else { " but the above, which does not change the exit status" };
            text.line(format!("Nothing found in {} ({}){rest}.", store.cluster, report::counts(&report.status)));
        }
        notes.iter().for_each(|note| text.line(format!("Note: {note}")));
        text
    })?;
    read::believe(&report)?;
    read::whole(&report.status)?;
    ensure!(findings.is_empty(), "findings in {}: {}", store.cluster, findings.len());
    Ok(())
}

fn examine(status: &Status, now: Timestamp) -> Vec<Finding> {
    let raised = status.conditions.iter().cloned().map(|condition| Finding {
        severity: condition.severity,
        name: condition.reason.to_string(),
        message: condition.sentence(),
        remedy: condition.remedy,
    });
    let foreseen = status.risks.iter().cloned().map(|Risk { name, message, remedy }| Finding {
        severity: Severity::Warning,
        name: name.to_string(),
        message: message + ".",
        remedy,
    });
    let complete = |finding: Finding| Finding { remedy: status.cluster.complete(&finding.remedy), ..finding };
    raised.chain(foreseen).chain(warnings(&CHECKS, status, now)).map(complete).collect()
}

fn warnings(checks: &[(&str, Check)], status: &Status, now: Timestamp) -> impl Iterator<Item = Finding> {
    checks.iter().filter_map(move |(name, check)| {
        let (message, remedy) = check(status, now)?;
        Some(Finding { severity: Severity::Warning, name: (*name).to_owned(), message: message + ".", remedy })
    })
}

fn last_backup(status: &Status) -> String {
    match &status.last_backup {
        Some(last) => format!("the latest backup is {}.", report::backup(last, clock::now())),
        None => status.cluster.complete("no backup is on record. `attache backup --to ./backups` takes one."),
    }
}

/// No findings, since these rights may be withheld on purpose.
fn unchecked(status: &Status) -> impl Iterator<Item = String> {
    let note = |right: &Right| format!("the agent's user lacks +{right}, so it does without {}.", right.purpose());
    let is_fixed = status.missing_rights.iter().any(|right| matches!(right, Right::ConfigSet | Right::AclSetuser));
    let remedy = is_fixed.then(|| {
        status.cluster.complete(&format!("settings, users and certificates change only by a restart. {GRANT_RIGHTS}."))
    });
    status.missing_rights.iter().map(note).chain(remedy)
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
    let full = status.nodes.iter().filter(|node| report::fullness(node) >= Some(MEMORY_NEARLY_FULL));
    let full = list(full.map(|node| format!("{} uses {}", name(node), report::memory(node))))?;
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
        format!("the latest backup is {} old", report::age(last.taken_at, now)),
        format!("Read the log of the job that takes them, or run `attache backup --to {}`", quoted(&last.location)),
    ))
}

fn keys_fallen(status: &Status, _: Timestamp) -> Option<(String, String)> {
    let ((id, fall), from) = (report::fall_since_backup(status)?, quoted(&status.last_backup.as_ref()?.location));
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
    Some(crate::diagnose::list(items.collect(), |item| item)).filter(|text| !text.is_empty())
}
