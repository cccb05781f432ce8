//! Replaces this agent's primary when its process has died.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{POLL, attempt};
use crate::agent::journal;
use crate::agent::state::Agent;
use crate::model::{EventOutcome, FailoverMode, Purpose, Snapshot, Step};
use crate::observe::{Depth, Observer, Reading};
use crate::plan::local;

/// A peer that is slower than this must not hold up a failover after a crash.
const PEER_TIMEOUT: Duration = Duration::from_millis(400);
/// After this, a crash is left to the leader and to Redis.
const CRASH_EFFORT: Duration = Duration::from_secs(5);

/// Promotes a replica of the node that last said `dead`, without Consul.
pub async fn after_crash(agent: &Agent, dead: &Reading) {
    let (id, last) = (dead.nodes.id, &dead.nodes.view);
    let mut observer = Observer::new(agent.connector.with_timeout(PEER_TIMEOUT));
    observer.recall(dead);
    let (deadline, mut forced, mut events) = (Instant::now() + CRASH_EFFORT, false, Vec::new());
    loop {
        let observation = observer.observe(Snapshot::default(), &[], Depth::Full).await;
        let snapshot = &observation.snapshot;
        if snapshot.nodes.contains_key(&id) || !local::may_be_needed(snapshot, id, last) {
            break;
        }
        let decide = if forced { local::crashed_and_unelected } else { local::crashed };
        match decide(snapshot, id, last) {
            Ok(step) => {
                let force = matches!(step, Step::FailOver { mode: FailoverMode::Force, .. });
                let event = attempt(agent, step, Purpose::Crash, &observation).await;
                forced |= force && event.is_some();
                events.extend(event);
                if events.last().is_some_and(|event| event.outcome == EventOutcome::Done) {
                    break;
                }
            }
            Err(why) if Instant::now() >= deadline || !local::may_have_heir(snapshot, id, last) => {
                warn!("the primary at {} has died, and cannot be replaced from here: {why}", agent.config.address());
                break;
            }
            Err(_) => {}
        }
        if Instant::now() >= deadline + POLL * 2 {
            break;
        }
        sleep(POLL).await;
    }
    journal::append_briefly(agent, None, events).await;
}
