//! What a primary's own agent does, without the leader, when its node stops or dies.

use super::cluster::{Cluster, Shard};
use super::{guard, loss, primaries};
use crate::model::{FailoverMode, NodeId, Phase, Record, Recorded, Snapshot, Step, View};

/// The stored record if there is one, and else one of the nodes that know `node`.
fn record_around(snapshot: &Snapshot, node: NodeId) -> Record {
    let mut record = snapshot.record.get().cloned().unwrap_or_else(|| Record::new(node, Phase::Formed));
    for peer in snapshot.nodes.values().filter(|peer| peer.view.peers.contains_key(&node)) {
        let unknown = Recorded { address: None, index: None, host: None, zone: None, shard: peer.id };
        record.nodes.entry(peer.id).or_insert(unknown);
    }
    record
}

fn own_shard<'c, 'a>(cluster: &'c Cluster<'a>, node: NodeId) -> Option<&'c Shard<'a>> {
    cluster.shards.get(&node).filter(|shard| shard.serving)
}

/// Whether the cluster may still look to a dead node for some keys. `last` is its view when it last answered.
pub fn may_be_needed(snapshot: &Snapshot, dead: NodeId, last: &View) -> bool {
    let record = record_around(snapshot, dead);
    let cluster = Cluster::new(snapshot, Some(&record));
    // When all who know of its slots are slow to answer, no view credits it with any.
    let had_unclaimed = last.peers.get(&dead).is_some_and(|own| own.slots.overlaps(&cluster.unclaimed));
    own_shard(&cluster, dead).is_some() || (had_unclaimed && has_slow_replica(snapshot, dead, last))
}

/// Whether a replica could take a dead node's place, now or at a later look.
pub fn may_have_heir(snapshot: &Snapshot, dead: NodeId, last: &View) -> bool {
    snapshot.nodes.values().any(|peer| peer.follows() == Some(dead) && peer.has_synced())
        || has_slow_replica(snapshot, dead, last)
}

fn has_slow_replica(snapshot: &Snapshot, dead: NodeId, last: &View) -> bool {
    let is_slow = |replica| snapshot.absent.get(replica).is_some_and(|absent| !absent.why.is_dead());
    last.peers.iter().any(|(replica, peer)| peer.follows == Some(dead) && is_slow(replica))
}

/// The failover for a primary that was told to stop and has no leader at hand, or why there is none now.
pub fn stopping(snapshot: &Snapshot, me: NodeId) -> Result<Step, String> {
    let record = record_around(snapshot, me);
    let cluster = Cluster::new(snapshot, Some(&record));
    let shard = own_shard(&cluster, me).filter(|shard| !shard.slots.is_empty()).ok_or("it has no slots")?;
    let to =
        primaries::best_replica(&cluster, shard, |_| true).ok_or("it has no replica that is in sync and staying")?;
    guard::may_fail_over(&cluster, shard, to).map_err(|waiting| waiting.message)?;
    Ok(Step::FailOver { from: me, to: to.id, mode: primaries::mode(&cluster, shard, to) })
}

/// The failover for a primary whose process is known to be dead, or why there is none now.
pub fn crashed(snapshot: &Snapshot, dead: NodeId, last: &View) -> Result<Step, String> {
    decide(snapshot, dead, last, true)
}

/// The same, after an election that was not won.
pub fn crashed_and_unelected(snapshot: &Snapshot, dead: NodeId, last: &View) -> Result<Step, String> {
    decide(snapshot, dead, last, false)
}

fn decide(snapshot: &Snapshot, dead: NodeId, last: &View, may_elect: bool) -> Result<Step, String> {
    let record = record_around(snapshot, dead);
    let cluster = Cluster::new(snapshot, Some(&record));
    let shard = own_shard(&cluster, dead).ok_or("no node that answers knows of its slots")?;
    if !cluster.missing.get(&dead).is_some_and(|missing| missing.absent.why.is_dead()) {
        return Err("it is not known to be dead".into());
    }
    let to = loss::freshest(&cluster, shard).ok_or("it has no replica that was in sync")?;
    let step = |mode| Ok(Step::FailOver { from: dead, to: to.id, mode });
    let electable = may_elect && cluster.has_quorum() && !shard.slots.is_empty();
    // A replica that has stood before may be within its cool-down, where it would promote itself on its old votes.
    if electable && !to.has_stood {
        return step(FailoverMode::Force);
    }
    // A replica that does not answer may be winning an election of its own.
    let takeover = match cluster.missing_replicas(dead).any(|replica| !replica.absent.why.is_dead()) {
        true => Err("one of its replicas does not answer".to_owned()),
        false => guard::may_take_over(&cluster, shard, to, Some(last)).map_err(|waiting| waiting.message),
    };
    match takeover {
        Ok(()) => step(FailoverMode::Takeover),
        Err(_) if electable => step(FailoverMode::Force),
        Err(why) => Err(why),
    }
}
