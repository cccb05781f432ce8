//! What a script is written in: form a cluster, strike, wait in simulated time, and look.
//!
//! Nodes are numbered in the order of their starts. Clients write all the while, and the rules are judged as in any run.

use std::num::NonZeroU32;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::time::Duration;

use futures::FutureExt;

use crate::model::{AgentStatus, Reason, SlotSet, Spec, Status};
use crate::sim::agent::Agent;
use crate::sim::checks::ledger::Ledger;
use crate::sim::consul::STATUS;
use crate::sim::faults::event::{Event, EventMix};
use crate::sim::nomad::{Job, OLD};
use crate::sim::redis::{At, KEY_COUNT, Settings, holds};
use crate::sim::run;
use crate::sim::trace::Trace;
use crate::sim::world::{World, with};

/// Each script is played with this many seeds. They decide the node IDs, how late messages are, and whether bans spread.
const SEEDS: u64 = 2;
/// How long a script waits for anything.
const PATIENCE: Duration = Duration::from_secs(120);

/// A primary that owns slots, and its replicas.
#[derive(Clone, Debug, PartialEq)]
pub struct Shard {
    pub primary: At,
    pub replicas: Vec<At>,
    pub slots: SlotSet,
}

/// Plays a script, and then demands every promised write. Prints the trace if that fails.
pub fn play(script: impl AsyncFn()) {
    for seed in 0..SEEDS {
        let story = async {
            script().await;
            with(|world| world.ledger.verify(&world.net, &world.ours())).unwrap();
        };
        let (world, outcome) = World::scripted(seed).run_with(AssertUnwindSafe(story).catch_unwind());
        if let Err(panic) = outcome {
            println!("seed {seed}:\n{}", world.net.trace.into_text());
            resume_unwind(panic);
        }
    }
}

/// Forms a cluster that node 0's agent leads, waits until all are ready, and writes every key.
pub async fn form(primaries: usize, replicas: usize) -> Vec<Shard> {
    set_spec(primaries, replicas, None);
    add_node();
    until("the first agent leads", |world| world.leader() == Some(0)).await;
    for _ in 1..primaries + replicas {
        add_node();
    }
    until("all are ready", |world| world.ours().into_iter().all(|at| world.answers_ready(at))).await;
    let shards = converged().await;
    with(|world| (0..KEY_COUNT).for_each(|key| world.write(key)));
    assert!(with(|world| world.ledger.writes()) as usize >= KEY_COUNT / 2, "the cluster takes no writes");
    throughout(Duration::from_secs(2), "the cluster stays converged", |world| world.is_converged().is_ok()).await;
    shards
}

pub fn set_spec(primaries: usize, replicas: usize, max_keys_per_second: Option<NonZeroU32>) {
    with(|world| {
        world.spec = Spec { max_keys_per_second, ..Spec::new(primaries, replicas).unwrap() };
        world.write_spec();
    });
}

/// Starts an empty node and its agent, with the lowest free index.
pub fn add_node() -> At {
    with(|world| {
        let is_free = |index: &u32| world.running().iter().all(|&at| world.allocations[at].index != *index);
        world.place((0..).find(is_free).unwrap())
    })
}

/// For the events that do not end by themselves.
pub fn strike(event: Event, at: At) {
    with(|world| {
        world.net.note(format_args!("EVENT {event:?}, near {:?}", world.net[at].id));
        world.apply(event, at);
    });
}

/// Kills a node and its agent. The ledger then excuses what a crash explains.
pub fn kill(at: At) {
    with(|world| {
        world.disturb();
        world.expect_crashes();
        world.lose(at);
    });
}

/// Kills an agent, and ends its session.
pub fn remove_agent(at: At) {
    with(|world| world.allocations[at].agent = None);
    strike(Event::EndSession, at);
}

/// Waits until `goal` holds.
pub async fn until(what: &str, goal: impl Fn(&World) -> bool) {
    let end = now() + PATIENCE;
    while !with(|world| goal(world)) {
        assert!(now() < end, "waited in vain until {what}");
        tick().await;
    }
}

/// Lets `span` pass, and fails as soon as `check` does.
pub async fn throughout(span: Duration, what: &str, check: impl Fn(&World) -> bool) {
    let end = now() + span;
    let wait = async {
        while now() < end {
            tick().await;
        }
    };
    meanwhile(wait, what, check).await;
}

