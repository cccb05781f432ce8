//! Keeps one allocation for each index, restarts what crashes, and stops the agent before Redis.

use std::time::Duration;

use super::{Allocation, State, Timer};
use crate::sim::agent::CLUSTER;
use crate::sim::checks::rules::{Rule, Verdict};
use crate::sim::redis::{At, Disk, Life};
use crate::sim::world::World;

/// `kill_timeout`.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);
/// `min_healthy_time`.
const MIN_HEALTHY: Duration = Duration::from_secs(2);
impl World {
    /// The allocations that the scheduler counts as running.
    pub fn running(&self) -> Vec<At> {
        (0..self.allocations.len()).filter(|&at| self.allocations[at].state == State::Running).collect()
    }

    /// Starts an empty node, and its agent a moment later.
    pub fn place(&mut self, index: u32) -> At {
        let (at, host) = (self.net.start(self.job.version), self.net.dice.u32(..self.job.hosts));
        self.net.hosts[at] = host;
        self.allocations.push(Allocation {
            index,
            host,
            state: State::Running,
            agent: None,
            stranger: false,
            timers: Vec::new(),
            loading: false,
            barred: false,
            away_since: None,
            touched_at: self.net.now,
            outvoted_at: None,
            unheld_since: None,
            is_ready: false,
            ready_since: None,
        });
        self.net.note(format_args!("nomad: places {:?} with index {index} on host {host}", self.net[at].id));
        self.after(at, 0..500, Timer::StartAgent);
        at
    }

    /// Sets a timer some milliseconds ahead.
    pub fn after(&mut self, at: At, millis: std::ops::Range<u64>, timer: Timer) {
        let due = self.net.now + Duration::from_millis(self.net.dice.u64(millis));
        self.allocations[at].timers.push((due, timer));
    }

    /// Sends SIGTERM to an allocation's agent.
    pub fn stop(&mut self, at: At, sticky: bool) {
        self.net.note(format_args!("nomad: stops {:?}", self.net[at].id));
        self.disturb();
        let allocation = &mut self.allocations[at];
        allocation.state = State::Stopping { deadline: self.net.now + KILL_TIMEOUT, sticky };
        allocation.agent.iter().for_each(|agent| agent.stop.cancel());
        allocation.timers.retain(|(_, timer)| !matches!(timer, Timer::StartAgent | Timer::StartRedis(_)));
    }

    /// Whether a deployment would go on: every allocation of the present version is ready, and none is stopping.
    pub fn is_healthy(&self) -> bool {
        let stopping = self.allocations.iter().any(|allocation| matches!(allocation.state, State::Stopping { .. }));
        let running = self.running();
        let healthy = |&at: &At| {
            let ready = self.allocations[at].ready_since.is_some_and(|since| self.net.now - since >= MIN_HEALTHY);
            ready || self.net[at].version != self.job.version
        };
        !stopping && running.len() >= self.job.count as usize && running.iter().all(healthy)
    }

    fn is_ready(&self, at: At) -> bool {
        self.is_up(at) && self.allocations[at].is_ready
    }

    pub fn schedule(&mut self) -> Verdict {
        let now = self.net.now;
        for at in 0..self.allocations.len() {
            let due: Vec<_> = self.allocations[at].timers.extract_if(.., |(due, _)| *due <= now).collect();
            due.into_iter().for_each(|(_, timer)| self.fire(at, timer));
            if self.allocations[at].state == State::Ended {
                continue;
            }
            let (ready, allocation) = (self.is_ready(at), &mut self.allocations[at]);
            allocation.agent.take_if(|agent| agent.process.state().has_ended);
            allocation.ready_since = allocation.ready_since.or(Some(now)).filter(|_| ready);
            if self.net[at].life == Life::Running && !allocation.barred {
                allocation.away_since = None;
            } else {
                allocation.away_since.get_or_insert(now);
            }
            let allocation = &self.allocations[at];
            match allocation.state {
                State::Running if allocation.index >= self.job.count => self.stop(at, false),
                State::Stopping { deadline, sticky } if allocation.agent.is_none() || deadline <= now => {
                    self.finish_stop(at, sticky, deadline - KILL_TIMEOUT)?;
                }
                _ => {}
            }
        }
        let taken = |world: &Self, index| {
            let alive = |allocation: &&Allocation| !matches!(allocation.state, State::Lost | State::Ended);
            world.allocations.iter().filter(alive).any(|allocation| allocation.index == index)
        };
        for index in 0..self.job.count {
            if now >= self.job.busy_until && !taken(self, index) && self.net.chance(0.7) {
                self.place(index);
            }
        }
        let outdated = self.running().into_iter().find(|&at| self.net[at].version != self.job.version);
        if let Some(at) = outdated.filter(|_| self.is_healthy() && self.can_spare_one()) {
            let sticky = self.net.dice.bool();
            self.stop(at, sticky);
        }
        Ok(())
    }

