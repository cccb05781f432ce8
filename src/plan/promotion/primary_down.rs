//! Shards whose primary does not answer, and of which some copy does: promotes a replica where that loses nothing that
//! Redis would keep, and otherwise lays the choice before the operator.

use std::time::Duration;

use super::ranking;
use crate::model::{Node, Peer, Proof, Purpose, Step, View};
use crate::plan::admission::Admitted;
use crate::plan::facts::{Cluster, Shard, State, consent};
use crate::plan::proposal::{Claim, Proposal, RecordChange};
use crate::plan::safety::{Succession, Unfit, Waiting, guard};

/// A dead primary's own agent acts at once. The leader leaves it this long.
const OWN_AGENTS_TURN: Duration = Duration::from_millis(250);

pub fn propose(cluster: &Cluster, plan: &Admitted) -> Vec<Proposal> {
    let propose = |shard: &Shard| match shard.state {
        State::Serving { primary } => Vec::from_iter(claim_inherited(cluster, shard, primary)),
        State::Headless => {
            ranking::with_most_data(cluster, shard).map_or_else(Vec::new, |best| headless(cluster, shard, best))
        }
        State::Stale { claimant } => {
            let waiting = Proposal::wait(Waiting::StalePrimary { shard: shard.id, claimant: claimant.id });
            choose_by_spec(cluster, shard, ranking::with_most_data(cluster, shard).unwrap_or(claimant))
                .into_iter()
                .chain([waiting])
                .collect()
        }
        State::Lost => Vec::new(),
    };
    cluster.serving().filter(|shard| !plan.is_electing(shard.id)).flat_map(propose).collect()
}

/// Has a primary claim the slots whose keys it has.
fn claim_inherited(cluster: &Cluster, shard: &Shard, primary: &Node) -> Option<Proposal> {
    // A running move ends by itself, and may only have been read in the instant of its last change of hands.
    let slots = Some(shard.inherited.minus(&cluster.moving)).filter(|slots| !slots.is_empty())?;
    let verdict = guard::may_claim(cluster, primary, &slots);
    Some(Proposal::step(Step::Assign { node: shard.id, slots }, Purpose::Repair).guarded_by(verdict))
}

/// Of the replicas that may be elected, the one with the most of the primary's writes. If it is sick, it hands over later.
pub fn candidate<'a>(cluster: &Cluster, shard: &Shard<'a>) -> Result<&'a Node, Waiting> {
    let best = ranking::with_most_data(cluster, shard).ok_or(Waiting::NoReplica(shard.id))?;
    match (
        guard::is_electable(cluster, shard, best),
        ranking::best(cluster, shard, |node| guard::is_electable(cluster, shard, node).is_ok()),
    ) {
        (Err(why), None) => Err(Waiting::Unfit { replica: best.id, why }),
        (_, fit) => Ok(fit.unwrap_or(best)),
    }
}

/// A refused connection is no proof by itself, since a firewall can refuse too. The replicas must have lost it as well, and
/// the cluster bus must have. A link that is being dialled shows as up for an instant, so most nodes count, not any.
pub fn is_dead(cluster: &Cluster, shard: &Shard) -> bool {
    let is_refused = cluster.snapshot.absent.get(&shard.id).is_some_and(|absent| absent.why.is_dead());
    let hears_it = |node: &Node| node.view.peers.get(&shard.id).is_some_and(Peer::is_heard);
    is_refused
        && !shard.replicas.iter().any(|node| cluster.is_linked(node) || hears_it(node))
        && 2 * cluster.nodes.values().filter(|node| hears_it(node)).count() <= cluster.nodes.len()
}

/// The step that promotes the replica of a primary that is dead. `last` is that primary's last view, if it is known.
///
/// An election is safest, but Redis holds one at a time, and none soon after another for the same replica.
/// Primaries that die together would split the votes of one epoch, so they are succeeded by `TAKEOVER`.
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

