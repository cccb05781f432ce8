//! Shards whose primary does not answer, and of which some copy does: promotes a replica where that loses nothing that
//! Redis would keep, and otherwise lays the choice before the operator.

use std::cmp::Reverse;
use std::time::Duration;

use super::cluster::Cluster;
use super::draft::Draft;
use super::shard::{Shard, State};
use super::waiting::{STILL_RUNS, Waiting};
use super::{consent, guard};
use crate::model::{FailoverMode, Node, Purpose, Reason, Step, View};

/// A dead primary's own agent acts at once. The leader leaves it this long.
const OWN_AGENTS_TURN: Duration = Duration::from_millis(250);

pub fn plan(cluster: &Cluster, draft: &mut Draft) {
    for shard in cluster.serving().filter(|shard| !draft.electing.contains(&shard.id)).collect::<Vec<_>>() {
        match shard.state {
            State::Serving { primary } => restore(cluster, shard, primary, draft),
            State::Headless { best } => headless(cluster, shard, best, draft),
            State::Stale { claimant, best } => stale(cluster, shard, claimant, best, draft),
            State::Lost => {}
        }
    }
}

/// Has a primary claim the slots whose keys it has.
fn restore(cluster: &Cluster, shard: &Shard, primary: &Node, draft: &mut Draft) {
    // A running move ends by itself, and may only have been read in the instant of its last change of hands.
    let slots = shard.inherited.minus(&cluster.moving);
    if !slots.is_empty() {
        let verdict = guard::may_claim(cluster, primary, &slots);
        draft.attempt(cluster, verdict, Step::Assign { node: shard.id, slots }, Purpose::Repair);
    }
}

/// Of the replicas that may stand, the one with the most of the primary's writes. If it is sick, it hands over later.
pub fn candidate<'a>(cluster: &Cluster, shard: &Shard<'a>) -> Result<&'a Node, Waiting> {
    let best = shard.best().ok_or(Waiting::NoReplica(shard.id))?;
    let fit = shard.replicas.iter().copied().filter(|node| guard::may_stand(cluster, shard, node).is_ok());
    match (
        guard::may_stand(cluster, shard, best),
        fit.max_by_key(|node| (node.offset, Reverse((node.health.flaw(), node.id)))),
    ) {
        (Err(why), None) => Err(Waiting::Unfit { replica: best.id, why }),
        (_, fit) => Ok(fit.unwrap_or(best)),
    }
}

/// How to promote the replica of a primary that is dead. `last` is that primary's last view, if it is known.
///
/// An election is safest, but Redis holds one at a time, and none soon after another for the same replica.
pub fn mode(cluster: &Cluster, shard: &Shard, to: &Node, last: Option<&View>) -> Result<FailoverMode, Waiting> {
    let is_electable = has_seat(shard, to) && cluster.has_quorum() && sees_quorum(cluster, to);
    let has_died = |other: &&Shard| {
        let is_dead = cluster.snapshot.absent.get(&other.id).is_some_and(|absent| absent.why.is_dead());
        other.id != shard.id && is_dead && candidate(cluster, other).is_ok()
    };
    if is_electable && !to.candidacy.has_stood && !cluster.serving().any(|other| has_died(&other)) {
        return Ok(FailoverMode::Force);
    }
    let takeover = guard::may_take_over_unasked(cluster, shard, to, last);
    match takeover.and_then(|()| guard::no_sibling_is_silent(cluster, shard)) {
        Ok(()) => Ok(FailoverMode::Takeover),
        Err(_) if is_electable => Ok(FailoverMode::Force),
        Err(waiting) => Err(waiting),
    }
}

/// Redis holds no election for a primary without slots, even if its replica has keys from a move.
fn has_seat(shard: &Shard, replica: &Node) -> bool {
    replica.view.peers.get(&shard.id).is_some_and(|row| !row.slots.is_empty())
}

/// A candidate counts the votes of those that it credits with slots, and may credit a dead node for its successor.
fn sees_quorum(cluster: &Cluster, candidate: &Node) -> bool {
    let voters = || candidate.view.peers.iter().filter(|(_, peer)| !peer.slots.is_empty());
    2 * voters().filter(|(id, _)| cluster.nodes.contains_key(id)).count() > voters().count()
}

