//! Sees to it that the right node has the highest epoch: the replica once it has taken over, or the primary once a
//! takeover is called off.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::execute::recheck::{FailoverConnection, StepError, ensure, reach, recheck};
use crate::model::{NodeId, Peer};
use crate::observe::Observation;
use crate::redis::{self, Connection, Fault};
use crate::timing::MANUAL_FAILOVER;

const POLL: Duration = Duration::from_millis(5);
/// For a new epoch to reach a node, and how many others are asked for one.
const GOSSIP: Duration = Duration::from_millis(400);
const EPOCH_MAKERS: usize = 3;

/// How a replica gets above its primary's epoch.
pub(super) enum Outranks {
    /// By a `TAKEOVER` on this connection, which sends nothing once that would be too late.
    OnTakeover(Box<Connection>),
    Elected,
}

/// The epoch that a replica shares with its primary, if a `TAKEOVER` would leave it at that.
///
/// A replica keeps the epoch that it had as an empty primary, which no view shows. If that is its primary's too, and
/// the highest, `TAKEOVER` gives it no new one, and nobody would follow it.
async fn shared_epoch(
    FailoverConnection { connection, nodes, .. }: &FailoverConnection,
) -> Result<Option<u64>, StepError> {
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
/// whether it is won or lost. The promotion does not begin after `deadline`.
pub(super) async fn outrank(replica: &FailoverConnection, deadline: Instant) -> Result<Outranks, StepError> {
    let in_time = replica.connection.until(deadline);
    let Some(epoch) = shared_epoch(replica).await? else { return Ok(Outranks::OnTakeover(in_time.into())) };
    let end = Instant::now() + MANUAL_FAILOVER;
    // Once that is sent the replica may be promoted at any moment, so neither the lease nor an error ends the wait.
    if let Err(error @ redis::Error { fault: Fault::TooLate | Fault::LeaseEnded, .. }) = in_time.force_election().await
    {
        return Err(error.into());
    }
    let connection = replica.connection.unleased();
    while Instant::now() < end {
        match connection.vitals().await {
            Ok(now) if now.replication.is_primary => return Ok(Outranks::Elected),
            Ok(now) if now.current_epoch > epoch => break,
            _ => sleep(POLL).await,
        }
    }
    Ok(Outranks::OnTakeover(connection.until(deadline + MANUAL_FAILOVER).into()))
}

/// The same without an election: any other replica can make a new epoch, and claims no slot with it. That takes its
/// time, so the step then counts as outdated.
pub(super) async fn outrank_unelected(
    observation: &Observation,
    replica: &FailoverConnection,
) -> Result<(), StepError> {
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
async fn make_epoch(
    observation: &Observation,
    maker: NodeId,
    hearer: &FailoverConnection,
    epoch: u64,
) -> Result<(), StepError> {
    let ((connection, _, now), hearer) = (recheck(observation, maker).await?, reach(observation, hearer.nodes.id)?.0);
    ensure(now.own.follows.is_some() && now.view.peers.contains_key(&hearer.id))?;
    ensure(connection.bump_epoch().await? > epoch)?;
    Ok(connection.meet(hearer.endpoint, hearer.bus_port).await?)
}

/// What it takes to make a `TAKEOVER` lose that a frozen replica has yet to read, or that it could tell nobody of.
///
/// That command cannot be recalled, and gives the replica at most one more than the highest epoch that it has heard of.
/// A node takes a new epoch only if it lacks the highest, so the primary gets further in turns with another node. Both
/// must end above the replica: should it share an epoch with either, Redis may settle that by giving it the highest.
pub(super) struct Recall {
    primary: Bus,
    bystander: Option<(NodeId, Bus, Connection)>,
}

/// Where a node is greeted.
type Bus = (SocketAddr, u16);

/// Returns once the `hearer` knows of the `teller`'s `epoch`.
async fn tell(teller: &Connection, epoch: u64, hearer: &Connection, at: Bus) -> Result<(), redis::Error> {
    teller.meet(at.0, at.1).await?;
    while hearer.vitals().await?.current_epoch < epoch {
        sleep(POLL).await;
    }
    Ok(())
}

impl Recall {
    pub async fn prepare(
        observation: &Observation,
        primary: &FailoverConnection,
        replica: &FailoverConnection,
    ) -> Result<Self, StepError> {
        let (own, snapshot) = (reach(observation, primary.nodes.id)?.0, &observation.snapshot);
        let is_third = |id: &NodeId| ![own.id, replica.nodes.id].contains(id);
        let heard = primary.nodes.view.peers.iter().filter(|(id, row)| row.is_heard() && is_third(id));
        // A source whose epoch rose could take back a slot that is just changing hands.
        let others = heard.filter_map(|(id, _)| snapshot.nodes.get(id)).filter(|node| node.migrating.is_empty());
        let bystander = others.min_by_key(|node| node.is_primary()).and_then(|node| {
            Some((node.id, (node.endpoint, node.bus_port), observation.connections.get(&node.id)?.unleased()))
        });
        let bus = (own.endpoint, own.bus_port);
        // With no third node, the replica takes its epoch now, so that the primary can go above that.
        if bystander.is_none()
            && let Ok(epoch) = replica.connection.bump_epoch().await
        {
            let told = tell(&replica.connection, epoch, &primary.connection, bus);
            timeout(GOSSIP, told).await.map_err(|_| StepError::Disputed)??;
        }
        Ok(Self { primary: bus, bystander })
    }

    /// Whether the third node knows the replica as a primary. `None` if it does not answer.
    pub async fn has_spread(&self, replica: NodeId) -> Option<bool> {
        let Some((.., bystander)) = &self.bystander else { return Some(false) };
        let now = bystander.with_timeout(GOSSIP).nodes().await.ok()?;
        Some(now.view.peers.get(&replica).is_some_and(|row| row.follows.is_none()))
    }

    /// Raises the primary's epoch, as far as the nodes allow in a moment.
    pub async fn perform(&self, primary: &Connection) {
        let raise = async {
            let replicas_most = primary.vitals().await?.current_epoch + 1;
            let (mut own, mut other) = (primary.bump_epoch().await?, 0);
            while let Some((id, bus, bystander)) = self.bystander.as_ref().filter(|_| other <= replicas_most) {
                let now = bystander.nodes().await?;
                ensure(now.id == *id && now.migrating.is_empty())?;
                tell(primary, own, bystander, *bus).await?;
                other = bystander.bump_epoch().await?;
                tell(bystander, other, primary, self.primary).await?;
                own = primary.bump_epoch().await?;
            }
            Ok::<_, StepError>(())
        };
        let _ = timeout(5 * GOSSIP, raise).await;
    }
}
