//! A real agent as a process of the simulation, which can be frozen, killed and told to stop.

pub mod connection;
mod environment;
mod transport;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::Waker;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;

use super::redis::{At, Port};
use crate::environment::simulated;
use crate::model::{AgentStatus, Snapshot};

pub const CLUSTER: &str = "cache";
pub const PAGE_PORT: u16 = 8080;

/// An agent that has been started. Dropping it kills it.
pub struct Agent {
    pub process: Arc<Process>,
    pub status: watch::Receiver<AgentStatus>,
    /// SIGTERM.
    pub stop: CancellationToken,
}

pub struct Process {
    /// The server that it sits beside.
    pub at: At,
    /// It works for another cluster.
    pub is_foreign: bool,
    me: Weak<Self>,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub is_frozen: bool,
    pub has_ended: bool,
    /// Its requests to Consul go unanswered.
    pub is_unheard: bool,
    /// When it last began to read the nodes.
    pub looked_at: Duration,
    /// What it saw then, before a sabotage lied to it.
    pub honest: Option<Snapshot>,
    /// The index of the newest spec that it has been sent.
    pub told: u64,
    /// How many had taken the lock when it last did.
    pub term: u32,
    /// The servers whose hosts have answered its probes.
    pub probed: BTreeSet<Port>,
    /// How many lines it has logged, if the trace is kept.
    pub lines_logged: usize,
    waiting: Vec<Waker>,
    tasks: Vec<AbortHandle>,
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.process.kill();
    }
}

impl Process {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Whether the task that is running now is one of its own.
    pub fn is_current(&self) -> bool {
        simulated::process().is_some_and(|current| std::ptr::addr_eq(Arc::as_ptr(&current), self))
    }

    /// Its tasks wake in any order, so a timer may be noticed before an answer that came earlier.
    pub fn thaw(&self, dice: &mut fastrand::Rng) {
        let mut waiting = std::mem::take(&mut self.state().waiting);
        self.state().is_frozen = false;
        dice.shuffle(&mut waiting);
        waiting.into_iter().for_each(Waker::wake);
    }

    fn kill(&self) {
        let tasks = std::mem::take(&mut self.state().tasks);
        self.state().has_ended = true;
        self.state().waiting.clear();
        tasks.iter().for_each(AbortHandle::abort);
    }

    fn shared(&self) -> Arc<Self> {
        self.me.upgrade().unwrap()
    }
}
