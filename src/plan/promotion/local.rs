//! What a primary's own agent does, without the leader, when its node stops or dies.

use std::collections::BTreeSet;

use super::{planned, primary_down};
use crate::model::{Address, NodeId, Phase, Proof, Record, Recorded, Snapshot, Step, View};
use crate::plan::facts::{Cluster, Shard, State};
use crate::plan::safety::{Waiting, guard};

/// What the agent is to do now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    Take(Step),
    /// Look again.
    Wait(Waiting),
    /// No later look will find a step.
    GiveUp(Waiting),
    /// The node is no shard's primary.
    Done,
}

/// The failover for a primary that was told to stop. No role goes to the `leavers`.
pub fn stopping(snapshot: &Snapshot, me: NodeId, leavers: &BTreeSet<NodeId>) -> Decision {
    decide(snapshot, me, |cluster, shard| {
        // A replica that is away may be back in time.
        if cluster.returns(me) && shard.replicas.is_empty() && cluster.missing_members(me).next().is_none() {
            // Its moves close their slots first.
            if cluster.recorded_moves().any(|transfer| transfer.other_end(me).is_some()) {
                return Err(Waiting::MoveRunning(me));
            }
            return Ok(Decision::GiveUp(Waiting::Returns(me)));
        }
        let to = planned::heir(cluster, shard, |node| !leavers.contains(&node.id) && !cluster.is_leaving(node.id))?;
        guard::may_hand_over(cluster, shard, to)?;
        Ok(Decision::Take(shard.promotion(to, shard.slots.clone(), Proof::WritesHeld)))
    })
}

/// Two servers have the node's ID, and the record knows the other one.
pub fn is_copy_of_another(snapshot: &Snapshot, node: NodeId, own: &Address) -> bool {
    let recorded = snapshot.record.get().and_then(|record| record.nodes.get(&node)?.address.as_ref());
    recorded.is_some_and(|known| known != own && snapshot.twins.get(&node).is_some_and(|all| all.contains(known)))
}

/// The failover for a primary whose process has died. `last` is its view when it last answered.
pub fn crashed(snapshot: &Snapshot, dead: NodeId, last: &View) -> Decision {
    let is_slow = |replica| snapshot.absent.get(replica).is_some_and(|absent| !absent.why.is_dead());
    // A primary hears whom a node follows only by gossip, so any node without slots may have become its replica.
    let slow = last.peers.iter().find(|(replica, row)| row.slots.is_empty() && **replica != dead && is_slow(replica));
    if snapshot.nodes.contains_key(&dead) {
        return Decision::Done;
    }
    let decision = decide(snapshot, dead, |cluster, shard| {
        if !primary_down::is_dead(cluster, shard) {
            return Err(Waiting::NotKnownDead(dead));
        } else if let State::Stale { claimant, .. } = shard.state {
            return Err(Waiting::Outranked(claimant.id));
        }
        match primary_down::candidate(cluster, shard) {
            Ok(to) => primary_down::after_death(cluster, shard, to, Some(last)).map(Decision::Take),
            Err(waiting) if slow.is_none() => Ok(Decision::GiveUp(waiting)),
            Err(waiting) => Err(waiting),
        }
    });
    match (decision, slow) {
        // When all who know of its slots are slow to answer, no view names it as an owner.
        (Decision::Done, Some((&sibling, _))) if snapshot.nodes.is_empty() => {
            Decision::Wait(Waiting::SiblingSilent(sibling))
        }
        (decision, _) => decision,
    }
}

/// Applies `rule` to the shard that `node` is the primary of, if it is the primary of one.
pub(super) fn decide(
    snapshot: &Snapshot,
    node: NodeId,
    rule: impl Fn(&Cluster, &Shard) -> Result<Decision, Waiting>,
) -> Decision {
    let known = snapshot.record.get().filter(|record| record.nodes.contains_key(&node));
    let mut record = known.cloned().unwrap_or_else(|| Record::new(node, Phase::Formed));
    for peer in snapshot.nodes.values().filter(|peer| peer.view.peers.contains_key(&node)) {
        record.nodes.entry(peer.id).or_insert_with(|| Recorded::unknown(peer.id));
    }
    let cluster = Cluster::new(snapshot, Some(&record));
    if let (None, Err(waiting)) = (known, guard::may_adopt(cluster.nodes.values().copied())) {
        return Decision::GiveUp(waiting);
    }
    match cluster.shards.get(&node).filter(|shard| shard.serving) {
        Some(shard) => {
            guard::is_unique(&cluster, node).and_then(|()| rule(&cluster, shard)).unwrap_or_else(Decision::Wait)
        }
        None => Decision::Done,
    }
}
