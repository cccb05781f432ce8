//! `attache status`: what the cluster is doing, why, and a table of its nodes by shard.

use std::io;
use std::time::Duration;

use anyhow::Result;
use clap::builder::FalseyValueParser;
use clap::builder::styling::AnsiColor;
use serde_json::json;

use super::connect::Target;
use super::output::{self, Format, Text, cell};
use super::read::{self, KeyWatch};
use crate::clock;
use crate::consul::Store;
use crate::model::{NodeStatus, Standing, Status};
use crate::report::{self, Layout, Report, Shard, Verdict};

/// Show what the cluster is doing, what it waits for, and its nodes by shard.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache status --cluster cache
  attache status --cluster cache --watch
  attache status --cluster cache --json | jq .conditions

Exits with 1 if the status is stale.")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    format: Format,
    /// Show each change until interrupted; with --json, one line for each
    #[arg(long, env = "ATTACHE_WATCH", value_parser = FalseyValueParser::new())]
    watch: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let store = args.target.store()?;
    if args.watch {
        return watch(&store, &args.format).await;
    }
    let (report, _) = read::latest(&store).await?;
    args.format.print(&report, || text(&report))?;
    read::believe(&report)
}

async fn watch(store: &Store, format: &Format) -> Result<()> {
    const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
    read::existing(store).await?;
    let redraw = !format.json && output::is_screen(&io::stdout());
    let (mut feed, mut shown) = (KeyWatch::new(store), None);
    loop {
        let report = match feed.next().await {
            Ok(contents) => read::report(store, &contents).map_err(|error| error.to_string()),
            Err(error) => Err(error.condition().to_string()),
        };
        let version = Some(report.clone().map(|report| (report.status.updated_at, report.stale)));
        if version == std::mem::replace(&mut shown, version.clone()) && !redraw {
            continue;
        }
        let frame = match (report, format.json) {
            (Ok(report), true) => serde_json::to_string(&report)?,
            (Err(error), true) => json!({ "stale": true, "error": error }).to_string(),
            (Ok(report), false) => text(&report).finish(),
            (Err(error), false) => output::plain(error) + "\n",
        };
        if !output::offer(&if redraw { format!("{CLEAR_SCREEN}{frame}") } else { frame + "\n" })? {
            return Ok(());
        }
    }
}

fn text(report: &Report) -> Text {
    let (status, verdict) = (&*report.status, report.verdict());
    let colour = match verdict {
        Verdict::Converged => AnsiColor::Green,
        Verdict::Resharding => AnsiColor::Cyan,
        Verdict::Paused | Verdict::NotConverged => AnsiColor::Yellow,
        Verdict::Outage | Verdict::Stale => AnsiColor::Red,
    };
    let mut text = Text::default();
    let exposure = report::exposure(status).map(|risk| format!("; {risk}")).unwrap_or_default();
    text.headed(colour, format!("{}: {verdict}", status.cluster), format!(" ({}){exposure}", report::counts(status)));
    if let Some(stale) = report.stale {
        text.line(format!("Stale:   {stale}"));
    }
    if report.stale.is_some() || (verdict != Verdict::Converged && !report.repeats_a_condition()) {
        text.line(format!("{} {}", if report.stale.is_some() { "Then:   " } else { "Now:    " }, status.summary));
    }
    if let Some(pause) = &status.paused {
        text.line(format!("Paused:  since {}: {}", pause.since, pause.reason));
    }
    if let Some(progress) = &status.progress {
        text.line(format!("Moved:   {}", report::progress(progress)));
    }
    if let Some(halted) = &status.halted {
        text.line(format!("Moved:   {}", report::halted(halted)));
    }
    let age = report::duration(Duration::from_secs(report.age.as_secs()));
    text.line(format!("Leader:  {} on {}, heard from {age} ago", status.leader.address, status.leader.host));
    if let Some(last) = &status.last_backup {
        text.line(format!("Backup:  {}", report::backup(last, clock::now())));
    }
    if let Some((_, fall)) = report::fall_since_backup(status) {
        text.line(format!("Keys:    {fall}; see `attache doctor`"));
    }
    text.gap();
    text.conditions(&status.conditions);
    text.gap();
    nodes(&mut text, status);
    text.gap();
    load(&mut text, status);
    text
}

fn load(text: &mut Text, status: &Status) {
    let row = |shard: &Shard| {
        let [operations, cpu, clients, evictions, input, output] = report::load(&shard.load()?);
        Some([format!("shard {}", shard.label), operations, cpu, clients, evictions, input, output])
    };
    let headings = ["LOAD", ">OPS/S", ">CPU", ">CLIENTS", ">EVICTED/S", ">IN/S", ">OUT/S"];
    text.table(headings, Layout::of(status).shards.iter().filter_map(row));
}

fn nodes(text: &mut Text, status: &Status) {
    let row = |shard: &str, node: &NodeStatus| {
        [
            shard.to_owned(),
            node.role.to_string(),
            cell(node.index),
            cell(node.allocation.as_ref()),
            cell(node.address.as_ref()),
            cell(node.id.map(|id| id.short())),
            cell(node.host.as_ref()),
            cell(node.zone.as_ref()),
            cell((!node.slots.is_empty()).then(|| report::count(node.slots.len() as u64))),
            cell((node.role != Standing::Missing).then(|| report::count(node.keys))),
            report::memory(node),
            report::lag(node),
            report::notes(node, status),
        ]
    };
    let layout = Layout::of(status);
    let inside = layout.shards.iter().flat_map(|shard| shard.nodes.iter().map(|node| row(&shard.label, node)));
    text.table(
        [
            "SHARD", "ROLE", ">INDEX", "ALLOC", "ADDRESS", "ID", "HOST", "ZONE", ">SLOTS", ">KEYS", ">MEMORY", ">LAG",
            "NOTES",
        ],
        inside.chain(layout.outside.iter().map(|node| row("-", node))),
    );
    if status.nodes_omitted > 0 {
        text.line(format!("{} more nodes did not fit the status.", status.nodes_omitted));
    }
}
