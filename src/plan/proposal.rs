//! What a rule asks for. A rule changes nothing itself.

use super::safety::Waiting;
use crate::model::{NodeId, Order, Planned, Purpose, Record, Relocation, SettingsRollout, SlotSet, Step, Transfer};

/// Things that go ahead together or not at all.
#[derive(Default)]
pub struct Proposal {
    pub steps: Vec<Planned>,
    pub order: Option<Order>,
    pub reply: Option<Reply>,
    pub record_changes: Vec<RecordChange>,
    /// These stand even while the rest waits, so that no later rule gets in its way.
    pub claims: Vec<Claim>,
    /// Why it cannot go ahead yet.
    pub waiting: Option<Waiting>,
}

/// What a proposal keeps for itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    /// The shard of this primary is to fail over as soon as it may.
    Failover(NodeId),
    /// An empty node that is not to be made a replica.
    Node(NodeId),
    /// A newcomer that is to be introduced to the cluster.
    Join(NodeId, Purpose),
}

/// What the record must say, beyond what the nodes and the steps show. Shards are named by their primaries.
#[derive(Clone, PartialEq)]
pub enum RecordChange {
    /// The whole record of a cluster that is forming.
    Found(Box<Record>),
    /// The shard's latest data is given up. The primary that goes on instead is named, unless it is yet to be promoted.
    Overrule {
        shard: NodeId,
        by: Option<NodeId>,
    },
    /// The shard goes on without the data of its nodes that are ahead of its primary.
    GiveUpAhead(NodeId),
    /// The shard's next primary has old copies of keys in these slots, which have gone to other shards.
    KeepsOldCopies {
        shard: NodeId,
        slots: SlotSet,
    },
    /// The keys on the target of these half-moved slots are given up.
    Abandon(SlotSet),
    /// A move that must be finished, whether or not it can start now.
    Repair(Transfer),
    /// An empty primary gets no slots, because it is not like the others.
    HoldBack(NodeId),
    Spare(NodeId),
    Forget(NodeId),
    /// The operator has chosen this primary.
    Choose(NodeId),
    /// The last allocation that was stopped so that it moves to another host.
    Relocation(Option<Relocation>),
    Settings(Box<SettingsRollout>),
    /// Every node has the users of this revision of the secret.
    UsersEverywhere(u64),
}

/// The answer to the operator's request.
#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Done,
    Refused(Refusal),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    ForAnEarlierCluster,
    /// A guard forbids it, and no wait will change that.
    Guarded(Waiting),
    Silent(NodeId),
    ClaimsNoSlots(NodeId),
    NoLongerItsReplica {
        node: NodeId,
        primary: NodeId,
    },
    OwnsNoSlots(NodeId),
    NotInSync(NodeId),
    Surplus(NodeId),
    PrimaryStillRuns(NodeId),
    SiblingStillRuns {
        node: NodeId,
        sibling: NodeId,
    },
    BetterReplica {
        node: NodeId,
        better: NodeId,
    },
    EpochUnheard(NodeId),
    /// It is an earlier primary that has not heard of its successor.
    NotSteppedDown(NodeId),
    /// These refused nodes have keys of the slots that were to be given up.
    KeysRemain(Vec<NodeId>),
    NoOwner,
}

impl Proposal {
    pub fn step(step: Step, purpose: Purpose) -> Self {
        Self::steps([step], purpose)
    }

    pub fn steps(steps: impl IntoIterator<Item = Step>, purpose: Purpose) -> Self {
        Self { steps: steps.into_iter().map(|step| Planned { step, purpose }).collect(), ..Self::default() }
    }

    pub fn order(order: Order) -> Self {
        Self { order: Some(order), ..Self::default() }
    }

    pub fn reply(reply: Reply) -> Self {
        Self { reply: Some(reply), ..Self::default() }
    }

    pub fn record(change: RecordChange) -> Self {
        Self::default().recording(change)
    }

    pub fn claim(claim: Claim) -> Self {
        Self::default().claiming(claim)
    }

    pub fn wait(waiting: Waiting) -> Self {
        Self { waiting: Some(waiting), ..Self::default() }
    }

    pub fn guarded_by(self, verdict: Result<(), Waiting>) -> Self {
        Self { waiting: verdict.err(), ..self }
    }

    pub fn claiming(mut self, claim: Claim) -> Self {
        self.claims.push(claim);
        self
    }

    pub fn recording(mut self, change: RecordChange) -> Self {
        self.record_changes.push(change);
        self
    }
}
