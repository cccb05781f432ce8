//! The one exception to make before break: a replica on its primary's host protects little, and may trade places.

use super::cluster::Cluster;
use super::draft::Draft;
use super::guard;
use super::placement::Placement;
use crate::model::{Purpose, Reason, Step};

/// Releases the replica once all else is healthy. It then joins another shard, which gives up a replica in return.
pub fn plan(cluster: &Cluster, placement: &Placement, draft: &mut Draft) {
    let Some(id) = draft.misplaced.filter(|_| draft.is_idle(cluster)) else { return };
    let (Some(node), Some(shard)) = (cluster.nodes.get(&id), cluster.shard_of(id)) else { return };
    let verdict = guard::may_release(cluster, shard, node, &[], placement.copies() - 1);
    if verdict.is_err()
        || guard::is_nomad_busy(cluster.snapshot)
        || cluster.nodes.keys().any(|id| !cluster.is_dependable(*id))
    {
        return;
    }
    if guard::is_calm(cluster.snapshot) {
        return draft.take(Step::Reset { node: id }, Purpose::Spread);
    }
    draft.conditions.retain(|condition| condition.reason != Reason::SharedLocation);
    draft.note(Reason::SharedLocation.blocks(
        format!("{} is on the host of its primary, and is to trade places with another replica", cluster.name(id)),
        "Wait: it does so once no node has come, gone or synced for --grace and --min-healthy-time together",
    ));
}
