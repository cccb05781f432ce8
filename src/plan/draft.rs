//! The plan while the rules are still adding to it.

use std::collections::{BTreeMap, BTreeSet};

use super::cluster::Cluster;
use super::guard::Verdict;
use super::shard::Shard;
use crate::model::{Answer, Backlog, Condition, NodeId, Order, Planned, Purpose, SlotSet, Step, Transfer};

#[derive(Default)]
pub struct Draft {
    pub steps: Vec<Planned>,
    pub conditions: Vec<Condition>,
    pub order: Option<Order>,
    pub answer: Option<Answer>,
    /// Slots of which no copy answers.
    pub unavailable: SlotSet,
    /// Those among them that are not expected back.
    pub lost: SlotSet,
    /// Shards, by primary, that are to fail over as soon as they may. Later rules leave them alone.
    pub electing: BTreeSet<NodeId>,
    /// Replicas that are promoted in place of a primary that does not answer.
    pub promoted: BTreeSet<NodeId>,
    /// Shards, by primary, whose latest data is given up; each with the primary that goes on instead, if there is one.
    pub overruled: BTreeMap<NodeId, Option<NodeId>>,
    /// Shards, by primary, that go on without the data of their replicas that are ahead.
    pub outgrown: BTreeSet<NodeId>,
    /// Half-moved slots whose keys on the target are given up.
    pub abandoned: SlotSet,
    /// Empty nodes that an earlier rule has a use for.
    pub reserved: BTreeSet<NodeId>,
    /// Newcomers that are to join.
    pub admitted: Vec<(NodeId, Purpose)>,
    /// Moves that repair wants, whether or not they can start now.
    pub repairs: Vec<Transfer>,
    pub backlog: Backlog,
    /// A leaving primary's slots are being moved away.
    pub is_draining: bool,
    /// Empty primaries that get no slots, because they are not like the others.
    pub held_back: BTreeSet<NodeId>,
    pub spares: BTreeSet<NodeId>,
    /// Dead nodes that leave the record.
    pub forgotten: BTreeSet<NodeId>,
    /// The primary that the operator has just chosen.
    pub chosen: Option<NodeId>,
    /// A replica on its primary's host that only a trade can move.
    pub misplaced: Option<NodeId>,
}

impl Draft {
    pub fn take(&mut self, step: Step, purpose: Purpose) {
        self.steps.push(Planned { step, purpose });
    }

    pub fn note(&mut self, condition: Condition) {
        self.conditions.push(condition);
    }

    /// Takes the step if its guard allows it, and otherwise says what it waits for. Tells whether it was taken.
    pub fn attempt(&mut self, cluster: &Cluster, guard: Verdict, step: Step, purpose: Purpose) -> bool {
        let allowed = guard.is_ok();
        match guard {
            Ok(()) => self.take(step, purpose),
            Err(waiting) => self.note(waiting.condition(cluster)),
        }
        allowed
    }

    /// Promotes a replica whose primary does not hand over to it.
    pub fn promote(&mut self, shard: &Shard, step: Step, purpose: Purpose) {
        self.electing.insert(shard.id);
        self.promoted.extend(step.changes());
        self.take(step, purpose);
    }

    /// The node is the primary of a failover that this plan takes.
    pub fn fails_over(&self, node: NodeId) -> bool {
        self.steps.iter().any(|planned| matches!(planned.step, Step::Promote { from, .. } if from == node))
    }

    /// Two elections in one epoch cost the loser four node timeouts, so no election joins another failover.
    pub fn has_election(&self) -> bool {
        self.steps.iter().any(|planned| matches!(planned.step, Step::Promote { .. }))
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
            Step::Reset { node } | Step::Flush { node } => Some(node),
            _ => None,
        };
        self.steps.iter().filter_map(node).collect()
    }

    /// Nothing is being done or waited for, and nobody has asked for a pause.
    pub fn is_idle(&self, cluster: &Cluster) -> bool {
        let snapshot = cluster.snapshot;
        self.steps.is_empty()
            && self.order.is_none()
            && !self.is_blocked()
            && snapshot.moving.is_empty()
            && snapshot.pause.is_none()
    }

    pub fn is_blocked(&self) -> bool {
        self.conditions.iter().any(Condition::is_blocking)
    }
}
