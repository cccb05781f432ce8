//! What the leader stores about the cluster's identity, for whoever leads next.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    Address, AllocationId, MemoryLimit, NodeId, OldDisks, ProcessId, RecordedShard, Relocation, RestoredSpec,
    SettingsRollout, ShardId, SlotSet, Spec, Transfer, TransferKind,
};

/// Which nodes are this cluster, and which shard owns each slot. `consul/stored.rs` reads and writes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Record {
    /// Tells this cluster from one formed anew under the same name: the ID of one of its first nodes.
    pub identity: NodeId,
    /// Grows with every write.
    #[serde(default)]
    pub generation: u64,
    pub phase: Phase,
    #[serde(default)]
    pub shards: BTreeMap<ShardId, RecordedShard>,
    pub nodes: BTreeMap<NodeId, Recorded>,
    #[serde(default)]
    pub spares: BTreeSet<NodeId>,
    /// Moves that may have been started. If both ends fail over, no node remembers them.
    #[serde(default)]
    pub moves: Vec<MoveIntent>,
    /// The last good spec, for a leader that has not seen one.
    pub spec: Option<Spec>,
    pub doubt: Option<RestoredSpec>,
    /// The primary that the operator last chose. Spreading leaves it where it is.
    pub chosen: Option<NodeId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub relocation: Option<Relocation>,
    /// `None` if the release that wrote the record did not empty the disks of the nodes that it reset.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub old_disks: Option<OldDisks>,
    /// The primary whose data was last given up. Two backups that differ in this have a loss between them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_loss: Option<NodeId>,
    #[serde(default, skip_serializing_if = "SettingsRollout::is_unused")]
    pub settings: SettingsRollout,
    /// The last revision of the secret whose users every node had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub users_everywhere: Option<u64>,
}

impl Record {
    /// A record with no nodes yet.
    pub fn new(identity: NodeId, phase: Phase) -> Self {
        let old_disks = Some(OldDisks::default());
        let (shards, nodes, spares, moves, spec, doubt, chosen, relocation, last_loss) = Default::default();
        Self {
            identity,
            generation: 0,
            phase,
            shards,
            nodes,
            spares,
            moves,
            spec,
            doubt,
            chosen,
            relocation,
            old_disks,
            last_loss,
            settings: SettingsRollout::default(),
            users_everywhere: None,
        }
    }

    /// Its moves. An end that has left its shard is replaced by that shard's primary, which may lack its marks.
    pub fn transfers(&self) -> impl Iterator<Item = Transfer> {
        let end = |shard: Option<ShardId>, node| match shard.and_then(|name| self.shards.get(&name)) {
            Some(recorded) if self.shard_of(node) != shard => recorded.primary,
            _ => node,
        };
        self.moves.iter().map(move |MoveIntent { from_shard, to_shard, transfer }| {
            let (from, to) = (end(*from_shard, transfer.from), end(*to_shard, transfer.to));
            let kind = if (from, to) == (transfer.from, transfer.to) { transfer.kind } else { TransferKind::Repair };
            Transfer { from, to, kind, ..transfer.clone() }
        })
    }

    /// The shard that a node is a member of.
    pub fn shard_of(&self, node: NodeId) -> Option<ShardId> {
        self.nodes.get(&node)?.member_of
    }

    /// The primary of that shard.
    pub fn primary_of(&self, node: NodeId) -> Option<NodeId> {
        Some(self.shards.get(&self.shard_of(node)?)?.primary)
    }

    /// The `maxmemory` under which a node's shard was filled.
    pub fn memory_limit(&self, node: NodeId) -> Option<&MemoryLimit> {
        self.shards.get(&self.shard_of(node)?)?.memory_limit.as_ref()
    }
}

/// A move that may have been started. It is between two shards, and outlives the primaries that began it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MoveIntent {
    /// `None` in the record of a release that knew a move by its primaries alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from_shard: Option<ShardId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to_shard: Option<ShardId>,
    #[serde(flatten)]
    pub transfer: Transfer,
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allocation: Option<AllocationId>,
    /// Its host, if it ever had an agent. A node that never had one is run by someone else, such as the Go tool.
    pub host: Option<String>,
    pub zone: Option<String>,
    /// Its shard's primary. Only the release before reads it, and cannot open a record without it.
    pub shard: NodeId,
    /// Written before the node is made a replica.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub member_of: Option<ShardId>,
    #[serde(default, skip_serializing_if = "Holding::is_unknown")]
    pub holding: Holding,
    /// Its agent was told to stop, and none has come since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub leaving: bool,
    /// It would be getting slots if it were like the other nodes. It counts as ready, or an update that changes the
    /// nodes on purpose would end with it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub held_back: bool,
    /// No keys have been lost or given up since it last answered, so the cluster has gone on from its data.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub carried_on: bool,
    /// Its process when it last answered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<ProcessId>,
    /// The slots that this process has been importing ever since it started.
    #[serde(default, skip_serializing_if = "SlotSet::is_empty")]
    pub marked_at_start: SlotSet,
    /// Its shard's primary has started again since this node was last in sync.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub primary_restart: Option<Restart>,
    /// The slots that have left its shard since it was last in sync. It may still have their keys.
    #[serde(default, skip_serializing_if = "SlotSet::is_empty")]
    pub missed: SlotSet,
}

/// A start of a shard's primary, as it bears on one member's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Restart {
    /// How many keys it started with.
    pub keys: u64,
    /// The member had been out of sync already, so the primary may have dropped many keys since.
    pub was_behind: bool,
    /// It kept no append-only file, and so is as old as its last save.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub from_dump: bool,
}

impl Restart {
    pub fn may_have_lost_writes(self) -> bool {
        self.keys == 0 || self.from_dump
    }
}

impl Recorded {
    /// A node of which nothing is known but that it belongs to the cluster.
    pub fn unknown(id: NodeId) -> Self {
        let (address, index, allocation, host, zone, member_of, holding, leaving, held_back) = Default::default();
        Self {
            address,
            index,
            allocation,
            host,
            zone,
            shard: id,
            member_of,
            holding,
            leaving,
            held_back,
            carried_on: false,
            process: None,
            marked_at_start: SlotSet::default(),
            primary_restart: None,
            missed: SlotSet::default(),
        }
    }
}

/// What a node's data is worth to its shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Holding {
    /// It was in sync when the shard's primary last answered, or it was chosen to succeed that primary.
    Copy,
    /// The operator has chosen another node's data.
    GivenUp,
    #[default]
    #[serde(other)]
    Unknown,
}

impl Holding {
    fn is_unknown(&self) -> bool {
        *self == Self::Unknown
    }
}
