//! What the leader stores about the cluster's identity, for whoever leads next.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Address, Doubt, NodeId, SlotSet, Spec, Transfer};

/// Which nodes are this cluster. Redis is the truth about their roles and slots.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// Tells this cluster from one formed anew under the same name: the ID of one of its first nodes.
    pub identity: NodeId,
    pub phase: Phase,
    pub nodes: BTreeMap<NodeId, Recorded>,
    #[serde(default)]
    pub spares: BTreeSet<NodeId>,
    /// Moves that may have been started. If both ends fail over, no node remembers them.
    #[serde(default)]
    pub moves: Vec<Transfer>,
    /// The last good spec, for a leader that has not seen one.
    pub spec: Option<Spec>,
    pub doubt: Option<Doubt>,
    /// The primary that the operator last chose. Spreading leaves it where it is.
    pub chosen: Option<NodeId>,
}

impl Record {
    /// A record with no nodes yet.
    pub fn new(identity: NodeId, phase: Phase) -> Self {
        let (nodes, spares, moves) = Default::default();
        Self { identity, phase, nodes, spares, moves, spec: None, doubt: None, chosen: None }
    }
}

/// Whether the first slots have all been handed out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    /// The founders are taking their slots. They have not met, so no client has written yet.
    Forming(Vec<Founder>),
    Formed,
}

/// One of a cluster's first primaries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Founder {
    pub node: NodeId,
    pub slots: SlotSet,
}

/// What is remembered of one node, for when it or its agent is away.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recorded {
    pub address: Option<Address>,
    pub index: Option<u32>,
    /// Its host, if it ever had an agent. A node that never had one is run by someone else, such as the Go tool.
    pub host: Option<String>,
    pub zone: Option<String>,
    /// Its shard's primary when last seen. That finds the successor of a primary that has died.
    pub shard: NodeId,
}
