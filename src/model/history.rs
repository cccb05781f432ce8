//! What was done to the cluster, across leaders.

use serde::{Deserialize, Serialize};

use super::text::display_as_serialized;
use super::{Address, Reset, ShardId, StepKind, Timestamp};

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

    /// Where nodes have been reset since slots last got an owner without their keys.
    pub fn resets(&self) -> Vec<Reset> {
        let done = self.events.iter().rev().filter(|event| event.outcome == EventOutcome::Done);
        let recent = done.take_while(|event| event.kind != StepKind::Assign);
        let mut resets = Vec::<Reset>::new();
        for reset in recent.filter(|event| event.kind == StepKind::Reset).filter_map(|event| place(&event.what)) {
            let is_same = |later: &Reset| (&later.host, later.index) == (&reset.host, reset.index);
            if reset.index.is_none() || !resets.iter().any(is_same) {
                resets.insert(0, reset);
            }
        }
        resets
    }
}

/// Reads `reset index 7 of shard D on host-1 (10.0.0.5:6379, allocation 5e3a90c1)`.
fn place(what: &str) -> Option<Reset> {
    let (node, rest) = what.strip_prefix("reset ")?.split_once(" on ")?;
    let (host, rest) = rest.split_once(" (")?;
    let index = node.strip_prefix("index ").and_then(|rest| rest.split(' ').next()?.parse().ok());
    let address = rest.split([',', ')']).next().and_then(|address| address.parse().ok());
    Some(Reset { host: host.to_owned(), index, address, was: None, node: None })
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

display_as_serialized!(EventOutcome);
