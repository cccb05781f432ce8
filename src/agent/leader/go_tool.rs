//! Sharing a cluster with the Go tool: its lock, and the services in which its nodes are found.

use std::time::Duration;

use futures::future::try_join_all;
use tokio::sync::watch;

use crate::agent::state::{Agent, ConsulTask, update};
use crate::agent::store::retry::ConsulRetry;
use crate::consul::Session;
use crate::model::{Address, Condition, Reason};

const LOOK_EVERY: Duration = Duration::from_secs(3);

/// Sends the addresses in the Go tool's services; none if there is no Go tool.
pub async fn follow_services(agent: &Agent, seeds: &watch::Sender<Option<Vec<Address>>>) {
    let Some(go_tool) = &agent.config.go_tool else {
        seeds.send_replace(Some(Vec::new()));
        return std::future::pending().await;
    };
    let mut retry = ConsulRetry::new(agent, ConsulTask::Services);
    loop {
        let lists = go_tool.services.iter().map(|service| agent.config.store.client.service_addresses(service));
        if let Some(lists) = retry.check(try_join_all(lists).await).await {
            let mut addresses = lists.concat();
            addresses.sort();
            addresses.dedup();
            update(seeds, Some(addresses));
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}

/// Frees the Go tool's lock after a term, however that ended: the session may live on, and would keep it.
pub async fn unlock(agent: &Agent, session: &Session) {
    let Some(go_tool) = &agent.config.go_tool else { return };
    let mut retry = ConsulRetry::new(agent, ConsulTask::Services);
    while let Err(error) = agent.config.store.client.release(&go_tool.lock, session).await
        && error.condition().reason == Reason::ConsulUnreachable
    {
        retry.check::<()>(Err(error)).await;
    }
}

/// The Go tool's lock. It may be shared by many clusters, so it is held only while there is work.
pub struct GoLock<'a> {
    agent: &'a Agent,
    session: &'a Session,
    /// `None` after a request whose outcome is not known.
    held: Option<bool>,
}

impl<'a> GoLock<'a> {
    pub fn new(agent: &'a Agent, session: &'a Session) -> Self {
        Self { agent, session, held: Some(false) }
    }

    /// Makes sure that it is held, and tells whether it was taken just now.
    pub async fn take(&mut self) -> Result<bool, Condition> {
        let Some(go_tool) = self.agent.config.go_tool.as_ref().filter(|_| self.held != Some(true)) else {
            return Ok(false);
        };
        let taken = self.agent.config.store.client.acquire(&go_tool.lock, Vec::new(), self.session).await;
        self.held = taken.as_ref().ok().copied();
        match taken.map_err(|error| error.condition())? {
            true => Ok(true),
            false => Err(Reason::LockHeld.blocks(
                format!("{} is held by the Go tool or for another cluster", go_tool.lock),
                "Work goes on when it is free; give each cluster its own -lock-kv-path to avoid the wait",
            )),
        }
    }

    pub async fn release(&mut self) {
        if let Some(go_tool) = self.agent.config.go_tool.as_ref().filter(|_| self.held != Some(false)) {
            self.held = self.agent.config.store.client.release(&go_tool.lock, self.session).await.ok().map(|()| false);
        }
    }
}
