//! Shards whose primary has started again without data that a replica still has. Nothing makes that replica drop its
//! copy until the operator has chosen one of the two.

use super::cluster::Cluster;
use super::draft::Draft;
use super::shard::Shard;
use super::waiting::Waiting;
use super::{consent, guard, ranking};
use crate::model::{Node, Proof, Purpose};

pub fn plan(cluster: &Cluster, draft: &mut Draft) {
    for shard in cluster
        .serving()
        .filter(|shard| !shard.ahead.is_empty() && !draft.electing.contains(&shard.id))
        .collect::<Vec<_>>()
    {
        // With no replica among them, the one that is ahead is an earlier primary that has yet to step down.
        let best = ranking::best(cluster, shard, |node| shard.ahead.contains(&node.id));
        let Some(best) = best.or_else(|| cluster.nodes.get(shard.ahead.first()?).copied()) else { continue };
        draft.note(Waiting::ReplicaAhead { shard: shard.id, replica: best.id }.condition(cluster));
        if consent::is_delegated(cluster.snapshot) {
            let is_empty = shard.primary().is_some_and(|primary| primary.keys == 0);
            if !is_empty || keep_replica(cluster, shard, best, Purpose::Recover, draft).is_err() {
                draft.outgrown.insert(shard.id);
            }
        }
    }
}

/// Goes on with the replica's data, and gives up what the primary has taken since its start.
pub fn keep_replica(
    cluster: &Cluster,
    shard: &Shard,
    replica: &Node,
    purpose: Purpose,
    draft: &mut Draft,
) -> Result<(), String> {
    if replica.current_epoch < shard.epoch || replica.is_primary() {
        return Err(format!(
            "{} has not heard of its primary's epoch, so its takeover would lose. Have it save, copy its data folder, \
             choose the primary, and run `attache restore --missing --from COPY`",
            cluster.name(replica.id)
        ));
    }
    draft.promote(shard, shard.promotion(replica, guard::claim(cluster, shard, replica).1, Proof::Operator), purpose);
    Ok(())
}
