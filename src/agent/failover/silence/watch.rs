//! What the tasks of one `host-timeout` share.

use std::time::Duration;

use tokio::sync::watch::Sender;

use crate::agent::state::Agent;
use crate::model::{HostTimeout, Silences};
use crate::observe::Reading;
use crate::plan::promotion::silence::OwnView;

/// So many probes must go unanswered in a row, at the least, before a host counts as lost.
const TICKS_IN_A_TIMEOUT: u32 = 8;
const LONGEST_TICK: Duration = Duration::from_millis(250);

pub struct Watch<'a> {
    pub agent: &'a Agent,
    pub timeout: HostTimeout,
    /// The time between two probes at one host.
    pub tick: Duration,
    /// It changes with every tick while a host is silent.
    pub silences: Sender<Silences>,
}

impl<'a> Watch<'a> {
    pub fn new(agent: &'a Agent, timeout: HostTimeout) -> Self {
        let tick = (timeout.whole() / TICKS_IN_A_TIMEOUT).min(LONGEST_TICK);
        Self { agent, timeout, tick, silences: Sender::default() }
    }

    /// The last answer of the agent's own node.
    pub fn own(&self) -> Option<Reading> {
        self.agent.local.borrow().last.clone()
    }

    /// Applies a rule to what that node last saw, and to the present silences.
    pub fn judge<T: Default>(&self, rule: impl FnOnce(OwnView, &Silences) -> T) -> T {
        let local = self.agent.local.borrow();
        local.last.as_ref().map(|own| rule(own_view(own), &self.silences.borrow())).unwrap_or_default()
    }

    /// Returns what a rule finds, once it finds something.
    pub async fn until<T>(&self, rule: impl Fn(OwnView, &Silences) -> Option<T>) -> T {
        let mut silences = self.silences.subscribe();
        loop {
            if let Some(found) = self.judge(&rule) {
                return found;
            }
            // The sender is ours, so this cannot fail.
            let _ = silences.changed().await;
        }
    }
}

pub fn own_view(own: &Reading) -> OwnView<'_> {
    OwnView { me: own.nodes.id, view: &own.nodes.view }
}
