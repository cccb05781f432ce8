//! The command line: one file for each command, and what they share.

mod agent;
mod anonymous;
mod arguments;
mod backup;
mod backups;
mod config;
mod connect;
mod credentials;
mod doctor;
mod down;
mod exit;
mod failover;
mod history;
mod interrupt;
mod login;
mod output;
mod pause;
mod plan;
mod prompt;
mod read;
mod recover;
mod request;
mod restore;
mod scale;
mod status;
mod up;
mod users;
mod wait;
mod waiting;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use self::arguments::{dialable, parse, place, time};
use self::exit::Usage;
pub use self::exit::run_to_exit;

/// Forms, grows, shrinks and heals Redis Cluster from two numbers in Consul.
#[derive(Parser)]
#[command(name = "attache", version, max_term_width = 120)]
#[command(after_help = "Examples:
  export ATTACHE_CLUSTER=cache
  attache up --primaries 3 --replicas 3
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
    Up(Box<up::Args>),
    Down(down::Args),
    Credentials(credentials::Args),
    Cli(prompt::Args),
    Config(config::Args),
    Users(users::Args),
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
    Recover(Box<recover::Args>),
    Backup(Box<backup::Args>),
    Backups(backups::Args),
    Restore(Box<restore::Args>),
    /// Print a completion script for a shell.
    #[command(after_help = "Examples:\n  source <(attache completions bash)")]
    Completions {
        /// The shell that is to load the script
        shell: clap_complete::Shell,
    },
}

/// Runs `attache` with this process's arguments.
pub fn main() -> ExitCode {
    allow_open_files();
    run_to_exit(run(parse::<Cli>(std::env::args_os()).command))
}

/// A leader and a backup connect to every node, and the usual soft limit is 1,024 files. If it cannot be raised, the
/// connection that fails says why.
fn allow_open_files() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).ok();
}

async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Up(args) => up::run(*args).await,
        Command::Down(args) => down::run(args).await,
        Command::Credentials(args) => credentials::run(args).await,
        Command::Cli(args) => prompt::run(args).await,
        Command::Config(args) => config::run(args).await,
        Command::Users(args) => users::run(args).await,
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
        Command::Recover(args) => recover::run(*args).await,
        Command::Backup(args) => backup::run(*args).await,
        Command::Backups(args) => backups::run(args).await,
        Command::Restore(args) => restore::run(*args).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "attache", &mut script);
            output::print(&String::from_utf8_lossy(&script))
        }
    }
}

#[cfg(test)]
mod tests;
