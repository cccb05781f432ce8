//! Replaces this agent's primary when its process has died.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::agent::alone::{Alone, POLL};
use crate::agent::state::Agent;
use crate::model::{Purpose, Snapshot};
use crate::observe::Reading;
use crate::plan::local::{self, Decision};

/// After this, a crash is left to the leader and to Redis.
const CRASH_EFFORT: Duration = Duration::from_secs(5);

/// Promotes a replica of the node that last said `dead`, without Consul.
pub async fn after_crash(agent: &Agent, dead: &Reading) {
    let (mut alone, deadline) = (Alone::new(agent), Instant::now() + CRASH_EFFORT);
    loop {
        let observation = alone.observe(Snapshot::default(), dead).await;
        let why = match local::crashed(&observation.snapshot, dead.nodes.id, &dead.nodes.view) {
            Decision::Done => break,
            Decision::Take(step) => match alone.attempt(step, Purpose::Crash, &observation).await {
                Ok(()) => break,
                Err(error) => (Instant::now() >= deadline).then(|| error.to_string()),
            },
            Decision::Wait(condition) => (Instant::now() >= deadline).then_some(condition.message),
            Decision::GiveUp(condition) => Some(condition.message),
        };
        if let Some(why) = why {
            warn!("the primary at {} has died, and cannot be replaced from here: {why}", agent.config.address());
            break;
        }
        sleep(POLL).await;
    }
    alone.write_history().await;
}
