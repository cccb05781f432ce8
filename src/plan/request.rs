//! Answers the operator's requests. A recovery is acted on where the loss is found.

use super::cluster::Cluster;
use super::draft::Draft;
use super::placement::Placement;
use super::shard::{Shard, State};
use super::waiting::Waiting;
use super::{consent, guard, histories, primaries, promote};
use crate::model::{Action, Answer, Node, NodeId, Purpose};

/// Acts on a requested failover.
pub fn plan(cluster: &Cluster, placement: &Placement, draft: &mut Draft) {
    if let Some(&Action::FailOver { from, to }) = consent::asked(cluster.snapshot, cluster.record)
        && let Err(refusal) = fail_over(cluster, placement, from, to, draft)
    {
        draft.answer = Some(Answer::Refused(refusal));
    }
}

/// Answers a request that is for another cluster, and a recovery that has nothing left to do.
pub fn settle(cluster: &Cluster, draft: &mut Draft) {
    match consent::asked(cluster.snapshot, cluster.record) {
        None if cluster.record.is_some() && consent::pending(cluster.snapshot).is_some() => {
            draft.answer = Some(Answer::Refused("it was made for an earlier cluster of this name".into()));
        }
        Some(Action::Recover { slots, .. })
            if !cluster.nodes.is_empty() && !slots.overlaps(&draft.unavailable.union(&cluster.unclaimed)) =>
        {
            draft.answer = Some(Answer::Done);
        }
        _ => {}
    }
}

fn fail_over(
    cluster: &Cluster,
    placement: &Placement,
    from: NodeId,
    to: NodeId,
    draft: &mut Draft,
) -> Result<(), String> {
    let name = cluster.name(to);
    let node = cluster.nodes.get(&to).ok_or_else(|| format!("{name} does not answer"))?;
    guard::is_unique(cluster, to).map_err(|waiting| waiting.condition(cluster).message)?;
    match cluster.home_of(to).filter(|_| cluster.is_kept_apart(to)) {
        Some(shard) if shard.id != to => return histories::keep_replica(cluster, shard, node, Purpose::Request, draft),
        Some(_) if from == to => {
            draft.outgrown.insert(to);
            draft.answer = Some(Answer::Done);
            return Ok(());
        }
        _ => {}
    }
    if node.is_primary() {
        let is_claimant = |shard: &&Shard| matches!(shard.state, State::Stale { claimant, .. } if claimant.id == to);
        match cluster.serving().find(is_claimant) {
            Some(shard) if cluster.home(from) == Some(shard.id) => return overrule(cluster, shard, node, draft),
            _ if node.slots.is_empty() && cluster.home(to) != Some(to) => {
                return Err(format!(
                    "{name} is a primary that claims no slots; once they count as lost, `attache recover \
                     --accept-data-loss` gives them to it, with the keys that it has"
                ));
            }
            // Done only once its peers agree: a replica can think itself promoted without having won.
            None if cluster.agreement.among_voters(to) => (draft.answer, draft.chosen) = (Some(Answer::Done), Some(to)),
            _ => {}
        }
        return Ok(());
    }
    let Some(shard) = cluster.shard_of(to) else { return Ok(()) };
    // A replica that missed a failover follows the predecessor, and can still take over once the successor is gone.
    if node.follows() != Some(from) || (shard.id != from && shard.primary().is_some()) {
        return Err(format!("{name} is no longer a replica of {}", cluster.name(from)));
    }
    match shard.primary() {
        None => return overrule(cluster, shard, node, draft),
        Some(_) if shard.slots.is_empty() => return Err(format!("{} owns no slots", cluster.name(from))),
        Some(_) if !node.in_sync() => return Err(format!("{name} is not in sync; wait until it is")),
        Some(_) if !placement.keeps(node) || !cluster.is_dependable(to) => {
            return Err(format!("{name} is surplus or leaving, and would have to give the role back"));
        }
        Some(_) => {
            let refusal = |waiting: Waiting| waiting.condition(cluster).to_string().trim_end_matches('.').to_owned();
            guard::is_fit_to_succeed(cluster, shard, node).map_err(refusal)?;
            primaries::elect(cluster, shard, node, Purpose::Request, draft);
        }
    }
    Ok(())
}

/// Puts a node in the place of a primary that does not answer, unless a better copy is known to run.
fn overrule(cluster: &Cluster, shard: &Shard, node: &Node, draft: &mut Draft) -> Result<(), String> {
    let name = cluster.name(node.id);
    let is_linked = cluster.is_linked(node) && node.follows().is_some_and(|id| !cluster.nodes.contains_key(&id));
    // In a few seconds the link will have proved itself dead, or not.
    if is_linked && node.doubts_its_primary() {
        return Ok(());
    }
    if is_linked || cluster.snapshot.absent.get(&shard.id).is_some_and(|absent| absent.why.is_alive()) {
        let primary = cluster.name(shard.id);
        return Err(format!(
            "{primary} does not answer the leader but still runs, so a takeover would lose writes; stop it first"
        ));
    }
    if let Some((id, _)) = cluster.missing_members(shard.id).find(|(_, member)| member.absent.why.is_alive()) {
        let other = cluster.name(id);
        return Err(format!(
            "{other} runs but does not answer the leader, and may have writes that {name} lacks; mend or stop it"
        ));
    }
    let is_ahead = |best: &&Node| node.follows() != best.follows() || !node.has_synced() || best.offset > node.offset;
    let better = promote::candidate(cluster, shard).ok().filter(|best| best.id != node.id && !node.is_primary());
    if let Some(better) = better.filter(is_ahead) {
        return Err(format!("{} has writes that {name} lacks; promote that one", cluster.name(better.id)));
    }
    promote::choose(cluster, shard, node, Purpose::Request, draft);
    Ok(())
}
