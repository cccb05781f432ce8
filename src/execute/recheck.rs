//! The last look at a node before a step changes it, and why a step may not happen.

use tokio::time::Instant;

use crate::model::{Address, Condition, Node, NodeId, Reason, SlotSet, Version};
use crate::observe::Observation;
use crate::redis::{self, Connection, Fault, Nodes, Vitals};
use crate::timing::LOOK_COUNTS;

/// A view of more nodes is read on a connection of its own, since each keeps the memory that its longest reply took.
const LARGE_VIEW: usize = 256;

/// Why a step did not happen.
#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error(transparent)]
    Redis(redis::Error),
    /// No failure: the next plan sees the change.
    #[error("the node has changed since it was observed")]
    Outdated,
    #[error("the replica did not catch up with its primary in time, and the primary takes writes again")]
    Lagging,
    #[error("the replica and the ends of its primary's moves do not agree on the primary's slots")]
    Disputed,
    #[error("the replica shares the highest epoch with its primary, and no other replica has told it of a higher one")]
    SharedEpoch,
    /// No failure yet: the replica may still win.
    #[error("the replica has not won its election")]
    Undecided,
    #[error("the replica did not take over, and the primary takes writes again")]
    NotPromoted,
    #[error(
        "the primary has not stepped down, so its writes stay held until it does, or until {0} is stopped or marked failed"
    )]
    NotDemoted(Address),
    #[error("the replica would take {} from another shard, which this server cannot be kept from", .0.describe())]
    ForeignSlots(SlotSet),
    #[error("the replica has taken over, but {0}")]
    NotAsPlanned(String),
    #[error("the server has not written its {0} anew")]
    NotWritten(&'static str),
}

impl From<redis::Error> for StepError {
    fn from(error: redis::Error) -> Self {
        if matches!(error.fault, Fault::FailingOver | Fault::TooLate) { Self::Outdated } else { Self::Redis(error) }
    }
}

impl StepError {
    /// The failure of the step that `what` describes, with its remedy.
    pub fn condition(&self, what: &str) -> Condition {
        let remedy = match self {
            Self::Redis(error @ redis::Error { fault: Fault::Permission(_), .. }) => return error.condition(),
            Self::NotDemoted(_) => "Check that the replica runs, and that the two reach each other's bus ports",
            Self::ForeignSlots(_) => "Bring the owner of those slots back first, so that the replica hears of it",
            Self::NotAsPlanned(_) => "The leader sets its slots and marks right; if this lasts, read the node's log",
            Self::NotWritten(_) => "It is tried again. Free space on its disk, or mend the disk; its log has the error",
            Self::SharedEpoch => "It is tried again. If the cluster has no other replica, add one",
            _ => "It is tried again; if this lasts, read the node's log",
        };
        Reason::StepFailed.blocks(format!("could not {what}: {self}"), remedy)
    }
}

/// A node as it was observed, and the connection on which it was.
pub(super) fn reach(observation: &Observation, id: NodeId) -> Result<(&Node, &Connection), StepError> {
    observation.snapshot.nodes.get(&id).zip(observation.connections.get(&id)).ok_or(StepError::Outdated)
}

/// Reads a node again, and insists that it is the same node in the same role.
pub(super) async fn recheck(observation: &Observation, id: NodeId) -> Result<(&Connection, Vitals, Nodes), StepError> {
    let (node, connection) = reach(observation, id)?;
    // A node at `maxclients` takes no other.
    let is_large = node.view.peers.len() > LARGE_VIEW;
    let passing = if is_large { observation.connector.connect_one_beside(connection).await.ok() } else { None };
    let (vitals, now) = passing.as_ref().unwrap_or(connection).probe().await?;
    ensure(now.id == id && now.own.follows == node.follows())?;
    Ok((connection, vitals, now))
}

/// Until when a look that begins now counts.
pub(super) fn look_ends() -> Instant {
    Instant::now() + LOOK_COUNTS
}

pub(super) fn ensure(unchanged: bool) -> Result<(), StepError> {
    unchanged.then_some(()).ok_or(StepError::Outdated)
}

/// A node that this agent alone is failing over, for as long as the connection is open.
pub(super) struct FailoverConnection {
    pub connection: Connection,
    pub nodes: Nodes,
    pub version: Version,
}

/// Opens a failover's connection to a node, which stops the moves on it, and insists on the same node in the same role.
pub(super) async fn take_for_failover(
    observation: &Observation,
    connector: &redis::Connector,
    id: NodeId,
) -> Result<(FailoverConnection, Vitals), StepError> {
    let node = reach(observation, id)?.0;
    let connection = connector.connect(&node.address).await?;
    let (vitals, nodes) = connection.probe().await?;
    ensure(nodes.id == id && nodes.own.follows == node.follows())?;
    Ok((FailoverConnection { connection, nodes, version: vitals.version }, vitals))
}
