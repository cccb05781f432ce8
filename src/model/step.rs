//! The planner's output: small changes that are safe to repeat.

use std::fmt;
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use super::transfer::{Direction, Transfer};
use super::{Answer, Condition, NodeId, NodeStatus, Order, Record, Right, Risk, ShardStatus, SlotSet, WhenFull};

/// What to do now, and what stands in the way of the rest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// To be stored first. If that fails, no step may run.
    pub record: Option<Record>,
    /// They are independent of each other, and may run in any order or at once.
    pub steps: Vec<Planned>,
    /// For all moves, running ones too.
    pub limits: MoveLimits,
    /// What to ask of Nomad.
    pub order: Option<Order>,
    /// The answer to the pending request.
    pub answer: Option<Answer>,
    /// The gravest first.
    pub conditions: Vec<Condition>,
    pub risks: Vec<Risk>,
    pub missing_rights: Vec<Right>,
    /// How many nodes ask for no login.
    pub open_nodes: usize,
    /// Slots of which no copy is left.
    pub lost: SlotSet,
    /// What is still to be moved beside the running moves, this plan's new ones included.
    pub backlog: Backlog,
    pub converged: bool,
    /// Lowering the job's count to the spec's total would stop only spares.
    pub drained: bool,
    /// The hosts of which the loss of any one would stop the cluster.
    pub fatal_hosts: Vec<String>,
    pub shards: Vec<ShardStatus>,
    /// Where each node stands.
    pub nodes: Vec<NodeStatus>,
}

/// How hard the moves may press the nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MoveLimits {
    pub keys_per_second: Option<NonZeroU32>,
    pub when_full: WhenFull,
    /// A primary that was told to stop is giving its slots away, so no move is slowed for clients.
    pub is_draining: bool,
}

/// An amount of moving.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    pub slots: u64,
    pub keys: u64,
}

/// A step and what it is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Planned {
    pub step: Step,
    pub purpose: Purpose,
}

/// One change to the nodes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// Give a founder, which knows no other node, its first slots and an epoch of its own.
    Found { node: NodeId, slots: SlotSet, epoch: u64 },
    /// Make a primary claim slots that no other answering node claims, with a new highest epoch.
    Assign { node: NodeId, slots: SlotSet },
    /// Have `from` greet `to`. That introduces them, renews the address of `to`, and tells it how `from` stands.
    Meet { from: NodeId, to: NodeId },
    /// Make an empty primary, or a copy of the same shard, follow `primary`.
    Replicate { node: NodeId, primary: NodeId },
    /// Make the empty `beside` the first replica of the empty `node`, and end the two seconds for which `node` refuses keys
    /// after its start.
    Wake { node: NodeId, beside: NodeId },
    /// Start moving slots in the background.
    Move(Transfer),
    /// End a running move once its open slots are closed.
    Halt { from: NodeId, to: NodeId },
    /// Mark slots on their owner as migrating, so that the direction of a move survives a `Clear` on its target.
    Mark { from: NodeId, to: NodeId, slots: SlotSet },
    /// Take a primary's marks off slots.
    Clear { node: NodeId, slots: SlotSet },
    /// Have a primary delete its old copies of keys in slots that `owner` has, and take its marks off them.
    Discard { node: NodeId, owner: NodeId, slots: SlotSet },
    /// Promote the replica `to` in place of its primary `from`, with just these slots. A primary that answers has the last
    /// word on them, under its hold.
    Promote { from: NodeId, to: NodeId, slots: SlotSet, proof: Proof },
    /// Have the nodes in `on` drop a dead one.
    Forget { node: NodeId, on: Vec<NodeId> },
    /// Take a node out of the cluster. It drops its copy of the data from its memory, and gets a new ID.
    Reset { node: NodeId },
    /// The same for a primary outside the cluster, which has slots and old keys from its disk.
    Flush { node: NodeId },
    /// Empty the disk of a node that was reset. It gets a new ID once that is done.
    Wipe { node: NodeId },
}

impl Step {
    pub fn kind(&self) -> StepKind {
        match self {
            Self::Found { .. } | Self::Assign { .. } => StepKind::Assign,
            Self::Meet { .. } => StepKind::Meet,
            Self::Replicate { .. } | Self::Wake { .. } => StepKind::Replicate,
            Self::Move(_) => StepKind::Move,
            Self::Halt { .. } => StepKind::Halt,
            Self::Mark { .. } | Self::Clear { .. } => StepKind::Mark,
            Self::Discard { .. } => StepKind::Discard,
            Self::Promote { .. } => StepKind::Failover,
            Self::Forget { .. } => StepKind::Forget,
            Self::Reset { .. } | Self::Flush { .. } => StepKind::Reset,
            Self::Wipe { .. } => StepKind::Wipe,
        }
    }

    /// The nodes that are sent a command for it. A `Forget` or `Halt` is harmless whoever else is acting.
    pub fn changes(&self) -> Vec<NodeId> {
        match *self {
            Self::Found { node, .. }
            | Self::Assign { node, .. }
            | Self::Replicate { node, .. }
            | Self::Clear { node, .. }
            | Self::Discard { node, .. }
            | Self::Reset { node }
            | Self::Flush { node }
            | Self::Wipe { node }
            | Self::Meet { from: node, .. }
            | Self::Mark { from: node, .. }
            | Self::Promote { to: node, proof: Proof::Election | Proof::ProcessDead | Proof::Operator, .. } => {
                vec![node]
            }
            Self::Promote { from, to, .. } | Self::Move(Transfer { from, to, .. }) => vec![from, to],
            Self::Wake { node, beside } => vec![node, beside],
            Self::Forget { .. } | Self::Halt { .. } => Vec::new(),
        }
    }

