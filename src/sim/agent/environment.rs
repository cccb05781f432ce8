//! Starts an agent, with the world in place of its network, its clock and its Consul.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::io::DuplexStream;
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;

use super::transport::dial;
use super::{Agent, CLUSTER, PAGE_PORT, Process};
use crate::agent::{Config, Sidecar};
use crate::consul::{Client, Settings, Store};
use crate::environment::simulated::{self, Request, Response};
use crate::model::{Address, Plan, Snapshot, Step, Timestamp};
use crate::sim::consul::api::ask;
use crate::sim::redis::{At, EPOCH, address};
use crate::sim::world::{GRACE, World, with};

impl World {
    /// Starts an agent of `cluster` beside a server.
    pub fn start_agent(&self, at: At, cluster: &str) -> Agent {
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

impl simulated::Process for Process {
    fn dial(&self, address: &Address) -> BoxFuture<'static, io::Result<(DuplexStream, SocketAddr)>> {
        dial(self.shared(), address.clone()).boxed()
    }

    fn ask_consul(&self, request: Request) -> BoxFuture<'static, Response> {
        ask(self.shared(), request).boxed()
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
