//! Takes steps and keeps account of them, for the leader and for an agent that fails over without it. So every
//! promotion is driven here, from its first command to its line in the history.

use super::attempt::Attempt;
use super::recheck::StepError;
use super::step::perform;
use crate::metrics::Metrics;
use crate::model::{Address, Event, EventOutcome, Planned, Snapshot, StepKind};
use crate::observe::Observation;
use crate::timing::MANUAL_FAILOVER;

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

    pub(super) fn begin(&self, planned: &Planned, snapshot: &Snapshot) -> Attempt {
        Attempt::begin(planned, snapshot, &self.own)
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
        let event = attempt.end(outcome, &self.metrics);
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
