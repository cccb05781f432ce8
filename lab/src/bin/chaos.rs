//! Strikes a cluster of real servers with a seeded schedule of faults, and checks that no promised write is lost.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Parser;
use lab::Server;
use lab::chaos::Outcome;

#[derive(Parser)]
struct Args {
    /// The attache binary
    attache: PathBuf,
    /// Decides the faults, their order and their timing
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many faults to deal, at least
    #[arg(long, default_value_t = 200)]
    faults: usize,
    /// How many partitions to deal afterwards, on hosts that are Docker containers
    #[arg(long, default_value_t = 20)]
    partitions: usize,
    /// Start no episode after this long, however few faults there have been
    #[arg(long, value_parser = humantime::parse_duration)]
    time_limit: Option<Duration>,
    #[arg(long, value_enum, default_value_t)]
    server: Server,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Args { attache, seed, faults, partitions, time_limit, server } = Args::parse();
    let (attache, start) = (std::path::absolute(attache)?, Instant::now());
    let enough =
        |outcome: &Outcome| outcome.fault_count() >= faults || time_limit.is_some_and(|limit| start.elapsed() > limit);
    if faults > 0 {
        println!("{}", lab::chaos::run(&attache, server, seed, enough).await?);
    }
    if partitions > 0 {
        println!("{}", lab::chaos::partitions::run(&attache, seed, partitions).await?);
    }
    Ok(())
}
