//! What the leader and each agent report. The field names are public JSON.

use serde::{Deserialize, Serialize};

use super::text::display_as_serialized;
use super::{
    Address, AgentId, AllocationId, ClusterName, Condition, JobStatus, LastBackup, LiveChange, Load, Memory, NodeId,
    Pause, Reason, Right, Risk, ShardId, ShardStatus, Sizes, SlotSet, Spec, Timestamp, Version,
};

/// The cluster as its leader last saw it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub cluster: ClusterName,
    /// The record's identity, once there is one.
    pub identity: Option<NodeId>,
    /// The record's generation. A status that the first release stored has none.
    #[serde(default)]
    pub generation: Option<u64>,
    pub leader: Leader,
    pub updated_at: Timestamp,
    /// The spec that the leader works towards.
    pub spec: Option<Spec>,
    /// The `ModifyIndex` of `scaling` that this was computed for; 0 if the key was missing.
    pub spec_index: u64,
    /// The same for `settings`. `None` from a leader of the release before.
    #[serde(default)]
    pub settings_index: Option<u64>,
    /// Answering primaries that own slots.
    pub primaries: usize,
    /// Replicas in sync.
    pub replicas: usize,
    pub converged: bool,
    /// When the cluster last became converged, as far as this leader knows. Any lapse, however short, changes it.
    pub converged_since: Option<Timestamp>,
    pub drained: bool,
    /// One sentence on what the cluster is doing or waiting for.
    pub summary: String,
    /// The gravest first.
    pub conditions: Vec<Condition>,
    #[serde(default)]
    pub risks: Vec<Risk>,
    /// The optional rights that the agent's user lacks on some node.
    #[serde(default)]
    pub missing_rights: Vec<Right>,
    /// How many of the cluster's nodes take commands from a client that has not logged in.
    #[serde(default)]
    pub open_nodes: usize,
    pub lost_slots: SlotSet,
    /// The hosts of which the loss of any one would stop the cluster.
    #[serde(default)]
    pub fatal_hosts: Vec<String>,
    /// The leader's job, if Nomad runs it.
    pub job: Option<JobStatus>,
    pub last_backup: Option<LastBackup>,
    pub paused: Option<Pause>,
    /// Present while slots are moving.
    pub progress: Option<Progress>,
    /// Present while slots are still to move and none is moving, as in a pause.
    pub halted: Option<Progress>,
    #[serde(default)]
    pub sizes: Sizes,
    #[serde(default)]
    pub shards: Vec<ShardStatus>,
    pub nodes: Vec<NodeStatus>,
    /// How many nodes were left out of `nodes` to fit Consul's limit on a value.
    #[serde(default)]
    pub nodes_omitted: usize,
}

/// The agent that holds the lock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leader {
    pub agent: AgentId,
    /// Its node's address.
    pub address: Address,
    pub host: String,
    pub index: Option<u32>,
    /// Where it serves its HTTP routes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub page: Option<Address>,
}

/// How far the present resharding is, over all its moves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub slots_done: u64,
    pub slots_total: u64,
    pub keys_done: u64,
    /// An estimate, from the sources' key counts.
    pub keys_total: u64,
    /// Over the last few seconds, like the time left.
    pub keys_per_second: f64,
    pub seconds_left: Option<u64>,
}

/// Where a node stands in relation to the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Standing {
    /// A primary in the cluster. It has no slots yet if its shard is new.
    Primary,
    Replica,
    Spare,
    /// Empty and outside the cluster, and not named a spare.
    Newcomer,
    /// Left untouched: it holds keys, belongs to another cluster or has cluster mode off.
    Refused,
    /// It does not answer.
    Missing,
    /// A standing that a newer release added.
    #[serde(other)]
    Unknown,
}

display_as_serialized!(Standing);

/// One node, or one member whose node has never answered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub id: Option<NodeId>,
    pub address: Option<Address>,
    pub index: Option<u32>,
    pub allocation: Option<AllocationId>,
    pub host: Option<String>,
    pub zone: Option<String>,
    pub role: Standing,
    #[serde(default)]
    pub shard: Option<ShardId>,
    /// The primary that it follows, or followed before it went missing.
    pub primary: Option<NodeId>,
    pub in_sync: bool,
    /// How far a replica is behind its primary.
    pub lag_bytes: Option<u64>,
    pub slots: SlotSet,
    pub keys: u64,
    pub memory: Memory,
    pub version: Option<Version>,
    /// An agent for it is in the roster.
    pub agent: bool,
    pub leaving: bool,
    pub certificate_expiry: Option<Timestamp>,
    /// The conditions that are about this node's own health.
    #[serde(default)]
    pub troubles: Vec<Reason>,
    /// The changes that have not reached it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub behind: Vec<LiveChange>,
    /// A primary's is its shard's.
    pub load: Option<Load>,
    /// Where its agent serves its page.
    pub page: Option<Address>,
}

/// What one agent knows first hand, with or without Consul. The health routes answer from it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct AgentStatus {
    pub cluster: ClusterName,
    pub agent: AgentId,
    pub address: Address,
    pub node: Option<NodeId>,
    /// `Missing` when its node does not answer.
    pub role: Standing,
    /// How many slots its node owns.
    pub slots: usize,
    /// Its node's `cluster_state` is ok.
    pub state_ok: bool,
    pub ready: bool,
    /// Present exactly when it is not ready.
    pub not_ready_because: Option<String>,
    pub leader: bool,
    pub leaving: bool,
    pub consul_reachable: bool,
    /// The last good spec.
    pub spec: Option<Spec>,
    pub certificate_expiry: Option<Timestamp>,
    /// What is wrong with Consul, the spec or its own node; on the leader, the cluster's conditions too.
    pub conditions: Vec<Condition>,
    /// What its node finds wrong with the cluster. That may be newer than any leader's status.
    pub node_sees: Vec<Condition>,
}

/// A leader's sign of life. Its lease ends soon after the last one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pulse {
    /// The lock's index when it took it.
    pub term: u64,
    /// Nobody reads this. Consul would not count a write that changes nothing.
    pub at: Timestamp,
}