    /// Whether a node's data has anywhere to go. Where it has not, a stop is as bad as a crash.
    pub fn can_spare_one(&self) -> bool {
        let joined =
            self.running().into_iter().filter(|&at| self.net[at].rows.len() > 1 && self.member(at).is_some()).count();
        self.mix.has_crashes() || joined > 1
    }

    fn finish_stop(&mut self, at: At, sticky: bool, began: Duration) -> Verdict {
        self.disturb();
        let (id, keys) = (self.net[at].id, self.net[at].key_count());
        let holds_data = !self.net[at].slots().is_empty() && keys > 0 && !self.allocations[at].stranger;
        let was_frozen = self.allocations[at].touched_at > began;
        if !self.mix.has_crashes() && holds_data && was_frozen {
            self.net.note(format_args!("nomad: the agent of {id:?} was frozen, so its stop is a crash"));
            self.expect_crashes();
        }
        if !self.mix.has_crashes() && holds_data {
            return Rule::Promise.broken(format!("{id:?} was stopped as planned, and still owns slots"));
        }
        self.net.note(format_args!("nomad: {id:?} has ended"));
        self.net.kill(at);
        let twin = self.running().iter().any(|&other| self.allocations[other].index == self.allocations[at].index);
        let allocation = &mut self.allocations[at];
        (allocation.agent, allocation.timers, allocation.state) = (None, Vec::new(), State::Ended);
        allocation.barred = false;
        (self.net[at].cut_off, self.net[at].locked_out, self.net[at].no_failover) = (false, false, false);
        if sticky && !twin && allocation.index < self.job.count {
            (allocation.state, self.net[at].version) = (State::Running, self.job.version);
            self.net.relocate(at);
            self.after(at, 500..1_000, Timer::StartRedis(Disk::Kept));
            self.after(at, 1_000..2_000, Timer::StartAgent);
        } else {
            self.ledger.destroyed(&self.net, &self.ours(), at);
        }
        Ok(())
    }

    fn fire(&mut self, at: At, timer: Timer) {
        self.net.note(format_args!("nomad: {timer:?} on {:?}", self.net[at].id));
        self.disturb();
        let allocation = &mut self.allocations[at];
        match timer {
            Timer::StartRedis(disk) => self.start_redis(at, disk),
            Timer::Loaded => allocation.loading = false,
            Timer::StartAgent => self.allocations[at].agent = Some(self.start_agent(at, CLUSTER)),
            Timer::ResumeRedis if self.net[at].life == Life::Paused => self.net.resume(at),
            Timer::ResumeRedis => {}
            Timer::ResumeAgent => {
                if let Some(agent) = &allocation.agent {
                    agent.process.state().is_unheard = false;
                    agent.process.thaw(&mut self.net.dice);
                }
            }
            Timer::Reconnect => (self.net[at].cut_off, self.net[at].locked_out) = (false, false),
            Timer::AllowFailover => self.net[at].no_failover = false,
            Timer::MakeRoom => self.net[at].room = None,
            Timer::Strike(event) if allocation.state == State::Running => self.apply(event, at),
            Timer::Strike(_) => {}
            Timer::Scale => self.scale(),
            Timer::Unbar => allocation.barred = false,
            Timer::Return => {
                let index = allocation.index;
                if self.running().iter().any(|&other| self.allocations[other].index == index) {
                    self.after(at, 2_000..30_000, Timer::Evict);
                }
                self.allocations[at].state = State::Running;
                let disk = self.some_disk();
                self.start_redis(at, disk);
                self.after(at, 0..2_000, Timer::StartAgent);
            }
            Timer::Evict if allocation.state == State::Running => self.stop(at, false),
            Timer::Evict => {}
        }
    }

    fn start_redis(&mut self, at: At, disk: Disk) {
        let before = self.net[at].clone();
        self.net.restart(at, disk);
        self.ledger.restarted(&self.net, &self.ours(), at, &before);
        self.allocations[at].stranger &= self.net[at].key_count() > 0 || !self.net[at].slots().is_empty();
        self.allocations[at].loading = self.net[at].key_count() > 0 && self.net.dice.bool();
        if self.allocations[at].loading {
            self.after(at, 0..3_000, Timer::Loaded);
        }
    }
}
