//! Answers the operator's requests. A recovery is acted on where the loss is found.

use super::{planned, primary_down, primary_restarted};
use crate::model::{Action, Node, NodeId, Purpose};
use crate::plan::admission::Admitted;
use crate::plan::facts::{Cluster, Placement, Shard, State, consent};
use crate::plan::proposal::{Proposal, RecordChange, Refusal, Reply};
use crate::plan::safety::guard;

/// Acts on a requested failover.
pub fn fail_over(cluster: &Cluster, placement: &Placement) -> Option<Proposal> {
    let &Action::FailOver { from, to } = consent::asked(cluster.snapshot, cluster.record)? else { return None };
    Some(promote(cluster, placement, from, to).unwrap_or_else(|refusal| Proposal::reply(Reply::Refused(refusal))))
}

/// Answers a request that is for another cluster, and a recovery that has nothing left to do.
pub fn settle(cluster: &Cluster, plan: &Admitted) -> Option<Proposal> {
    match consent::asked(cluster.snapshot, cluster.record) {
        None if cluster.record.is_some() && consent::pending(cluster.snapshot).is_some() => {
            Some(Proposal::reply(Reply::Refused(Refusal::ForAnEarlierCluster)))
        }
        Some(Action::Recover { slots, .. })
            if !cluster.nodes.is_empty() && !slots.overlaps(&plan.unavailable().union(&cluster.unclaimed)) =>
        {
            Some(Proposal::reply(Reply::Done))
        }
        _ => None,
    }
}

/// An empty proposal leaves the request for a later look.
fn promote(cluster: &Cluster, placement: &Placement, from: NodeId, to: NodeId) -> Result<Proposal, Refusal> {
    let node = cluster.nodes.get(&to).ok_or(Refusal::Silent(to))?;
    guard::is_unique(cluster, to).map_err(Refusal::Guarded)?;
    match cluster.home_of(to).filter(|_| cluster.is_kept_apart(to)) {
        Some(shard) if shard.id != to => {
            return primary_restarted::keep_replica(cluster, shard, node, Purpose::Request);
        }
        Some(_) if from == to => return Ok(Proposal::reply(Reply::Done).recording(RecordChange::GiveUpAhead(to))),
        _ => {}
    }
    if node.is_primary() {
        let is_claimant = |shard: &&Shard| matches!(shard.state, State::Stale { claimant, .. } if claimant.id == to);
        return match cluster.serving().find(is_claimant) {
            Some(shard) if cluster.home(from) == Some(shard.id) => overrule(cluster, shard, node),
            _ if node.slots.is_empty() && cluster.home(to) != Some(to) => Err(Refusal::ClaimsNoSlots(to)),
            // Done only once its peers agree: a replica can think itself promoted without having won.
            None if cluster.agreement.among_voters(to) => {
                Ok(Proposal::reply(Reply::Done).recording(RecordChange::Choose(to)))
            }
            _ => Ok(Proposal::default()),
        };
    }
    let Some(shard) = cluster.shard_of(to) else { return Ok(Proposal::default()) };
    // A replica that missed a failover follows the predecessor, and can still take over once the successor is gone.
    if node.follows() != Some(from) || (shard.id != from && shard.primary().is_some()) {
        return Err(Refusal::NoLongerItsReplica { node: to, primary: from });
    }
    match shard.primary() {
        None => overrule(cluster, shard, node),
        Some(_) if shard.slots.is_empty() => Err(Refusal::OwnsNoSlots(from)),
        Some(_) if !node.in_sync() => Err(Refusal::NotInSync(to)),
        Some(_) if !placement.keeps(node) || !cluster.is_dependable(to) => Err(Refusal::Surplus(to)),
        Some(_) => {
            guard::is_fit_to_succeed(cluster, shard, node).map_err(Refusal::Guarded)?;
            Ok(planned::fail_over(cluster, shard, node, Purpose::Request))
        }
    }
}

/// Puts a node in the place of a primary that does not answer, unless a better copy is known to run.
fn overrule(cluster: &Cluster, shard: &Shard, node: &Node) -> Result<Proposal, Refusal> {
    let is_linked = cluster.is_linked(node) && node.follows().is_some_and(|id| !cluster.nodes.contains_key(&id));
    // In a few seconds the link will have proved itself dead, or not.
    if is_linked && node.doubts_its_primary() {
        return Ok(Proposal::default());
    }
    if is_linked || cluster.still_runs(shard.id) {
        return Err(Refusal::PrimaryStillRuns(shard.id));
    }
    if let Some((sibling, _)) = cluster.missing_members(shard.id).find(|(_, member)| member.absent.why.is_alive()) {
        return Err(Refusal::SiblingStillRuns { node: node.id, sibling });
    }
    let is_ahead = |best: &&Node| node.follows() != best.follows() || !node.has_synced() || best.offset > node.offset;
    let better = primary_down::candidate(cluster, shard).ok().filter(|best| best.id != node.id && !node.is_primary());
    match better.filter(is_ahead) {
        Some(better) => Err(Refusal::BetterReplica { node: node.id, better: better.id }),
        None => Ok(primary_down::choose(cluster, shard, node, Purpose::Request)),
    }
}
