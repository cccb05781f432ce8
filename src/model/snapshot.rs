//! All that is known at one moment: the planner's only input.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{
    Address, AllocationId, Backups, Condition, Job, Member, Node, NodeId, NodeName, Pause, Record, Request, Reset,
    SettingsDocument, Sizes, SlotSet, Spec, SpecState, Transfer,
};

/// The spec, the roster, the record and what the nodes say.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub spec: SpecState,
    pub settings: SettingsDocument,
    pub record: StoredRecord,
    /// At most one for an address.
    pub members: Vec<Member>,
    /// Nodes that the Go tool's Consul service lists. They vouch for a cluster as a member does.
    pub seeds: BTreeSet<NodeId>,
    /// Every node that answered, of this cluster or not.
    pub nodes: BTreeMap<NodeId, Node>,
    /// Every node that the record, a member or a view names, and that did not answer.
    pub absent: BTreeMap<NodeId, Absent>,
    /// The addresses of each ID that more than one process has. `nodes` has the one that the record knows.
    pub twins: BTreeMap<NodeId, BTreeSet<Address>>,
    /// How long, without a break, some slot has had no answering node that claims it.
    pub unclaimed_for: Duration,
    /// How long the agents and the nodes' roles have been as they are, beyond the pause that Nomad makes in an update.
    pub calm_for: Duration,
    /// The leader's job, if Nomad runs it.
    pub job: Option<Job>,
    /// The moves that this leader has under way, each as it was started.
    pub moving: Vec<Transfer>,
    /// What this leader's moves have found out about their targets' room, by source and target.
    pub rooms: BTreeMap<(NodeId, NodeId), Room>,
    /// Somebody else is moving slots, or was a moment ago.
    pub is_moved_by_hand: bool,
    /// How often, of late, a step that rested on each node has come to nothing. Where there is a choice, others go first.
    pub setbacks: BTreeMap<NodeId, u32>,
    /// The resets in the history, if the record has no `old_disks`.
    pub past_resets: Vec<Reset>,
    /// Those of the [doubtful disks](Self::doubtful_disks) that have keys which the cluster has too.
    pub akin: BTreeSet<NodeId>,
    /// Of each shard's recorded `old_copies`, those slots in which its primary still has keys or marks, by that primary.
    pub old_copies: BTreeMap<NodeId, SlotSet>,
    pub sizes: Sizes,
    pub backups: Backups,
    pub pause: Option<Pause>,
    pub request: Option<Request>,
    /// How long a missing node is waited for.
    pub grace: Duration,
    /// What the observer found wrong, such as a key that it cannot read.
    pub problems: Vec<Condition>,
}

impl Snapshot {
    pub fn wanted(&self) -> Option<Spec> {
        self.spec.wanted(self.record.get())
    }

    /// The members' nodes whose keys may be old copies: they were forgotten, or run alone in the place of a node that was
    /// reset and that no leader has seen since.
    pub fn doubtful_disks(&self) -> impl Iterator<Item = &Node> {
        let recorded = self.record.get().and_then(|record| record.old_disks.as_ref());
        let resets = recorded.map_or(&self.past_resets, |known| &known.resets);
        self.members.iter().filter_map(move |member| {
            let node = self.nodes.get(&member.node?).filter(|node| node.keys > 0)?;
            let was_reset = resets.iter().any(|reset| reset.node.is_none() && reset.is_at(member));
            let is_forgotten = recorded.is_some_and(|known| known.forgotten.contains(&node.id));
            (is_forgotten || (was_reset && node.is_outside_any_cluster())).then_some(node)
        })
    }

    /// Whether an absent node has been waited for long enough, with no sign that it runs.
    pub fn is_overdue(&self, absent: &Absent) -> bool {
        !absent.why.is_alive() && absent.since >= self.grace
    }

