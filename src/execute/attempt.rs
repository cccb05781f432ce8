//! Times a step, and turns its outcome into a log line, a metric and an event of the history.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::recheck::StepError;
use crate::clock;
use crate::metrics::Metrics;
use crate::model::{Address, Event, EventOutcome, Planned, Snapshot, Step, StepKind};

/// A step that has begun.
pub struct Attempt {
    pub(super) step: Step,
    pub(super) event: Event,
    began: Instant,
}

impl Attempt {
    /// Starts the clock. `by` is the node of the agent that acts.
    pub fn begin(Planned { step, purpose }: &Planned, snapshot: &Snapshot, by: &Address) -> Self {
        let mut shards: Vec<_> =
            step.names().into_iter().filter_map(|node| snapshot.record.get()?.shard_of(node)).collect();
        shards.dedup();
        let event = Event {
            started_at: clock::now(),
            duration_ms: 0,
            by: by.clone(),
            kind: step.kind(),
            shards,
            what: step.describe(|node| snapshot.name(node)),
            why: purpose.to_string(),
            outcome: EventOutcome::Done,
            error: None,
        };
        Self { step: step.clone(), event, began: Instant::now() }
    }

    /// Stops the clock, and logs and counts the outcome.
    pub fn end(self, outcome: Result<EventOutcome, String>, metrics: &Metrics) -> Event {
        let took = self.began.elapsed();
        let (outcome, error) =
            outcome.map_or_else(|error| (EventOutcome::Failed, Some(error)), |outcome| (outcome, None));
        let event = Event { duration_ms: took.as_millis() as u64, outcome, error, ..self.event };
        metrics.step(event.kind, outcome, took);
        let Event { what, why, duration_ms, .. } = &event;
        match &event.error {
            Some(error) => warn!(why, duration_ms, "could not {what}: {error}"),
            None if event.kind == StepKind::Meet => debug!(why, duration_ms, "{outcome}: {what}"),
            None => info!(why, duration_ms, "{outcome}: {what}"),
        }
        event
    }
}

/// Forced elections that had not been won when their step returned. Each ends once a later snapshot shows its outcome.
#[derive(Default)]
pub struct Undecided(Vec<Attempt>);

impl Undecided {
    /// Redis gives a manual failover this long.
    const ELECTION: Duration = Duration::from_secs(5);

    pub fn add(&mut self, attempt: Attempt) {
        if self.0.iter().all(|earlier| earlier.step != attempt.step) {
            self.0.push(attempt);
        }
    }

    /// Drops the election that a later step, which is done, has made pointless.
    pub fn forget(&mut self, done: &Step) {
        self.0.retain(|attempt| done.kind() != StepKind::Failover || attempt.step.names() != done.names());
    }

    pub fn settle(&mut self, snapshot: &Snapshot, metrics: &Metrics) -> Vec<Event> {
        let has_won = |attempt: &Attempt| {
            attempt.step.changes().iter().all(|to| snapshot.nodes.get(to).is_some_and(|to| to.is_primary()))
        };
        let ended = self.0.extract_if(.., |attempt| has_won(attempt) || attempt.began.elapsed() > Self::ELECTION);
        let end = |attempt: Attempt| {
            let outcome =
                if has_won(&attempt) { Ok(EventOutcome::Done) } else { Err(StepError::Undecided.to_string()) };
            attempt.end(outcome, metrics)
        };
        ended.map(end).collect()
    }
}
