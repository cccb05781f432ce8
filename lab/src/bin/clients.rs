//! `make clients`: real client libraries through each event on three hosts, as the table of docs/clients.md.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use lab::hosts::Hosts;
use lab::interrupt::Interrupt;
use lab::libraries::{Applications, Event, Library, Seen, Settings};
use lab::{Dataset, Workspace};

const SETTINGS: [Settings; 2] = [Settings::Defaults, Settings::Advised];

#[derive(Parser)]
struct Args {
    /// The attache binary
    attache: PathBuf,
    /// How many clusters to go through the events with
    #[arg(long, default_value_t = 1)]
    runs: usize,
    /// How many keys the cluster starts with
    #[arg(long, default_value_t = 50_000)]
    keys: usize,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let (attache, mut interrupt, mut seen) = (std::path::absolute(&args.attache)?, Interrupt::catch()?, Vec::new());
    for _ in 0..args.runs {
        let workspace = Workspace::new()?;
        tokio::select! {
            run = run(&workspace, &attache, args.keys) => seen.extend(run?),
            () = interrupt.arrives() => {
                workspace.finish();
                return Ok(ExitCode::from(130));
            }
        }
    }
    print_table(&seen);
    Ok(ExitCode::SUCCESS)
}

async fn run(workspace: &Workspace, attache: &Path, keys: usize) -> Result<Vec<Seen>> {
    let mut hosts = Hosts::within(workspace, attache, 3).await?;
    hosts.job.resize(3, 3).await?;
    Dataset::new(keys).load(&mut hosts.job.client()).await?;
    let (applications, mut all) = (Applications::start(&hosts.job, &SETTINGS).await?, Vec::new());
    for event in Event::ALL {
        for seen in applications.live_through(event, &mut hosts).await? {
            let Seen { library, settings, writes, errors, longest_wait, lost, .. } = &seen;
            eprintln!("{event}, {library} ({settings}): {writes} writes, {lost} lost, {longest_wait:.2?}, {errors:?}");
            all.push(seen);
        }
    }
    hosts.finish()?;
    Ok(all)
}

fn print_table(all: &[Seen]) {
    println!("| client | settings | {} |", Event::ALL.map(|event| event.to_string()).join(" | "));
    println!("|---|---|{}", "---|".repeat(Event::ALL.len()));
    for library in Library::ALL {
        for settings in SETTINGS {
            let row = all.iter().filter(|seen| (seen.library, seen.settings) == (library, settings));
            let cells =
                Event::ALL.map(|event| cell(&row.clone().filter(|seen| seen.event == event).collect::<Vec<_>>()));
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