    /// The answering primaries that one may be giving slots to or taking slots from.
    pub fn other_ends(&self, primary: NodeId) -> Vec<NodeId> {
        let Some(own) = self.nodes.get(&primary) else { return Vec::new() };
        let moves = self.moving.iter().cloned().chain(self.record.get().into_iter().flat_map(Record::transfers));
        let recorded: BTreeSet<_> = moves.filter_map(|transfer| transfer.other_end(primary)).collect();
        let imported: SlotSet = own.importing.values().collect();
        let is_end = |node: &&Node| {
            let is_marked = node.migrating.contains_key(&primary)
                || node.importing.values().any(|slots| slots.overlaps(&own.slots));
            is_marked
                || own.migrating.contains_key(&node.id)
                || node.slots.overlaps(&imported)
                || recorded.contains(&node.id)
        };
        self.nodes
            .values()
            .filter(|node| node.is_primary() && node.id != primary)
            .filter(is_end)
            .map(|node| node.id)
            .collect()
    }

    /// Where a node answered, or was last known to be.
    pub fn address(&self, node: NodeId) -> Option<&Address> {
        let live = self.nodes.get(&node).map(|node| &node.address);
        live.or_else(|| self.absent.get(&node)?.address.as_ref())
    }

    /// How a message names a node.
    pub fn name(&self, node: NodeId) -> String {
        self.name_of(node).to_string()
    }

    pub fn name_of(&self, node: NodeId) -> NodeName<'_> {
        let member = self.members.iter().find(|member| member.node == Some(node));
        let recorded = self.record.get().and_then(|record| record.nodes.get(&node));
        NodeName {
            id: Some(node),
            shard: recorded.and_then(|recorded| recorded.member_of),
            index: member.map_or_else(|| recorded?.index, |member| member.index),
            host: member.map_or_else(|| recorded?.host.as_deref(), |member| Some(&member.host)),
            address: self.address(node),
            allocation: self.allocation(node),
        }
    }

    /// The allocation that a node runs in, or last ran in.
    pub fn allocation(&self, node: NodeId) -> Option<&AllocationId> {
        let member = self.members.iter().find(|member| member.node == Some(node));
        member.map_or_else(|| self.record.get()?.nodes.get(&node)?.allocation.as_ref(), |own| own.allocation.as_ref())
    }
}

/// How a move's target stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Room {
    /// It had none for the move's keys.
    Lacking,
    /// Keys have been taken back from it since. Of these slots it has none, unless it still has their marks.
    Relieved(SlotSet),
}

/// The record as Consul has it.
#[derive(Clone, Debug, Default)]
pub enum StoredRecord {
    #[default]
    None,
    Present(Record),
    /// Consul has lost it or has an older one, and this is the copy that the agent last saw.
    Remembered(Record),
    /// It must not be overwritten, and nothing can be planned without it.
    Unreadable,
}

impl StoredRecord {
    pub fn get(&self) -> Option<&Record> {
        match self {
            Self::Present(record) | Self::Remembered(record) => Some(record),
            Self::None | Self::Unreadable => None,
        }
    }
}

/// A node that did not answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Absent {
    /// Where it was last known to be.
    pub address: Option<Address>,
    pub why: Absence,
    /// How long this observer has seen no sign of its process.
    pub since: Duration,
    /// How long ago it can last have taken a write, as far as the observer and its peers know.
    pub quiet_for: Duration,
    /// A replica that was in sync with it has reached this offset. `None` if the observer did not see it near its end.
    pub offset: Option<u64>,
}

/// What happened at an absent node's last address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absence {
    /// Nothing, in time. That proves nothing.
    Silent,
    /// The connection was refused: no process listens there.
    Refused,
    /// A node with another ID answered.
    Replaced,
    /// A server answered that it is loading its data.
    Loading,
    /// A server answered, but would not talk to us: TLS, a password, a permission, a busy script.
    Barred,
}

impl Absence {
    /// Its process is known not to run at that address.
    pub fn is_dead(self) -> bool {
        matches!(self, Self::Refused | Self::Replaced)
    }

    /// A process runs there, and may well be the node.
    pub fn is_alive(self) -> bool {
        matches!(self, Self::Loading | Self::Barred)
    }
}
