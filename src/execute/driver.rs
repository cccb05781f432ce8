//! Takes steps and keeps account of them, for the leader and for an agent that fails over without it. So every
//! promotion is driven here, from its first command to its line in the history.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::recheck::StepError;
use super::step::perform;
use crate::clock;
use crate::metrics::Metrics;
use crate::model::{Address, Event, EventOutcome, Planned, Snapshot, Step, StepKind};
use crate::observe::Observation;
use crate::timing::MANUAL_FAILOVER;

/// A step that has begun.
pub struct Attempt {
    pub(super) step: Step,
    pub(super) event: Event,
    pub(super) began: Instant,
}

pub struct Driver {
    /// The node of the agent that acts.
    own: Address,
    metrics: Metrics,
    /// Forced elections that had not been won when their step returned.
    undecided: Vec<Attempt>,
    events: Vec<Event>,
}

impl Driver {
    pub fn new(own: Address, metrics: Metrics) -> Self {
        Self { own, metrics, undecided: Vec::new(), events: Vec::new() }
    }

    /// Takes one step to its end.
    pub async fn take(&mut self, planned: &Planned, observation: &Observation) -> Result<(), StepError> {
        let attempt = self.begin(planned, &observation.snapshot);
        let result = perform(&planned.step, observation).await;
        self.conclude(attempt, &result);
        result
    }

    /// Starts a step's clock.
    pub(super) fn begin(&self, Planned { step, purpose }: &Planned, snapshot: &Snapshot) -> Attempt {
        let mut shards: Vec<_> =
            step.names().into_iter().filter_map(|node| snapshot.record.get()?.shard_of(node)).collect();
        shards.dedup();
        let event = Event {
            started_at: clock::now(),
            duration_ms: 0,
            by: self.own.clone(),
            kind: step.kind(),
            shards,
            what: step.describe(|node| snapshot.name(node)),
            why: purpose.to_string(),
            outcome: EventOutcome::Done,
            error: None,
        };
        Attempt { step: step.clone(), event, began: Instant::now() }
    }

    /// A step that was passed over leaves no trace, and an undecided election ends when a snapshot shows its outcome.
    pub(super) fn conclude(&mut self, attempt: Attempt, result: &Result<(), StepError>) {
        match result {
            Ok(()) => {
                let is_failover = attempt.step.kind() == StepKind::Failover;
                self.undecided.retain(|election| !is_failover || election.step.names() != attempt.step.names());
                self.end(attempt, Ok(EventOutcome::Done));
            }
            Err(StepError::Undecided) if self.undecided.iter().all(|earlier| earlier.step != attempt.step) => {
                self.undecided.push(attempt)
            }
            Err(StepError::Undecided | StepError::Outdated) => {}
            Err(error) => self.end(attempt, Err(error.to_string())),
        }
    }

    pub(super) fn end(&mut self, attempt: Attempt, outcome: Result<EventOutcome, String>) {
        let took = attempt.began.elapsed();
        let (outcome, error) =
            outcome.map_or_else(|error| (EventOutcome::Failed, Some(error)), |outcome| (outcome, None));
        let event = Event { duration_ms: took.as_millis() as u64, outcome, error, ..attempt.event };
        log_and_count(&event, took, &self.metrics);
        if event.kind != StepKind::Meet || event.outcome == EventOutcome::Failed {
            self.events.push(event);
        }
    }

    /// Ends the elections that the snapshot shows to be won, and those whose time is up.
    pub fn see(&mut self, snapshot: &Snapshot) {
        for election in std::mem::take(&mut self.undecided) {
            if election.step.changes().iter().all(|to| snapshot.nodes.get(to).is_some_and(|to| to.is_primary())) {
                self.end(election, Ok(EventOutcome::Done));
            } else if election.began.elapsed() > MANUAL_FAILOVER {
                self.end(election, Err(StepError::Undecided.to_string()));
            } else {
                self.undecided.push(election);
            }
        }
    }

    /// What has been done since the last call.
    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }
}

/// Makes a log line and a metric of a step or an order that has ended.
pub fn log_and_count(event: &Event, took: Duration, metrics: &Metrics) {
    let Event { kind, what, why, duration_ms, outcome, error, .. } = event;
    metrics.step(*kind, *outcome, took);
    match error {
        Some(error) => warn!(why, duration_ms, "could not {what}: {error}"),
        None if *kind == StepKind::Meet => debug!(why, duration_ms, "{outcome}: {what}"),
        None => info!(why, duration_ms, "{outcome}: {what}"),
    }
}
