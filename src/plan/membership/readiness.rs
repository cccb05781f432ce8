//! Whether a node does its part. Once it has, its process stays ready through outages of Consul and work elsewhere.

use crate::model::{NodeId, Record, Standing};
use crate::plan::facts::capacity::Footprint;

/// What an agent reads from its own node.
#[derive(Clone, Debug)]
pub struct Own {
    pub id: NodeId,
    /// The nodes that it knows, itself included.
    pub known: Vec<NodeId>,
    pub is_primary: bool,
    pub has_slots: bool,
    pub has_keys: bool,
    pub link_up: bool,
    pub state_ok: bool,
    /// Its view gives every slot an owner. Under `cluster-require-full-coverage no`, `state_ok` does not tell.
    pub knows_every_owner: bool,
    /// It has the present settings and users.
    pub is_configured: bool,
    pub footprint: Footprint,
}

/// What came of the last look at the node.
#[derive(Clone, Copy, Debug)]
pub enum Look<'a> {
    Answered(&'a Own),
    /// It is loading, or has been slow for a short while.
    Busy,
    /// No process listens.
    Gone,
    /// It is silent for longer, or will not let the agent do its work.
    Unusable,
}

/// Why a node is not ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Lack {
    #[error("its node has not been read yet")]
    Answer,
    #[error("its node holds keys or belongs to another cluster")]
    Welcome,
    #[error("its node has not joined the cluster yet")]
    Membership,
    #[error("its node has joined, and has no slots and no primary yet")]
    Role,
    #[error("its node is a replica that is not in sync yet")]
    Sync,
    #[error("its node's cluster_state is not ok yet")]
    State,
    #[error("its node does not know an owner for every slot yet")]
    Coverage,
    #[error("its node's maxmemory is below what its shard holds; raise it")]
    Memory,
    #[error("its node does not have the present settings and users yet")]
    Configuration,
}

/// One agent's memory of the process that has been ready. `P` tells processes apart.
#[derive(Debug, Default)]
pub struct Readiness<P> {
    earned: Option<P>,
    /// It was earned before there was a record, which alone tells what the shard has held.
    is_provisional: bool,
}

impl<P: Clone + PartialEq> Readiness<P> {
    pub fn has_earned(&self, process: &P) -> bool {
        self.earned.as_ref() == Some(process)
    }

    /// Whether `process`, the last that answered, is ready now.
    pub fn judge(&mut self, process: &P, look: Look, record: Option<&Record>) -> Result<(), Lack> {
        match look {
            Look::Answered(own) if self.has_earned(process) && self.is_provisional && record.is_some() => {
                self.is_provisional = false;
                own.has_room(record).inspect_err(|_| self.earned = None)
            }
            Look::Answered(_) | Look::Busy if self.has_earned(process) => Ok(()),
            Look::Answered(own) => {
                own.does_its_part(record)?;
                (self.earned, self.is_provisional) = (Some(process.clone()), record.is_none());
                Ok(())
            }
            Look::Gone => {
                self.earned = None;
                Err(Lack::Answer)
            }
            Look::Busy | Look::Unusable => Err(Lack::Answer),
        }
    }
}

impl Own {
    /// Its place, by the record that the agent last saw.
    pub fn standing(&self, record: Option<&Record>) -> Standing {
        let (alone, empty) = (self.known.len() == 1, !self.has_slots && !self.has_keys);
        // Without Consul, a node that is in a cluster is taken to be in ours.
        let ours = record.map_or(!alone, |record| self.known.iter().any(|id| record.nodes.contains_key(id)));
        match record {
            Some(record) if record.spares.contains(&self.id) && alone && empty => Standing::Spare,
            _ if alone && empty => Standing::Newcomer,
            // It knows the cluster, but has been forgotten by it or not yet been recorded.
            Some(record) if ours && !record.nodes.contains_key(&self.id) => Standing::Newcomer,
            _ if ours && self.is_primary => Standing::Primary,
            _ if ours => Standing::Replica,
            _ => Standing::Refused,
        }
    }

    fn does_its_part(&self, record: Option<&Record>) -> Result<(), Lack> {
        let is_held_back = record.and_then(|record| record.nodes.get(&self.id)).is_some_and(|own| own.held_back);
        match self.standing(record) {
            Standing::Spare if !self.is_configured => Err(Lack::Configuration),
            Standing::Spare => Ok(()),
            Standing::Refused => Err(Lack::Welcome),
            Standing::Primary if !self.has_slots && !is_held_back => Err(Lack::Role),
            Standing::Replica if !self.link_up => Err(Lack::Sync),
            Standing::Primary | Standing::Replica if !self.state_ok => Err(Lack::State),
            Standing::Primary | Standing::Replica if !self.knows_every_owner => Err(Lack::Coverage),
            Standing::Primary | Standing::Replica if !self.is_configured => Err(Lack::Configuration),
            Standing::Primary | Standing::Replica => self.has_room(record),
            _ => Err(Lack::Membership),
        }
    }

    fn has_room(&self, record: Option<&Record>) -> Result<(), Lack> {
        if self.footprint.is_too_small(self.id, record) { Err(Lack::Memory) } else { Ok(()) }
    }
}
