//! Disks that hold keys which the cluster has gone on from: which they are, and when they may be emptied.
//!
//! `CLUSTER RESET` empties a node's memory and leaves its files, so a restart would bring deleted keys back.
//! A reset is recorded by its place before it is sent, and by the node's new ID once that is seen. Emptying the disk
//! ends with yet another ID, so a node that the record does not list has nothing of ours on its disk.

use crate::model::{Node, NodeId, OldDisks, Planned, Proof, Purpose, Record, Reset, Restart, Right, Snapshot, Step};
use crate::plan::admission::Admitted;
use crate::plan::facts::{Cluster, Shard, State, freshness};
use crate::plan::proposal::{Claim, Proposal, RecordChange};

/// How many resets and how many forgotten nodes are remembered, unless the cluster has more agents than that.
const REMEMBERED: usize = 128;

/// Gives a record that has no `old_disks` those that its spares and the history tell of.
pub fn migrate(mut record: Record, snapshot: &Snapshot) -> Record {
    record.old_disks.get_or_insert_with(|| {
        let spares = snapshot.members.iter().filter(|member| member.node.is_some_and(|id| record.spares.contains(&id)));
        let spares: Vec<_> = spares.collect();
        let others = snapshot.past_resets.iter().filter(|reset| !spares.iter().any(|spare| reset.is_at(spare)));
        let resets = others
            .cloned()
            .chain(spares.iter().map(|spare| Reset { node: spare.node, ..Reset::beside(spare, &snapshot.members) }));
        OldDisks { resets: resets.collect(), forgotten: Vec::new() }
    });
    record
}

fn known<'a>(cluster: &Cluster<'a>) -> Option<&'a OldDisks> {
    cluster.record?.old_disks.as_ref()
}

/// Whether the node is what came of that reset. Without its ID, keys that it holds must be like the cluster's.
fn came_of(cluster: &Cluster, node: &Node, reset: &Reset) -> bool {
    let is_in_its_place = || {
        let has_stayed = |other: &Node| other.id != node.id && reset.address.as_ref() == Some(&other.address);
        cluster.member(node.id).is_some_and(|member| reset.is_at(member))
            && reset.was != Some(node.id)
            && (node.is_empty() || cluster.snapshot.akin.contains(&node.id))
            && !cluster.snapshot.nodes.values().any(has_stayed)
    };
    let is_unused = match cluster.nodes.contains_key(&node.id) {
        true => {
            node.is_empty() && cluster.shards.get(&node.id).is_some_and(|own| !own.serving && own.replicas.is_empty())
        }
        false => node.is_outside_any_cluster(),
    };
    is_unused && reset.node.map_or_else(is_in_its_place, |id| id == node.id)
}

/// It was reset, and its files have not been emptied since.
pub fn is_unwiped(cluster: &Cluster, node: &Node) -> bool {
    known(cluster).is_some_and(|known| known.resets.iter().any(|reset| came_of(cluster, node, reset)))
}

/// The agent's user may not have the node's files written anew, so the node is used as it is.
pub fn cannot_be_wiped(node: &Node) -> bool {
    [Right::Bgsave, Right::Bgrewriteaof].iter().any(|right| node.setup.denied.contains(right))
}

/// A newcomer that is no spare, and does not join, until its disk is empty.
pub fn awaits_wipe(cluster: &Cluster, node: NodeId) -> bool {
    cluster.newcomers.get(&node).is_some_and(|node| is_unwiped(cluster, node) && !cannot_be_wiped(node))
}

/// Empties the node's disk, if that is due.
pub fn wipe(cluster: &Cluster, node: NodeId) -> Option<Proposal> {
    awaits_wipe(cluster, node).then(|| Proposal::step(Step::Wipe { node }, Purpose::Wipe))
}

/// A `CLUSTER MEET` that was under way can draw a node back in just after its reset. It is reset again, unused.
pub fn turn_back(cluster: &Cluster) -> Vec<Proposal> {
    let is_early = |node: &&&Node| is_unwiped(cluster, node) && !cannot_be_wiped(node) && cluster.is_managed(node.id);
    let reset = |node| Proposal::step(Step::Reset { node }, Purpose::Wipe).claiming(Claim::Node(node));
    cluster.nodes.values().filter(is_early).map(|node| reset(node.id)).collect()
}

/// A node that we forgot still knows us, and the dead that it would spread by gossip. Once it is certain to hold no keys
/// of its own, a reset makes it a newcomer.
fn is_returner(cluster: &Cluster, node: &Node) -> bool {
    let knows_us = node.view.peers.keys().any(|id| cluster.nodes.contains_key(id)) && node.agents.beside.is_empty();
    let followed = node.follows().filter(|id| cluster.nodes.contains_key(id));
    let primary = followed.and_then(|id| cluster.home_of(id)?.primary());
    let copies_ours = primary.is_some_and(|primary| freshness::has_nothing_more(primary, node));
    knows_us && ((copies_ours && cluster.unclaimed.is_empty()) || (node.keys == 0 && node.slots.is_empty()))
}

/// A primary may have come back with less than a forgotten node has.
fn has_gone_back(cluster: &Cluster) -> bool {
    let mut primaries = cluster.serving().filter_map(Shard::primary);
    primaries.any(|primary| freshness::may_have_lost_writes(cluster.snapshot, cluster.record, primary))
}

