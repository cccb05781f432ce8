//! What `/ready` answers, by the agent's own code, and the rule that it does not lapse.

use super::redis::{At, Life};
use super::rules::{Rule, Verdict};
use super::sabotage::Sabotage;
use super::world::World;
use crate::model::{Absence, Record, SLOT_COUNT};
use crate::plan::readiness::{Footprint, Look, Own, Readiness};

/// One agent's health.
#[derive(Default)]
pub struct Health {
    pub ready: bool,
    readiness: Readiness<u32>,
    /// The process that it last judged.
    process: u32,
}

impl World {
    /// Judges a node's health. Only what befalls the node itself may end it.
    pub(super) fn judge_health(&self, health: &mut Health, at: At, record: Option<&Record>) -> Verdict {
        let (server, allocation) = (&self.net[at], &self.allocations[at]);
        let own = Own {
            id: server.id.into(),
            known: server.rows.keys().map(|id| (*id).into()).collect(),
            is_primary: server.is_primary(),
            has_slots: !server.slots().is_empty(),
            has_keys: server.key_count() > 0,
            link_up: server.in_sync(),
            state_ok: server.state_ok(self.net.settings, self.net.now),
            knows_every_owner: server.rows.values().map(|row| row.slots.len()).sum::<usize>() == SLOT_COUNT,
            footprint: Footprint::default(),
        };
        let look = match self.reach(server.port) {
            Ok(_) => Look::Answered(&own),
            Err(Absence::Loading) => Look::Busy,
            Err(Absence::Refused) => Look::Gone,
            Err(_) => Look::Unusable,
        };
        if self.sabotage == Some(Sabotage::EarnHealthAnew) {
            health.readiness = Readiness::default();
        }
        let untouched = server.life == Life::Running && !allocation.barred && health.process == allocation.starts;
        let must_last = health.ready && untouched;
        let verdict = health.readiness.judge(&allocation.starts, look, record);
        (health.ready, health.process) = (verdict.is_ok(), allocation.starts);
        match verdict {
            Err(lack) if must_last => Rule::HealthLasts.broken(format!("{:?} is no longer ready: {lack}", server.id)),
            _ => Ok(()),
        }
    }
}
