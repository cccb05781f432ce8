//! One run: a seed decides the set-up and every event; then the trouble stops, and the cluster must come to rest.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;

use super::consul::{Consul, Store};
use super::excuse::Excuse;
use super::ledger::Ledger;
use super::neighbour::Neighbour;
use super::redis::{At, KEY_COUNT, Life, Network, Server, Settings};
use super::rules::{Rule, Verdict};
use super::sabotage::Sabotage;
use super::scheduler::{Allocation, Job, OLD, State};
use super::silence;
use super::trace::Trace;
use crate::model::{Condition, NodeId, OnDataLoss, Phase, SLOT_COUNT, Sizes, Spec};

/// `--grace`.
pub const GRACE: Duration = Duration::from_secs(30);
/// How long after the last event, or the last upgrade by hand, the cluster must have converged.
const BOUND: Duration = Duration::from_secs(600);
/// How long it must then plan nothing: past the grace period and Redis's ban on forgotten nodes.
const REST: Duration = Duration::from_secs(70);

const TICK: Duration = Duration::from_millis(1);

/// Which events a run has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weather {
    /// Scaling, replacements, upgrades and the operator's commands. No write may be lost.
    Planned,
    /// Scaling, while agents and Consul fail and Redis does not. No write may be lost.
    Control,
    /// All of those, and Redis fails too.
    Crashes,
}

/// What a run did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub events: u64,
    pub plans: u64,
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
        self.plans += other.plans;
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
    pub weather: Weather,
    /// What the operator last asked for, and the index of that write.
    pub wish: Spec,
    /// What each slot holds, in a run that is balanced by memory.
    pub sizes: Sizes,
    pub wish_index: u64,
    /// Every wish so far, by index.
    pub wishes: BTreeMap<u64, Spec>,
    /// How many allocations the job has beyond the spec's total.
    pub spares: u32,
    pub events_left: u32,
    /// The most phases of moves that fit into one round.
    pub move_speed: usize,
    /// The first key of a slot that takes longer to move than a stop may take.
    pub heavy_key: Option<usize>,
    /// How many leaders there have been.
    pub terms: u32,
    /// When the last of them took the lock.
    pub elected_at: Duration,
    /// When a step was last planned or under way, or the record changed.
    pub worked_at: Duration,
    /// The same, but for introductions, which go on for as long as two nodes disagree.
    pub progress_at: Duration,
    /// When the operator last upgraded a node by hand.
    pub upgraded_at: Duration,
    /// The last plan called the cluster converged.
    pub reported_converged: bool,
    /// The last plan's conditions, if the trace is kept.
    pub conditions: Vec<Condition>,
    /// The key that lost a write. A run that knows it beforehand traces where it is.
    pub followed_key: Option<usize>,
    /// The server beside the agent whose turn it is.
    pub acting: Option<At>,
    /// The hosts that are cut off from Consul for as long as there are cuts.
    pub without_consul: BTreeSet<u32>,
    pub sabotage: Option<Sabotage>,
    pub tally: Tally,
}

impl World {
    pub fn new(seed: u64, sabotage: Option<Sabotage>, trace: Trace) -> Self {
        let mut dice = Rng::with_seed(seed);
        let weather = [Weather::Planned, Weather::Control, Weather::Crashes, Weather::Crashes][(seed % 4) as usize];
        let settings = Settings {
            persistent: dice.bool(),
            replica_migration: dice.u8(..4) == 0,
            full_coverage: dice.bool(),
            gossips_bans: dice.u8(..4) != 0,
        };
        let on_data_loss = if dice.u8(..4) == 0 { OnDataLoss::Recreate } else { OnDataLoss::Wait };
        let (hosts, zones) = (dice.u32(1..=12), dice.u32(0..=3));
        trace.note(Duration::ZERO, format_args!("{weather:?}, {hosts} hosts, {zones} zones, {settings:?}"));
        Self {
            consul: Consul::default(),
            backup: Store::default(),
            restored: None,
            founders: BTreeSet::new(),
            job: Job { count: 0, version: OLD, hosts, zones, busy_until: Duration::ZERO },
            allocations: Vec::new(),
            neighbour: None,
            ledger: Ledger::new(weather != Weather::Crashes),
            weather,
            wish: Spec { on_data_loss, ..Spec::new(1, 0).unwrap() },
            sizes: Sizes::default(),
            wish_index: 0,
            wishes: BTreeMap::new(),
            spares: u32::from(dice.u8(..5) == 0),
            events_left: dice.u32(1..=12),
            move_speed: [5, 15, 60][dice.usize(..3)],
            heavy_key: (dice.u8(..3) == 0).then(|| dice.usize(..KEY_COUNT / 2) * 2),
            terms: 0,
            elected_at: Duration::ZERO,
            worked_at: Duration::ZERO,
            progress_at: Duration::ZERO,
            upgraded_at: Duration::ZERO,
            reported_converged: false,
            conditions: Vec::new(),
            followed_key: None,
            acting: None,
            without_consul: BTreeSet::new(),
            sabotage,
            tally: Tally::default(),
            net: Network::new(settings, dice, trace),
        }
    }

