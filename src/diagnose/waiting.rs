//! The condition for each thing that the planner waits for: what is wrong, and the remedy.

use bytesize::ByteSize;
use humantime::format_duration;

use super::outages::{self, STILL_RUNS};
use super::{backup, differences, job, troubles};
use crate::model::{Condition, Flaw, NodeId, Reason, Severity};
use crate::plan::facts::Cluster;
use crate::plan::moves::allocation::Overflow;
use crate::plan::safety::{Until, Waiting};
use crate::timing::{CLIENTS_GONE, LONGEST_REDIRECTING};

const CHECK_THE_BUS: &str = "This passes within a node timeout; if not, check that they reach each other's bus ports";
const REPAIRED: &str = "This is repaired by itself, unless a move-failed condition or a pause says why not";

/// It blocks if the planner says so, however it is worded.
pub fn condition(cluster: &Cluster, waiting: &Waiting) -> Condition {
    let severity = if waiting.blocks() { Severity::Blocking } else { Severity::Warning };
    Condition { severity, ..words(cluster, waiting) }
}

fn words(cluster: &Cluster, waiting: &Waiting) -> Condition {
    let (name, shard_name) = (|node: &NodeId| cluster.name(*node), |shard: &NodeId| cluster.shard_name(*shard));
    match waiting {
        Waiting::NotOneCluster(nodes) => Reason::SeveralClusters.blocks(
            format!("no cluster is formed, because nodes belong to one that cannot be adopted: {}", cluster.names(nodes.iter().copied())),
            "The members must make up exactly one cluster with all slots assigned, or be empty. Stop the agents of the rest",
        ),
        Waiting::RunByAnother { node, cluster: other } => troubles::run_by_another(cluster, *node, other),
        Waiting::MemberSilent(address) => Reason::NodeMissing.blocks(
            format!("no cluster is formed until {address} answers, since it may belong to one"),
            "Start it, or stop its agent",
        ),
        Waiting::Duplicate(node) => {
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
        Waiting::PrimarySilent(node) => Reason::NodeMissing.blocks(format!("{}, a primary, does not answer", name(node)), "Check that it runs"),
        Waiting::SlotsOpen { shard, slots } => Reason::SlotsOpen.blocks(
            format!("{} has {} half moved or claimed twice", shard_name(shard), slots.describe()),
            REPAIRED,
        ),
        Waiting::MoveRunning(node) => Reason::SlotsOpen.blocks(format!("{} cannot fail over until its move has halted", name(node)), "Wait for the open slots to be closed"),
        Waiting::MoveQueued { from, to } => Reason::SlotsOpen.blocks(format!("the move from {} to {} waits for another", name(from), name(to)), "Wait for that move to end"),
        Waiting::OtherEndSilent { node, other } => Reason::NodeMissing.blocks(
            format!("{} does not fail over while {}, the other end of its move, is silent", name(node), name(other)),
            "This passes when that node answers, or when Redis marks it failed after the node timeout",
        ),
        Waiting::MarksOutdated(node) => Reason::SlotsOpen.blocks(
            format!("{} marks slots as migrating to a node that is no primary", name(node)),
            "The leader corrects the marks; check that there is one",
        ),
        Waiting::NotSeen { viewer, node } => Reason::Disagreement.blocks(
            format!("{} has no link to {}, or has not heard of its present role and slots", name(viewer), name(node)),
            CHECK_THE_BUS,
        ),
        Waiting::MarkedFailed { node, by } => Reason::Disagreement.blocks(
            format!("{} answers, but is still marked as failed by {}", name(node), cluster.names(by.iter().copied())),
            "This passes within two node timeouts; if not, check that they reach its bus port",
        ),
        Waiting::SharedEpoch(node) => Reason::Disagreement.blocks(
            format!("{} has the same configuration epoch as another primary", name(node)),
            "Redis settles that when the two next ping each other; if it lasts, check their bus ports",
        ),
        Waiting::EpochUnheard(node) => Reason::Disagreement.blocks(
            format!("{} has not heard of the cluster's latest epoch, so its claim could lose", name(node)),
            "This passes within a node timeout; if not, check that it reaches the others' bus ports",
        ),
        Waiting::Outranked(node) => Reason::Disagreement.blocks(
            format!("{} still claims slots that have gone to another primary", name(node)),
            "It gives them up when it hears from their owner. Check that the owner runs, and that the two reach each other's bus ports",
        ),
        Waiting::WouldTakeSlotsBack { replica, slots } => Reason::NodeMissing.blocks(
            format!("{} would take back {}, which may have moved to another shard", name(replica), slots.describe()),
            "This passes when it hears from that shard's primary. If that one is down too, bring it back first",
        ),
        Waiting::SlotsUnserved(node) => Reason::SlotsUnavailable.blocks(
            format!("{} is not reset while some slots have no primary, since it may have keys of theirs", name(node)),
            "Bring those slots back first",
        ),
        Waiting::ClusterDown(node) => Reason::ClusterDown.blocks(
            format!("cluster_state is not ok on {}, so it moves no slots", name(node)),
            "Redis makes a primary that has just joined wait for up to 5 s",
        ),
        Waiting::NoQuorum(node) => Reason::NoQuorum.blocks(
            format!("{} cannot fail over while most primaries are down", name(node)),
            "Bring them back, or promote their replicas with the commands that their own conditions give",
        ),
        Waiting::OlderServer { from, to } => Reason::VersionOrder.blocks(
            format!("{} runs {} and cannot take data from {}, which runs {}", name(&to.0), to.1, name(&from.0), from.1),
            "Finish the upgrade, so that all nodes run the newer version",
        ),
        Waiting::AgentAway(node) => Reason::NoAgent.blocks(
            format!("the agent of {} is away or leaving, so that node gets no slots or role, and is not removed", name(node)),
            "Start its agent, or stop the node",
        ),
        Waiting::StillFollowed { node, replica } => Reason::Disagreement.blocks(
            format!("{} is not reset while {} replicates it", name(node), name(replica)),
            "Wait; that replica is pointed at its shard's primary first",
        ),
        Waiting::Redirecting(node) => Reason::NodeLeaving.blocks(
            format!("{} is not reset yet, so that clients which still come for the slots that have moved get MOVED", name(node)),
            format!("This passes when none has come for {} and valkey-glide has disconnected, and within {} in any case", format_duration(CLIENTS_GONE), format_duration(LONGEST_REDIRECTING)),
        ),
        Waiting::HoldsStrayKeys { node, keys } => Reason::NodeRefused.blocks(
            format!("{} holds {keys} keys but is not the owner of their slots", name(node)),
            "It is left untouched. If this lasts, save what you need of them, then empty or replace the node",
        ),
        Waiting::LastCopies { node, desired } => Reason::Syncing.blocks(
            format!("{} cannot be removed until its shard has {} in sync", name(node), if *desired == 1 { "another copy".to_owned() } else { format!("{desired} other copies") }),
            "Wait for the sync",
        ),
        Waiting::TargetUnreplicated { shard, needed } => Reason::Syncing.blocks(
            format!("{} gets no slots, because it lacks {} in sync", name(shard), if *needed == 2 { "a replica" } else { "its replicas" }),
            "Wait for the sync",
        ),
        Waiting::ReplicaAhead { shard, replica } => outages::replica_ahead(cluster, *shard, *replica),
        Waiting::TargetsReplicaSilent(node) => Reason::NodeMissing.blocks(
            format!("{} does not answer the leader, so its shard gets no slots", name(node)),
            "This passes when it answers, or when Redis marks it failed. If it runs, check that the leader reaches its port",
        ),
        Waiting::CopyAway(node) => Reason::NodeMissing.blocks(
            format!("{} does not answer, and may have keys that its primary lost in a restart, so their slots do not move", name(node)),
            "Start it again. To do without those keys, stop it and its agent",
        ),
        Waiting::NotConfigured(node) => Reason::NodeBehind.blocks(
            format!("{} does not join until it has the present settings and users", name(node)),
            "This passes in a moment. If it lasts, read its agent's log",
        ),
        Waiting::NotInSync(node) => Reason::Syncing.blocks(format!("{} is not in sync", name(node)), "Wait for the sync"),
        Waiting::NoReplica(node) => Reason::ReplicasMissing.blocks(
            format!("{} has no replica that is in sync and staying", name(node)),
            "Start a node that can become its replica, or wait for a sync that is under way",
        ),
        Waiting::BetterReplica(node) => Reason::PrimaryDown
            .blocks(format!("this replica calls no election, because {} ranks ahead of it", name(node)), "Check that its agent runs"),
        Waiting::NotKnownDead(node) => Reason::PrimaryDown.blocks(
            format!("{}, a primary, does not answer, but may still take writes", name(node)),
            "Redis replaces it after the node timeout",
        ),
        Waiting::SiblingSilent(sibling) => Reason::NodeMissing.blocks(
            format!("{} does not answer, and may be winning an election in its shard", name(sibling)),
            "Start it again, or stop it for good",
        ),
        Waiting::Unfit { replica, why } => Reason::ReplicasMissing.blocks(
            format!("{} is not promoted, because it {}", name(replica), outages::unfitness(*why)),
            format!("To promote it all the same, run `attache failover {}`", replica.short()),
        ),
        Waiting::TooSmall(node) => Reason::MaxmemoryTooLow.blocks(
            format!("{} is not promoted, because its maxmemory is below what its shard holds", cluster.name(*node)),
            "Give it the maxmemory of its primary",
        ),
        Waiting::Flawed { node, flaw } => match flaw {
            Flaw::Disk => Reason::CannotPersist,
            Flaw::Memory => Reason::WouldNotFit,
            Flaw::Clients => Reason::ClientsRefused,
        }
        .blocks(format!("{} is neither promoted nor given slots, because it {flaw}", name(node)), "Mend that node; the change then goes on by itself"),
        Waiting::Unlike { node, lack } => Reason::NodesDiffer.blocks(
            format!("{} is neither promoted nor given slots, because it lacks {}, which the other primaries have", name(node), differences::lacked(lack)),
            "Give it that, and put it in the job's configuration. To go on without, set `when-unlike: proceed` in the spec",
        ),
        Waiting::NotForgotten { node, until } => Reason::NodeMissing.blocks(
            format!("{} does not answer. It stays in the cluster until {}", name(node), until_what(*until)),
            if cluster.still_runs(*node) { STILL_RUNS } else { "Start it again, or start a node in its place" },
        ),
        Waiting::ClusterOfOne(node) => Reason::SeveralClusters.blocks(
            format!("no cluster is formed, because {} is a cluster by itself", name(node)),
            "Stop the agents of all such clusters but one, which is then adopted",
        ),
        Waiting::FounderSilent(node) => Reason::NodeMissing.blocks(
            format!("{}, one of the first primaries, does not answer", name(node)),
            "Start it again; after the grace period an empty node takes its place",
        ),
        Waiting::Returns(node) => Reason::NodeLeaving
            .blocks(format!("{} has no replica, and starts again from its disk", name(node)), "Wait for it to return"),
        Waiting::FollowsNoPrimary(node) => Reason::Disagreement
            .blocks(format!("{} follows no primary that is known", name(node)), "This passes when its failover has ended"),
        Waiting::HalfMoved(slots) => Reason::SlotsOpen.blocks(format!("slots are half moved or claimed twice: {}", slots.describe()), REPAIRED),
        Waiting::Measuring => match &cluster.snapshot.sizes.failure {
            None => Reason::Measuring.blocks("the slots are not measured yet, so none moves", "Wait; this takes a few seconds"),
            Some(failure) => Reason::Measuring.blocks(
                format!("the slots could not be measured, so none moves: {failure}"),
                "It is tried again. Mend that node, or let the agent's user run MEMORY USAGE there",
            ),
        },
        Waiting::WouldNotFit(overflow) => would_not_fit(cluster, overflow),
        Waiting::Trade(node) => Reason::SharedLocation.blocks(
            format!("{} is on the host of its primary, and is to trade places with another replica", name(node)),
            "Wait: it does so once no node has come, gone or synced for --grace and --min-healthy-time together",
        ),
        Waiting::Paused => {
            let since = cluster.snapshot.pause.as_ref().map(|pause| format!(" since {}: {}", pause.since, pause.reason));
            Reason::Paused.blocks(format!("paused{}", since.unwrap_or_default()), "Go on with `attache resume`")
        }
        Waiting::HeldForBackup => backup::held(cluster.snapshot),
        Waiting::MovedByHand => Reason::SlotsOpen.blocks(
            "slots are being moved by hand, so moves, repairs and planned failovers wait",
            "Wait for that move to end. The shards are then evened again, unless you run `attache pause` first",
        ),
        Waiting::PrimaryDown { shard, next } => outages::primary_down(cluster, *shard, next),
        Waiting::StalePrimary { shard, claimant } => outages::stale_primary(cluster, *shard, *claimant),
        Waiting::Outage(outage) => outages::slots_down(cluster, outage),
        Waiting::Trouble(trouble) => troubles::condition(cluster, trouble),
        Waiting::Nomad(wait) => job::condition(cluster, wait),
    }
}

fn would_not_fit(cluster: &Cluster, overflow: &Overflow) -> Condition {
    // Whole mebibytes, so that the message does not change with every write.
    let size = |bytes: u64| ByteSize::mib(bytes.div_ceil(1 << 20));
    let evicting = match overflow.evicts {
        true => format!("To have it evict about {}, set `when-full: evict` in the spec", size(overflow.excess().bytes)),
        false => "A cache can set `when-full: evict` in the spec, once its maxmemory-policy can evict".to_owned(),
    };
    Reason::WouldNotFit.blocks(
        format!(
            "{} would need about {} ({} in use and {} to come), but its maxmemory is {}",
            cluster.name(overflow.node),
            size(overflow.used.saturating_add(overflow.coming.bytes)),
            size(overflow.used),
            size(overflow.coming.bytes),
            ByteSize::b(overflow.max)
        ),
        format!("No further move starts. Raise maxmemory, remove data, or ask for more primaries. {evicting}"),
    )
}

fn until_what(until: Until) -> &'static str {
    match until {
        Until::ShardServes => "its shard has a primary again",
        Until::SlotsOwned => "every slot has an owner again",
        Until::NotFollowed => "no replica follows it",
        Until::MoveRepaired => "its move is repaired",
        Until::AgentGone => "it answers, or its agent has left the roster",
        Until::MarkedFailed => "Redis marks it failed",
        Until::Replaced => "a replacement is in sync or the grace period has passed",
    }
}
