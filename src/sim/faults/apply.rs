//! What each event does: the operator's changes, trouble for agents and Consul, crashes and partitions.

use std::collections::BTreeSet;
use std::time::Duration;

use super::event::Event::{self, *};
use crate::model::{Action, Pause, SlotSet, Timestamp};
use crate::sim::agent::CLUSTER;
use crate::sim::consul::{PAUSED, SCALING, Store};
use crate::sim::nomad::{NEW, RESTART_DELAY, State, Timer};
use crate::sim::redis::{At, Cut, Disk, KEY_COUNT, Life, Order, address};
use crate::sim::world::World;

impl World {
    pub fn apply(&mut self, event: Event, at: At) {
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
            Misname if self.neighbour.is_none() => self.start_neighbour(at),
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

    /// Now and then, another blow falls on a server's shard while that server is out of action.
    fn overlap(&mut self, at: At, timer: Timer) {
        let span = self.net.dice.u64(500..30_000);
        self.after(at, span..span + 1, timer);
        let others: Vec<_> = self.shard_of(at).into_iter().filter(|other| *other != at).collect();
        if let Some(other) = self.net.dice.choice(others).filter(|_| self.events_left > 0 && self.net.dice.bool()) {
            let blow = [KillBoth, KillBoth, KillRedis, Relocate, LoseHost, StopUnready][self.net.dice.usize(..6)];
            self.after(other, span / 2..span, Timer::Strike(blow));
        }
    }

    /// Cuts a server's host, or some hosts with it, from one or all of the others, in one direction or both.
    fn partition(&mut self, at: At) {
        let (own, hosts, dice) = (self.net.hosts[at], self.job.hosts, &mut self.net.dice);
        let more = if dice.u8(..3) == 0 { dice.u32(1..=hosts / 2) } else { 0 };
        let near: BTreeSet<_> = (0..more).map(|_| dice.u32(..hosts)).chain([own]).collect();
        let mut far: BTreeSet<_> = (0..hosts).filter(|host| !near.contains(host)).collect();
        if dice.u8(..4) == 0 {
            far = dice.choice(far).into_iter().collect();
        } else if dice.bool() {
            self.without_consul.clone_from(&near);
        }
        let ways = [[true, true], [true, false], [false, true]][self.net.dice.usize(..3)];
        let most = [1_500, 5_000, 30_000][self.net.dice.usize(..3)];
        let (since, until) = (self.net.now, self.net.now + self.net.up_to(most));
        for ((from, to), _) in [(&near, &far), (&far, &near)].into_iter().zip(ways).filter(|(_, is_cut)| *is_cut) {
            self.net.note(format_args!("network: drops {from:?} to {to:?} until {until:?}"));
            self.net.cuts.push(Cut { from: from.clone(), to: to.clone(), since, until });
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
    pub fn lose(&mut self, at: At) {
        self.halt(at);
        self.ledger.destroyed(&self.net, &self.ours(), at);
        (self.allocations[at].state, self.allocations[at].timers) = (State::Ended, Vec::new());
    }

    fn stop_somehow(&mut self, at: At) {
        let sticky = self.net.dice.bool();
        self.stop(at, sticky);
    }

    pub fn some_disk(&mut self) -> Disk {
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
        for member in self.shard_of(at) {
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
}