/// A stranger whose keys the record proves to be old copies, of slots that are all served.
pub fn is_outdated(cluster: &Cluster, node: &Node) -> bool {
    let Some(known) = known(cluster) else { return false };
    let was_ours = |id: &NodeId| cluster.recorded(*id).is_some() || known.forgotten.contains(id);
    let is_forgotten = known.forgotten.contains(&node.id)
        && !has_gone_back(cluster)
        && node.view.peers.keys().any(|id| *id != node.id && was_ours(id))
        && (node.keys == 0 || cluster.snapshot.akin.contains(&node.id));
    // A shard with no key at all may have restarted without its data.
    let held = node.view.peers.get(&node.follows().unwrap_or(node.id)).map(|row| &row.slots);
    let mut heirs = cluster.nodes.values().filter(|heir| held.is_some_and(|held| heir.slots.overlaps(held))).peekable();
    let is_superseded = node.keys == 0 || heirs.peek().is_none() || heirs.any(|heir| heir.keys > 0);
    (is_forgotten || is_unwiped(cluster, node))
        && is_superseded
        && cluster.unclaimed.is_empty()
        && node.agents.beside.is_empty()
        && cluster.nodes.values().all(|other| other.follows() != Some(node.id))
}

/// The step that turns a stranger that has come back into a newcomer, if it may be.
pub fn homecoming(cluster: &Cluster, node: &Node) -> Option<Step> {
    if !(is_returner(cluster, node) || is_outdated(cluster, node)) {
        None
    } else if !node.is_primary() || node.is_empty() {
        Some(Step::Reset { node: node.id })
    } else if node.keys == 0 && !node.importing.is_empty() {
        // A primary that imports slots may be about to hold keys, and is never reset.
        Some(Step::Clear { node: node.id, slots: node.open_slots() })
    } else {
        (node.keys == 0 || !node.setup.denied.contains(&Right::Flushall)).then_some(Step::Flush { node: node.id })
    }
}

/// Keys are lost or given up, so that any old disk may have the last copy of some.
fn is_losing(plan: &Admitted) -> bool {
    let gives_up = |Planned { step, purpose }: &Planned| {
        matches!(purpose, Purpose::Recover | Purpose::Request)
            && !matches!(step, Step::Promote { proof: Proof::WritesHeld, .. })
    };
    let overrules =
        |change: &RecordChange| matches!(change, RecordChange::Overrule { .. } | RecordChange::GiveUpAhead(_));
    !plan.lost().is_empty() || plan.record_changes().iter().any(overrules) || plan.steps().iter().any(gives_up)
}

/// What was known to be an old copy may now be the last one.
pub fn proofs_lapse(cluster: &Cluster, plan: &Admitted) -> bool {
    is_losing(plan) || has_gone_back(cluster)
}

/// For [`Recorded::carried_on`](crate::model::Recorded::carried_on).
fn is_carried_on(cluster: &Cluster, node: NodeId, is_losing: bool) -> bool {
    let is_down = cluster
        .home_of(node)
        .is_some_and(|shard| shard.serving && matches!(shard.state, State::Lost | State::Stale { .. }));
    cluster.nodes.contains_key(&node)
        || (cluster.recorded(node).is_some_and(|recorded| recorded.carried_on) && !is_down && !is_losing)
}

/// Adds to the record what must be known of the disks before the plan's steps are taken.
pub fn remember(cluster: &Cluster, plan: &Admitted, mut next: Record) -> Record {
    let (before, is_losing) = (known(cluster).cloned().unwrap_or_default(), is_losing(plan));
    let resetting = plan.resets();
    let mut resets: Vec<_> = before.resets.into_iter().filter_map(|reset| follow(cluster, reset)).collect();
    resets.retain(|reset| match reset.node {
        // Only a node that cannot be wiped is let in as it is.
        Some(id) if cluster.newcomers.contains_key(&id) => !next.nodes.contains_key(&id),
        _ => !is_losing,
    });
    for (id, member) in resetting.iter().filter_map(|id| Some((*id, cluster.member(*id)?))) {
        resets.push(Reset { was: Some(id), ..Reset::beside(member, &cluster.snapshot.members) });
    }
    let is_losing = proofs_lapse(cluster, plan);
    let mut forgotten = if is_losing { Vec::new() } else { before.forgotten };
    forgotten.retain(|id| !next.nodes.contains_key(id));
    for &id in cluster.missing.keys().filter(|id| plan.has(RecordChange::Forget(**id))) {
        if is_carried_on(cluster, id, is_losing) && !forgotten.contains(&id) {
            forgotten.push(id);
        }
    }
    let most = REMEMBERED.max(cluster.snapshot.members.len());
    resets.drain(..resets.len().saturating_sub(most));
    forgotten.drain(..forgotten.len().saturating_sub(most));
    for (id, node) in &mut next.nodes {
        node.carried_on =
            is_carried_on(cluster, *id, is_losing) && !node.primary_restart.is_some_and(Restart::may_have_lost_writes);
    }
    Record { old_disks: Some(OldDisks { resets, forgotten }), ..next }
}

/// A reset as it is now to be remembered, if it still is.
fn follow(cluster: &Cluster, reset: Reset) -> Option<Reset> {
    let snapshot = cluster.snapshot;
    let mut nodes = snapshot.members.iter().filter_map(|member| Some((member, snapshot.nodes.get(&member.node?)?)));
    if let Some((member, node)) = nodes.clone().find(|(_, node)| came_of(cluster, node, &reset)) {
        return Some(Reset { node: Some(node.id), address: Some(member.address.clone()), ..reset });
    }
    let is_over = match reset.node {
        // It is in use, or has shed that ID.
        Some(id) => {
            cluster.nodes.contains_key(&id)
                || nodes.any(|(_, node)| node.id != id && reset.address.as_ref() == Some(&node.address))
        }
        // The reset was never sent, or its place has been taken.
        None => nodes.any(|(member, node)| {
            reset.was == Some(node.id) || (reset.is_at(member) && cluster.nodes.contains_key(&node.id))
        }),
    };
    (!is_over).then_some(reset)
}
