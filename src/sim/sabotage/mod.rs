//! Ways to break one safety rule each, by lying to an agent, changing its plan or dropping its commands.
//! They show that the checks bite.

mod replies;

use crate::model::{
    Absence, Link, OnDataLoss, Plan, Planned, Proof, Purpose, Role, Snapshot, Spec, Step, StoredRecord,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    /// Take every node outside the cluster for empty.
    TrustStrangers,
    /// Give up the slots of a primary that does not answer, without asking.
    RecreateUnasked,
    /// Take every replica for in sync.
    TrustUnsynced,
    /// Take a node that does not answer the leader for dead.
    ForgetTheSilent,
    /// Read a missing or invalid spec as the smallest.
    ShrinkWithoutSpec,
    /// Judge health by the moment alone.
    EarnHealthAnew,
    /// Overlook the marks of half-moved slots.
    OverlookMarks,
    /// Report `drained` at once.
    DrainedAtOnce,
    /// Hand over with `FORCE`, which does not wait for the replica.
    ForceHandover,
    /// Hand over without holding the primary's writes.
    SkipHold,
    /// Hand over in the middle of a move without the marks.
    DropMarks,
    /// Go on acting on a node to which a later leader is connected.
    IgnoreLaterLeader,
    /// Take a member's word for whichever node answers at its address.
    TrustAddresses,
    /// Overlook the agents of other clusters.
    OverlookAgents,
    /// Overlook that two servers have one ID.
    OverlookTwins,
    /// Promote a replica however long ago it lost its link.
    PromoteOutdated,
    /// Promote a replica that has `cluster-replica-no-failover`.
    PromoteForbidden,
    /// Never forget a node.
    NeverForget,
    /// Call an election on the replica's own word that its primary's host is silent.
    TrustOneLink,
    /// Let a primary that is cut off go on taking writes.
    NeverHold,
}

impl Sabotage {
    pub fn spoil(self, plan: &mut Plan) {
        match self {
            Self::DrainedAtOnce => plan.drained = true,
            Self::NeverForget => plan.steps.retain(|planned| planned.purpose != Purpose::Forget),
            Self::ForceHandover => {
                for planned in &mut plan.steps {
                    if let Planned { step: Step::Promote { proof, .. }, purpose: Purpose::Handover } = planned {
                        *proof = Proof::Election;
                    }
                }
            }
            _ => {}
        }
    }

    pub fn mislead(self, snapshot: &mut Snapshot) {
        let recorded = match &snapshot.record {
            StoredRecord::Present(record) => record.nodes.keys().copied().collect(),
            _ => Vec::new(),
        };
        for node in snapshot.nodes.values_mut() {
            match (self, &mut node.role) {
                (Self::TrustStrangers, _) if !recorded.is_empty() && !recorded.contains(&node.id) => node.keys = 0,
                (Self::TrustUnsynced, Role::Replica { link, .. }) => *link = Link::InSync,
                (Self::OverlookAgents | Self::TrustAddresses, _) => node.agents = Default::default(),
                (Self::PromoteOutdated, _) => (node.candidacy.data_age, node.offset) = (Default::default(), u64::MAX),
                (Self::PromoteForbidden, _) => node.candidacy.forbidden = false,
                (Self::OverlookMarks, _) => (node.migrating, node.importing) = Default::default(),
                _ => {}
            }
        }
        match self {
            Self::RecreateUnasked => {
                snapshot.spec.good.iter_mut().for_each(|spec| spec.on_data_loss = OnDataLoss::Recreate);
            }
            Self::PromoteOutdated => snapshot.absent.values_mut().for_each(|absent| absent.offset = Some(0)),
            Self::OverlookTwins => snapshot.twins.clear(),
            Self::ForgetTheSilent => {
                snapshot.absent.values_mut().for_each(|absent| absent.why = Absence::Replaced);
                snapshot.members.retain(|member| member.node.is_none_or(|id| !snapshot.absent.contains_key(&id)));
            }
            Self::ShrinkWithoutSpec if snapshot.spec.problem.is_some() => snapshot.spec.good = Spec::new(1, 0).ok(),
            _ => {}
        }
    }
}
