//! This agent's part when a host falls silent, under the spec's `host-timeout`. It needs no Consul and no leader.

mod candidate;
mod hold;
mod link;
mod probes;
mod watch;
mod witness;

use std::future::pending;

use super::silence::watch::Watch;
use crate::agent::state::{Agent, update};
use crate::model::HostTimeout;

/// Follows the setting, for ever.
pub async fn run(agent: &Agent) {
    loop {
        let timeout = wanted(agent);
        tokio::select! {
            () = is_changed_from(agent, timeout) => {}
            () = keep_watch(agent, timeout) => {}
        }
        update(&agent.holding, None);
        update(&agent.unwatched, Vec::new());
    }
}

fn wanted(agent: &Agent) -> Option<HostTimeout> {
    agent.spec.borrow().wanted(agent.record.borrow().get())?.host_timeout
}

async fn is_changed_from(agent: &Agent, timeout: Option<HostTimeout>) {
    let (mut spec, mut record) = (agent.spec.subscribe(), agent.record.subscribe());
    while wanted(agent) == timeout {
        tokio::select! {
            _ = spec.changed() => {}
            _ = record.changed() => {}
        }
    }
}

async fn keep_watch(agent: &Agent, timeout: Option<HostTimeout>) {
    let Some(timeout) = timeout else { return pending().await };
    let watch = Watch::new(agent, timeout);
    tokio::join!(probes::run(&watch), witness::run(&watch), hold::run(&watch), candidate::run(&watch));
}
