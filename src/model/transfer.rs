//! A move of slots, as a step names it and as the record keeps it.

use serde::{Deserialize, Serialize};

use super::{NodeId, SlotSet};

/// Slots on their way from one primary to another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Transfer {
    pub from: NodeId,
    pub to: NodeId,
    pub slots: SlotSet,
    pub kind: TransferKind,
    #[serde(default, skip_serializing_if = "Direction::is_forward")]
    pub direction: Direction,
}

impl Transfer {
    /// If the node is one end, the other.
    pub fn other_end(&self, node: NodeId) -> Option<NodeId> {
        [(self.from, self.to), (self.to, self.from)].into_iter().find(|(end, _)| *end == node).map(|(_, other)| other)
    }
}

/// At which end a move's open slots are closed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Direction {
    #[default]
    Forward,
    /// The target has no room, or runs an older server, so the keys that it has go back to the source.
    Back,
}

impl Direction {
    pub fn is_forward(&self) -> bool {
        *self == Self::Forward
    }
}

/// Whether a move starts from closed slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TransferKind {
    /// The source holds all the keys.
    Fresh,
    /// Either side may have marks, and the target may hold keys already. Only `MIGRATE` can finish it.
    Repair,
}
