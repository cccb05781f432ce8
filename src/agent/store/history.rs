//! Adds events to the stored history.

use std::time::Duration;

use crate::agent::state::Agent;
use crate::consul::{Error, Key, Session};
use crate::model::{Event, History};

/// The history is for people, and must not hold up a handover.
const PATIENCE: Duration = Duration::from_millis(500);

/// Appends, fenced by `session` if the events are a leader's. If Consul is away, the log alone has them. If it is slow,
/// they are given back, for a caller that has time to try again.
pub async fn append_briefly(agent: &Agent, session: Option<&Session>, mut events: Vec<Event>) -> Vec<Event> {
    if events.is_empty() {
        return events;
    }
    match tokio::time::timeout(PATIENCE, append(agent, session, &events)).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => tracing::debug!("the history was not written: {error}"),
        Err(_) => return events.split_off(events.len().saturating_sub(History::KEPT)),
    }
    Vec::new()
}

async fn append(agent: &Agent, session: Option<&Session>, events: &[Event]) -> Result<(), Error> {
    let store = &agent.config.store;
    // Repeats are folded as the history folds them, so that they can be found in it.
    let mut folded = History::default();
    events.iter().for_each(|event| folded.push(event.clone()));
    // A dead primary's agent writes beside the leader, so either can lose a check-and-set.
    for _ in 0..3 {
        let stored = store.read::<History>(Key::History, 0).await?;
        let mut history = stored.value?.unwrap_or_default();
        // A write that was not waited for may have landed.
        let unwritten: Vec<_> = folded.events.iter().filter(|event| !history.events.contains(event)).cloned().collect();
        if unwritten.is_empty() {
            break;
        }
        unwritten.into_iter().for_each(|event| history.push(event));
        let written = match session {
            Some(session) => store.write_as_leader(session, Key::History, &history, stored.index).await?.is_some(),
            None => store.write(Key::History, &history, stored.index).await?,
        };
        if written {
            break;
        }
    }
    Ok(())
}
