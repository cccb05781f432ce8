//! Every promotion, whoever takes it: the leader, or the agent of a primary that stops or dies, or of a replica whose
//! primary's host is silent. It takes the nodes for itself, makes sure of its proof, promotes, and reads the result back.

mod epoch;
mod held;
mod takeover;

use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{Instant, sleep};

use super::libraries;
use super::recheck::{FailoverConnection, StepError, ensure, look_ends, reach, take_for_failover};
use crate::model::{Link, NodeId, Proof, Role, SlotSet, View};
use crate::observe::Observation;

const POLL: Duration = Duration::from_millis(5);
/// A forced election starts at the next tick of 100 ms, and takes one round trip.
const FORCED_ELECTION: Duration = Duration::from_millis(400);

pub async fn perform(
    observation: &Observation,
    from: NodeId,
    to: NodeId,
    slots: &SlotSet,
    proof: Proof,
) -> Result<(), StepError> {
    if proof == Proof::WritesHeld {
        return held::perform(observation, from, to).await;
    }
    let (observed, connector, deadline) =
        (reach(observation, to)?.0, observation.connector.for_failover(), look_ends());
    // The leader and the dead primary's agent may both be at it, and Redis too. A sibling must not take over as well.
    let siblings = observation.snapshot.nodes.values().filter(|node| node.follows() == Some(from) && node.id != to);
    let taken =
        [to].into_iter().chain(siblings.map(|node| node.id)).map(|id| take_for_failover(observation, &connector, id));
    let taken = try_join_all(taken.collect::<Vec<_>>()).await?;
    let (replica, vitals) = taken.first().ok_or(StepError::Outdated)?;

    // A primary that has come back from its disk since it was observed is taking writes again.
    let is_linked = |view: &View| view.peers.get(&from).is_some_and(|peer| peer.connected);
    let resynced = vitals.replication.link_up && matches!(observed.role, Role::Replica { link: Link::Broken, .. });
    ensure(!resynced && (is_linked(&observed.view) || !is_linked(&replica.nodes.view)))?;
    let claim = |view: &View| view.peers.get(&from).map(|peer| peer.slots.clone()).unwrap_or_default();
    ensure(claim(&observed.view) == claim(&replica.nodes.view))?;

    if proof == Proof::Election {
        elect(replica, from, deadline).await?;
    } else {
        let outranks = epoch::outrank(replica, deadline).await?;
        takeover::perform(replica, outranks, slots, &[], &mut takeover::Writes::Free).await?;
    }
    if !observed.has_synced() && observed.keys == 0 {
        libraries::after_loss(observation, to).await;
    }
    Ok(())
}

/// The voters refuse a claim to slots that they know to have moved.
async fn elect(replica: &FailoverConnection, from: NodeId, deadline: Instant) -> Result<(), StepError> {
    replica.connection.until(deadline).force_election().await?;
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
