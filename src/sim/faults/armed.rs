//! Faults that wait for an agent's command, and strike just before it, within its pipeline or just after it.

use super::ArmedFault;
use super::event::Event::{self, *};
use super::event::EventMix;
use crate::sim::agent::connection::{Connection, ConnectionKind};
use crate::sim::redis::{Words, is_change};
use crate::sim::world::World;

const ON_AGENTS: &[Event] =
    &[KillAgent, PauseAgent, PauseAgent, PauseAgent, PauseAgent, BlackHole, EndSession, StopConsul];
const ON_SERVERS: &[Event] = &[KillRedis, KillRedis, PauseRedis, PauseRedis, CutOff, LoseHost, Relocate];

impl World {
    /// Arms a fault for the work that an event causes, of a kind that this run's mix allows.
    pub fn arm_fault(&mut self, event: Event) {
        let dice = &mut self.net.dice;
        let faults = match (self.mix, dice.u8(..8)) {
            (EventMix::Planned, _) | (_, 0) => &[],
            (EventMix::Control, _) | (_, 1..=3) => ON_AGENTS,
            _ => ON_SERVERS,
        };
        let (on, most) = match (event, dice.u8(..6)) {
            (_, 0) => (ConnectionKind::Leading, 8),
            (Scale, 2..) | (_, 1) => (ConnectionKind::Moving, 60),
            _ => (ConnectionKind::FailingOver, 30),
        };
        let awaits_a_change = dice.u8(..3) != 0;
        let left = dice.u32(1..if awaits_a_change { most / 3 + 1 } else { most });
        let armed = ArmedFault { on, awaits_a_change, left, fault: dice.choice(faults).copied() };
        self.net.note(format_args!("{armed:?}"));
        self.armed_faults.retain(|other| other.on != on);
        self.armed_faults.push(armed);
    }

    /// After how many of these commands an armed fault strikes, if one does.
    pub fn strike_point(&mut self, connection: &Connection, commands: &[Words]) -> Option<usize> {
        let kind = self.kind_of(connection.client);
        let position = self.armed_faults.iter().position(|armed| armed.on == kind && !connection.from.is_foreign)?;
        let armed = &mut self.armed_faults[position];
        if (kind == ConnectionKind::Leading || armed.awaits_a_change) && !commands.iter().any(|words| is_change(words))
        {
            return None;
        }
        armed.awaits_a_change = false;
        armed.left = armed.left.saturating_sub(1);
        (armed.left == 0).then(|| self.net.dice.usize(..=commands.len()))
    }

    pub fn fire_armed_fault(&mut self, connection: &Connection) {
        let kind = self.kind_of(connection.client);
        let Some(position) = self.armed_faults.iter().position(|armed| armed.on == kind && armed.left == 0) else {
            return;
        };
        let Some(fault) = self.armed_faults.remove(position).fault else {
            self.net.note(format_args!("ARMED FAULT: a connection to {:?} breaks", self.net[connection.to].id));
            return self.net.close(connection.client);
        };
        let kin = self.shard_of(connection.to);
        let victim = match self.net.dice.choice(kin) {
            _ if ON_AGENTS.contains(&fault) => connection.from.at,
            Some(kin) if self.net.chance(0.3) => kin,
            _ => connection.to,
        };
        if !self.allocations[victim].stranger && !self.has_twins() {
            self.net.note(format_args!("ARMED FAULT: {fault:?}, near {:?}", self.net[victim].id));
            self.tally.armed_faults += 1;
            self.apply(fault, victim);
        }
    }
}
