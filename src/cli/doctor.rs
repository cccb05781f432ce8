//! `attache doctor`: the leader's conditions, and the risks that a converged cluster can still run.

use anyhow::{Result, ensure};
use serde_json::json;

use super::connect::Target;
use super::output::{Format, Text};
use super::read;
use crate::clock;
use crate::diagnose::GRANT_RIGHTS;
use crate::model::{Right, Status};
use crate::report;
use crate::report::findings::{self, Finding};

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

fn known(text: &str) -> Result<String, String> {
    let nearest = findings::names().min_by_key(|name| strsim::damerau_levenshtein(name, text)).unwrap_or_default();
    if nearest == text { Ok(nearest) } else { Err(format!("no finding has this name; did you mean {nearest:?}?")) }
}

pub async fn run(args: Args) -> Result<()> {
    let store = args.target.store()?;
    let (report, _) = read::measured(&store).await?;
    let mut findings = findings::all(&report.status, clock::now());
    findings.retain(|finding| !args.ignore.contains(&finding.name));
    let mut cautions = findings::cautions(&report.status, clock::now());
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