/// Waits for `work`, and fails if `check` does at any tick of it.
pub async fn meanwhile<T>(work: impl Future<Output = T>, what: &str, check: impl Fn(&World) -> bool) -> T {
    let mut work = std::pin::pin!(work);
    std::future::poll_fn(|context| {
        let polled = work.as_mut().poll(context);
        assert!(with(|world| check(world)), "it is not so that {what}");
        polled
    })
    .await
}

/// Waits until the leader has published that the cluster is as last asked for, and the servers bear it out.
pub async fn converged() -> Vec<Shard> {
    until("the cluster has converged", |world| {
        let is_said = world.published().is_some_and(|status| status.converged && status.spec_index == world.spec_index);
        is_said && world.converged_at.is_some_and(|at| at > world.disturbed_at) && world.is_converged().is_ok()
    })
    .await;
    with(|world| world.shards())
}

/// The primaries and replicas, lowest number first.
pub fn members(shards: &[Shard]) -> Vec<At> {
    let mut members: Vec<_> = shards.iter().flat_map(|shard| shard.replicas.iter().chain([&shard.primary])).collect();
    members.sort_unstable();
    members.into_iter().copied().collect()
}

fn now() -> Duration {
    with(|world| world.net.now)
}

async fn tick() {
    run::tick().await.unwrap_or_else(|violation| panic!("{violation}"));
}

impl World {
    /// A world of one host, in which only the script starts and stops nodes, and no write may be lost.
    fn scripted(seed: u64) -> Self {
        let mut world = Self::new(seed, None, Trace::kept());
        let gossips_bans = seed.is_multiple_of(2);
        world.net.settings = Settings { persistent: true, full_coverage: true, gossips_bans, ..Settings::default() };
        world.net.note(format_args!("the script sets one host, and {:?}", world.net.settings));
        world.job = Job { count: 0, version: OLD, hosts: 1, zones: 0, busy_until: Duration::MAX };
        // The job has room for any node, and with an event left the operator follows no advice.
        (world.spares, world.events_left) = (10, 1);
        (world.mix, world.ledger) = (EventMix::Control, Ledger::new(true));
        world
    }

    pub fn agent(&self, at: At) -> &Agent {
        self.allocations[at].agent.as_ref().expect("the node has no agent")
    }

    /// What an agent that runs answers `/status` and the health routes from.
    pub fn status_of(&self, at: At) -> Option<AgentStatus> {
        let agent = self.allocations[at].agent.as_ref().filter(|agent| !agent.process.state().has_ended)?;
        Some(agent.status.borrow().clone())
    }

    /// `/live` and `/ready`.
    pub fn answers_ready(&self, at: At) -> bool {
        self.status_of(at).is_some_and(|status| status.not_ready_because.is_none())
    }

    pub fn says_it_leads(&self, at: At) -> bool {
        self.status_of(at).is_some_and(|status| status.leader)
    }

    /// The node of the agent that last published a status.
    pub fn leader(&self) -> Option<At> {
        let index = self.published()?.leader.index?;
        self.running().into_iter().find(|&at| self.allocations[at].index == index)
    }

    /// The status in Consul.
    pub fn published(&self) -> Option<Status> {
        self.consul.store.read(STATUS)
    }

    pub fn reports(&self, reason: Reason) -> bool {
        self.published().expect("there is no status").conditions.iter().any(|condition| condition.reason == reason)
    }

    /// The shards as the servers have them, in the order of their slots.
    pub fn shards(&self) -> Vec<Shard> {
        let shard = |primary: At| Shard {
            primary,
            replicas: self
                .ours()
                .into_iter()
                .filter(|&at| self.net[at].follows() == Some(self.net[primary].id))
                .collect(),
            slots: self.net[primary].slots().clone(),
        };
        let mut shards: Vec<_> = self.ours().into_iter().map(shard).filter(|shard| !shard.slots.is_empty()).collect();
        shards.sort_by_key(|shard| shard.slots.iter().next());
        shards
    }

    /// No client would get an error, though it may have to wait while writes are held.
    pub fn serves_every_key(&self) -> bool {
        let mut serving = self.ours();
        serving.retain(|&at| self.is_up(at) && self.net[at].state_ok(self.net.settings, self.net.now));
        (0..KEY_COUNT).all(|key| serving.iter().any(|&at| holds(self.net[at].slots(), key)))
    }
}
