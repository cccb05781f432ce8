//! Follows keys with blocking queries.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::retry::ConsulRetry;
use crate::agent::state::{Agent, ConsulTask, update};
use crate::consul::{Contents, Entry, Key, Listing, Stored};
use crate::model::Record;

/// Consul may answer a blocking query early, and must not be able to make a loop spin.
const BETWEEN_QUERIES: Duration = Duration::from_millis(10);
/// A query that took this long was no part of a spin, and the next follows at once.
const HELD: Duration = Duration::from_secs(1);
const OPTIONAL_RETRY: Duration = Duration::from_secs(4);

/// Hands each state of a key to `seen`, for ever. Failures show as the task's condition. With no task they show
/// nowhere, as suits a key that the agent can do without, or that its token may not read.
pub async fn key(agent: &Agent, task: Option<ConsulTask>, key: Key, mut seen: impl FnMut(Option<&Entry>)) {
    let (store, mut retry) = (&agent.config.store, task.map(|task| ConsulRetry::new(agent, task)));
    let (path, mut index) = (store.path(key), 0);
    loop {
        let asked = Instant::now();
        let read = async {
            // The record grows with the node count, and every agent follows it.
            if key == Key::Record && index > 0 {
                return match store.client.next_index(&path, index).await? {
                    same if same == index => Ok(None),
                    index => Ok(Some(Listing { index, ..store.client.get(&path, 0).await? })),
                };
            }
            store.client.get(&path, index).await.map(Some)
        };
        let listing = match (read.await, &mut retry) {
            (read, Some(retry)) => retry.check(read).await,
            (Ok(listing), None) => Some(listing),
            (Err(_), None) => sleep(OPTIONAL_RETRY).map(|()| None).await,
        };
        // After a failure Consul may be back with lower indexes, and would hold a query for the old one.
        index = listing.map_or(0, |listing| {
            let Some(listing) = listing else { return index };
            seen(listing.entries.first());
            if listing.index < index { 0 } else { listing.index }
        });
        avoid_spinning(asked).await;
    }
}

/// Keeps [`Agent::spec`] up to date.
pub async fn spec(agent: &Agent) {
    let path = agent.config.store.path(Key::Scaling);
    key(agent, Some(ConsulTask::Spec), Key::Scaling, |entry| {
        let mut state = agent.spec.borrow().clone();
        state.read(&path, entry.map(|entry| (entry.modify_index, entry.value.as_slice())));
        if let Some(spec) = state.good.filter(|_| state.good != agent.spec.borrow().good) {
            tracing::info!("{path} asks for {spec}");
        }
        update(&agent.spec, state);
    })
    .await;
}

/// Keeps [`Agent::record`] up to date.
pub async fn record(agent: &Agent) {
    key(agent, Some(ConsulTask::Record), Key::Record, |entry| {
        let (stored, mut state) = (Stored::<Record>::of(entry), agent.record.borrow().clone());
        state.read(stored.get().map(|record| (stored.index, record)));
        update(&agent.record, state);
    })
    .await;
}

/// Sends each state of all the cluster's keys. Only the leader and an agent that is leaving need that much.
pub async fn contents(agent: &Agent, task: ConsulTask, channel: &watch::Sender<Option<Arc<Contents>>>) {
    let (mut retry, mut index) = (ConsulRetry::new(agent, task), 0);
    loop {
        let asked = Instant::now();
        let read = agent.config.store.contents(index).await;
        if read.is_err() {
            channel.send_replace(None);
        }
        index = retry.check(read).await.map_or(0, |contents| {
            let next = if contents.index < index { 0 } else { contents.index };
            channel.send_replace(Some(Arc::new(contents)));
            next
        });
        avoid_spinning(asked).await;
    }
}

/// Keeps a loop whose query was `asked` then from spinning.
async fn avoid_spinning(asked: Instant) {
    if asked.elapsed() < HELD {
        sleep(BETWEEN_QUERIES).await;
    }
}
