//! `attache history`: what was done, by whom, why, and how long it took.

use std::time::Duration;

use anyhow::Result;

use super::connect::Target;
use super::output::{Format, Text};
use super::read;
use crate::consul::Key;
use crate::model::{Event, History};
use crate::report;

/// List the latest steps of all leaders, the oldest first.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache history --cluster cache --last 10
  attache history --cluster cache --json | jq '.events[] | select(.outcome == \"failed\")'")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    format: Format,
    /// Show only the latest N steps
    #[arg(long, env = "ATTACHE_LAST", value_name = "N")]
    last: Option<usize>,
}

pub async fn run(args: Args) -> Result<()> {
    let store = args.target.store()?;
    read::existing(&store).await?;
    let mut history = store.read::<History>(Key::History, 0).await?.value?.unwrap_or_default();
    history.events.drain(..history.events.len().saturating_sub(args.last.unwrap_or(usize::MAX)));
    args.format.print(&history, || {
        let mut text = Text::default();
        if history.events.is_empty() {
            text.line("No steps to show.");
        }
        text.table(["STARTED", ">TOOK", "BY", "OUTCOME", "SHARDS", "STEP"], history.events.iter().map(row));
        text
    })
}

fn row(event: &Event) -> [String; 6] {
    let error = event.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    [
        event.started_at.to_string(),
        report::duration(Duration::from_millis(event.duration_ms)),
        event.by.to_string(),
        event.outcome.to_string(),
        event.shards.iter().map(ToString::to_string).collect::<Vec<_>>().join(","),
        format!("{}, because {}{error}", event.what, event.why),
    ]
}
