//! What happens to a cluster: the operator's changes, trouble for agents and Consul, and crashes.

use std::time::Duration;

use super::agent::CLUSTER;
use super::consul::{PAUSED, SCALING, Store};
use super::redis::{At, Disk, KEY_COUNT, Life, Order, address};
use super::sabotage::Sabotage;
use super::scheduler::{NEW, RESTART_DELAY, State, Timer};
use super::trace::Trace;
use super::world::{Weather, World};
use crate::model::{Action, Pause, SlotSet, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Scale,
    Replace,
    Upgrade,
    TogglePause,
    AskForFailover,
    SpoilSpec,
    KillAgent,
    PauseAgent,
    EndSession,
    StopConsul,
    WipeConsul,
    RestoreConsul,
    Bar,
    Intrude,
    MoveByHand,
    KillRedis,
    PauseRedis,
    CutOff,
    LoseHost,
    Relocate,
    RelocateAll,
    StopUnready,
    FailOverByHand,
    BlackHole,
    Misname,
    ReuseAddress,
    CopyDisk,
    LockOut,
    ForbidFailover,
    Partition,
    LoseShard,
    KillBoth,
    FillUp,
    ResetStats,
    ForgetByHand,
    ReplicateByHand,
}
use Event::*;

/// An event that is listed twice is twice as likely.
const PLANNED: &[Event] = &[Scale, Scale, Scale, Scale, Replace, Replace, Upgrade, TogglePause, AskForFailover];
const CONTROL: &[Event] = &[
    Scale,
    Scale,
    SpoilSpec,
    KillAgent,
    KillAgent,
    PauseAgent,
    PauseAgent,
    EndSession,
    StopConsul,
    WipeConsul,
    RestoreConsul,
    Bar,
    Intrude,
    MoveByHand,
    BlackHole,
    Misname,
    FillUp,
];
const CRASHES: &[Event] = &[
    KillRedis,
    KillRedis,
    KillRedis,
    KillRedis,
    PauseRedis,
    PauseRedis,
    CutOff,
    LoseHost,
    LoseHost,
    LoseHost,
    Relocate,
    RelocateAll,
    StopUnready,
    FailOverByHand,
    ReuseAddress,
    CopyDisk,
    LockOut,
    ForbidFailover,
    LoseShard,
    LoseShard,
    KillBoth,
    KillBoth,
    PauseRedis,
    StopUnready,
    StopUnready,
    ResetStats,
    ForgetByHand,
    ReplicateByHand,
];
/// Beside partitions, under `host-timeout`.
const HOSTS: &[Event] = &[LoseHost, LoseHost, Scale, Replace, KillAgent, PauseAgent, PauseRedis, KillRedis, StopConsul];

/// In a run of failovers.
const FAILOVERS: &[Event] = &[
    StopUnready,
    StopUnready,
    StopUnready,
    KillRedis,
    KillBoth,
    PauseRedis,
    PauseRedis,
    CutOff,
    LoseShard,
    AskForFailover,
];

impl World {
    /// A run in which the counts stay, and nearly every event calls for a failover. Moves take most of the others' time.
    pub(super) fn of_failovers(seed: u64, sabotage: Option<Sabotage>, trace: Trace) -> Self {
        let mut world = Self::new(seed, sabotage, trace);
        world.expect_crashes();
        (world.weather, world.events_left) = (Weather::Failovers, 12);
        world
    }

    /// A run with just these events, so that few seeds are needed to reach what they lead to.
    pub(super) fn of_events(events: &'static [Event], seed: u64, sabotage: Option<Sabotage>) -> Self {
        let mut world = Self::of_failovers(seed, sabotage, Trace::default());
        if events.contains(&Scale) {
            (world.weather, world.events_left) = (Weather::Crashes, 6);
        }
        Self { only_events: events, ..world }
    }

    /// Makes one thing happen, of the kinds that this run's weather allows.
    pub(super) fn strike(&mut self) {
        let kinds: &[&[Event]] = match self.weather {
            _ if !self.only_events.is_empty() => &[self.only_events],
            _ if self.wish.host_timeout.is_some() => &[&[Partition], &[Partition], HOSTS],
            Weather::Planned => &[PLANNED],
            Weather::Failovers => &[FAILOVERS],
            Weather::Control => &[CONTROL],
            Weather::Crashes => &[&[Scale], PLANNED, CONTROL, CRASHES, CRASHES, CRASHES],
        };
        let kind = kinds[self.net.dice.usize(..kinds.len())];
        let event = kind[self.net.dice.usize(..kind.len())];
        let Some(at) = self.victim(event) else { return };
        self.net.note(format_args!("EVENT {event:?}, near {:?}", self.net[at].id));
        self.tally.events += 1;
        if self.net.chance(0.7) {
            self.lay_ambush(event);
        }
        // Agents that act without their leader are otherwise seldom seen at work.
        if self.weather.has_crashes() && self.net.chance(0.3) {
            self.apply(StopConsul, at);
        }
        self.apply(event, at);
    }

