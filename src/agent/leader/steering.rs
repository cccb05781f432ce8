//! The leader's dealings with Nomad. It is read in the background, so that no round waits for it but one with an order.

use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until};

use crate::agent::state::{Agent, update};
use crate::clock;
use crate::execute::log_and_count;
use crate::lease::Lease;
use crate::model::{Event, EventOutcome, Job, Order, Steering, StepKind};
use crate::nomad::Client;

const WHILE_CHANGING: Duration = Duration::from_secs(1);
const AT_REST: Duration = Duration::from_secs(10);

/// One leader's view of its job.
pub struct NomadSteering<'a> {
    agent: &'a Agent,
    pub state: watch::Sender<Steering>,
    ordered: Notify,
    /// After an order that failed, Nomad is left alone until then.
    resting_until: watch::Sender<Instant>,
}

impl<'a> NomadSteering<'a> {
    pub fn new(agent: &'a Agent) -> Self {
        let steering = if agent.config.nomad.is_some() { Steering::Reading } else { Steering::Off };
        let (steering, resting_until) = (watch::Sender::new(steering), watch::Sender::new(Instant::now()));
        Self { agent, state: steering, ordered: Notify::new(), resting_until }
    }

    pub fn job(&self) -> Option<Job> {
        let config = &self.agent.config;
        Some(Job { name: config.job.clone()?, disk: config.disk, steering: self.state.borrow().clone() })
    }

    /// Keeps `state` up to date, for ever.
    pub async fn follow(&self) {
        let Some(nomad) = &self.agent.config.nomad else { return std::future::pending().await };
        loop {
            tokio::select! {
                // What was being read when an order went out may be from before it.
                biased;
                () = self.ordered.notified() => {}
                () = self.keep_reading(nomad) => {}
            }
        }
    }

    async fn keep_reading(&self, nomad: &Client) {
        let resting_until = *self.resting_until.borrow();
        sleep_until(resting_until).await;
        let mut led = self.agent.led.subscribe();
        loop {
            let read = nomad.schedule().await;
            let count = read.as_ref().ok().filter(|schedule| schedule.is_at_rest()).map(|schedule| schedule.count);
            update(&self.state, read.map_or_else(Steering::Failing, Steering::On));
            sleep(WHILE_CHANGING).await;
            let is_changing = led.wait_for(|status| {
                let settled = status.as_ref().filter(|status| status.converged).and_then(|status| status.spec);
                settled.is_none_or(|spec| Some(spec.total()) != count)
            });
            let _ = tokio::time::timeout(AT_REST, async { drop(is_changing.await) }).await;
        }
    }

    /// Sends the order, unless the lease could end before Nomad has it. Gives the entry for the history.
    pub async fn order(&self, order: &Order, lease: &Lease) -> Option<Event> {
        let (agent, began, started_at) = (self.agent, Instant::now(), clock::now());
        let has_time = lease.outlasts(Client::TIMEOUT);
        let error = agent.config.nomad.as_ref().filter(|_| has_time)?.carry_out(order).await.err();
        update(&self.state, error.clone().map_or(Steering::Reading, Steering::Failing));
        self.resting_until.send_replace(if error.is_some() { Instant::now() + AT_REST } else { began });
        self.ordered.notify_one();

        let ((what, why), took, error) = (order.describe(), began.elapsed(), error.map(|error| error.message));
        let (kind, duration_ms) = (StepKind::Steer, took.as_millis() as u64);
        let outcome = if error.is_some() { EventOutcome::Failed } else { EventOutcome::Done };
        let (by, why) = (agent.config.address().clone(), why.to_owned());
        let event = Event { started_at, duration_ms, by, kind, shards: Vec::new(), what, why, outcome, error };
        log_and_count(&event, took, &agent.metrics);
        Some(event)
    }
}
