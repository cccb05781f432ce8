//! Keeps an election clear of others, and of moves: either would use up its epoch, and so make it fail.

use futures::future::join_all;

use super::recheck::{FailoverConnection, StepError, take_for_failover};
use crate::model::NodeId;
use crate::observe::Observation;
use crate::redis::Connector;

/// A candidate and some of its voters, which this agent has to itself until the ballot is dropped. Any two majorities
/// share a voter, so two ballots that each have one cannot be open at once.
pub struct Ballot {
    connector: Connector,
    _candidate: FailoverConnection,
    voters: Vec<FailoverConnection>,
}

impl Ballot {
    /// Takes the candidate, and those of the voters that nobody else has.
    pub async fn open(observation: &Observation, candidate: NodeId, voters: Vec<NodeId>) -> Result<Self, StepError> {
        let connector = observation.connector.for_failover();
        let take = async |id| take_for_failover(observation, &connector, id).await.map(|(node, _)| node);
        let _candidate = take(candidate).await?;
        let voters = join_all(voters.into_iter().map(take).collect::<Vec<_>>()).await.into_iter().flatten().collect();
        Ok(Self { connector, _candidate, voters })
    }

    pub fn has(&self, voter: NodeId) -> bool {
        self.voters.iter().any(|node| node.nodes.id == voter && !node.connection.is_closed())
    }

    /// Has the failover that is taken on `observation` count as this ballot's own.
    pub fn admit(&self, observation: &mut Observation) {
        observation.connector = self.connector.clone();
    }
}
