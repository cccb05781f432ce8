//! Follows the agent's own password. Its open connections would hide one that no node takes, until a restart.

use crate::agent::state::Agent;
use crate::credentials::Secret;
use crate::redis::{Error, Fault};

/// Other nodes may have an edit later than this one, or several edits later.
const EARLIER_KEPT: usize = 2;
/// The users file may be a look behind the password file.
const REFUSALS_BORNE: u32 = 2;

#[derive(Default)]
pub struct OwnPassword {
    present: Option<Secret>,
    /// Those that the node has taken, the latest first.
    taken: Vec<Secret>,
    refusals: u32,
}

impl OwnPassword {
    /// Reads the file, and has every connection of this agent fall back on the earlier passwords and on `others`.
    pub fn read(&mut self, agent: &Agent, others: Vec<Secret>) {
        let present = agent.config.redis.password_file.as_deref().and_then(|path| Secret::read(path).ok());
        if present != self.present {
            (self.present, self.refusals) = (present, 0);
        }
        agent.connector.fall_back_on(self.taken.iter().cloned().chain(others).collect());
    }

    pub fn present(&self) -> Option<&Secret> {
        self.present.as_ref()
    }

    /// Whether the node refuses the present password, though the agent gets in by other means.
    pub async fn is_refused(&mut self, agent: &Agent) -> bool {
        let (connector, address) = (&agent.connector, &agent.config.redis_address);
        let untried = self.present.as_ref().filter(|present| self.taken.first() != Some(present));
        let Some(password) = untried.filter(|_| agent.local.borrow().now().is_some()) else { return false };
        match connector.log_in_as(address, connector.username(), password).await {
            Ok(_) => {
                self.taken.insert(0, password.clone());
                self.taken.truncate(1 + EARLIER_KEPT);
                self.refusals = 0;
            }
            // A cluster that is still open has no users yet.
            Err(Error { fault: Fault::Auth(_), .. }) if matches!(connector.is_open(address).await, Ok(false)) => {
                self.refusals = self.refusals.saturating_add(1);
            }
            Err(_) => {}
        }
        self.refusals > REFUSALS_BORNE
    }
}
