//! Promotes a replica without the leader. A stop, a crash and a silent host differ only in when they ask for a look, and
//! in the planner's rule that judges it.

use std::time::Duration;

use crate::agent::state::Agent;
use crate::agent::store::history;
use crate::diagnose;
use crate::execute::{Driver, StepError};
use crate::model::{Planned, Purpose, Snapshot, Step};
use crate::observe::{Depth, Observation, Observer, Reading};
use crate::plan::promotion::local::Decision;

pub const POLL: Duration = Duration::from_millis(20);
/// A peer that is slower than this must not hold up a failover.
const PEER_TIMEOUT: Duration = Duration::from_millis(400);

/// What came of one look.
pub enum Outcome {
    /// The shard has another primary, by this agent's step or anybody's.
    Settled,
    /// No step may be taken yet, for this reason.
    Waiting(String),
    /// No later look will find one, for this reason.
    GivenUp(String),
    Failed(Step, StepError),
}

pub struct LocalFailover<'a> {
    agent: &'a Agent,
    purpose: Purpose,
    observer: Observer,
    driver: Driver,
}

impl<'a> LocalFailover<'a> {
    pub fn new(agent: &'a Agent, purpose: Purpose) -> Self {
        let observer = Observer::hurried(agent.connector.for_visit(), PEER_TIMEOUT);
        Self { agent, purpose, observer, driver: Driver::new(agent.config.address().clone(), agent.metrics.clone()) }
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
        self.driver.see(&observation.snapshot);
        observation
    }

    /// Acts on what the planner has decided from `observation`.
    pub async fn act(&mut self, decision: Decision, observation: &Observation) -> Outcome {
        let planned = match decision {
            Decision::Take(step) => Planned { step, purpose: self.purpose },
            Decision::Done => return Outcome::Settled,
            Decision::Wait(why) => return Outcome::Waiting(diagnose::why(&observation.snapshot, &why)),
            Decision::GiveUp(why) => return Outcome::GivenUp(diagnose::why(&observation.snapshot, &why)),
        };
        #[cfg(test)]
        if let Some(process) = crate::environment::simulated::process() {
            process.acts_alone(&observation.snapshot, &planned.step);
        }
        let Err(error) = self.driver.take(&planned, observation).await else { return Outcome::Settled };
        if matches!(error, StepError::Outdated) {
            // Two that give way to each other must not meet again.
            tokio::time::sleep(POLL.mul_f32(2.0 * fastrand::f32())).await;
        }
        Outcome::Failed(planned.step, error)
    }

    pub async fn write_history(&mut self) {
        history::append_briefly(self.agent, None, self.driver.take_events()).await;
    }
}
