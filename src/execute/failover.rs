//! Promotes the replica of a primary that does not answer.

use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{Instant, sleep};

use super::recheck::{StepError, ensure, reach, take_turn};
use crate::model::{FailoverMode, Link, NodeId, Role, View};
use crate::observe::Observation;

const POLL: Duration = Duration::from_millis(5);
/// A forced election starts at the next tick of 100 ms, and takes one round trip.
const FORCED_ELECTION: Duration = Duration::from_millis(400);

pub async fn perform(observation: &Observation, from: NodeId, to: NodeId, mode: FailoverMode) -> Result<(), StepError> {
    let (observed, connector) = (reach(observation, to)?.0, observation.connector.for_failover());
    // The leader and the dead primary's agent may both be at it, and Redis too. A sibling must not take over as well.
    let siblings = observation.snapshot.nodes.values().filter(|node| node.follows() == Some(from) && node.id != to);
    let turns = [to].into_iter().chain(siblings.map(|node| node.id)).map(|id| take_turn(observation, &connector, id));
    let turns = try_join_all(turns.collect::<Vec<_>>()).await?;
    let (replica, vitals) = turns.first().ok_or(StepError::Outdated)?;

    // A primary that has come back from its disk since it was observed is taking writes again.
    let is_linked = |view: &View| view.peers.get(&from).is_some_and(|peer| peer.connected);
    let resynced = vitals.replication.link_up && matches!(observed.role, Role::Replica { link: Link::Broken, .. });
    ensure(!resynced && (is_linked(&observed.view) || !is_linked(&replica.nodes.view)))?;
    if mode != FailoverMode::Force {
        return Ok(replica.connection.take_over(&[]).await?);
    }
    replica.connection.force_election().await?;
    let old_epoch = replica.nodes.view.peers.get(&from).map_or(0, |peer| peer.epoch);
    let deadline = Instant::now() + FORCED_ELECTION;
    // A replica in its cool-down calls itself a primary on the votes of its last election, with that one's epoch.
    while !replica.connection.nodes().await.map(|now| now.own.follows.is_none() && now.own.epoch > old_epoch)? {
        if Instant::now() >= deadline {
            return Err(StepError::Undecided);
        }
        sleep(POLL).await;
    }
    Ok(())
}
