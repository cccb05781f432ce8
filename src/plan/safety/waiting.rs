//! Why a step or the cluster waits. `diagnose` has the words for each reason, and its remedy.

use std::time::Duration;

use crate::model::{
    Address, AgentId, Ailment, Allocation, AllocationId, ClusterName, Condition, Flaw, JobName, NodeId, Restore,
    SettingRefusal, SettingsError, SlotSet, Storage, Version, Volume, VolumeName,
};
use crate::plan::facts::likeness::Lack;
use crate::plan::moves::allocation::Overflow;

/// What a step waits for. Shards are named by their primaries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Waiting {
    NotOneCluster(Vec<NodeId>),
    RunByAnother {
        node: NodeId,
        cluster: ClusterName,
    },
    MemberSilent(Address),
    Duplicate(NodeId),
    PrimarySilent(NodeId),
    SlotsOpen {
        shard: NodeId,
        slots: SlotSet,
    },
    MoveRunning(NodeId),
    MoveQueued {
        from: NodeId,
        to: NodeId,
    },
    /// The other end of a move is silent, and may be taking slots.
    OtherEndSilent {
        node: NodeId,
        other: NodeId,
    },
    MarksOutdated(NodeId),
    /// `viewer` has no link to `node`, or has its role, slots or epoch wrong.
    NotSeen {
        viewer: NodeId,
        node: NodeId,
    },
    MarkedFailed {
        node: NodeId,
        by: Vec<NodeId>,
    },
    SharedEpoch(NodeId),
    EpochUnheard(NodeId),
    /// It claims slots that a stronger claim has.
    Outranked(NodeId),
    WouldTakeSlotsBack {
        replica: NodeId,
        slots: SlotSet,
    },
    SlotsUnserved(NodeId),
    ClusterDown(NodeId),
    NoQuorum(NodeId),
    OlderServer {
        from: (NodeId, Version),
        to: (NodeId, Version),
    },
    AgentAway(NodeId),
    StillFollowed {
        node: NodeId,
        replica: NodeId,
    },
    Redirecting(NodeId),
    HoldsStrayKeys {
        node: NodeId,
        keys: u64,
    },
    LastCopies {
        node: NodeId,
        desired: usize,
    },
    TargetUnreplicated {
        shard: NodeId,
        needed: usize,
    },
    TargetsReplicaSilent(NodeId),
    /// It does not answer, and its primary has started again empty or from a dump.
    CopyAway(NodeId),
    NotInSync(NodeId),
    /// The primary has started again, and may lack what the replica has.
    ReplicaAhead {
        shard: NodeId,
        replica: NodeId,
    },
    NoReplica(NodeId),
    /// That replica is the one to call the election.
    BetterReplica(NodeId),
    NotKnownDead(NodeId),
    /// Another replica of the shard does not answer.
    SiblingSilent(NodeId),
    Unfit {
        replica: NodeId,
        why: Unfit,
    },
    TooSmall(NodeId),
    NotConfigured(NodeId),
    Flawed {
        node: NodeId,
        flaw: Flaw,
    },
    Unlike {
        node: NodeId,
        lack: Lack,
    },
    NotForgotten {
        node: NodeId,
        until: Until,
    },
    /// A node has all slots and knows no other.
    ClusterOfOne(NodeId),
    FounderSilent(NodeId),
    /// It stops with no replica, and starts again from its disk.
    Returns(NodeId),
    /// The nodes are not read in the same instant, so a failover can show as two replicas of each other.
    FollowsNoPrimary(NodeId),
    HalfMoved(SlotSet),
    Measuring,
    WouldNotFit(Overflow),
    /// A replica on its primary's host trades places once the cluster is calm.
    Trade(NodeId),
    Paused,
    HeldForBackup,
    MovedByHand,
    PrimaryDown {
        shard: NodeId,
        next: Succession,
    },
    /// The latest primary does not answer, and `claimant` serves the slots without its writes.
    StalePrimary {
        shard: NodeId,
        claimant: NodeId,
    },
    Outage(Outage),
    Trouble(Trouble),
    Nomad(Box<NomadWait>),
}

