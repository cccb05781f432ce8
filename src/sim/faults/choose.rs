//! Chooses the next event, its victim and its time.

use std::time::Duration;

use super::event::Event::{self, *};
use super::event::EventMix;
use crate::sim::redis::At;
use crate::sim::world::World;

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
    /// Makes one thing happen, of the kinds that this run's mix allows.
    pub fn strike(&mut self) {
        let kinds: &[&[Event]] = match self.mix {
            _ if !self.only_events.is_empty() => &[self.only_events],
            _ if self.spec.host_timeout.is_some() => &[&[Partition], &[Partition], HOSTS],
            EventMix::Planned => &[PLANNED],
            EventMix::Failovers => &[FAILOVERS],
            EventMix::Control => &[CONTROL],
            EventMix::Crashes => &[&[Scale], PLANNED, CONTROL, CRASHES, CRASHES, CRASHES],
        };
        let kind = kinds[self.net.dice.usize(..kinds.len())];
        let event = kind[self.net.dice.usize(..kind.len())];
        let Some(at) = self.victim(event) else { return };
        self.net.note(format_args!("EVENT {event:?}, near {:?}", self.net[at].id));
        self.tally.events += 1;
        if self.net.chance(0.7) {
            self.arm_fault(event);
        }
        // Agents that act without their leader are otherwise seldom seen at work.
        if self.mix.has_crashes() && self.net.chance(0.3) {
            self.apply(StopConsul, at);
        }
        self.apply(event, at);
    }

    /// Trouble seeks out the leader and its shard, the ends of a move, and the rest of a shard that is in trouble already.
    fn victim(&mut self, event: Event) -> Option<At> {
        let mut running = self.running();
        running.retain(|&at| !self.allocations[at].stranger);
        let leads = |at: At| self.allocations[at].agent.as_ref().is_some_and(|agent| agent.status.borrow().leader);
        let exposed = |at: &At| match event {
            KillAgent | PauseAgent | EndSession | BlackHole => leads(*at),
            PauseRedis | CutOff => self.net[*at].has_marks() || self.shard_of(*at).into_iter().any(leads),
            StopUnready | Replace => !self.net[*at].slots().is_empty(),
            _ => {
                self.net[*at].has_marks()
                    || (self.is_up(*at) && self.shard_of(*at).into_iter().any(|other| !self.is_up(other)))
            }
        };
        let exposed: Vec<_> = running.iter().copied().filter(exposed).collect();
        let among = if !exposed.is_empty() && self.net.chance(0.6) { exposed } else { running };
        self.net.dice.choice(among)
    }

    /// The time until the next event. They come in bursts, so that each strikes the repair of the last.
    pub fn time_to_next_event(&mut self) -> Duration {
        let most =
            [1_000, 3_000, 8_000, 20_000][self.net.dice.usize(usize::from(self.mix == EventMix::Failovers) * 2..4)];
        self.net.up_to(most)
    }
}
