//! What agents do under `host-timeout` when a host falls silent: who watches whom, when a primary's writes are held and
//! let go, and when a replica calls an election.

use std::time::Duration;

use super::local::{self, Decision};
use super::primary_down;
use crate::model::{Absence, Address, HostTimeout, Node, NodeId, Peer, Proof, Silences, Snapshot, Testimony, View};
use crate::plan::facts::State;
use crate::plan::safety::{Waiting, guard};
use crate::timing::MANUAL_FAILOVER;

/// A replica that lost its primary longer than this before the others did was not in sync until the end.
const LOST_TOGETHER: Duration = Duration::from_secs(2);
/// A replica's agent may have heard its witnesses just before a cut ended, so one look is too few.
const SECOND_LOOK: Duration = Duration::from_millis(100);

/// The cluster as one agent's own node sees it.
#[derive(Clone, Copy)]
pub struct OwnView<'a> {
    pub me: NodeId,
    pub view: &'a View,
}

impl<'a> OwnView<'a> {
    /// The primaries whose hosts this agent watches: all others if its node is one, or else the one that it follows.
    pub fn watched(self) -> impl Iterator<Item = (NodeId, &'a Address)> {
        let applies = voters(self.view).count() >= HostTimeout::LEAST_PRIMARIES;
        let (is_voter, followed) = (self.is_voter(), self.primary());
        let others = voters(self.view).filter(move |(id, _)| applies && *id != self.me);
        let watched = others.filter(move |(id, _)| is_voter || followed == Some(*id));
        watched.filter_map(|(id, row)| Some((id, row.address.as_ref()?)))
    }

    /// The primary that its node follows.
    pub fn primary(self) -> Option<NodeId> {
        self.view.peers.get(&self.me)?.follows
    }

    /// Its node is a primary that does not reach most primaries, itself counted, and that has a replica to replace it.
    pub fn is_cut_off(self, silences: &Silences) -> bool {
        let silent = self.watched().filter(|(id, _)| silences.contains_key(id)).count();
        let is_replaceable = self.is_voter() && replicas(self.view, self.me).next().is_some();
        is_replaceable && !is_majority(self.view, voters(self.view).count() - silent)
    }

    /// The silent primaries of which this agent tells their replicas, and where those are. One that Redis has marked
    /// failed is left to Redis.
    pub fn to_tell(self, silences: &Silences) -> Vec<(NodeId, Address)> {
        let is_open = |id: &NodeId| silences.contains_key(id) && self.view.peers.get(id).is_some_and(|row| !row.failed);
        let silent = self.watched().map(|(id, _)| id).filter(|id| self.is_voter() && is_open(id));
        let told = |id| replicas(self.view, id).filter_map(move |(_, row)| Some((id, row.address.clone()?)));
        silent.flat_map(told).collect()
    }

    /// This agent and those of most primaries have had no answer from its primary's host for the whole timeout.
    pub fn has_lost_its_primary(self, timeout: HostTimeout, silences: &Silences, heard: &[Testimony]) -> bool {
        let Some((primary, own)) = self.primary().and_then(|primary| silences.get_key_value(&primary)) else {
            return false;
        };
        let least = timeout.whole().max(own.at_most.saturating_sub(LOST_TOGETHER));
        let agrees =
            |voter| heard.iter().any(|one| (one.by, one.about) == (voter, *primary) && one.silent_for >= least);
        let witnesses = voters(self.view).filter(|(voter, _)| agrees(*voter)).count();
        own.at_least >= timeout.whole() && is_majority(self.view, witnesses)
    }

    fn is_voter(self) -> bool {
        self.view.peers.get(&self.me).is_some_and(|row| !row.slots.is_empty())
    }
}

fn voters(view: &View) -> impl Iterator<Item = (NodeId, &Peer)> {
    view.peers.iter().filter(|(_, row)| !row.slots.is_empty()).map(|(id, row)| (*id, row))
}

