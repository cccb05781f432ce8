//! Why a guard holds a step back, and what the operator can do about each reason.

use std::time::Duration;

use super::cluster::Cluster;
use super::likeness::Lack;
use crate::model::{Address, ClusterName, Condition, Flaw, NodeId, Reason, SlotSet, Version};

const CHECK_THE_BUS: &str = "This passes within a node timeout; if not, check that they reach each other's bus ports";
/// For a node that is only busy, loading or full, of which a replacement would have no data.
pub const STILL_RUNS: &str = "It still runs, so leave it running. Another condition says what keeps it from answering";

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
    HoldsStrayKeys {
        node: NodeId,
        keys: u64,
    },
    LastCopies {
        node: NodeId,
        shard: NodeId,
        desired: usize,
    },
    TargetUnreplicated {
        shard: NodeId,
        needed: usize,
    },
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
    SiblingSilent {
        shard: NodeId,
        sibling: NodeId,
    },
    Unfit {
        replica: NodeId,
        why: Unfit,
    },
    TooSmall(NodeId),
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
}

/// Why attache does not promote a replica unasked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    #[error("has cluster-replica-no-failover set")]
    Forbidden,
    #[error("has data, but is not known to be in sync")]
    NeverSynced,
    #[error("had lost its link about {} before the primary stopped", humantime::format_duration(*.0))]
    LinkWasDown(Duration),
    #[error("had not received the primary's writes of the last seconds")]
    Behind,
    #[error("may lack its last writes, since the leader did not see the primary before it stopped")]
    Unseen,
    #[error("has had no contact with it for longer than cluster-replica-validity-factor allows")]
    TooOld,
}

/// What must happen before a node that does not answer is forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Until {
    #[error("its shard has a primary again")]
    ShardServes,
    #[error("every slot has an owner again")]
    SlotsOwned,
    #[error("no replica follows it")]
    NotFollowed,
    #[error("its move is repaired")]
    MoveRepaired,
    #[error("it answers, or its agent has left the roster")]
    AgentGone,
    #[error("Redis marks it failed")]
    MarkedFailed,
    #[error("a replacement is in sync or the grace period has passed")]
    Replaced,
}

