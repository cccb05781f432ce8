//! `make clients`: real client libraries through each event on three hosts, as the table of docs/clients.md.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use lab::hosts::Hosts;
use lab::interrupt::Interrupt;
use lab::libraries::{Applications, Event, Library, Seen, Settings};
use lab::{Dataset, Server, Workspace};

const SETTINGS: [Settings; 2] = [Settings::Defaults, Settings::Advised];

#[derive(Parser)]
struct Args {
    /// The attache binary
    attache: PathBuf,
    /// How many times to go through the events
    #[arg(long, default_value_t = 1)]
    runs: usize,
    /// Redis 7.2 moves slots by MIGRATE, and Redis 8 atomically
    #[arg(long, value_enum, default_value_t)]
    server: Server,
    /// Only these, of which each must leave the counts that the next begins with
    #[arg(long, value_enum, value_delimiter = ',', default_values = ["grow", "shrink", "rolling-update", "crash", "drain"])]
    events: Vec<Event>,
    /// How many keys the cluster starts with
    #[arg(long, default_value_t = 50_000)]
    keys: usize,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let (attache, mut interrupt, workspace) =
        (std::path::absolute(&args.attache)?, Interrupt::catch()?, Workspace::new()?);
    tokio::select! {
        seen = run(&workspace, &attache, &args) => print_table(&seen?, &args.events),
        () = interrupt.arrives() => {
            workspace.finish();
            return Ok(ExitCode::from(130));
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn run(workspace: &Workspace, attache: &Path, args: &Args) -> Result<Vec<Seen>> {
    let mut hosts = Hosts::within(workspace, attache, 3, args.server).await?;
    hosts.job.up(&["--primaries=3", "--replicas=3"]).await?;
    hosts.job.log_in().await?;
    hosts.job.converged_to(3, 3).await?;
    Dataset::new(args.keys).load(&mut hosts.job.client()).await?;
    let (applications, mut all) = (Applications::start(&hosts.job, &SETTINGS).await?, Vec::new());
    for event in (0..args.runs).flat_map(|_| args.events.clone()) {
        for seen in applications.live_through(event, &hosts).await? {
            let Seen { library, settings, writes, errors, longest_wait, lost, .. } = &seen;
            eprintln!("{event}, {library} ({settings}): {writes} writes, {lost} lost, {longest_wait:.2?}, {errors:?}");
            all.push(seen);
        }
    }
    hosts.finish()?;
    Ok(all)
}

fn print_table(all: &[Seen], events: &[Event]) {
    println!("| client | settings | {} |", events.iter().map(Event::to_string).collect::<Vec<_>>().join(" | "));
    println!("|---|---|{}", "---|".repeat(events.len()));
    for library in Library::ALL {
        for settings in SETTINGS {
            let row = all.iter().filter(|seen| (seen.library, seen.settings) == (library, settings));
            let of = |event: &Event| cell(&row.clone().filter(|seen| seen.event == *event).collect::<Vec<_>>());
            let cells: Vec<_> = events.iter().map(of).collect();
            println!("| {library} | {settings} | {} |", cells.join(" | "));
        }
    }
}

/// The longest wait of all runs, and the sums of their errors and lost writes.
fn cell(runs: &[&Seen]) -> String {
    let wait = runs.iter().map(|seen| seen.longest_wait).max().unwrap_or_default();
    let errors: usize = runs.iter().flat_map(|seen| seen.errors.values()).sum();
    let lost: usize = runs.iter().map(|seen| seen.lost).sum();
    let counts = [(errors, if errors == 1 { "error" } else { "errors" }), (lost, "lost")];
    let counts = counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!(", {count} {what}"));
    format!("{:.2} s{}", wait.as_secs_f64(), counts.collect::<String>())
}