fn replicas(view: &View, primary: NodeId) -> impl Iterator<Item = (NodeId, &Peer)> {
    view.peers.iter().filter(move |(_, row)| row.follows == Some(primary)).map(|(id, row)| (*id, row))
}

/// Whether so many are most of the primaries in a view.
pub fn is_majority(view: &View, count: usize) -> bool {
    2 * count > voters(view).count()
}

/// The election that the replica `me` is to call, once it has lost its `primary`. Silence never justifies a takeover.
///
/// A replica that loses an election stands in no other for four node timeouts, which is far worse than to wait for
/// Redis. So none is called that could be seen to fail.
pub fn election(snapshot: &Snapshot, me: NodeId, primary: NodeId) -> Decision {
    local::decide(snapshot, primary, |cluster, shard| {
        let is_silent = snapshot.absent.get(&primary).is_some_and(|absent| absent.why == Absence::Silent);
        if !is_silent || matches!(shard.state, State::Stale { .. }) {
            return Ok(Decision::Done);
        }
        let to = primary_down::candidate(cluster, shard)?;
        if to.id != me {
            return Err(Waiting::BetterReplica(to.id));
        }
        if cluster.nodes.values().any(|node| node.current_epoch > to.current_epoch) {
            return Err(Waiting::EpochUnheard(me));
        }
        if !is_majority(&to.view, electors(snapshot, me).count()) {
            return Err(Waiting::NoQuorum(primary));
        }
        Ok(Decision::Take(shard.promotion(to, guard::claim(cluster, shard, to).0, Proof::Election)))
    })
}

/// The answering primaries that would vote for a replica, and whose votes it would count.
pub fn electors(snapshot: &Snapshot, replica: NodeId) -> impl Iterator<Item = &Node> {
    let candidate = snapshot.nodes.get(&replica);
    let would_vote = move |voter: &Node| {
        let (candidate, primary) = candidate.zip(candidate?.follows())?;
        let claim = candidate.view.peers.get(&primary).filter(|row| !row.slots.is_empty())?;
        let (there, back) = (candidate.view.peers.get(&voter.id)?, voter.view.peers.get(&replica)?);
        let is_outdated =
            voters(&voter.view).any(|(_, row)| row.epoch > claim.epoch && row.slots.overlaps(&claim.slots));
        let is_counted = !voter.slots.is_empty() && !there.slots.is_empty();
        Some(is_counted && there.is_heard() && back.connected && back.follows == Some(primary) && !is_outdated)
    };
    snapshot.nodes.values().filter(move |voter| would_vote(voter) == Some(true))
}

/// For how long the nodes must go on saying what they do before a primary's hold ends. `None` unless it has been
/// demoted, or most primaries confirm that it owns its slots and none of its replicas claims them.
pub fn may_let_go(snapshot: &Snapshot, OwnView { me, view }: OwnView) -> Option<Duration> {
    let Some(slots) = view.peers.get(&me).map(|own| &own.slots).filter(|slots| !slots.is_empty()) else {
        return Some(Duration::ZERO);
    };
    let names_it_as_owner = |node: &Node| {
        let has_slots = node.view.peers.get(&me).is_some_and(|row| !row.slots.is_empty());
        has_slots && !node.view.shows_successor(me, view)
    };
    let confirming = voters(view).filter(|(id, _)| *id == me || snapshot.nodes.get(id).is_some_and(names_it_as_owner));
    let is_rival = |(id, _)| snapshot.nodes.get(&id).is_some_and(|replica| replica.slots.overlaps(slots));
    let is_silent = |(id, row): (NodeId, &Peer)| {
        !row.failed && snapshot.absent.get(&id).is_some_and(|absent| absent.why == Absence::Silent)
    };
    // A replica that does not answer has won no election if the voters know of none by the time that Redis gives it up.
    let patience = if replicas(view, me).any(is_silent) { MANUAL_FAILOVER } else { SECOND_LOOK };
    (is_majority(view, confirming.count()) && !replicas(view, me).any(is_rival)).then_some(patience)
}
