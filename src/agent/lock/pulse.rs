//! The leader's sign of life, by which the others can tell when its lease has ended.
//!
//! Nobody sees a session being renewed, and Consul may keep one for twice its TTL. So a lease also ends `LEASE` after
//! the last pulse was sent. Whoever has seen that same pulse for longer can take the lock away.

use std::future::pending;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;

use crate::agent::state::Agent;
use crate::clock;
use crate::consul::{Error, Session};
use crate::model::Pulse;
use crate::redis::Term;
use crate::timing::PULSE_EVERY;

const RETRY_AFTER: Duration = Duration::from_millis(500);

/// One agent's pulses, over all its terms.
#[derive(Default)]
pub struct PulseState {
    /// The term for which a pulse may be in Consul, so that its lease is bound to them for good.
    bound: Option<Term>,
}

/// The pulses of one term.
pub struct Pulses<'a> {
    agent: &'a Agent,
    session: &'a Session,
    term: Term,
    /// When the last one that arrived was sent. `None` if the token may write none, and the session alone counts.
    pub last: watch::Sender<Option<Instant>>,
}

pub enum Start<'a> {
    Lead(Pulses<'a>),
    TryAgain,
    /// The term is bound to pulses that the token may not write. The next one starts without.
    Resign,
}

impl PulseState {
    /// Sends a term's first pulse. It may lead only if the session certainly holds the lock.
    pub async fn start<'a>(&mut self, agent: &'a Agent, session: &'a Session, term: Term) -> Start<'a> {
        let pulses = Pulses { agent, session, term, last: watch::Sender::new(None) };
        let was_bound = self.bound.replace(term) == Some(term);
        let holds_lock = match pulses.send().await {
            Err(error @ Error::Denied { .. }) if !was_bound => {
                warn!("if this leader falls silent, the next must wait for its session to expire: {error}");
                self.bound = None;
                agent.config.store.holds_lock(session).await
            }
            Err(Error::Denied { .. }) => return Start::Resign,
            sent => sent,
        };
        if holds_lock.unwrap_or(false) { Start::Lead(pulses) } else { Start::TryAgain }
    }
}

impl Pulses<'_> {
    /// Goes on sending them, for ever.
    pub async fn keep_up(&self) {
        loop {
            let Some(last) = *self.last.borrow() else { break };
            sleep_until(self.agent.timers.after(last, PULSE_EVERY)).await;
            if !matches!(self.send().await, Ok(true)) {
                sleep(RETRY_AFTER).await;
            }
        }
        pending().await
    }

    async fn send(&self) -> Result<bool, Error> {
        let (sent, pulse) = (Instant::now(), Pulse { term: self.term.0, at: clock::now() });
        let arrived = self.agent.config.store.pulse(self.session, &pulse).await?;
        if arrived {
            self.last.send_replace(Some(sent));
        }
        Ok(arrived)
    }
}
