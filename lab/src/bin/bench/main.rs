//! Runs attache beside its peers on real servers. Every run is added to a file, from which the tables and the chart
//! are made, so cases can be run a few at a time.

mod backup;
mod case;
mod chart;
mod floors;
mod handover;
mod leaders;
mod life;
mod peers;
mod reshard;
mod results;
mod sampling;
mod silence;
mod tables;
mod watch;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::case::Case;
use crate::results::{Figures, Results};

#[derive(Parser)]
struct Args {
    /// The attache binary, built with --release
    attache: PathBuf,
    /// Runs the cases whose names have all parts of one of these, as in `3to4/1m/redis-8`. By default, all
    filters: Vec<String>,
    /// How many runs to add to each case. With 0, only reports
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// Lists the cases instead of running them
    #[arg(long)]
    list: bool,
    /// The folder of results.jsonl, report.md and resharding.svg
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let chosen = |case: &Case| args.filters.is_empty() || args.filters.iter().any(|filter| case.matches(filter));
    let cases: Vec<_> = Case::all().into_iter().filter(chosen).collect();
    ensure!(!cases.is_empty(), "no case matches {:?}; --list shows their names", args.filters);
    if args.list {
        cases.iter().for_each(|case| println!("{case}"));
        return Ok(());
    }
    let attache = std::path::absolute(&args.attache)?;
    std::fs::create_dir_all(&args.out).with_context(|| format!("creating {}", args.out.display()))?;
    let mut results = Results::open(args.out.join("results.jsonl"))?;
    let mut failures = 0;
    // Round by round, so that a slow spell of the machine falls on all contenders alike.
    for case in (0..args.runs).flat_map(|_| &cases) {
        let start = Instant::now();
        match run(*case, &attache).await {
            Ok(figures) => {
                eprintln!("{case} ({:.0?}): {figures:.3?}", start.elapsed());
                results.add(case, figures)?;
            }
            Err(error) => {
                eprintln!("{case} FAILED: {error:#}");
                failures += 1;
            }
        }
    }
    let report = tables::render(&results);
    print!("{report}");
    std::fs::write(args.out.join("report.md"), report)?;
    std::fs::write(args.out.join("resharding.svg"), chart::render(&results))?;
    ensure!(failures == 0, "{failures} runs failed, and are not in the results");
    Ok(())
}

async fn run(case: Case, binary: &Path) -> Result<Figures> {
    match case {
        Case::Move(change, contender) => reshard::run(change, contender, binary).await,
        Case::Form { attache } => life::form(attache, binary).await,
        Case::Outage { crash, attache } => life::outage(crash, attache, binary).await,
        Case::SilentHost { attache } => silence::run(attache, binary).await,
        Case::Leader(loss) => leaders::run(loss, binary).await,
        Case::Handover(handover) => handover.run(binary).await,
        Case::Backup { keys, attache } => backup::run(keys, attache, binary).await,
        Case::Sampling => sampling::run(binary).await,
        Case::Rest => life::rest(binary).await,
        Case::Scale => life::scale(binary).await,
        Case::StandIns(nodes) => life::stand_ins(nodes, binary).await,
    }
}
