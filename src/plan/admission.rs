//! Which proposals go ahead. Only [`Admitted::admit`] adds to a plan, and nothing takes from it.

use std::collections::BTreeSet;

use super::facts::Cluster;
use super::proposal::{Claim, Proposal, RecordChange, Reply};
use super::safety::{Waiting, holds};
use crate::model::{NodeId, Order, Planned, Proof, Purpose, SlotSet, Step, Transfer, TransferKind};

/// More moves at once would only wait for the same agent's one thread.
const MOST_MOVES: usize = 16;

/// The proposals that have gone ahead so far. A rule may read them.
pub struct Admitted<'c> {
    cluster: &'c Cluster<'c>,
    steps: Vec<Planned>,
    order: Option<Order>,
    reply: Option<Reply>,
    record_changes: Vec<RecordChange>,
    claims: Vec<Claim>,
    waiting: Vec<Waiting>,
}

impl<'c> Admitted<'c> {
    pub fn new(cluster: &'c Cluster<'c>) -> Self {
        let (steps, order, reply, record_changes, claims, waiting) = Default::default();
        Self { cluster, steps, order, reply, record_changes, claims, waiting }
    }

    /// Admits each proposal unless an earlier one is in its way, its guard has it wait, or the cluster is held. One that
    /// is refused changes no record.
    pub fn admit(&mut self, proposals: impl IntoIterator<Item = Proposal>) {
        for proposal in proposals {
            let is_overtaken = self.is_overtaken(&proposal);
            self.claims.extend(&proposal.claims);
            if is_overtaken {
                continue;
            }
            let obstacle = self.move_in_its_way(&proposal).or(proposal.waiting.clone());
            if let Some(waiting) = obstacle.or_else(|| holds::against(self.cluster, &proposal)) {
                self.waiting.push(waiting);
                continue;
            }
            self.steps.extend(proposal.steps);
            self.order = self.order.take().or(proposal.order);
            self.reply = self.reply.take().or(proposal.reply);
            self.record_changes.extend(proposal.record_changes);
        }
    }

    /// An earlier proposal does the same, or has taken the one place that there is. That needs no explaining.
    fn is_overtaken(&self, proposal: &Proposal) -> bool {
        let is_taken = |step: &Step| match step {
            // Two elections in one epoch cost the loser four node timeouts, so none joins another failover.
            Step::Promote { proof: Proof::WritesHeld | Proof::Election, .. } => {
                self.steps.iter().any(|earlier| matches!(earlier.step, Step::Promote { .. }))
            }
            Step::Move(Transfer { kind: TransferKind::Fresh, .. }) => self.moves().count() >= MOST_MOVES,
            _ => self.steps.iter().any(|earlier| earlier.step == *step),
        };
        proposal.steps.iter().any(|planned| is_taken(&planned.step))
            || proposal.claims.iter().any(|claim| matches!(claim, Claim::Failover(shard) if self.is_electing(*shard)))
            || (proposal.order.is_some() && self.order.is_some())
    }

    /// No primary gives and takes slots at once. Its epoch rises as it takes them, and if it rose past its own target's
    /// while a slot changed hands, that target would lose the slot and drop its keys.
    fn move_in_its_way(&self, proposal: &Proposal) -> Option<Waiting> {
        let &Transfer { from, to, .. } = transfers(&proposal.steps).next()?;
        let collides = |other: &Transfer| other.to == from || other.from == to || (other.from, other.to) == (from, to);
        self.moves().any(collides).then_some(Waiting::MoveQueued { from, to })
    }

    /// The moves that run, and those that are to start.
    pub fn moves(&self) -> impl Iterator<Item = &Transfer> {
        self.cluster.snapshot.moving.iter().chain(transfers(&self.steps))
    }

    pub fn steps(&self) -> &[Planned] {
        &self.steps
    }

    pub fn record_changes(&self) -> &[RecordChange] {
        &self.record_changes
    }

    pub fn has(&self, change: RecordChange) -> bool {
        self.record_changes.contains(&change)
    }

    /// The moves that must be finished, whether or not they can start now.
    pub fn repairs(&self) -> impl Iterator<Item = &Transfer> {
        self.record_changes.iter().filter_map(|change| match change {
            RecordChange::Repair(transfer) => Some(transfer),
            _ => None,
        })
    }

    /// The primary that the operator has just chosen.
    pub fn chosen(&self) -> Option<NodeId> {
        self.record_changes
            .iter()
            .find_map(|change| if let RecordChange::Choose(node) = change { Some(*node) } else { None })
    }

    pub fn is_electing(&self, shard: NodeId) -> bool {
        self.claims.contains(&Claim::Failover(shard))
    }

    pub fn is_reserved(&self, node: NodeId) -> bool {
        self.claims.contains(&Claim::Node(node))
    }

    pub fn joining(&self) -> impl Iterator<Item = (NodeId, Purpose)> {
        self.claims.iter().filter_map(|claim| match *claim {
            Claim::Join(node, purpose) => Some((node, purpose)),
            _ => None,
        })
    }

    /// The node is the primary of a failover that is to be taken now.
    pub fn fails_over(&self, node: NodeId) -> bool {
        self.steps.iter().any(|planned| matches!(planned.step, Step::Promote { from, .. } if from == node))
    }

    /// The nodes that are to be reset.
    pub fn resets(&self) -> BTreeSet<NodeId> {
        let node = |planned: &Planned| match planned.step {
            Step::Reset { node } | Step::Flush { node } => Some(node),
            _ => None,
        };
        self.steps.iter().filter_map(node).collect()
    }

    /// The slots of which no copy answers.
    pub fn unavailable(&self) -> SlotSet {
        self.waiting.iter().filter_map(Waiting::outage).map(|outage| &outage.slots).collect()
    }

    /// Those among them that are not expected back.
    pub fn lost(&self) -> SlotSet {
        self.waiting.iter().filter_map(Waiting::outage).filter(|one| one.is_lost).map(|one| &one.slots).collect()
    }

    /// No step is to be taken or under way, and nothing is waited for.
    pub fn is_at_rest(&self) -> bool {
        self.steps.is_empty() && self.cluster.snapshot.moving.is_empty() && !self.waiting.iter().any(Waiting::blocks)
    }

    /// Nor is anything ordered from Nomad, and nobody has asked for a pause.
    pub fn is_idle(&self) -> bool {
        self.is_at_rest() && self.order.is_none() && self.cluster.snapshot.pause.is_none()
    }

    pub fn into_parts(self) -> (Vec<Planned>, Option<Order>, Option<Reply>, Vec<Waiting>) {
        (self.steps, self.order, self.reply, self.waiting)
    }
}

fn transfers(steps: &[Planned]) -> impl Iterator<Item = &Transfer> {
    steps.iter().filter_map(|planned| match &planned.step {
        Step::Move(transfer) => Some(transfer),
        _ => None,
    })
}
