//! The command line: one file for each command, and what they share.

mod agent;
mod connect;
mod doctor;
mod failover;
mod history;
mod output;
mod pause;
mod plan;
mod read;
mod recover;
mod request;
mod scale;
mod status;
mod wait;

use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

pub use self::agent::{place, time};

/// Forms, grows, shrinks and heals Redis Cluster from two numbers in Consul.
#[derive(Parser)]
#[command(name = "attache", version, max_term_width = 120)]
#[command(after_help = "Examples:
  export ATTACHE_CLUSTER=cache
  attache status
  attache plan --primaries 4 --replicas 4
  attache scale --primaries 4 --replicas 4 && attache wait

Exit status: 0 done, 1 failed or timed out, 2 bad usage.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Agent(Box<agent::Args>),
    Status(status::Args),
    Doctor(doctor::Args),
    History(history::Args),
    Plan(plan::Args),
    Scale(scale::Args),
    Wait(wait::Args),
    Pause(pause::PauseArgs),
    Resume(pause::ResumeArgs),
    Failover(failover::Args),
    Recover(recover::Args),
    /// Print a completion script for a shell.
    #[command(after_help = "Examples:\n  source <(attache completions bash)")]
    Completions {
        /// The shell that is to load the script
        shell: clap_complete::Shell,
    },
}

/// A mistake in the flags or variables that shows only once they are put together.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// Runs `attache` with this process's arguments.
pub fn main() -> ExitCode {
    let matches = without_empty_variables(Cli::command()).get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    run_to_exit(run(cli.command))
}

/// Runs a command on one thread. Its error becomes the last line on standard error, and the exit status.
pub fn run_to_exit(command: impl Future<Output = anyhow::Result<()>>) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.context("cannot start the runtime").and_then(|runtime| {
        let result = runtime.block_on(command);
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    let Err(error) = result else { return ExitCode::SUCCESS };
    match error.downcast_ref::<crate::consul::Error>() {
        Some(consul) if error.chain().count() == 1 => output::note(format!("error: {}", consul.condition())),
        _ => output::note(format!("error: {error:#}")),
    }
    ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
}

async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Agent(args) => agent::run(*args).await,
        Command::Status(args) => status::run(args).await,
        Command::Doctor(args) => doctor::run(args).await,
        Command::History(args) => history::run(args).await,
        Command::Plan(args) => plan::run(args).await,
        Command::Scale(args) => scale::run(args).await,
        Command::Wait(args) => wait::run(args).await,
        Command::Pause(args) => pause::pause(args).await,
        Command::Resume(args) => pause::resume(args).await,
        Command::Failover(args) => failover::run(args).await,
        Command::Recover(args) => recover::run(args).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "attache", &mut script);
            output::print(&String::from_utf8_lossy(&script))
        }
    }
}

/// Job templates leave a variable empty to mean that it is not set, and clap would take that for a value.
pub fn without_empty_variables(command: clap::Command) -> clap::Command {
    command.mut_subcommands(without_empty_variables).mut_args(|arg| {
        let empty = arg.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
        if empty { arg.env(None) } else { arg }
    })
}

#[cfg(test)]
mod tests;
