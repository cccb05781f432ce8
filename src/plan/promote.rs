//! Shards whose primary does not answer, and of which some copy does: promotes a replica where that loses nothing that
//! Redis would keep, and otherwise lays the choice before the operator.

use std::time::Duration;

use super::cluster::Cluster;
use super::draft::Draft;
use super::shard::{Shard, State};
use super::waiting::{STILL_RUNS, Unfit, Waiting};
use super::{consent, guard, ranking};
use crate::model::{Node, Proof, Purpose, Reason, Step, View};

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
    match (
        guard::is_electable(cluster, shard, best),
        ranking::best(cluster, shard, |node| guard::is_electable(cluster, shard, node).is_ok()),
    ) {
        (Err(why), None) => Err(Waiting::Unfit { replica: best.id, why }),
        (_, fit) => Ok(fit.unwrap_or(best)),
    }
}

/// A refused connection is no proof by itself, since a firewall can refuse too. The replicas must have lost it as well.
pub fn is_dead(cluster: &Cluster, shard: &Shard) -> bool {
    let is_refused = cluster.snapshot.absent.get(&shard.id).is_some_and(|absent| absent.why.is_dead());
    is_refused && !shard.replicas.iter().any(|node| cluster.is_linked(node))
}

/// The step that promotes the replica of a primary that is dead. `last` is that primary's last view, if it is known.
///
/// An election is safest, but Redis holds one at a time, and none soon after another for the same replica.
pub fn after_death(cluster: &Cluster, shard: &Shard, to: &Node, last: Option<&View>) -> Result<Step, Waiting> {
    let step = |proof| shard.promotion(to, guard::claim(cluster, shard, to).0, proof);
    let is_electable = has_seat(shard, to) && cluster.has_quorum() && sees_quorum(cluster, to);
    let has_died = |other: &&Shard| {
        let is_dead = cluster.snapshot.absent.get(&other.id).is_some_and(|absent| absent.why.is_dead());
        other.id != shard.id && is_dead && candidate(cluster, other).is_ok()
    };
    if is_electable && !to.candidacy.has_called_election && !cluster.serving().any(|other| has_died(&other)) {
        return Ok(step(Proof::Election));
    }
    let takeover = guard::may_take_over_unasked(cluster, shard, to, last);
    match takeover.and_then(|()| guard::no_sibling_is_silent(cluster, shard)) {
        Ok(()) => Ok(step(Proof::ProcessDead)),
        Err(_) if is_electable => Ok(step(Proof::Election)),
        Err(waiting) => Err(waiting),
    }
}

/// Redis holds no election for a primary without slots, even if its replica has keys from a move.
fn has_seat(shard: &Shard, replica: &Node) -> bool {
    replica.view.peers.get(&shard.id).is_some_and(|row| !row.slots.is_empty())
}

/// A candidate counts the votes of those that own slots in its view, and may list a dead node in place of its successor.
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
    // What the leader cannot judge is left to Redis, which may lack the quorum for it.
    let is_left_to_redis = |node: &Node| guard::is_electable(cluster, shard, node) == Err(Unfit::Unseen);
    let to = match candidate(cluster, shard) {
        Ok(to) => to,
        Err(_) if is_left_to_redis(best) && has_seat(shard, best) && !cluster.has_quorum() => best,
        Err(waiting) => {
            choose_by_spec(cluster, shard, best, draft);
            let Waiting::Unfit { why, .. } = waiting else { return };
            let by_redis = if why == Unfit::Unseen && has_seat(shard, best) {
                "Redis elects it after the node timeout. Or start"
            } else {
                "Start"
            };
            return draft.note(Reason::PrimaryDown.blocks(
                format!("{down}, and its replica {} {why}", cluster.name(best.id)),
                format!(
                    "{by_redis} the primary again from its disk, or give up what the replica lacks with {}",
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
            .any(|node| sees_quorum(cluster, node) && guard::is_electable(cluster, shard, node).is_ok()) =>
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
    let has_ended = cluster.missing.get(&shard.id).is_some_and(|primary| {
        let is_given_up =
            primary.failed && !has_seat(shard, to) && !shard.replicas.iter().any(|node| cluster.is_linked(node));
        (is_dead(cluster, shard) || is_given_up) && primary.absent.since >= OWN_AGENTS_TURN
    });
    match has_ended.then(|| after_death(cluster, shard, to, None)) {
        Some(Ok(Step::Promote { proof: Proof::Election, .. })) if draft.has_election() => {}
        Some(Ok(step)) => draft.promote(shard, step, Purpose::Crash),
        Some(Err(waiting)) => draft.note(waiting.condition(cluster)),
        None => {}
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
    draft.electing.insert(shard.id);
    if !node.is_primary() {
        draft.promote(shard, shard.promotion(node, guard::claim(cluster, shard, node).1, Proof::Operator), purpose);
    } else if !draft.attempt(
        cluster,
        guard::may_claim(cluster, node, &shard.slots),
        Step::Assign { node: node.id, slots: shard.slots.clone() },
        purpose,
    ) {
        return;
    }
    draft.overruled.insert(shard.id, node.is_primary().then_some(node.id));
}
