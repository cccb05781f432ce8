//! The plan while the rules are still adding to it.

use std::collections::BTreeSet;

use crate::model::{Answer, Backlog, Condition, NodeId, Planned, Purpose, SlotSet, Step, Transfer};

#[derive(Default)]
pub struct Draft {
    pub steps: Vec<Planned>,
    pub conditions: Vec<Condition>,
    pub answer: Option<Answer>,
    /// Slots of which no copy answers.
    pub unavailable: SlotSet,
    /// Those among them that are not expected back.
    pub lost: SlotSet,
    /// Shards, by primary, that are to fail over as soon as they may. Later rules leave them alone.
    pub electing: BTreeSet<NodeId>,
    /// Empty nodes that an earlier rule has a use for.
    pub reserved: BTreeSet<NodeId>,
    /// Newcomers that are to join.
    pub admitted: Vec<(NodeId, Purpose)>,
    /// Moves that repair wants, whether or not they can start now.
    pub repairs: Vec<Transfer>,
    pub backlog: Backlog,
    pub spares: BTreeSet<NodeId>,
    /// Dead nodes that leave the record.
    pub forgotten: BTreeSet<NodeId>,
    /// The primary that the operator has just chosen.
    pub chosen: Option<NodeId>,
}

impl Draft {
    pub fn take(&mut self, step: Step, purpose: Purpose) {
        self.steps.push(Planned { step, purpose });
    }

    pub fn note(&mut self, condition: Condition) {
        self.conditions.push(condition);
    }

    /// Takes the step if its guard allows it, and otherwise says what it waits for. Tells whether it was taken.
    pub fn attempt(&mut self, guard: Result<(), Condition>, step: Step, purpose: Purpose) -> bool {
        let allowed = guard.is_ok();
        match guard {
            Ok(()) => self.take(step, purpose),
            Err(condition) => self.note(condition),
        }
        allowed
    }

    /// Two elections in one epoch cost the loser four node timeouts, so a plan has at most one.
    pub fn has_election(&self) -> bool {
        self.steps.iter().any(|planned| matches!(planned.step, Step::FailOver { .. }))
    }

    /// The moves that this plan starts.
    pub fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        self.steps.iter().filter_map(|planned| match &planned.step {
            Step::Move(transfer) => Some(transfer),
            _ => None,
        })
    }

    /// The nodes that this plan resets.
    pub fn resets(&self) -> BTreeSet<NodeId> {
        let node = |planned: &Planned| match planned.step {
            Step::Reset { node } => Some(node),
            _ => None,
        };
        self.steps.iter().filter_map(node).collect()
    }

    pub fn is_blocked(&self) -> bool {
        self.conditions.iter().any(Condition::is_blocking)
    }
}
