//! What the record remembers of disks that hold keys which the cluster has gone on from.

use serde::{Deserialize, Serialize};

use super::{Address, NodeId};

/// The only proof that a node outside the cluster holds an old copy, and not somebody's data. The oldest come first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OldDisks {
    /// `CLUSTER RESET` empties a node's memory and leaves its files. Each is written before the reset, and stays until
    /// the files are empty too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resets: Vec<Reset>,
    /// The nodes that were forgotten while their shards went on with their data.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub forgotten: Vec<NodeId>,
}

/// Where a node was reset.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reset {
    /// Without its domain.
    pub host: String,
    /// `None` if it had none, or shared it with another node of its host. Only its address then tells it apart.
    pub index: Option<u32>,
    pub address: Option<Address>,
    /// Its ID before the reset.
    pub was: Option<NodeId>,
    /// The ID that the reset gave it, once a leader has seen that.
    pub node: Option<NodeId>,
}
