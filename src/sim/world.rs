//! All that there is in one run. A seed decides its set-up.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::Instant;

use super::checks::excuse::Excuse;
use super::checks::ledger::Ledger;
use super::checks::rules::{Verdict, Violation};
use super::consul::{Consul, REQUEST, Store};
use super::faults::event::{Event, EventMix};
use super::faults::{ArmedFault, Neighbour, Reshard};
use super::nomad::{Allocation, Job, NEW, OLD, State};
use super::redis::{At, Network, Server, Settings};
use super::sabotage::Sabotage;
use super::trace::Trace;
use crate::model::{Condition, NodeId, OnDataLoss, Phase, Request, SLOT_COUNT, Sizes, Spec};

/// `--grace`.
pub const GRACE: Duration = Duration::from_secs(10);

thread_local! {
    /// The world of the run on this thread, and when that began.
    static WORLD: RefCell<Option<(World, Instant)>> = const { RefCell::new(None) };
}

pub fn enter(world: World) {
    WORLD.set(Some((world, Instant::now())));
}

pub fn leave() -> World {
    WORLD.take().unwrap().0
}

/// Looks at the world or changes it, in one instant. The tasks of a run reach it in no other way.
pub fn with<T>(work: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| {
        let (world, began) = world.as_mut().unwrap();
        world.net.now = began.elapsed();
        work(world)
    })
}

/// What a run did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub events: u64,
    pub armed_faults: u64,
    pub seconds: u64,
    pub commands: u64,
    /// The commands that were sent to change something, refused or not, and the `CLUSTER FAILOVER`s among them.
    pub changes: u64,
    pub failovers: u64,
    pub plans: u64,
    /// The plans that were held to the truth.
    pub audits: u64,
    pub steps: u64,
    pub writes: u64,
    /// Under `host-timeout`: the elections that replicas called, and how often writes were held.
    pub elections: u64,
    pub holds: u64,
    /// How many writes each excuse let go.
    pub excused: [u64; Excuse::ALL.len()],
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.events += other.events;
        self.armed_faults += other.armed_faults;
        self.seconds += other.seconds;
        self.commands += other.commands;
        self.changes += other.changes;
        self.failovers += other.failovers;
        self.plans += other.plans;
        self.audits += other.audits;
        self.steps += other.steps;
        self.writes += other.writes;
        self.elections += other.elections;
        self.holds += other.holds;
        std::iter::zip(&mut self.excused, other.excused).for_each(|(sum, count)| *sum += count);
    }
}

pub struct World {
    pub net: Network,
    pub consul: Consul,
    pub backup: Store,
    /// The nodes of the record that a restore of Consul last brought back.
    pub restored: Option<Vec<NodeId>>,
    /// The nodes that were given the first key's slot in a forming: one for each cluster.
    pub founders: BTreeSet<NodeId>,
    pub job: Job,
    pub allocations: Vec<Allocation>,
    pub neighbour: Option<Neighbour>,
    pub ledger: Ledger,
    pub mix: EventMix,
    /// What the operator last asked for, and the index of that write.
    pub spec: Spec,
    pub spec_index: u64,
    /// What each slot holds, in a run that is balanced by memory.
    pub sizes: Sizes,
    /// Every spec so far, by index.
    pub specs: BTreeMap<u64, Spec>,
    /// How many allocations the job has beyond the spec's total.
    pub spares: u32,
    pub events_left: u32,
    /// If there are any, the events are drawn from these alone.
    pub only_events: &'static [Event],
    pub armed_faults: Vec<ArmedFault>,
    pub reshard: Option<Reshard>,
    /// When something last befell the cluster that its leader did not plan.
    pub disturbed_at: Duration,
    /// The same, but for the operator's changes to the spec, which outdate no look at the nodes.
    pub struck_at: Duration,
    /// The first rule that an agent has broken.
    pub violation: Option<Violation>,
    /// When a step was last planned or under way, or the record changed.
    pub worked_at: Duration,
    /// The same, but for introductions, which go on for as long as two nodes disagree.
    pub progress_at: Duration,
    /// When the operator last looked for a condition's advice.
    pub advised_at: Duration,
    /// When the operator last upgraded a node by hand.
    pub upgraded_at: Duration,
    /// When the last plan was made, if it called the cluster converged.
    pub converged_at: Option<Duration>,
    /// The last plan's conditions, if the trace is kept.
    pub conditions: Vec<Condition>,
    /// The key that lost a write. A run that knows it beforehand traces where it is.
    pub followed_key: Option<usize>,
    /// The hosts that are cut off from Consul for as long as there are cuts.
    pub without_consul: BTreeSet<u32>,
    pub sabotage: Option<Sabotage>,
    pub tally: Tally,
}

