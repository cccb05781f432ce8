//! Times a step, and turns its outcome into a log line, a metric and an event of the history.

use tokio::time::Instant;
use tracing::{debug, info, warn};

use crate::clock;
use crate::metrics::Metrics;
use crate::model::{Address, Event, EventOutcome, Planned, Snapshot, Step, StepKind};

/// A step that has begun.
pub struct Attempt {
    pub(super) step: Step,
    pub(super) event: Event,
    pub(super) began: Instant,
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