    /// Every node that it names.
    pub fn names(&self) -> Vec<NodeId> {
        match *self {
            Self::Found { node, .. }
            | Self::Assign { node, .. }
            | Self::Clear { node, .. }
            | Self::Reset { node }
            | Self::Flush { node }
            | Self::Wipe { node } => {
                vec![node]
            }
            Self::Replicate { node, primary: other }
            | Self::Wake { node, beside: other }
            | Self::Discard { node, owner: other, .. } => vec![node, other],
            Self::Forget { node, .. } => vec![node],
            Self::Meet { from, to }
            | Self::Move(Transfer { from, to, .. })
            | Self::Halt { from, to }
            | Self::Mark { from, to, .. }
            | Self::Promote { from, to, .. } => vec![from, to],
        }
    }

    /// The step in words, with nodes as `name` calls them.
    pub fn describe(&self, name: impl Fn(NodeId) -> String) -> String {
        match self {
            Self::Found { node, slots, .. } | Self::Assign { node, slots } => {
                format!("assign {} to {}", slots.describe(), name(*node))
            }
            Self::Meet { from, to } => format!("introduce {} to {}", name(*from), name(*to)),
            Self::Replicate { node, primary } => format!("make {} a replica of {}", name(*node), name(*primary)),
            Self::Wake { node, beside } => {
                format!("make {} a replica of {}, which need then not wait after its start", name(*beside), name(*node))
            }
            Self::Move(Transfer { from, to, slots, direction: Direction::Back, .. }) => {
                format!("take back {}, half moved from {} to {}", slots.describe(), name(*from), name(*to))
            }
            Self::Move(Transfer { from, to, slots, .. }) => {
                format!("move {} from {} to {}", slots.describe(), name(*from), name(*to))
            }
            Self::Halt { from, to } => format!("halt the move from {} to {}", name(*from), name(*to)),
            Self::Mark { from, to, slots } => {
                format!("mark {} as migrating from {} to {}", slots.describe(), name(*from), name(*to))
            }
            Self::Clear { node, slots } => format!("clear the marks of {} on {}", slots.describe(), name(*node)),
            Self::Discard { node, owner, slots } => {
                format!(
                    "discard the old copies on {} of keys in {}, which {} owns",
                    name(*node),
                    slots.describe(),
                    name(*owner)
                )
            }
            Self::Promote { from, to, proof, .. } => {
                format!("fail over from {} to {} ({proof})", name(*from), name(*to))
            }
            Self::Forget { node, .. } => format!("forget {}", name(*node)),
            Self::Reset { node } => format!("reset {}", name(*node)),
            Self::Flush { node } => format!("delete the old keys of {}, and reset it", name(*node)),
            Self::Wipe { node } => format!("empty the disk of {}", name(*node)),
        }
    }
}

/// The kinds of step, as metrics and the history name them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StepKind {
    Assign,
    Meet,
    Replicate,
    Move,
    Halt,
    Mark,
    Discard,
    Failover,
    Forget,
    Reset,
    Wipe,
    /// An order to Nomad.
    Steer,
    /// An agent puts back a setting or a user that was changed by hand.
    Configure,
    /// A kind that a newer release added.
    #[serde(other)]
    Unknown,
}

impl fmt::Display for StepKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Why a replica can be promoted with no write lost that Redis alone would keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Proof {
    /// We hold the primary's writes, wait for the replica, and have it take over with the marks of any open slots.
    /// Redis's own `CLUSTER FAILOVER` needs an election, and holds the writes for ten seconds if that is lost. Redis
    /// refuses a second one within four node timeouts, and any whose epoch a running move overtakes.
    WritesHeld,
    /// Most primaries vote for it, without its own, which is dead or silent.
    Election,
    /// Its primary's process is dead, and no election can be held.
    ProcessDead,
    /// The operator has chosen its data.
    Operator,
}

/// As the history has it: by the form of `CLUSTER FAILOVER`, unless writes were held.
impl fmt::Display for Proof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::WritesHeld => "held",
            Self::Election => "force",
            Self::ProcessDead | Self::Operator => "takeover",
        })
    }
}

/// Why a step is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Form,
    Join,
    Repair,
    Handover,
    Crash,
    SilentHost,
    Disk,
    Replicas,
    Grow,
    Shrink,
    Even,
    Spread,
    Retire,
    Wipe,
    Forget,
    Recover,
    Request,
    Pause,
    Replan,
    Hold,
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Form => "the cluster is forming",
            Self::Join => "all nodes must know each other",
            Self::Repair => "something was left half done",
            Self::Handover => "a primary was told to stop",
            Self::Crash => "a primary died",
            Self::SilentHost => "a primary's host was silent for host-timeout",
            Self::Disk => "a primary cannot write to its disk",
            Self::Replicas => "each shard needs its share of the replicas",
            Self::Grow => "the spec asks for more primaries",
            Self::Shrink => "the spec asks for fewer primaries",
            Self::Even => "the shards are uneven",
            Self::Spread => "copies and primaries should be spread over hosts and zones",
            Self::Retire => "the node is surplus",
            Self::Wipe => "the node was reset, and a restart would bring its old keys back",
            Self::Forget => "the node is gone",
            Self::Recover => "the loss of data was accepted",
            Self::Request => "the operator asked for it",
            Self::Pause => "the cluster was paused",
            Self::Hold => "a backup or a restore needs the slots to stay where they are",
            Self::Replan => "the plan has changed",
        })
    }
}
