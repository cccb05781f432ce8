//! `attache pause` and `attache resume`: stop and restart all changes of shape.

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use tokio::time::timeout;

use super::connect::Target;
use super::output;
use super::read::{self, KeyWatch};
use super::request::LeaderTimeout;
use crate::clock;
use crate::consul::{Key, Store};
use crate::model::{Pause, Reason, Status};

const LONGEST_REASON: usize = 500;

/// Stop all changes of shape; a move ends at a slot boundary. Handover on a stop or a crash stays on.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  attache pause --cluster cache --reason 'peak traffic until 18:00'")]
pub struct PauseArgs {
    #[command(flatten)]
    target: Target,
    /// Why, for whoever finds the cluster paused
    #[arg(long, env = "ATTACHE_REASON", value_name = "TEXT", default_value = "no reason given", value_parser = reason)]
    reason: String,
    #[command(flatten)]
    patience: LeaderTimeout,
}

/// End a pause.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  attache resume --cluster cache && attache wait --cluster cache")]
pub struct ResumeArgs {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    patience: LeaderTimeout,
}

fn reason(text: &str) -> Result<String, String> {
    let fits = text.chars().count() <= LONGEST_REASON;
    fits.then(|| text.to_owned()).ok_or_else(|| format!("it is longer than {LONGEST_REASON} characters"))
}

pub async fn pause(args: PauseArgs) -> Result<()> {
    let store = args.target.store()?;
    read::existing(&store).await?;
    let stored = store.read::<Pause>(Key::Paused, 0).await?;
    let pause = match stored.value? {
        Some(earlier) => {
            output::note("It was paused already, and that pause and its reason stand.");
            earlier
        }
        None => {
            let pause = Pause { reason: args.reason, since: clock::now() };
            ensure!(store.write(Key::Paused, &pause, 0).await?, "somebody else paused {} just now", store.cluster);
            pause
        }
    };
    let at_rest = |status: &Status| status.paused.is_some() && status.progress.is_none();
    let status = confirm(&store, "the pause is stored", &args.patience, at_rest).await?;
    if status.conditions.iter().any(|condition| condition.reason == Reason::SlotsOpen) {
        output::note("Some slots are half moved, and a pause can hold up their repair; `attache status` names them.");
    }
    output::say(format!("{} is paused since {}: {}", store.cluster, pause.since, pause.reason))
}

pub async fn resume(args: ResumeArgs) -> Result<()> {
    let store = args.target.store()?;
    read::existing(&store).await?;
    let stored = store.read::<Pause>(Key::Paused, 0).await?;
    let Some(pause) = stored.value? else { return output::say(format!("{} is not paused.", store.cluster)) };
    let key = store.path(Key::Paused);
    ensure!(store.client.delete_if(&key, stored.index).await?, "{key} changed just now; see `attache status`");
    confirm(&store, "the pause is removed", &args.patience, |status| status.paused.is_none()).await?;
    output::say(format!("{} has resumed. It was paused since {}: {}", store.cluster, pause.since, pause.reason))
}

/// Waits until a status that is not stale shows the change, and gives that status.
async fn confirm(
    store: &Store,
    done: &str,
    patience: &LeaderTimeout,
    shows: impl Fn(&Status) -> bool,
) -> Result<Arc<Status>> {
    let (mut feed, mut why) = (KeyWatch::new(store), anyhow!("Consul has not answered"));
    let mut check = async || -> Result<Arc<Status>> {
        let report = read::report(store, &feed.next().await?)?;
        read::believe(&report)?;
        ensure!(shows(&report.status), "{}", report.status.summary);
        Ok(report.status)
    };
    let shown = async {
        loop {
            match check().await {
                Ok(status) => break status,
                Err(error) => why = error,
            }
        }
    };
    let waited = timeout(*patience.timeout, shown).await;
    waited.map_err(|_| anyhow!("{done}, but no leader has confirmed it within {}: {why}", patience.timeout))
}