    /// Now and then, another blow falls on a server's shard while that server is out of action.
    fn overlap(&mut self, at: At, timer: Timer) {
        let span = self.net.dice.u64(500..30_000);
        self.after(at, span..span + 1, timer);
        let others: Vec<_> = self.kin(at).into_iter().filter(|other| *other != at).collect();
        if let Some(other) = self.net.dice.choice(others).filter(|_| self.events_left > 0 && self.net.dice.bool()) {
            let blow = [KillBoth, KillBoth, KillRedis, Relocate, LoseHost, StopUnready][self.net.dice.usize(..6)];
            self.after(other, span / 2..span, Timer::Strike(blow));
        }
    }

    /// Trouble seeks out the leader and its shard, the ends of a move, and the rest of a shard that is in trouble already.
    fn victim(&mut self, event: Event) -> Option<At> {
        let mut running = self.running();
        running.retain(|&at| !self.allocations[at].stranger);
        let leads = |at: At| self.allocations[at].agent.as_ref().is_some_and(|agent| agent.status.borrow().leader);
        let exposed = |at: &At| match event {
            KillAgent | PauseAgent | EndSession | BlackHole => leads(*at),
            PauseRedis | CutOff => self.net[*at].has_marks() || self.kin(*at).into_iter().any(leads),
            StopUnready | Replace => !self.net[*at].slots().is_empty(),
            _ => {
                self.net[*at].has_marks()
                    || (self.is_up(*at) && self.kin(*at).into_iter().any(|other| !self.is_up(other)))
            }
        };
        let exposed: Vec<_> = running.iter().copied().filter(exposed).collect();
        let among = if !exposed.is_empty() && self.net.chance(0.6) { exposed } else { running };
        self.net.dice.choice(among)
    }

    pub(super) fn apply(&mut self, event: Event, at: At) {
        let (now, runs) = (self.net.now, self.net[at].life == Life::Running);
        let is_at_rest = |world: &Self| world.is_undisturbed().and(world.is_converged()).is_ok();
        (self.disturbed_at, self.allocations[at].touched_at) = (now, now);
        if !matches!(event, Scale | SpoilSpec) {
            self.disturb();
        }
        match event {
            Scale => self.scale(),
            Replace if self.is_healthy() && self.can_spare_one() => self.stop_somehow(at),
            StopUnready => self.stop_somehow(at),
            Upgrade => self.job.version = NEW,
            TogglePause if !self.consul.remove(PAUSED) => {
                self.consul.write(PAUSED, &Pause { reason: String::new(), since: Timestamp(0) });
            }
            AskForFailover => {
                if let Some(from) = self.net[at].follows() {
                    self.request(Action::FailOver { from: from.into(), to: self.net[at].id.into() });
                }
            }
            SpoilSpec if self.net.dice.bool() => drop(self.consul.remove(SCALING)),
            SpoilSpec => self.consul.write_spec(CLUSTER, "primary-count: 0\nreplica-count: 0"),
            KillAgent if self.allocations[at].agent.take().is_some() => self.after(at, 500..40_000, Timer::StartAgent),
            PauseAgent => {
                self.allocations[at].agent.iter().for_each(|agent| agent.process.state().is_frozen = true);
                self.after(at, 1_000..25_000, Timer::ResumeAgent);
            }
            EndSession => self.consul.expel(|member| member.address == address(self.net[at].port)),
            StopConsul => self.consul.stop(now + self.net.up_to(40_000)),
            WipeConsul => self.consul.replace(Store::default()),
            RestoreConsul => {
                self.restored = self.backup.record().map(|record| record.nodes.keys().copied().collect());
                self.consul.replace(self.backup.clone());
            }
            Bar => {
                self.allocations[at].barred = true;
                self.after(at, 500..30_000, Timer::Unbar);
            }
            Intrude => self.intrude(),
            MoveByHand if runs => self.move_by_hand(at),
            KillRedis if self.net[at].life != Life::Down => {
                self.net.kill(at);
                let (delay, disk) = (RESTART_DELAY.as_millis() as u64, self.some_disk());
                self.after(at, delay..delay * 4, Timer::StartRedis(disk));
            }
            PauseRedis if runs => {
                self.net.pause(at);
                self.overlap(at, Timer::ResumeRedis);
            }
            CutOff => {
                self.net.cut_off(at);
                self.overlap(at, Timer::Reconnect);
            }
            LoseHost => self.lose_host(at),
            Partition => self.partition(at),
            Relocate => self.relocate(at),
            KillBoth if self.allocations[at].state == State::Running => {
                self.halt(at);
                let disk = self.some_disk();
                self.restart_later(at, disk, 30_000);
            }
            LoseShard => self.lose_shard(at),
            FillUp if !self.net[at].importing.is_empty() => {
                self.net[at].room = Some(self.net[at].key_count() + self.net.dice.usize(..2));
                self.after(at, 2_000..15_000, Timer::MakeRoom);
            }
            ResetStats => self.net[at].received = 0,
            ForgetByHand if !self.net[at].is_primary() && is_at_rest(self) => self.forget_by_hand(at),
            ReplicateByHand if !self.net[at].is_primary() && is_at_rest(self) => self.replicate_by_hand(at),
            RelocateAll => self.running().into_iter().for_each(|at| self.relocate(at)),
            FailOverByHand if runs && self.net[at].in_sync() => drop(self.net.fail_over(at, Order::Plain)),
            BlackHole => {
                self.allocations[at].agent.iter().for_each(|agent| agent.process.state().is_unheard = true);
                self.apply(EndSession, at);
                self.after(at, 1_000..15_000, Timer::ResumeAgent);
            }
            Misname if self.neighbour.is_none() => self.misname(at),
            ReuseAddress if runs && !self.net[at].is_primary() && self.neighbour.is_none() => self.reuse_address(at),
            CopyDisk if is_at_rest(self) => self.copy_disk(at),
            LockOut if !self.net[at].is_primary() => {
                self.net[at].locked_out = true;
                self.after(at, 20_000..120_000, Timer::Reconnect);
            }
            ForbidFailover if !self.net[at].is_primary() => {
                self.net[at].no_failover = true;
                self.after(at, 20_000..120_000, Timer::AllowFailover);
            }
            _ => {}
        }
    }