    pub fn run(&mut self) -> Verdict {
        self.net.lateness = [0.0, 0.05, 0.3][self.net.dice.usize(..3)];
        self.scale();
        // The other runs are struck while they form.
        if self.net.chance(0.85) {
            self.converge()?;
            (0..KEY_COUNT).for_each(|key| self.write(key));
            self.round(Duration::from_millis(100))?;
        }
        while self.events_left > 0 {
            self.strike();
            self.events_left -= 1;
            let next = self.net.now + self.lull();
            while self.net.now < next || self.has_twins() {
                let span = self.pace().min(next.checked_sub(self.net.now).unwrap_or(Duration::MAX).max(TICK));
                self.round(span)?;
                if self.net.servers.iter().any(|server| server.life == Life::Running && server.has_marks())
                    && !self.has_twins()
                    && self.net.chance(0.15)
                {
                    break;
                }
            }
        }
        self.net.note(format_args!("the trouble stops"));
        self.tidy_up();
        self.converge()?;
        self.rest()?;
        (self.tally.writes, self.tally.excused) = (self.ledger.writes().into(), self.ledger.excused);
        self.ledger.verify(&self.net, &self.ours()).or_else(|(key, loss)| {
            self.followed_key = Some(key);
            Rule::Promise.broken(loss)
        })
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

    /// Something has happened that is as bad as a crash, whatever the weather was.
    pub(super) fn expect_crashes(&mut self) {
        self.weather = Weather::Crashes;
        self.ledger.relent();
    }

    /// Time passes in small steps while the leader is at work, and in large ones while all wait.
    fn pace(&mut self) -> Duration {
        if self.is_any_host_silent() {
            return silence::TICK;
        }
        let idle = self.net.now - self.worked_at;
        (idle / 2).clamp(Duration::from_millis(200), Duration::from_secs(2)) + self.net.up_to(300)
    }

    fn round(&mut self, span: Duration) -> Verdict {
        self.net.advance(span);
        self.consul.advance(self.net.now);
        self.update_ledger();
        self.schedule()?;
        self.lose_patience();
        for _ in 0..2 {
            let key = self.net.dice.usize(..KEY_COUNT);
            self.write(key);
        }
        self.allocations.iter_mut().for_each(|allocation| allocation.has_agent = allocation.agent.is_some());
        self.run_neighbour()?;
        let mut order: Vec<_> = (0..self.allocations.len()).collect();
        self.net.dice.shuffle(&mut order);
        order.into_iter().try_for_each(|at| self.run_agent(at, span))?;
        self.acting = None;
        if let Some(key) = self.followed_key {
            let holders = self.ours().into_iter().map(|at| &self.net[at]).filter(|server| server.keys[key] > 0);
            let values: Vec<_> = holders.map(|server| format!("{:?}={:b}", server.id, server.keys[key])).collect();
            self.net.trace.note_change(self.net.now, "key", values.join(" "));
        }
        Ok(())
    }

    pub(super) fn write(&mut self, key: usize) {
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

    pub(super) fn update_ledger(&mut self) {
        let ours = self.ours();
        self.ledger.catch_up(&mut self.net, &ours);
    }

    fn converge(&mut self) -> Verdict {
        let start = self.net.now;
        loop {
            let span = self.pace();
            self.round(span)?;
            let reported = self.reported_converged.then_some(()).ok_or("the leader does not say so".to_owned());
            match self.is_undisturbed().and_then(|()| self.is_converged()).and(reported) {
                Ok(()) => return Ok(()),
                Err(why) if self.net.now > start.max(self.upgraded_at) + BOUND => return Rule::Convergence.broken(why),
                Err(_) => {}
            }
        }
    }

    /// Whether the scheduler and Consul have nothing more in store.
    pub(super) fn is_undisturbed(&self) -> Result<(), String> {
        let busy = |allocation: &Allocation| {
            !allocation.timers.is_empty() || matches!(allocation.state, State::Stopping { .. })
        };
        let running = self.running();
        let placed = running.len() as u32 == self.wished_count() && self.consul.members().count() == running.len();
        let upgraded = running.iter().all(|&at| self.net[at].version == self.job.version) || !self.can_spare_one();
        let answered = self.consul.store.request.as_ref().is_none_or(|request| request.answer.is_some());
        match (
            self.allocations.iter().any(busy)
                || !self.consul.is_up()
                || self.neighbour.is_some()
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

    /// A converged cluster stays so. Its leader may still spread primaries, but must then plan nothing.
    fn rest(&mut self) -> Verdict {
        let deadline = self.net.now + BOUND;
        let start = self.net.now;
        while self.net.now - self.worked_at.max(start) < REST {
            let span = if self.net.now - self.worked_at.max(start) > Duration::from_secs(1) {
                Duration::from_secs(9)
            } else {
                self.pace()
            };
            self.round(span)?;
            if self.net.now > deadline {
                return Rule::Convergence.broken("the leader never stops planning");
            }
        }
        self.is_converged().or_else(|why| Rule::Convergence.broken(format!("at rest, {why}")))
    }
}