fn headless(cluster: &Cluster, shard: &Shard, best: &Node, draft: &mut Draft) {
    let down =
        format!("{} is down: its primary {} does not answer", cluster.shard_name(shard.id), cluster.name(shard.id));
    if cluster.still_runs(shard.id) {
        return draft.note(Reason::PrimaryDown.blocks(down, STILL_RUNS));
    }
    let choice = |to: &Node| format!("`attache failover {}`", to.address);
    let to = match candidate(cluster, shard) {
        Ok(to) => to,
        Err(waiting) => {
            choose_by_spec(cluster, shard, best, draft);
            let Waiting::Unfit { why, .. } = waiting else { return };
            return draft.note(Reason::PrimaryDown.blocks(
                format!("{down}, and its replica {} {why}", cluster.name(best.id)),
                format!(
                    "Start the primary again from its disk, or give up what the replica lacks with {}",
                    choice(best)
                ),
            ));
        }
    };
    let shortfall = match has_seat(shard, to) {
        true if !cluster.has_quorum() => {
            Some(("too few primaries are left to elect its replica", "Start the primary again"))
        }
        true if !shard
            .replicas
            .iter()
            .any(|node| sees_quorum(cluster, node) && guard::may_stand(cluster, shard, node).is_ok()) =>
        {
            Some((
                "its replica knows too few of the live primaries to be elected",
                "Wait a node timeout, and check the replica's bus links. Then start the primary again",
            ))
        }
        _ => None,
    };
    if let Some((why, first)) = shortfall {
        let remedy = format!("{first}. If you are sure that it is down, run {}", choice(to));
        return draft.note(Reason::NoQuorum.blocks(format!("{down}, and {why}"), remedy));
    }
    let is_dead = cluster.missing.get(&shard.id).is_some_and(|primary| {
        let has_ended = primary.absent.why.is_dead() || (primary.failed && !has_seat(shard, to));
        has_ended && primary.absent.since >= OWN_AGENTS_TURN
    });
    if is_dead && !shard.replicas.iter().any(|node| cluster.is_linked(node)) {
        match mode(cluster, shard, to, None) {
            Ok(FailoverMode::Force) if draft.has_election() => {}
            Ok(mode) => draft.promote(shard, to, mode, Purpose::Crash),
            Err(waiting) => draft.note(waiting.condition(cluster)),
        }
    }
    draft.note(Reason::PrimaryDown.blocks(
        down,
        format!(
            "Its replica {} takes over once the primary is known to be dead, or after the node timeout. If it does not, and you are sure that the primary is down, run {}",
            cluster.name(to.id),
            choice(to)
        ),
    ));
}

fn stale(cluster: &Cluster, shard: &Shard, claimant: &Node, best: Option<&Node>, draft: &mut Draft) {
    choose_by_spec(cluster, shard, best.unwrap_or(claimant), draft);
    let [latest, older] = [shard.id, claimant.id].map(|node| cluster.name(node));
    let replica = best.map(|best| format!(", or promote its replica with `attache failover {}`", best.address));
    draft.note(Reason::StalePrimary.blocks(
        format!(
            "{} has two histories: its latest primary {latest} does not answer, and {older} serves its slots without that one's writes",
            cluster.shard_name(shard.id)
        ),
        format!(
            "To keep the latest primary's writes, start it again from its disk{}. To give them up, run `attache failover {}`",
            replica.unwrap_or_default(),
            claimant.address
        ),
    ));
}

/// Under `on-data-loss: recreate`, chooses for the operator once no other holder is expected back.
fn choose_by_spec(cluster: &Cluster, shard: &Shard, node: &Node, draft: &mut Draft) {
    let snapshot = cluster.snapshot;
    let is_overdue =
        cluster.missing_members(shard.id).all(|(_, holder)| snapshot.is_overdue(holder.absent) && !holder.heard);
    if consent::is_delegated(snapshot) && is_overdue && !cluster.is_linked(node) {
        choose(cluster, shard, node, Purpose::Recover, draft);
    }
}

/// Goes on with one node's data, and gives up what only the shard's silent members have.
pub fn choose(cluster: &Cluster, shard: &Shard, node: &Node, purpose: Purpose, draft: &mut Draft) {
    let verdict = match node.is_primary() {
        true => guard::may_claim(cluster, node, &shard.slots),
        false => guard::may_take_over(cluster, shard, node),
    };
    draft.electing.insert(shard.id);
    match verdict {
        Err(waiting) => return draft.note(waiting.condition(cluster)),
        Ok(()) if node.is_primary() => draft.take(Step::Assign { node: node.id, slots: shard.slots.clone() }, purpose),
        Ok(()) => draft.promote(shard, node, FailoverMode::Takeover, purpose),
    }
    draft.overruled.insert(shard.id, node.is_primary().then_some(node.id));
}