    /// A copy of a node's data folder is started on another port, with an agent, just as the counts change.
    fn copy_disk(&mut self, at: At) {
        let copy = self.place(self.allocations[at].index);
        self.net.copy_disk(copy, at);
        self.after(copy, 5_000..40_000, Timer::Evict);
        self.allocations[copy].timers.push((self.net.now + Duration::from_secs(2), Timer::Scale));
    }

    /// An allocation dies with its disk, and the scheduler hears of it at once.
    pub(super) fn lose(&mut self, at: At) {
        self.halt(at);
        self.ledger.destroyed(&self.net, &self.ours(), at);
        (self.allocations[at].state, self.allocations[at].timers) = (State::Ended, Vec::new());
    }

    fn stop_somehow(&mut self, at: At) {
        let sticky = self.net.dice.bool();
        self.stop(at, sticky);
    }

    pub(super) fn some_disk(&mut self) -> Disk {
        [Disk::Wiped, Disk::WithoutKeys, Disk::Old].get(self.net.dice.usize(..8)).copied().unwrap_or(Disk::Kept)
    }

    fn halt(&mut self, at: At) {
        self.net.kill(at);
        let allocation = &mut self.allocations[at];
        allocation.agent = None;
        allocation.timers.retain(|(_, timer)| {
            matches!(timer, Timer::Reconnect | Timer::Unbar | Timer::Evict | Timer::AllowFailover | Timer::MakeRoom)
        });
    }

    fn lose_host(&mut self, at: At) {
        let host = self.allocations[at].host;
        let whole = self.net.chance(0.3);
        // A node that is being stopped is left to that.
        for other in self.running() {
            if other == at || whole && self.allocations[other].host == host {
                self.halt(other);
                self.allocations[other].state = State::Lost;
                if self.net.dice.bool() && !self.allocations[other].stranger {
                    self.after(other, 5_000..120_000, Timer::Return);
                } else {
                    self.ledger.destroyed(&self.net, &self.ours(), other);
                    self.allocations[other].timers.clear();
                }
            }
        }
        self.job.busy_until = self.net.now + self.net.up_to(20_000);
    }

    /// Both tasks end at once, and start again from their disk on a new address.
    fn relocate(&mut self, at: At) {
        if self.allocations[at].state == State::Running {
            self.halt(at);
            self.net.relocate(at);
            self.restart_later(at, Disk::Kept, 10_000);
        }
    }

    /// All nodes of a shard die with their agents. Each returns in its own time, on some address and with some disk.
    fn lose_shard(&mut self, at: At) {
        for member in self.kin(at) {
            self.halt(member);
            if self.net.chance(0.7) {
                self.net.relocate(member);
            }
            let disk = self.some_disk();
            self.restart_later(member, disk, 10_000);
        }
    }

    fn restart_later(&mut self, at: At, disk: Disk, most_millis: u64) {
        let delay = self.net.dice.u64(1_000..most_millis);
        self.after(at, delay..delay + 1, Timer::StartRedis(disk));
        self.after(at, delay + 1..delay + 2_000, Timer::StartAgent);
    }

    /// An agent is started beside a node that holds somebody else's keys.
    fn intrude(&mut self) {
        let recorded = self.consul.store.record().is_some() && self.ledger.writes() > 0;
        let Some(index) = self.job.count.checked_sub(1).filter(|_| recorded) else { return };
        let at = self.place(index);
        self.allocations[at].stranger = true;
        self.net[at].keys = [1; KEY_COUNT];
        if self.net.dice.bool() {
            self.net.add_slots(at, &SlotSet::all().take(9_000)).unwrap();
        }
        self.after(at, 5_000..30_000, Timer::Evict);
    }

    /// The time until the next event. They come in bursts, so that each strikes the repair of the last.
    pub(super) fn lull(&mut self) -> Duration {
        let most =
            [1_000, 3_000, 8_000, 20_000][self.net.dice.usize(usize::from(self.weather == Weather::Failovers) * 2..4)];
        self.net.up_to(most)
    }
}
