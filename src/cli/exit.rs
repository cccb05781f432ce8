//! Runs a command, and turns its outcome into a last line and an exit status.

use std::process::ExitCode;

use anyhow::{Context, anyhow};

use super::output;
use crate::nomad;
use crate::redis::Fault;

/// A mistake in the flags or variables that shows only once they are put together.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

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
        _ => match error.root_cause().downcast_ref::<crate::redis::Error>() {
            Some(redis) => {
                output::note(format!("error: {}. {}.", format!("{error:#}").trim_end_matches('.'), remedy(redis)))
            }
            None => output::note(format!("error: {error:#}")),
        },
    }
    ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
}

/// A command has a Redis user of its own, and meets errors that no agent does.
fn remedy(error: &crate::redis::Error) -> String {
    match &error.fault {
        Fault::Permission(_) => "Give the command's user the rights in example/redis/backup-users.conf".to_owned(),
        Fault::Reply { code, .. } if code == "OOM" => "Raise maxmemory, or add primaries".to_owned(),
        _ => error.condition().remedy,
    }
}

/// Adds what to do to an error of Nomad's.
pub fn with_remedy(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(nomad::Error::Unreachable { .. }) => {
            anyhow!("{error:#}. Check NOMAD_ADDR, and that Nomad runs and has a leader")
        }
        Some(nomad::Error::Denied { .. }) => anyhow!("{error:#}. Set NOMAD_TOKEN to a token that may"),
        _ => error,
    }
}
