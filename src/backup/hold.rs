//! Keeps the leader from starting moves and planned failovers, for as long as this command lives.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::topology::{Access, Look};
use crate::consul::{Key, Session, Store};
use crate::model::{Hold, Work};

const RENEW_EVERY: Duration = Duration::from_secs(3);
/// A command that is told to end does not wait long for Consul.
const RELEASE_WITHIN: Duration = Duration::from_millis(1_500);

/// The hold, from before it is taken, so that it can be released whenever the command is stopped. It only spares
/// retries: nothing is taken on trust because of it.
pub struct ClusterHold {
    store: Store,
    session: Option<Session>,
    renewal: JoinSet<()>,
}

impl ClusterHold {
    pub fn new(store: &Store) -> Self {
        Self { store: store.clone(), session: None, renewal: JoinSet::new() }
    }

    /// Waits until no other command has the hold, and takes it.
    pub async fn take(&mut self, access: &Access, work: Work) -> Result<()> {
        let hold = Hold { work, host: gethostname::gethostname().to_string_lossy().into_owned() };
        let remedy = || format!("a {work} needs a Consul token with the policy in example/consul/backup.hcl");
        access.wait(async || self.attempt(&hold).await.with_context(remedy)).await
    }

    async fn attempt(&mut self, hold: &Hold) -> Result<Look<()>> {
        let Store { client, cluster } = &self.store;
        let session = match &self.session {
            Some(session) if client.renew_session(session).await? => session,
            _ => {
                let session = client.create_session(&format!("attache {} {cluster}", hold.work)).await?;
                let (client, own) = (client.clone(), session.clone());
                self.renewal.abort_all();
                self.renewal.spawn(async move {
                    loop {
                        sleep(RENEW_EVERY).await;
                        client.renew_session(&own).await.ok();
                    }
                });
                self.session.insert(session)
            }
        };
        if self.store.hold(session, hold).await? {
            return Ok(Look::Ready(()));
        }
        Ok(Look::NotYet(match self.store.read::<Hold>(Key::Hold, 0).await?.get() {
            Some(Hold { work, host }) => format!("a {work} of {cluster} is running on {host:.60?}"),
            None => format!("another Consul session holds {}; end it, or delete the key", self.store.path(Key::Hold)),
        }))
    }

    /// Ends the hold at once. If Consul does not hear of that, the session runs out.
    pub async fn release(&mut self) {
        let (Some(session), client) = (&self.session, &self.store.client) else { return };
        self.renewal.abort_all();
        let release = async {
            client.release(&self.store.path(Key::Hold), session).await?;
            client.destroy_session(session).await
        };
        timeout(RELEASE_WITHIN, release).await.ok();
        self.session = None;
    }
}
