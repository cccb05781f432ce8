//! Faults that wait for an agent's command, and strike just before it, within its pipeline or just after it.

use super::Ambush;
use super::event::Event::{self, *};
use super::event::Weather;
use crate::sim::agent::connection::{Line, Use};
use crate::sim::redis::{Words, is_change};
use crate::sim::world::World;

const ON_AGENTS: &[Event] =
    &[KillAgent, PauseAgent, PauseAgent, PauseAgent, PauseAgent, BlackHole, EndSession, StopConsul];
const ON_SERVERS: &[Event] = &[KillRedis, KillRedis, PauseRedis, PauseRedis, CutOff, LoseHost, Relocate];

impl World {
    /// Lays an ambush for the work that an event causes, with a fault that this run's weather allows.
    pub fn lay_ambush(&mut self, event: Event) {
        let dice = &mut self.net.dice;
        let faults = match (self.weather, dice.u8(..8)) {
            (Weather::Planned, _) | (_, 0) => &[],
            (Weather::Control, _) | (_, 1..=3) => ON_AGENTS,
            _ => ON_SERVERS,
        };
        let (on, most) = match (event, dice.u8(..6)) {
            (_, 0) => (Use::Leading, 8),
            (Scale, 2..) | (_, 1) => (Use::Moving, 60),
            _ => (Use::FailingOver, 30),
        };
        let awaits_a_change = dice.u8(..3) != 0;
        let left = dice.u32(1..if awaits_a_change { most / 3 + 1 } else { most });
        let ambush = Ambush { on, awaits_a_change, left, fault: dice.choice(faults).copied() };
        self.net.note(format_args!("{ambush:?}"));
        self.ambushes.retain(|other| other.on != on);
        self.ambushes.push(ambush);
    }

    /// After how many of these commands an ambush strikes, if one does.
    pub fn aim(&mut self, line: &Line, commands: &[Words]) -> Option<usize> {
        let kind = self.use_of(line.client);
        let position = self.ambushes.iter().position(|ambush| ambush.on == kind && !line.from.is_foreign)?;
        let ambush = &mut self.ambushes[position];
        if (kind == Use::Leading || ambush.awaits_a_change) && !commands.iter().any(|words| is_change(words)) {
            return None;
        }
        ambush.awaits_a_change = false;
        ambush.left = ambush.left.saturating_sub(1);
        (ambush.left == 0).then(|| self.net.dice.usize(..=commands.len()))
    }

    pub fn spring(&mut self, line: &Line) {
        let kind = self.use_of(line.client);
        let Some(position) = self.ambushes.iter().position(|ambush| ambush.on == kind && ambush.left == 0) else {
            return;
        };
        let Some(fault) = self.ambushes.remove(position).fault else {
            self.net.note(format_args!("AMBUSH: a connection to {:?} breaks", self.net[line.to].id));
            return self.net.close(line.client);
        };
        let kin = self.kin(line.to);
        let victim = match self.net.dice.choice(kin) {
            _ if ON_AGENTS.contains(&fault) => line.from.at,
            Some(kin) if self.net.chance(0.3) => kin,
            _ => line.to,
        };
        if !self.allocations[victim].stranger && !self.has_twins() {
            self.net.note(format_args!("AMBUSH: {fault:?}, near {:?}", self.net[victim].id));
            self.tally.ambushes += 1;
            self.apply(fault, victim);
        }
    }
}
