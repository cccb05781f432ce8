//! The connection on which an agent changes its own node. Its user may do anything there, and is used on no other node.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use crate::agent::state::Agent;
use crate::credentials::Secret;
use crate::model::{ProcessId, Right};
use crate::redis::{Connection, Error, Fault, harmless};

/// Each refusal goes into the server's ACL log, so a right that is missing is tried again only after this long.
const REFUSAL_STANDS: Duration = Duration::from_secs(600);

/// It stays open, so that the node can still be mended when its passwords or its certificate let nobody in.
pub struct Admin {
    pub connection: Connection,
    pub process: ProcessId,
    /// The user of its own that it has logged in as, if any.
    pub user: Option<String>,
    pub denied: BTreeSet<Right>,
    tried_at: Instant,
}

impl Admin {
    /// Logs in as the user that is named for this, if the node takes one of its `passwords`, and otherwise as usual.
    pub async fn connect(agent: &Agent, passwords: &[Secret]) -> Result<Self, Error> {
        let (connector, address) = (&agent.connector, &agent.config.redis_address);
        let mut own = None;
        for (user, password) in
            agent.config.config_user.iter().flat_map(|user| passwords.iter().map(move |one| (user, one)))
        {
            match connector.log_in_as(address, user, password).await {
                Err(Error { fault: Fault::Auth(_), .. }) => {}
                login => {
                    own = Some((login?, Some(user.clone())));
                    break;
                }
            }
        }
        let (connection, user) = match own {
            Some(own) => own,
            None => (connector.connect(address).await?, None),
        };
        // Without one of attache's names, it would be closed with a spare's clients.
        connection.go_by(connector.caller()).await?;
        let mut denied = BTreeSet::new();
        let users = agent.config.users_file.is_some().then_some((Right::AclSetuser, &harmless::USERS[..]));
        for (right, commands) in [(Right::ConfigSet, &harmless::SETTINGS[..])].into_iter().chain(users) {
            for command in commands {
                if !connection.denied(&[command]).await?.is_empty() {
                    denied.insert(right);
                    break;
                }
            }
        }
        Ok(Self { process: connection.process().await?, connection, user, denied, tried_at: Instant::now() })
    }

    pub fn may(&self, right: Right) -> bool {
        !self.denied.contains(&right) && !self.denied.contains(&Right::ConfigSet)
    }

    /// It is closed, or lacks a right that may have been granted since.
    pub fn is_spent(&self, has_news: bool) -> bool {
        let is_worth_a_try = has_news || self.tried_at.elapsed() > REFUSAL_STANDS;
        self.connection.is_closed() || (!self.denied.is_empty() && is_worth_a_try)
    }
}
