//! The one exception to make before break: a replica on its primary's host protects little, and may trade places.

use super::assignment::ReplicaAssignment;
use crate::model::{Purpose, Step};
use crate::plan::admission::Admitted;
use crate::plan::facts::{Cluster, Placement};
use crate::plan::proposal::Proposal;
use crate::plan::safety::{Waiting, guard};

/// Releases the replica once all else is healthy. It then joins another shard, which gives up a replica in return.
pub fn propose(
    cluster: &Cluster,
    placement: &Placement,
    assignment: &ReplicaAssignment,
    plan: &Admitted,
) -> Option<Proposal> {
    let id = assignment.misplaced.filter(|_| plan.is_idle())?;
    guard::may_release(cluster, cluster.shard_of(id)?, cluster.nodes.get(&id)?, &[], placement.copies() - 1).ok()?;
    if guard::is_nomad_busy(cluster.snapshot) || cluster.nodes.keys().any(|id| !cluster.is_dependable(*id)) {
        return None;
    }
    Some(match guard::is_calm(cluster.snapshot) {
        true => Proposal::step(Step::Reset { node: id }, Purpose::Spread),
        false => Proposal::wait(Waiting::Trade(id)),
    })
}
