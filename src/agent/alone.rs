//! Looks at the cluster and takes a step without the leader.

use std::time::Duration;

use super::journal;
use super::state::Agent;
use crate::execute::{self, Attempt, StepError, Undecided};
use crate::model::{Event, EventOutcome, Planned, Purpose, Snapshot, Step};
use crate::observe::{Depth, Observation, Observer, Reading};

pub const POLL: Duration = Duration::from_millis(20);
/// A peer that is slower than this must not hold up a failover.
const PEER_TIMEOUT: Duration = Duration::from_millis(400);

pub struct Alone<'a> {
    agent: &'a Agent,
    observer: Observer,
    undecided: Undecided,
    events: Vec<Event>,
}

impl<'a> Alone<'a> {
    pub fn new(agent: &'a Agent) -> Self {
        let observer = Observer::hurried(agent.connector.for_visit(), PEER_TIMEOUT);
        Self { agent, observer, undecided: Undecided::default(), events: Vec::new() }
    }

    /// Takes in what another node last said.
    pub fn recall(&mut self, reading: &Reading) {
        self.observer.recall(reading);
    }

    /// Reads the cluster around the node that last said `own`, by the record that the agent last saw.
    pub async fn observe(&mut self, snapshot: Snapshot, own: &Reading) -> Observation {
        self.observer.recall(own);
        let record = self.agent.record.borrow().stored();
        let observation = self.observer.observe(Snapshot { record, ..snapshot }, &[], Depth::Full).await;
        #[cfg(test)]
        let mut observation = observation;
        #[cfg(test)]
        if let Some(process) = crate::environment::simulated::process() {
            process.has_seen(&mut observation.snapshot);
        }

        self.events.extend(self.undecided.settle(&observation.snapshot, &self.agent.metrics));
        observation
    }

    pub async fn attempt(&mut self, step: Step, purpose: Purpose, observation: &Observation) -> Result<(), StepError> {
        let (agent, planned) = (self.agent, Planned { step, purpose });
        #[cfg(test)]
        if let Some(process) = crate::environment::simulated::process() {
            process.acts_alone(&observation.snapshot, &planned.step);
        }
        let attempt = Attempt::begin(&planned, &observation.snapshot, agent.config.address());
        let result = execute::perform(&planned.step, observation).await;
        match &result {
            Ok(()) => {
                self.undecided.forget(&planned.step);
                self.events.push(attempt.end(Ok(EventOutcome::Done), &agent.metrics));
            }
            Err(StepError::Undecided) => self.undecided.add(attempt),
            // Two that give way to each other must not meet again.
            Err(StepError::Outdated) => tokio::time::sleep(POLL.mul_f32(2.0 * fastrand::f32())).await,
            Err(error) => self.events.push(attempt.end(Err(error.to_string()), &agent.metrics)),
        }
        result
    }

    pub async fn write_history(&mut self) {
        journal::append_briefly(self.agent, None, std::mem::take(&mut self.events)).await;
    }
}
