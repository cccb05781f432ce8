//! Hands a one-shot request to the leader, and waits for its answer.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::time::sleep;

use super::interrupt;
use crate::clock;
use crate::consul::{Key, Store};
use crate::model::{Action, Answer, Request, Status};

const RETRY: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct LeaderTimeout {
    /// How long to wait for the leader, and with --from also for a node or the store
    #[arg(long, env = "ATTACHE_TIMEOUT", value_name = "TIME", default_value = "1m")]
    pub timeout: humantime::Duration,
}

/// Succeeds once the leader has done it. A request that is given up on is withdrawn, so that it cannot strike later.
pub async fn submit(store: &Store, status: &Status, action: Action, patience: &LeaderTimeout) -> Result<()> {
    let key = store.path(Key::Request);
    let identity = status.identity.with_context(|| format!("{} has not been formed", store.cluster))?;
    let request = Request { identity, made_at: clock::now(), action, answer: None };
    let stored = store.read::<Request>(Key::Request, 0).await?;
    if let Some(pending) = stored.value?.filter(|other| other.answer.is_none() && other.identity == identity) {
        bail!("a request made at {} has no answer yet; try again, or withdraw it by deleting {key}", pending.made_at);
    }
    let stop = interrupt::catch()?;
    ensure!(store.write(Key::Request, &request, stored.index).await?, "another request was made just now; try again");
    let cause = tokio::select! {
        answered = answer(store, &request) => return answered,
        () = sleep(*patience.timeout) => format!("the leader did not answer within {}", patience.timeout),
        () = stop.cancelled() => "interrupted".to_owned(),
    };
    let stuck = || format!("{cause}, and the request may still be carried out; delete {key} to withdraw it");
    loop {
        let stored = store.read::<Request>(Key::Request, 0).await.with_context(stuck)?;
        if let Some(outcome) = outcome(&request, stored.get()) {
            return outcome;
        }
        if store.client.delete_if(&key, stored.index).await.with_context(stuck)? {
            bail!("{cause}. The request is withdrawn; `attache history` shows any step that was already taken");
        }
    }
}

async fn answer(store: &Store, request: &Request) -> Result<()> {
    let mut after = 0;
    loop {
        match store.read::<Request>(Key::Request, after).await {
            Ok(stored) => match outcome(request, stored.get()) {
                Some(outcome) => return outcome,
                None => after = stored.index,
            },
            Err(_) => sleep(RETRY).await,
        }
    }
}

/// What the key says about our request; `None` while it is pending.
fn outcome(ours: &Request, stored: Option<&Request>) -> Option<Result<()>> {
    let Some(stored) = stored.filter(|stored| (stored.made_at, &stored.action) == (ours.made_at, &ours.action)) else {
        return Some(Err(anyhow!("the request was removed or replaced; `attache history` shows whether it was done")));
    };
    stored.answer.as_ref().map(|answer| match answer {
        Answer::Done => Ok(()),
        Answer::Refused(why) => Err(anyhow!("the leader refused: {why}")),
    })
}
