//! Repeats a command's step until it is done, and shows what it waits for.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{sleep, timeout};

use super::wait::Meter;
use crate::consul::Store;
use crate::deploy::{Edit, Progress, SecretStore, spread};
use crate::nomad;

const LOOK_EVERY: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct ChangeLimit {
    /// How long to wait for every node to have the change
    #[arg(long, env = "ATTACHE_TIMEOUT", value_name = "TIME", default_value = "2m")]
    pub timeout: humantime::Duration,
}

/// What a command has last waited for.
pub struct Waiting {
    meter: Meter,
    pub now: String,
}

impl Default for Waiting {
    fn default() -> Self {
        Self { meter: Meter::new(), now: "Nomad or Consul has not answered".to_owned() }
    }
}

impl Waiting {
    /// Repeats a step until it is done. A server that is choosing a leader is waited for.
    pub async fn until(&mut self, mut step: impl AsyncFnMut() -> Result<Progress>) -> Result<()> {
        loop {
            self.now = match step().await {
                Ok(Progress::Done) => return Ok(()),
                Ok(Progress::Waiting(why)) => why,
                Err(error) if is_passing(&error) => error.to_string(),
                Err(error) => return Err(error),
            };
            self.meter.show(self.now.trim_end_matches('.'), None);
            sleep(LOOK_EVERY).await;
        }
    }

    /// Until every node has an edit of the users. One that a node refuses is taken back.
    pub async fn until_spread(&mut self, store: &Store, secret: &SecretStore<'_>, edit: &Edit) -> Result<()> {
        match self.until(async || spread::of_users(store, edit.after.modify_index).await).await {
            Err(error) if error.is::<spread::Refused>() => Err(match secret.undo(edit).await? {
                true => anyhow!("{error}. {} is as it was before", secret.path),
                false => anyhow!(
                    "{error}. {} still says so, and a node that restarts reads it: correct it now, as by `attache users add` or `remove`",
                    secret.path
                ),
            }),
            outcome => outcome,
        }
    }

    /// Bounds a command's work. `then` says what goes on without it.
    pub async fn within(
        limit: humantime::Duration,
        then: &str,
        work: impl AsyncFnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let mut waiting = Self::default();
        let outcome = timeout(*limit, work(&mut waiting)).await;
        outcome.unwrap_or_else(|_| Err(anyhow!("timed out after {limit}: {}. {then}", waiting.now)))
    }
}

fn is_passing(error: &anyhow::Error) -> bool {
    let nomad = error.downcast_ref::<nomad::Error>();
    nomad.is_some_and(|error| matches!(error, nomad::Error::Unreachable { .. }) || error.says("No cluster leader"))
        || matches!(error.downcast_ref(), Some(crate::consul::Error::Unreachable { .. }))
}