impl Waiting {
    pub fn condition(&self, cluster: &Cluster) -> Condition {
        let (name, shard_name) = (|node: &NodeId| cluster.name(*node), |shard: &NodeId| cluster.shard_name(*shard));
        match self {
            Self::NotOneCluster(nodes) => Reason::SeveralClusters.blocks(
                format!("no cluster is formed, because nodes belong to one that cannot be adopted: {}", cluster.names(nodes.iter().copied())),
                "The members must make up exactly one cluster with all slots assigned, or be empty. Stop the agents of the rest",
            ),
            Self::RunByAnother { node, cluster: other } => Reason::OtherCluster.blocks(
                format!("{} is left untouched, because agents of the cluster {other} are connected to it", name(node)),
                format!("Correct --cluster or --redis-addr. To rename {other}, stop all of its agents first"),
            ),
            Self::MemberSilent(address) => Reason::NodeMissing.blocks(
                format!("no cluster is formed until {address} answers, since it may belong to one"),
                "Start it, or stop its agent",
            ),
            Self::Duplicate(node) => {
                let addresses = cluster.snapshot.twins.get(node).into_iter().flatten().map(ToString::to_string);
                let known = cluster.recorded(*node).and_then(|recorded| recorded.address.as_ref());
                Reason::DuplicateNode.blocks(
                    format!("the servers at {} have the same node ID, {}, so its shard is left as it is", addresses.collect::<Vec<_>>().join(" and "), node.short()),
                    format!(
                        "One was started from a copy of the other's data folder, and clients may have written to both. Stop the copy{}",
                        known.map(|address| format!("; the cluster knows the node at {address}")).unwrap_or_default()
                    ),
                )
            }
            Self::PrimarySilent(node) => Reason::NodeMissing.blocks(format!("{}, a primary, does not answer", name(node)), "Check that it runs"),
            Self::SlotsOpen { shard, slots } => Reason::SlotsOpen.blocks(
                format!("{} has {} half moved or claimed twice", shard_name(shard), slots.describe()),
                "This is repaired by itself, unless a move-failed condition or a pause says why not",
            ),
            Self::MoveRunning(node) => Reason::SlotsOpen.blocks(format!("{} fails over once its move has halted", name(node)), "Wait for the open slots to be closed"),
            Self::MoveQueued { from, to } => Reason::SlotsOpen.blocks(format!("the move from {} to {} waits for another", name(from), name(to)), "Wait for that move to end"),
            Self::OtherEndSilent { node, other } => Reason::NodeMissing.blocks(
                format!("{} does not fail over while {}, the other end of its move, is silent", name(node), name(other)),
                "This passes when that node answers, or when Redis marks it failed after the node timeout",
            ),
            Self::MarksOutdated(node) => Reason::SlotsOpen.blocks(
                format!("{} marks slots as migrating to a node that is no primary", name(node)),
                "The leader corrects the marks; check that there is one",
            ),
            Self::NotSeen { viewer, node } => Reason::Disagreement.blocks(
                format!("{} has no link to {}, or has not heard of its present role and slots", name(viewer), name(node)),
                CHECK_THE_BUS,
            ),
            Self::MarkedFailed { node, by } => Reason::Disagreement.blocks(
                format!("{} answers, but is still marked as failed by {}", name(node), cluster.names(by.iter().copied())),
                "This passes within two node timeouts; if not, check that they reach its bus port",
            ),
            Self::SharedEpoch(node) => Reason::Disagreement.blocks(
                format!("{} has the same configuration epoch as another primary", name(node)),
                "Redis settles that when the two next ping each other; if it lasts, check their bus ports",
            ),
            Self::EpochUnheard(node) => Reason::Disagreement.blocks(
                format!("{} has not heard of the cluster's latest epoch, so its claim could lose", name(node)),
                "This passes within a node timeout; if not, check that it reaches the others' bus ports",
            ),
            Self::Outranked(node) => Reason::Disagreement.blocks(
                format!("{} still claims slots that have gone to another primary", name(node)),
                "It gives them up when it hears from their owner. Check that the owner runs, and that the two reach each other's bus ports",
            ),
            Self::WouldTakeSlotsBack { replica, slots } => Reason::NodeMissing.blocks(
                format!("{} would take back {}, which may have moved to another shard", name(replica), slots.describe()),
                "This passes when it hears from that shard's primary. If that one is down too, bring it back first",
            ),
            Self::SlotsUnserved(node) => Reason::SlotsUnavailable.blocks(
                format!("{} is not reset while some slots have no primary, since it may have keys of theirs", name(node)),
                "Bring those slots back first",
            ),
            Self::ClusterDown(node) => Reason::ClusterDown.blocks(
                format!("{} moves no slots until its cluster_state is ok", name(node)),
                "Redis makes a primary that has just joined wait for up to 5 s",
            ),
            Self::NoQuorum(node) => Reason::NoQuorum.blocks(
                format!("{} cannot fail over while most primaries are down", name(node)),
                "Bring them back, or promote their replicas with the commands that their own conditions give",
            ),
            Self::OlderServer { from, to } => Reason::VersionOrder.blocks(
                format!("{} runs {} and cannot take data from {}, which runs {}", name(&to.0), to.1, name(&from.0), from.1),
                "Finish the upgrade, so that all nodes run the newer version",
            ),
            Self::AgentAway(node) => Reason::NoAgent.blocks(
                format!("the agent of {} is away or leaving, so that node gets no slots or role, and is not removed", name(node)),
                "Start its agent, or stop the node",
            ),
            Self::StillFollowed { node, replica } => Reason::Disagreement.blocks(
                format!("{} is not reset while {} replicates it", name(node), name(replica)),
                "Wait; that replica is pointed at its shard's primary first",
            ),
            Self::HoldsStrayKeys { node, keys } => Reason::NodeRefused.blocks(
                format!("{} holds {keys} keys but is not the owner of their slots", name(node)),
                "It is left untouched. If this lasts, save what you need of them, then empty or replace the node",
            ),
            Self::LastCopies { node, shard, desired } => Reason::Syncing.blocks(
                format!("{} stays until {} has {} in sync", name(node), shard_name(shard), if *desired == 1 { "another copy".to_owned() } else { format!("{desired} other copies") }),
                "Wait for the sync",
            ),
            Self::TargetUnreplicated { shard, needed } => Reason::Syncing.blocks(
                format!("{} gets slots once it has {} in sync", name(shard), if *needed == 2 { "a replica" } else { "its replicas" }),
                "Wait for the sync",
            ),
            Self::ReplicaAhead { shard, replica } => {
                let command = |node: &NodeId| cluster.address(*node).map_or(node.short(), ToString::to_string);
                Reason::StalePrimary.blocks(
                    format!("{} has two histories: its primary {} has started again without data that its replica {} still has", shard_name(shard), name(shard), name(replica)),
                    format!("To keep the replica's data, run `attache failover {}`. To give it up, and keep what the primary has taken since, run `attache failover {}`", command(replica), command(shard)),
                )
            }
            Self::NotInSync(node) => Reason::Syncing.blocks(format!("{} is not in sync", name(node)), "Wait for the sync"),
            Self::NoReplica(node) => Reason::ReplicasMissing.blocks(
                format!("{} has no replica that is in sync and staying", name(node)),
                "Start a node that can become its replica, or wait for a sync that is under way",
            ),
            Self::BetterReplica(node) => Reason::PrimaryDown
                .blocks(format!("{} has at least as much of its data, and goes first", name(node)), "Check that its agent runs"),
            Self::NotKnownDead(node) => Reason::PrimaryDown.blocks(
                format!("{}, a primary, does not answer, but may still take writes", name(node)),
                "Redis replaces it after the node timeout",
            ),
            Self::SiblingSilent { shard, sibling } => Reason::NodeMissing.blocks(
                format!("{} does not answer, and may be winning an election in {}", name(sibling), shard_name(shard)),
                "Start it again, or stop it for good",
            ),
            Self::Unfit { replica, why } => Reason::ReplicasMissing.blocks(
                format!("{} is not promoted, because it {why}", name(replica)),
                format!("To promote it all the same, run `attache failover {}`", replica.short()),
            ),
            Self::TooSmall(node) => Reason::MaxmemoryTooLow.blocks(
                format!("{} is not promoted, because its maxmemory is below what its shard holds", cluster.name(*node)),
                "Give it the maxmemory of its primary",
            ),
            Self::Flawed { node, flaw } => match flaw {
                Flaw::Disk => Reason::CannotPersist,
                Flaw::Memory => Reason::WouldNotFit,
                Flaw::Clients => Reason::ClientsRefused,
            }
            .blocks(format!("{} is neither promoted nor given slots, because it {flaw}", name(node)), "Mend that node; the change then goes on by itself"),
            Self::Unlike { node, lack } => Reason::NodesDiffer.blocks(
                format!("{} is neither promoted nor given slots, because it lacks {lack}, which the other primaries have", name(node)),
                "Give it that, and put it in the job's configuration. To go on without, set `when-unlike: proceed` in the spec",
            ),
            Self::NotForgotten { node, until } => Reason::NodeMissing.blocks(
                format!("{} does not answer. It stays in the cluster until {until}", name(node)),
                if cluster.still_runs(*node) { STILL_RUNS } else { "Start it again, or start a node in its place" },
            ),
        }
    }
}
