//! Shards whose primary has started again without data that a replica still has. Nothing makes that replica drop its
//! copy until the operator has chosen one of the two.

use super::{primary_down, ranking};
use crate::model::{Node, Purpose};
use crate::plan::admission::Admitted;
use crate::plan::facts::{Cluster, Shard, consent};
use crate::plan::proposal::{Proposal, RecordChange, Refusal};
use crate::plan::safety::Waiting;

pub fn propose(cluster: &Cluster, plan: &Admitted) -> Vec<Proposal> {
    let mut proposals = Vec::new();
    for shard in cluster.serving().filter(|shard| !shard.ahead.is_empty() && !plan.is_electing(shard.id)) {
        // With no replica among them, the one that is ahead is an earlier primary that has yet to step down.
        let best = ranking::best(cluster, shard, |node| shard.ahead.contains(&node.id));
        let Some(best) = best.or_else(|| cluster.nodes.get(shard.ahead.first()?).copied()) else { continue };
        proposals.push(Proposal::wait(Waiting::ReplicaAhead { shard: shard.id, replica: best.id }));
        if consent::is_delegated(cluster.snapshot) {
            let is_empty = shard.primary().is_some_and(|primary| primary.keys == 0);
            let kept = keep_replica(cluster, shard, best, Purpose::Recover).ok().filter(|_| is_empty);
            proposals.push(kept.unwrap_or_else(|| Proposal::record(RecordChange::GiveUpAhead(shard.id))));
        }
    }
    proposals
}

/// Goes on with the replica's data, and gives up what the primary has taken since its start.
pub fn keep_replica(cluster: &Cluster, shard: &Shard, replica: &Node, purpose: Purpose) -> Result<Proposal, Refusal> {
    if replica.is_primary() {
        Err(Refusal::NotSteppedDown(replica.id))
    } else if replica.current_epoch < shard.epoch {
        Err(Refusal::EpochUnheard(replica.id))
    } else {
        Ok(primary_down::take_over(cluster, shard, replica, purpose))
    }
}
