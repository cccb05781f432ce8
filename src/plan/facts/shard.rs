//! A shard as it stands now.

use crate::model::{Node, NodeId, Proof, ShardId, ShardState, SlotSet, Step};

/// A primary, its replicas and its slots. An empty primary is a shard too, though it has no name.
pub struct Shard<'a> {
    /// Its latest primary, whether or not that answers.
    pub id: NodeId,
    /// `None` until the record has it.
    pub name: Option<ShardId>,
    pub state: State<'a>,
    /// That primary's epoch.
    pub epoch: u64,
    /// What the primary claims with no stronger claim against it. If it does not answer, all that is the shard's.
    pub slots: SlotSet,
    /// Slots whose keys the primary has, and which it does not claim yet.
    pub inherited: SlotSet,
    /// Those that answered.
    pub replicas: Vec<&'a Node>,
    /// It has slots, or slots are on their way to it.
    pub serving: bool,
    /// Its nodes whose `maxmemory` is below what it holds.
    pub too_small: Vec<NodeId>,
    /// Its other nodes with data that the primary, which has started again, is not proven to have.
    pub ahead: Vec<NodeId>,
}

/// Whether a shard's latest data is being served. Every rule about a primary that is down matches on this.
#[derive(Clone, Copy)]
pub enum State<'a> {
    Serving {
        primary: &'a Node,
    },
    /// The primary does not answer. A replica with data does.
    Headless,
    /// The primary does not answer, and `claimant` serves its slots without its writes.
    Stale {
        claimant: &'a Node,
    },
    /// No node with its data answers. One may yet return.
    Lost,
}

impl From<State<'_>> for ShardState {
    fn from(state: State) -> Self {
        match state {
            State::Serving { .. } => Self::Serving,
            State::Headless => Self::Headless,
            State::Stale { .. } => Self::Stale,
            State::Lost => Self::Lost,
        }
    }
}

impl<'a> Shard<'a> {
    /// Its primary, if that answers.
    pub fn primary(&self) -> Option<&'a Node> {
        match self.state {
            State::Serving { primary } => Some(primary),
            _ => None,
        }
    }

    /// Its answering nodes, the primary first.
    pub fn nodes(&self) -> impl Iterator<Item = &'a Node> + '_ {
        self.primary().into_iter().chain(self.replicas.iter().copied())
    }

    /// The node has all that this shard's primary has.
    pub fn is_copy(&self, node: &Node) -> bool {
        node.id == self.id || (node.in_sync() && node.follows() == Some(self.id))
    }

    /// The step that makes one of its replicas the primary of `slots`.
    pub fn promotion(&self, to: &Node, slots: SlotSet, proof: Proof) -> Step {
        Step::Promote { from: to.follows().unwrap_or(self.id), to: to.id, slots, proof }
    }

    pub fn is_too_small(&self, node: &Node) -> bool {
        self.too_small.contains(&node.id)
    }

    /// The replica will never be in sync, because it runs an older server than its primary.
    pub fn has_outgrown(&self, replica: &Node) -> bool {
        !replica.in_sync() && self.primary().is_some_and(|primary| !primary.version.can_send_to(replica.version))
    }
}
