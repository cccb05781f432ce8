//! What a node says about itself and about its peers.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Address, ClusterName, Health, NodeId, SLOT_COUNT, Setup, SlotSet};

/// Tells one start of a server from the next: the beginning of its `run_id`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId(String);

impl ProcessId {
    pub fn new(run_id: &str) -> Self {
        Self(run_id.chars().take(8).collect())
    }

    pub fn of(node: &Node) -> Self {
        Self::new(&node.health.run_id)
    }
}

/// A node that answered, in its own words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub id: NodeId,
    /// Where it answered.
    pub address: Address,
    /// That address resolved, since `CLUSTER MEET` takes no names.
    pub endpoint: SocketAddr,
    pub bus_port: u16,
    pub role: Role,
    pub candidacy: Candidacy,
    pub agents: Agents,
    /// The address that a replica dials.
    pub upstream: Option<Address>,
    /// How many replicas are connected to it, in sync or not.
    pub attached: usize,
    /// The slots that it claims. Two nodes may claim one slot for a moment; the higher epoch wins.
    pub slots: SlotSet,
    /// Its own configuration epoch.
    pub epoch: u64,
    /// The highest epoch that it has heard of.
    pub current_epoch: u64,
    /// Slots marked as migrating, by target.
    pub migrating: BTreeMap<NodeId, SlotSet>,
    /// Slots marked as importing, by source.
    pub importing: BTreeMap<NodeId, SlotSet>,
    /// False only if it imports slots, though no move has sent it a key or a client since it started.
    pub has_received: bool,
    /// How many keys `MIGRATE` has sent it. It is asked only while it imports slots.
    pub keys_received: u64,
    /// Its `cluster_state` is ok.
    pub state_ok: bool,
    pub keys: u64,
    /// How far it is in its shard's replication stream.
    pub offset: u64,
    pub stream: Stream,
    pub memory: Memory,
    pub health: Health,
    pub setup: Arc<Setup>,
    pub version: Version,
    /// Nodes whose views are equal share one.
    pub view: Arc<View>,
}

impl Node {
    pub fn is_primary(&self) -> bool {
        self.role == Role::Primary
    }

    /// The node that it replicates.
    pub fn follows(&self) -> Option<NodeId> {
        match self.role {
            Role::Primary => None,
            Role::Replica { of, .. } => Some(of),
        }
    }

    pub fn in_sync(&self) -> bool {
        matches!(self.role, Role::Replica { link: Link::InSync, .. })
    }

    /// It is a replica with a full copy of its primary's data, whether or not the link is still up.
    pub fn has_synced(&self) -> bool {
        matches!(self.role, Role::Replica { link: Link::InSync | Link::Broken, .. })
    }

    /// It is a replica whose pings to its primary have gone unanswered for the node timeout.
    pub fn doubts_its_primary(&self) -> bool {
        self.follows().and_then(|primary| self.view.peers.get(&primary)).is_some_and(|row| row.suspected || row.failed)
    }

    /// It knows no other node.
    pub fn is_alone(&self) -> bool {
        self.view.peers.keys().all(|id| *id == self.id)
    }

    /// It is alone, and has heard of no epoch since it was made or reset. It may have claimed the slots of its keys.
    pub fn is_outside_any_cluster(&self) -> bool {
        self.is_alone() && self.current_epoch == 0
    }

    /// It is a primary with no slot, no key and no half-moved slot.
    pub fn is_empty(&self) -> bool {
        self.is_primary() && self.slots.is_empty() && self.keys == 0 && self.importing.is_empty()
    }

    /// The slots that it has marked as migrating or importing.
    pub fn open_slots(&self) -> SlotSet {
        self.migrating.values().chain(self.importing.values()).collect()
    }
}

/// The stream of writes that a node's data is of.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stream {
    pub id: String,
    /// The stream from which it branched off, on a promotion or on a start from a dump, and the offset there.
    pub parent: Option<(String, u64)>,
}

/// What Redis weighs before it lets a replica stand for election.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Candidacy {
    /// `cluster-replica-no-failover` is set.
    pub forbidden: bool,
    /// For how long its link has been down, or silent if it is up. Redis counts whole seconds.
    pub data_age: Duration,
    /// The highest `data_age` that its settings allow. `None` under `cluster-replica-validity-factor 0`.
    pub valid_for: Option<Duration>,
    /// This process has asked for votes before. Redis holds no new election soon after an earlier one.
    pub has_called_election: bool,
}

/// Whose agents are connected to a node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Agents {
    /// None of this cluster's sits beside it. False also if that could not be looked up.
    pub is_unattended: bool,
    /// The other clusters that have an agent beside it.
    pub beside: Vec<ClusterName>,
    /// The other clusters whose leaders read it.
    pub leaders: Vec<ClusterName>,
}

