//! Replaces this agent's primary when its process has died.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::warn;

use super::local::{LocalFailover, Outcome, POLL};
use crate::agent::state::Agent;
use crate::model::{Purpose, Snapshot};
use crate::observe::Reading;
use crate::plan::promotion::local;

/// After this, a crash is left to the leader and to Redis.
const CRASH_EFFORT: Duration = Duration::from_secs(5);

/// Promotes a replica of the node that last said `dead`, without Consul.
pub async fn after_crash(agent: &Agent, dead: &Reading) {
    let (mut failover, deadline) = (LocalFailover::new(agent, Purpose::Crash), Instant::now() + CRASH_EFFORT);
    loop {
        let observation = failover.observe(Snapshot::default(), dead).await;
        let decision = local::crashed(&observation.snapshot, dead.nodes.id, &dead.nodes.view);
        let why = match failover.act(decision, &observation).await {
            Outcome::Settled => break,
            Outcome::Failed(_, error) => (Instant::now() >= deadline).then(|| error.to_string()),
            Outcome::Waiting(why) => (Instant::now() >= deadline).then_some(why),
            Outcome::GivenUp(why) => Some(why),
        };
        if let Some(why) = why {
            warn!("the primary at {} has died, and cannot be replaced from here: {why}", agent.config.address());
            break;
        }
        sleep(POLL).await;
    }
    failover.write_history().await;
}
