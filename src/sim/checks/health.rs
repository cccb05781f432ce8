//! The rule that `/ready` does not lapse but for what befalls the node itself.

use std::time::Duration;

use super::rules::{Rule, Verdict};
use crate::sim::redis::Life;
use crate::sim::sabotage::Sabotage;
use crate::sim::world::World;

/// An agent has noticed within this time what has befallen its node, and that it is over.
const NOTICED_WITHIN: Duration = Duration::from_secs(4);

impl World {
    pub fn judge_health(&mut self) -> Verdict {
        for (at, allocation) in self.allocations.iter_mut().enumerate() {
            let Some(agent) = &allocation.agent else {
                allocation.is_ready = false;
                continue;
            };
            let (server, status) = (&self.net[at], agent.status.borrow());
            if server.life != Life::Running
                || allocation.barred
                || allocation.loading
                || agent.process.state().is_frozen
            {
                allocation.touched_at = self.net.now;
            }
            let is_ready = status.ready && (status.state_ok || self.sabotage != Some(Sabotage::EarnHealthAnew));
            let was_ready = std::mem::replace(&mut allocation.is_ready, is_ready);
            if was_ready && !is_ready && self.net.now - allocation.touched_at > NOTICED_WITHIN {
                return Rule::HealthLasts
                    .broken(format!("{:?} is no longer ready: {:?}", server.id, status.not_ready_because));
            }
        }
        Ok(())
    }
}
