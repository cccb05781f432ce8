//! What the record remembers of disks that hold keys which the cluster has gone on from.

use serde::{Deserialize, Serialize};

use super::{Address, Member, NodeId, split_host};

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

impl Reset {
    /// The place of a member, one of the `roster`.
    pub fn beside(member: &Member, roster: &[Member]) -> Self {
        let host = split_host(&member.host).0.to_owned();
        let place = Self { host, index: member.index, address: Some(member.address.clone()), was: None, node: None };
        let is_shared = roster.iter().any(|other| other.agent != member.agent && place.is_at(other));
        Self { index: place.index.filter(|_| !is_shared), ..place }
    }

    /// Whether the member runs in its place. A disk stays with its host and index, and the port may change.
    pub fn is_at(&self, member: &Member) -> bool {
        let has_its_address = || self.address.as_ref() == Some(&member.address);
        self.host == split_host(&member.host).0
            && self.index.map_or_else(has_its_address, |_| self.index == member.index)
    }
}
