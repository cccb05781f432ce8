//! An agent as it announces itself in the roster.

use serde::{Deserialize, Serialize};

use super::{
    Address, AgentId, AllocationId, Condition, LiveState, NodeId, ProcessId, Reset, RestoredSpec, Timestamp, split_host,
};

/// One entry of the roster. It lives as long as its agent's session.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub agent: AgentId,
    /// Where its node takes clients. The bus port is read from the node itself.
    pub address: Address,
    /// The node that last answered there. In a snapshot, what the leader saw wins over what the agent said.
    pub node: Option<NodeId>,
    pub host: String,
    pub zone: Option<String>,
    /// The allocation's index. Nomad stops the highest first.
    pub index: Option<u32>,
    pub allocation: Option<AllocationId>,
    /// It has been told to stop.
    #[serde(default)]
    pub leaving: bool,
    /// It is leaving, and its node will start again from its disk, as in an update or a restart.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub returns: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<Start>,
    /// What keeps the agent from using its node.
    pub problem: Option<Condition>,
    pub doubt: Option<RestoredSpec>,
    /// When the first of its own certificates, and of those that its node presents, expires.
    pub certificate_expiry: Option<Timestamp>,
    /// Of the disk that holds its node's data, if the agent can see that.
    pub disk_space: Option<DiskSpace>,
    /// Where its page is served.
    pub page: Option<Address>,
    /// Under `host-timeout`, the hosts whose closed port does not answer it, and whose silence it so cannot judge.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unwatched: Vec<String>,
    /// `None` from an agent of the release before.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub live: Option<Box<LiveState>>,
}

/// How many keys a server started with, at most, as its agent first read it. Clients may have filled it by the time that a leader does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    pub process: ProcessId,
    pub keys: u64,
}

/// The size of a file system, and how much of it is in use. It is coarse, so that it seldom changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskSpace {
    pub bytes: u64,
    pub percent_used: u8,
}

impl DiskSpace {
    pub fn free(self) -> u64 {
        self.bytes / 100 * u64::from(100_u8.saturating_sub(self.percent_used))
    }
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