impl Waiting {
    /// Whether it keeps the cluster from being converged.
    pub fn blocks(&self) -> bool {
        match self {
            Self::Trouble(Trouble::Reported(problem) | Trouble::OfMember(_, problem)) => problem.is_blocking(),
            Self::Trouble(Trouble::Refused { is_needed: blocks, .. } | Trouble::Ailing { blocks, .. }) => *blocks,
            Self::Nomad(wait) => !matches!(
                **wait,
                NomadWait::Deployment { .. } | NomadWait::UnevenHosts { tried: Tried::Refused | Tried::InVain(_), .. }
            ),
            _ => true,
        }
    }

    pub fn outage(&self) -> Option<&Outage> {
        if let Self::Outage(outage) = self { Some(outage) } else { None }
    }
}

/// What comes next for a shard whose primary does not answer, and whose replica does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Succession {
    /// The primary still runs.
    None,
    /// This replica takes over once the primary is known to be dead.
    Due(NodeId),
    Unfit {
        replica: NodeId,
        why: Unfit,
        is_left_to_redis: bool,
    },
    TooFewVoters(NodeId),
    /// Enough primaries are left, but this replica does not know them.
    VotersUnknown(NodeId),
}

/// Slots of which no copy answers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outage {
    pub slots: SlotSet,
    pub of: Extent,
    /// They are not expected back.
    pub is_lost: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    Shard(NodeId),
    /// No shard is known to have had them.
    Slots,
    Cluster,
}

/// Something that is not as wished, and for which there is no step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// By whoever read the spec or another key.
    Reported(Condition),
    OfMember(AgentId, Condition),
    Refused {
        node: NodeId,
        is_needed: bool,
    },
    TooFewNodes,
    RestoreUnfinished(Box<Restore>),
    Unlisted(Vec<NodeId>),
    Disputed(Vec<NodeId>),
    StateNotOk(Vec<NodeId>),
    Syncing(Vec<NodeId>),
    Leaving(Vec<NodeId>),
    ReplicasMissing(Vec<NodeId>),
    Ailing {
        node: NodeId,
        ailment: Ailment,
        blocks: bool,
    },
    TooSmall(NodeId),
    LibraryMissing {
        name: String,
        shards: Vec<NodeId>,
    },
    Live(LiveTrouble),
}

/// What keeps the nodes from having the present settings, or the agents from using their password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LiveTrouble {
    SettingsInvalid(SettingsError),
    /// The document's change was taken back.
    ChangeRefused {
        node: Address,
        why: SettingRefusal,
    },
    /// The node does not take the settings that are in force.
    SettingRefused {
        node: NodeId,
        why: SettingRefusal,
    },
    SettingsAwaited(Vec<NodeId>),
    PasswordRefused(Vec<NodeId>),
}

/// What an order to Nomad waits for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NomadWait {
    /// The job's count cannot be changed while this deployment runs.
    Deployment {
        id: String,
        count: usize,
        wanted: usize,
    },
    Stopping(AllocationId),
    /// The allocation is to leave its host for one of the `emptiest`.
    UnevenHosts {
        allocation: Allocation,
        emptiest: Vec<String>,
        tried: Tried,
    },
    /// It may have the only copy of a shard, and Nomad does not start its allocation.
    Volume {
        job: JobName,
        storage: Storage,
        volume: Volume,
    },
    /// The primary of a shard that is down is in the volume named `left`, on `host`, and Nomad has started its index from `used`.
    StartedElsewhere {
        allocation: Allocation,
        used: Volume,
        left: VolumeName,
        host: String,
    },
}

/// What came of the last order to move an allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tried {
    Never,
    /// It is repeated, but nobody is to wait for it.
    Refused,
    /// This allocation was stopped, and the hosts became no more even.
    InVain(AllocationId),
}

/// Why attache does not promote a replica unasked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfit {
    /// It has `cluster-replica-no-failover`.
    Forbidden,
    NeverSynced,
    /// For so long before the primary stopped.
    LinkWasDown(Duration),
    Behind,
    /// Nobody saw the primary near its end.
    Unseen,
    /// By `cluster-replica-validity-factor`.
    TooOld,
}

/// What must happen before a node that does not answer is forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    ShardServes,
    SlotsOwned,
    NotFollowed,
    MoveRepaired,
    AgentGone,
    MarkedFailed,
    Replaced,
}