impl World {
    pub fn new(seed: u64, sabotage: Option<Sabotage>, trace: Trace) -> Self {
        let mut dice = Rng::with_seed(seed);
        let mix = [EventMix::Planned, EventMix::Control, EventMix::Crashes, EventMix::Crashes][(seed % 4) as usize];
        let settings = Settings {
            persistent: dice.u8(..3) != 0,
            dumps: dice.bool(),
            replica_migration: dice.u8(..4) == 0,
            full_coverage: dice.bool(),
            gossips_bans: dice.u8(..4) != 0,
        };
        let on_data_loss = if dice.u8(..4) == 0 { OnDataLoss::Recreate } else { OnDataLoss::Wait };
        let (hosts, zones) = (dice.u32(1..=12), dice.u32(0..=3));
        let lateness = [0.0, 0.05, 0.3, 0.7][dice.usize(..4)];
        trace
            .note(Duration::ZERO, format_args!("{mix:?}, {hosts} hosts, {zones} zones, {lateness} late, {settings:?}"));
        Self {
            consul: Consul::default(),
            backup: Store::default(),
            restored: None,
            founders: BTreeSet::new(),
            job: Job {
                count: 0,
                version: if dice.u8(..4) == 0 { NEW } else { OLD },
                hosts,
                zones,
                busy_until: Duration::ZERO,
            },
            allocations: Vec::new(),
            neighbour: None,
            ledger: Ledger::new(mix != EventMix::Crashes),
            mix,
            // Under a limit, slots stay open for seconds.
            spec: Spec {
                on_data_loss,
                max_keys_per_second: NonZeroU32::new([0, 0, 0, 2, 10][dice.usize(..5)]),
                ..Spec::new(1, 0).unwrap()
            },
            sizes: Sizes::default(),
            spec_index: 0,
            specs: BTreeMap::new(),
            spares: u32::from(dice.u8(..5) == 0),
            events_left: dice.u32(1..=10),
            only_events: &[],
            armed_faults: Vec::new(),
            reshard: None,
            disturbed_at: Duration::ZERO,
            struck_at: Duration::ZERO,
            violation: None,
            worked_at: Duration::ZERO,
            progress_at: Duration::ZERO,
            advised_at: Duration::ZERO,
            upgraded_at: Duration::ZERO,
            converged_at: None,
            conditions: Vec::new(),
            followed_key: None,
            without_consul: BTreeSet::new(),
            sabotage,
            tally: Tally::default(),
            net: Network::new(settings, lateness, dice, trace),
        }
    }

    pub fn disturb(&mut self) {
        (self.disturbed_at, self.struck_at) = (self.net.now, self.net.now);
    }

    /// Keeps a violation for the end of this tick.
    pub fn report(&mut self, verdict: Verdict) {
        if let Some(violation) = verdict.err().filter(|_| self.violation.is_none()) {
            self.net.note(format_args!("BROKEN {violation}"));
            self.violation = Some(violation);
        }
    }

    /// The servers of this cluster that run, or may run again.
    pub fn ours(&self) -> Vec<At> {
        let counts = |allocation: &Allocation| match allocation.state {
            State::Ended => false,
            State::Lost => !allocation.timers.is_empty(),
            _ => !allocation.stranger,
        };
        (0..self.allocations.len()).filter(|&at| counts(&self.allocations[at])).collect()
    }

    /// Something has happened that is as bad as a crash, whatever the mix of events was.
    pub fn expect_crashes(&mut self) {
        self.mix = EventMix::Crashes;
        self.ledger.allow_excuses();
    }

    /// A client adds to a key, or now and then deletes it.
    pub fn write(&mut self, key: usize) {
        // Clients find the nodes by their health, which founders lack until they have met.
        if self.formed() {
            let ours = self.ours();
            self.ledger.write(&mut self.net, &ours, key);
        }
    }

    fn formed(&self) -> bool {
        let record = self.consul.store.record();
        let is_whole = |server: &Server| server.rows.values().map(|row| row.slots.len()).sum::<usize>() == SLOT_COUNT;
        self.ledger.writes() > 0
            || record.is_some_and(|record| record.phase == Phase::Formed) && self.net.servers.iter().any(is_whole)
    }

    pub fn update_ledger(&mut self) {
        let ours = self.ours();
        let verdict = self.ledger.catch_up(&mut self.net, &ours);
        self.report(verdict);
    }

    /// Whether the scheduler and Consul have nothing more in store.
    pub fn is_undisturbed(&self) -> Result<(), String> {
        let busy = |allocation: &Allocation| {
            !allocation.timers.is_empty() || matches!(allocation.state, State::Stopping { .. })
        };
        let running = self.running();
        let placed = running.len() as u32 == self.wanted_count() && self.consul.members().count() == running.len();
        let upgraded = running.iter().all(|&at| self.net[at].version == self.job.version) || !self.can_spare_one();
        let answered = self.consul.store.read::<Request>(REQUEST).is_none_or(|request| request.answer.is_some());
        match (
            self.allocations.iter().any(busy)
                || !self.consul.is_up()
                || self.neighbour.is_some()
                || self.reshard.is_some()
                || !self.net.cuts.is_empty(),
            placed,
            upgraded,
            answered,
        ) {
            (true, ..) => Err("the scheduler is at work".into()),
            (_, false, ..) => Err("the job does not have its count".into()),
            (_, _, false, _) => Err("the upgrade is stuck".into()),
            (_, _, _, false) => Err("a request has no answer".into()),
            _ => Ok(()),
        }
    }
}
