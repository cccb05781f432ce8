//! Promotes the replica of a primary that does not answer.

use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{Instant, sleep, timeout_at};

use super::recheck::{StepError, Turn, ensure, reach, recheck, take_turn};
use crate::model::{FailoverMode, Link, NodeId, Peer, Role, SlotSet, View};
use crate::observe::Observation;
use crate::redis::{self, Fault, Mark};

const POLL: Duration = Duration::from_millis(5);
/// A forced election starts at the next tick of 100 ms, and takes one round trip.
const FORCED_ELECTION: Duration = Duration::from_millis(400);
/// For a new epoch to reach a replica, and how many others are asked for one.
const GOSSIP: Duration = Duration::from_millis(400);
const EPOCH_MAKERS: usize = 3;
/// Redis gives one up after this.
const MANUAL_FAILOVER: Duration = Duration::from_secs(5);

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
        return Ok(outrank(replica).await?.take_over(replica, &[]).await?);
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

/// How a replica gets above its primary's epoch.
pub(super) enum Outranks {
    OnTakeover,
    /// It has called an election, and must not be left to win that unwatched.
    AfterStanding,
    Elected,
}

impl Outranks {
    pub async fn take_over(self, replica: &Turn, marks: &[(SlotSet, Mark)]) -> Result<(), redis::Error> {
        match self {
            Self::OnTakeover => replica.connection.take_over(marks).await,
            Self::AfterStanding => replica.connection.unleased().take_over(marks).await,
            Self::Elected => Ok(()),
        }
    }
}

/// The epoch that a replica shares with its primary, if a `TAKEOVER` would leave it at that.
///
/// A replica keeps the epoch that it had as an empty primary, which no view shows. If that is its primary's too, and
/// the highest, `TAKEOVER` gives it no new one, and nobody would follow it.
async fn shared_epoch(Turn { connection, nodes }: &Turn) -> Result<Option<u64>, StepError> {
    let epoch = nodes.own.follows.and_then(|primary| nodes.view.peers.get(&primary)).map_or(0, |row| row.epoch);
    if nodes.view.peers.values().any(|row| row.epoch > epoch) {
        return Ok(None);
    }
    match connection.bump_epoch().await {
        Ok(own) => Ok((own <= epoch).then_some(epoch)),
        Err(redis::Error { fault: Fault::Permission(_), .. }) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Sees to it that a `TAKEOVER` would give the replica a higher epoch than its primary's. An election makes a new one,
/// whether it is won or lost.
pub(super) async fn outrank(replica: &Turn) -> Result<Outranks, StepError> {
    let Some(epoch) = shared_epoch(replica).await? else { return Ok(Outranks::OnTakeover) };
    // From here on the replica may be promoted at any moment, so neither the lease nor an error ends the wait.
    let (connection, deadline) = (replica.connection.unleased(), Instant::now() + MANUAL_FAILOVER);
    connection.force_election().await.ok();
    while Instant::now() < deadline {
        match connection.vitals().await {
            Ok(now) if now.replication.is_primary => return Ok(Outranks::Elected),
            Ok(now) if now.current_epoch > epoch => break,
            _ => sleep(POLL).await,
        }
    }
    Ok(Outranks::AfterStanding)
}

/// The same without an election: any other replica can make a new epoch, and claims no slot with it. That takes its
/// time, so the step then counts as outdated.
pub(super) async fn outrank_unelected(observation: &Observation, replica: &Turn) -> Result<(), StepError> {
    let Some(epoch) = shared_epoch(replica).await? else { return Ok(()) };
    let is_linked = |row: &Peer| row.follows.is_some() && row.connected && !row.failed;
    let others = replica.nodes.view.peers.iter().filter(|(id, row)| **id != replica.nodes.id && is_linked(row));
    for &other in others.map(|(id, _)| id).filter(|id| observation.snapshot.nodes.contains_key(id)).take(EPOCH_MAKERS) {
        let deadline = Instant::now() + GOSSIP;
        let is_told = matches!(timeout_at(deadline, make_epoch(observation, other, replica, epoch)).await, Ok(Ok(())));
        while is_told && Instant::now() < deadline {
            ensure(shared_epoch(replica).await?.is_some())?;
            sleep(POLL).await;
        }
    }
    Err(StepError::SharedEpoch)
}

/// Has one replica take an epoch above `epoch` and tell another of it. The two must know each other already, or the
/// `MEET` could join two clusters.
async fn make_epoch(observation: &Observation, maker: NodeId, hearer: &Turn, epoch: u64) -> Result<(), StepError> {
    let ((connection, _, now), hearer) = (recheck(observation, maker).await?, reach(observation, hearer.nodes.id)?.0);
    ensure(now.own.follows.is_some() && now.view.peers.contains_key(&hearer.id))?;
    ensure(connection.bump_epoch().await? > epoch)?;
    Ok(connection.meet(hearer.endpoint, hearer.bus_port).await?)
}