/// A node's part in its shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Primary,
    Replica { of: NodeId, link: Link },
}

/// How far a replica can be trusted to hold its primary's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// It has not finished a full sync with this primary.
    Syncing,
    InSync,
    /// It was in sync until its link went down.
    Broken,
}

/// A node's memory, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    /// What counts against `max`.
    pub used: u64,
    /// The part of `used` that would move with its keys.
    pub data: u64,
    /// `maxmemory`, if set.
    pub max: Option<u64>,
    /// Its `maxmemory-policy` lets it make room by dropping keys.
    #[serde(default)]
    pub evicts: bool,
}

/// Which server a node runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Flavor {
    Redis,
    Valkey,
}

/// A server's release. Older ones sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version {
    pub flavor: Flavor,
    pub major: u16,
    pub minor: u16,
    pub patch: u16,
}

impl Version {
    pub fn has_atomic_migration(self) -> bool {
        (self.major, self.minor) >= if self.flavor == Flavor::Redis { (8, 4) } else { (9, 0) }
    }

    /// Whether both have one kind of atomic slot migration.
    pub fn migrates_atomically_to(self, other: Self) -> bool {
        self.flavor == other.flavor && self.has_atomic_migration() && other.has_atomic_migration()
    }

    /// Whether it drops the keys that it finds on its disk for the slots of others. An earlier one marks those as importing.
    pub fn deletes_foreign_keys_at_start(self) -> bool {
        (self.major, self.minor) >= if self.flavor == Flavor::Redis { (8, 8) } else { (8, 0) }
    }

    /// On its promotion it claims any unassigned slot of which it has keys.
    pub fn claims_slots_by_its_keys(self) -> bool {
        self.flavor == Flavor::Valkey && self.major >= 8
    }

    /// It replicates `CLUSTER SETSLOT`, which therefore waits while writes are held.
    pub fn takes_marks_for_writes(self) -> bool {
        self.flavor == Flavor::Valkey && self.major >= 8
    }

    pub fn has_slot_stats(self) -> bool {
        (self.major, self.minor) >= if self.flavor == Flavor::Redis { (8, 2) } else { (8, 0) }
    }

    /// Whether, as a move's target, it can send keys back. Valkey's would take the slot as soon as the source disowned it.
    pub fn can_return_keys_to(self, source: Self) -> bool {
        (self.flavor, source.flavor) == (Flavor::Redis, Flavor::Redis) && self.can_send_to(source)
    }

    /// Whether `other` reads all that this server writes. Valkey forked from Redis 7.2.
    pub fn can_send_to(self, other: Self) -> bool {
        match (self.flavor, other.flavor) {
            (Flavor::Redis, Flavor::Valkey) => (self.major, self.minor) <= (7, 2),
            (Flavor::Valkey, Flavor::Redis) => false,
            _ => (self.major, self.minor) <= (other.major, other.minor),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}.{}.{}", self.flavor, self.major, self.minor, self.patch)
    }
}

/// The cluster as one node sees it: itself included, unfinished handshakes left out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct View {
    pub peers: BTreeMap<NodeId, Peer>,
}

impl View {
    /// Every slot has an owner, working or not.
    pub fn has_every_slot(&self) -> bool {
        self.peers.values().map(|peer| peer.slots.len()).sum::<usize>() == SLOT_COUNT
    }

    /// Whether one of the replicas that `primary` lists in its `own` view has taken its place, unknown to it. A node
    /// that imports slots ignores claims to them, so the successor may show with none.
    pub fn shows_successor(&self, primary: NodeId, own: &Self) -> bool {
        let Some(old) = self.peers.get(&primary) else { return false };
        let replicas = own.peers.iter().filter(|(_, peer)| peer.follows == Some(primary));
        let mut rows = replicas.filter_map(|(id, _)| self.peers.get(id));
        rows.any(|row| row.epoch > old.epoch && (old.failed || !row.slots.is_empty()))
    }
}

/// One row of a view.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Peer {
    /// `None` once another node has answered at its address, or before it has learnt its own.
    pub address: Option<Address>,
    /// Its primary, if it is a replica.
    pub follows: Option<NodeId>,
    pub slots: SlotSet,
    /// 0 for a replica.
    pub epoch: u64,
    /// Marked `fail`, which takes a majority of the primaries.
    pub failed: bool,
    /// Marked `fail?`: this viewer alone gets no answer from it.
    pub suspected: bool,
    /// The bus link to it is up.
    pub connected: bool,
}

impl Peer {
    /// The viewer has a link to it, and no doubt about it.
    pub fn is_heard(&self) -> bool {
        self.connected && !self.failed && !self.suspected
    }
}