fn headless(cluster: &Cluster, shard: &Shard, best: &Node) -> Vec<Proposal> {
    let down = |next| Proposal::wait(Waiting::PrimaryDown { shard: shard.id, next });
    if cluster.still_runs(shard.id) {
        return vec![down(Succession::None)];
    }
    // What the leader cannot judge is left to Redis, which may lack the quorum for it.
    let is_left_to_redis = guard::is_electable(cluster, shard, best) == Err(Unfit::Unseen) && has_seat(shard, best);
    let to = match candidate(cluster, shard) {
        Ok(to) => to,
        Err(_) if is_left_to_redis && !cluster.has_quorum() => best,
        Err(waiting) => {
            let unfit = match waiting {
                Waiting::Unfit { replica, why } => Some(down(Succession::Unfit { replica, why, is_left_to_redis })),
                _ => None,
            };
            return choose_by_spec(cluster, shard, best).into_iter().chain(unfit).collect();
        }
    };
    let could_win = |node: &&Node| sees_quorum(cluster, node) && guard::is_electable(cluster, shard, node).is_ok();
    if has_seat(shard, to) && !cluster.has_quorum() {
        return vec![down(Succession::TooFewVoters(to.id))];
    } else if has_seat(shard, to) && !shard.replicas.iter().any(could_win) {
        return vec![down(Succession::VotersUnknown(to.id))];
    }
    let has_ended = cluster.missing.get(&shard.id).is_some_and(|primary| {
        let is_given_up =
            primary.failed && !has_seat(shard, to) && !shard.replicas.iter().any(|node| cluster.is_linked(node));
        (is_dead(cluster, shard) || is_given_up) && primary.absent.since >= OWN_AGENTS_TURN
    });
    let promotion = has_ended.then(|| match after_death(cluster, shard, to, None) {
        Ok(step) => Proposal::step(step, Purpose::Crash).claiming(Claim::Failover(shard.id)),
        Err(waiting) => Proposal::wait(waiting),
    });
    promotion.into_iter().chain([down(Succession::Due(to.id))]).collect()
}

/// Under `on-data-loss: recreate`, chooses for the operator once no other holder is expected back.
fn choose_by_spec(cluster: &Cluster, shard: &Shard, node: &Node) -> Option<Proposal> {
    let snapshot = cluster.snapshot;
    let is_overdue =
        cluster.missing_members(shard.id).all(|(_, holder)| snapshot.is_overdue(holder.absent) && !holder.heard);
    let is_due = consent::is_delegated(snapshot) && is_overdue && !cluster.is_linked(node);
    is_due.then(|| choose(cluster, shard, node, Purpose::Recover))
}

/// Goes on with one node's data, and gives up what only the shard's silent members have.
pub fn choose(cluster: &Cluster, shard: &Shard, node: &Node, purpose: Purpose) -> Proposal {
    let proposal = match node.is_primary() {
        true => Proposal::step(Step::Assign { node: node.id, slots: shard.slots.clone() }, purpose)
            .guarded_by(guard::may_claim(cluster, node, &shard.slots))
            .claiming(Claim::Failover(shard.id)),
        false => take_over(cluster, shard, node, purpose),
    };
    proposal.recording(RecordChange::Overrule { shard: shard.id, by: node.is_primary().then_some(node.id) })
}

/// Promotes a replica on the operator's word. If it has missed a move, it leaves those slots to their new owner.
pub fn take_over(cluster: &Cluster, shard: &Shard, replica: &Node, purpose: Purpose) -> Proposal {
    let (slots_in_view, due) = guard::claim(cluster, shard, replica);
    let old_copies = RecordChange::KeepsOldCopies { shard: shard.id, slots: slots_in_view.minus(&due) };
    Proposal::step(shard.promotion(replica, due, Proof::Operator), purpose)
        .claiming(Claim::Failover(shard.id))
        .recording(old_copies)
}
