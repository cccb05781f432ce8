//! What was done to the cluster, across leaders.

use serde::{Deserialize, Serialize};

use super::{Address, ShardId, StepKind, Timestamp};

/// The latest events, the oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub events: Vec<Event>,
}

impl History {
    /// Older events than the last so many are dropped.
    pub const KEPT: usize = 200;

    /// Adds an event. A failure that is retried takes one entry, not one for each try.
    pub fn push(&mut self, event: Event) {
        if event.outcome == EventOutcome::Failed {
            self.events.retain(|old| old.outcome != EventOutcome::Failed || old.what != event.what);
        }
        self.events.push(event);
        self.events.drain(..self.events.len().saturating_sub(Self::KEPT));
    }
}

/// One step that ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub started_at: Timestamp,
    pub duration_ms: u64,
    /// The node whose agent took the step: the leader, or a primary's own agent on a crash.
    pub by: Address,
    pub kind: StepKind,
    /// The shards of the nodes that it names.
    #[serde(default)]
    pub shards: Vec<ShardId>,
    pub what: String,
    pub why: String,
    pub outcome: EventOutcome,
    pub error: Option<String>,
}

/// How a step ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EventOutcome {
    Done,
    /// A move that was stopped part of the way, with no slot left open.
    Halted,
    Failed,
    /// An outcome that a newer release added.
    #[serde(other)]
    Unknown,
}

impl std::fmt::Display for EventOutcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
