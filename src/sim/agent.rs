//! A real agent as a process of the simulation, which can be frozen, killed and told to stop.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::Waker;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::io::DuplexStream;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;

use super::redis::{At, EPOCH, Port, address};
use super::world::{GRACE, World, with};
use super::{consul, wire};
use crate::agent::{Config, Sidecar};
use crate::consul::{Client, Settings, Store};
use crate::environment::simulated::{self, Request, Response};
use crate::model::{Address, AgentStatus, Plan, Snapshot, Step, Timestamp};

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
    waiting: Vec<Waker>,
    tasks: Vec<AbortHandle>,
}

impl World {
    /// Starts an agent of `cluster` beside a server.
    pub(super) fn start_agent(&self, at: At, cluster: &str) -> Agent {
        let (allocation, own) = (&self.allocations[at], address(self.net[at].port));
        let (url, tls) = ("http://consul".parse().unwrap(), Default::default());
        let client = Client::new(Settings { address: url, datacenter: None, token: None, tls });
        let store = Store { client, cluster: cluster.parse().unwrap() };
        let is_foreign = cluster != CLUSTER;
        let sidecar = Sidecar::new(Config {
            listen: (!is_foreign).then(|| Address { port: PAGE_PORT, ..own.clone() }),
            index: Some(allocation.index),
            allocation: None,
            job: None,
            host: allocation.host.to_string(),
            zone: allocation.host.checked_rem(self.job.zones).map(|zone| format!("zone {zone}")),
            grace: GRACE,
            ..Config::new(store, Default::default(), own)
        });
        let process = Arc::new_cyclic(|me| Process { at, is_foreign, me: me.clone(), state: Mutex::default() });
        let agent = Agent { process: process.clone(), status: sidecar.status(), stop: CancellationToken::new() };
        let life = sidecar.run(agent.stop.clone().cancelled_owned()).map(move |outcome| {
            with(|world| world.net.note(format_args!("agent of {:?}: exits, {outcome:?}", world.net[at].id)));
            process.kill();
        });
        let task = tokio::task::spawn_local(simulated::within(agent.process.clone(), life));
        agent.process.state().tasks.push(task.abort_handle());
        agent
    }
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

impl simulated::Process for Process {
    fn dial(&self, address: &Address) -> BoxFuture<'static, io::Result<(DuplexStream, SocketAddr)>> {
        wire::dial(self.shared(), address.clone()).boxed()
    }

    fn ask_consul(&self, request: Request) -> BoxFuture<'static, Response> {
        consul::ask(self.shared(), request).boxed()
    }

    fn now(&self) -> Timestamp {
        with(|world| Timestamp((EPOCH + world.net.now).as_millis() as u64))
    }

    fn runs(&self, waker: &Waker) -> bool {
        let mut state = self.state();
        if state.is_frozen {
            state.waiting.push(waker.clone());
        }
        !state.is_frozen && !state.has_ended
    }

    fn owns(&self, task: AbortHandle) {
        let tasks = &mut self.state().tasks;
        tasks.retain(|task| !task.is_finished());
        tasks.push(task);
    }

    fn looks(&self) {
        self.state().looked_at = with(|world| world.net.now);
    }

    fn has_seen(&self, snapshot: &mut Snapshot) {
        with(|world| {
            if !world.sizes.portions.is_empty() {
                snapshot.sizes.clone_from(&world.sizes);
            }
            if let Some(sabotage) = world.sabotage {
                self.state().honest = Some(snapshot.clone());
                sabotage.mislead(snapshot);
            }
        });
    }

    fn has_planned(&self, snapshot: &Snapshot, plan: &mut Plan) {
        let honest = self.state().honest.take();
        with(|world| {
            world.sabotage.into_iter().for_each(|sabotage| sabotage.spoil(plan));
            let verdict = world.judge_plan(self, honest.as_ref().unwrap_or(snapshot), plan);
            world.report(verdict);
        });
    }

    fn acts_alone(&self, snapshot: &Snapshot, step: &Step) {
        let honest = self.state().honest.take();
        with(|world| {
            let verdict = world.judge_own_step(self, honest.as_ref().unwrap_or(snapshot), step);
            world.report(verdict);
        });
    }
}
