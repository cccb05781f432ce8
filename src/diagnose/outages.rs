//! The conditions of a shard that is down, or whose latest data is not served.

use super::backup;
use crate::model::{Condition, NodeId, Reason, list};
use crate::plan::facts::Cluster;
use crate::plan::promotion::ranking;
use crate::plan::safety::{Extent, Outage, Succession, Unfit};

/// For a node that is only busy, loading or full, of which a replacement would have no data.
pub const STILL_RUNS: &str = "It still runs, so leave it running. Another condition says what keeps it from answering";
pub const WITH_A_COPY: &str = "Have it save, copy its dump, and run `attache recover --accept-data-loss --from COPY`";

pub fn primary_down(cluster: &Cluster, shard: NodeId, next: &Succession) -> Condition {
    let down =
        format!("{} is down: its primary {} does not answer", cluster.shard_name(shard), cluster.name_in_shard(shard));
    let no_quorum = |why: &str, first: &str, replica| {
        let remedy = format!("{first}. If you are sure that it is down, run {}", cluster.failover_command(replica));
        Reason::NoQuorum.blocks(format!("{down}, and {why}"), remedy)
    };
    match *next {
        Succession::None => Reason::PrimaryDown.blocks(down, STILL_RUNS),
        Succession::Due(replica) => Reason::PrimaryDown.blocks(
            down,
            format!(
                "Its replica {} takes over once the primary is known to be dead, or after the node timeout. If it does \
                 not, and you are sure that the primary is down, run {}",
                cluster.name_in_shard(replica),
                cluster.failover_command(replica)
            ),
        ),
        Succession::Unfit { replica, why, is_left_to_redis } => Reason::PrimaryDown.blocks(
            format!("{down}, and its replica {} {}", cluster.name_in_shard(replica), unfitness(why)),
            format!(
                "{} the primary again from its disk, or give up what the replica lacks with {}",
                if is_left_to_redis { "Redis elects it after the node timeout. Or start" } else { "Start" },
                cluster.failover_command(replica)
            ),
        ),
        Succession::TooFewVoters(replica) => {
            no_quorum("too few primaries are left to elect its replica", "Start the primary again", replica)
        }
        Succession::VotersUnknown(replica) => no_quorum(
            "its replica knows too few of the live primaries to be elected",
            "Wait a node timeout, and check the replica's bus links. Then start the primary again",
            replica,
        ),
    }
}

pub fn unfitness(why: Unfit) -> String {
    match why {
        Unfit::Forbidden => "has cluster-replica-no-failover set".into(),
        Unfit::NeverSynced => "has data, but is not known to be in sync".into(),
        Unfit::LinkWasDown(span) => {
            format!("had lost its link about {} before the primary stopped", humantime::format_duration(span))
        }
        Unfit::Behind => "had not received the primary's writes of the last seconds".into(),
        Unfit::Unseen => "may lack its last writes, since the leader did not see the primary before it stopped".into(),
        Unfit::TooOld => "has had no contact with it for longer than cluster-replica-validity-factor allows".into(),
    }
}

pub fn stale_primary(cluster: &Cluster, shard: NodeId, claimant: NodeId) -> Condition {
    let best = cluster.shards.get(&shard).and_then(|shard| ranking::with_most_data(cluster, shard));
    let replica = best.map(|best| format!(", or promote its replica with {}", cluster.failover_command(best.id)));
    Reason::StalePrimary.blocks(
        format!(
            "{} has two histories: its latest primary {} does not answer, and {} serves its slots without that one's writes",
            cluster.shard_name(shard),
            cluster.name_in_shard(shard),
            cluster.name_in_shard(claimant)
        ),
        format!(
            "To keep the latest primary's writes, start it again from its disk{}. To give them up, run {}",
            replica.unwrap_or_default(),
            cluster.failover_command(claimant)
        ),
    )
}

pub fn replica_ahead(cluster: &Cluster, shard: NodeId, replica: NodeId) -> Condition {
    Reason::StalePrimary.blocks(
        format!(
            "{} has two histories: its primary {} has started again without data that its replica {} still has",
            cluster.shard_name(shard),
            cluster.name_in_shard(shard),
            cluster.name_in_shard(replica)
        ),
        format!(
            "To keep the replica's data, run {}. To give it up, and keep what the primary has taken since, run {}",
            cluster.failover_command(replica),
            cluster.failover_command(shard)
        ),
    )
}

pub fn slots_down(cluster: &Cluster, outage: &Outage) -> Condition {
    let has_holders = !cluster.holders(&outage.slots).is_empty();
    let holds = |id: &NodeId| cluster.home_of(*id).is_some_and(|shard| shard.slots.overlaps(&outage.slots));
    let still_runs = cluster.missing.keys().any(|id| cluster.still_runs(*id) && holds(id));
    let first = match has_holders {
        true => "Keep that node. Start a node that held them, from its disk",
        false if still_runs => STILL_RUNS,
        false => "Start a node that held them, from its disk",
    };
    let (message, offer) = (what_is_down(cluster, outage), backup::offer(cluster.snapshot));
    match (outage.is_lost, has_holders) {
        (false, _) if still_runs => Reason::SlotsUnavailable.blocks(message, first),
        (false, _) => Reason::SlotsUnavailable.blocks(
            message,
            format!(
                "{first}. They count as lost once the grace period has passed and as many nodes run as the spec asks \
                 for. {offer}"
            ),
        ),
        (true, true) => Reason::SlotsLost
            .blocks(message, format!("{first}. Or go on with the keys of the refused node. {WITH_A_COPY}. {offer}")),
        (true, false) => Reason::SlotsLost.blocks(
            message,
            format!(
                "{first}; or give their keys up with `attache recover --accept-data-loss`, or by `on-data-loss: \
                 recreate` in the spec. {offer}"
            ),
        ),
    }
}

fn what_is_down(cluster: &Cluster, Outage { slots, of, is_lost }: &Outage) -> String {
    let (what, mut last): (_, Vec<_>) = match *of {
        Extent::Shard(shard) => (cluster.shard_name(shard), cluster.missing_members(shard).map(|(id, _)| id).collect()),
        Extent::Cluster => ("the whole cluster".to_owned(), cluster.missing.keys().copied().collect()),
        Extent::Slots => ("a part of the cluster".to_owned(), Vec::new()),
    };
    let why = if *is_lost { "there is no copy left of" } else { "no node answers for" };
    let mut message = format!("{what} is down: {why} its {}", slots.describe());
    // A node that has started again under a new ID is named once.
    let holders = cluster.holders(slots);
    last.retain(|id| holders.iter().all(|holder| cluster.address(*id) != Some(&holder.address)));
    if !last.is_empty() {
        message += &format!(", last held by {}", list(last, |id| cluster.name_in_shard(id)));
    }
    if !holders.is_empty() {
        let (names, keys) = (cluster.names(holders.iter().map(|node| node.id)), holders.iter().map(|node| node.keys));
        message +=
            &format!(". The refused {names} still holds keys of theirs, {} in all", keys.fold(0, u64::saturating_add));
    }
    message
}
