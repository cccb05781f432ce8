//! The operator's orders: a failover, a recovery, a pause.

use super::cluster::{Cluster, Shard};
use super::draft::Draft;
use super::placement::Placement;
use super::{loss, primaries};
use crate::model::{
    Action, Answer, FailoverMode, Node, NodeId, Planned, Purpose, Reason, Request, SlotSet, Step, TransferKind,
};

fn pending<'a>(cluster: &Cluster<'a>) -> Option<&'a Request> {
    cluster.snapshot.request.as_ref().filter(|request| request.answer.is_none())
}

fn is_ours(cluster: &Cluster, request: &Request) -> bool {
    cluster.record.is_some_and(|record| record.identity == request.identity)
}

pub fn accepts_loss_of(cluster: &Cluster, lost: &SlotSet) -> bool {
    pending(cluster).is_some_and(|request| {
        is_ours(cluster, request)
            && matches!(&request.action, Action::Recover { slots } if lost.minus(slots).is_empty())
    })
}

/// Acts on a requested failover. A recovery is acted on where the loss is found.
pub fn plan(cluster: &Cluster, placement: &Placement, draft: &mut Draft) {
    if let Some(request) = pending(cluster).filter(|request| is_ours(cluster, request))
        && let Action::FailOver { from, to } = request.action
        && let Err(refusal) = fail_over(cluster, placement, from, to, draft)
    {
        draft.answer = Some(Answer::Refused(refusal));
    }
}

/// Answers a request that is for another cluster, and a recovery that has nothing left to do.
pub fn settle(cluster: &Cluster, draft: &mut Draft) {
    match pending(cluster) {
        Some(request) if cluster.record.is_some() && !is_ours(cluster, request) => {
            draft.answer = Some(Answer::Refused("it was made for an earlier cluster of this name".into()));
        }
        Some(Request { action: Action::Recover { slots }, .. })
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
    if node.is_primary() {
        let is_left =
            |shard: &Shard| shard.id != from && cluster.living_heir(shard.id).is_some_and(|heir| heir.id == to);
        if node.slots.is_empty() && cluster.serving().any(is_left) {
            return Err(format!(
                "{name} is a primary now, but had missed a failover and claims no slots; once they count as lost, \
                 `attache recover --accept-data-loss` gives them to it, with the keys that it has"
            ));
        }
        // Done only once its peers agree: a replica can think itself promoted without having won.
        if cluster.agreement.among_voters(to) {
            (draft.answer, draft.chosen) = (Some(Answer::Done), Some(to));
        }
        return Ok(());
    }
    let Some(shard) = cluster.shard_of(to) else { return Ok(()) };
    // A replica that missed a failover follows the predecessor, and can still take over once the successor is gone.
    if node.follows() != Some(from) || (shard.id != from && shard.primary.is_some()) {
        return Err(format!("{name} is no longer a replica of {}", cluster.name(from)));
    }
    let is_linked = cluster.is_linked(node) && !cluster.nodes.contains_key(&from);
    match cluster.missing.get(&shard.id) {
        None if shard.slots.is_empty() => return Err(format!("{} has no slots yet", cluster.name(from))),
        None if !node.in_sync() => return Err(format!("{name} is not in sync; wait until it is")),
        None if !placement.keeps(node) || !cluster.is_dependable(to) => {
            return Err(format!("{name} is surplus or leaving, and would have to give the role back"));
        }
        None => primaries::elect(cluster, shard, node, Purpose::Request, draft),
        Some(missing) if missing.absent.why.is_alive() || is_linked => {
            return Err(format!(
                "{} does not answer the leader but still runs, so a takeover would lose writes; stop it first",
                cluster.name(shard.id)
            ));
        }
        Some(_) => {
            let is_better = |best: &&Node| {
                shard.id != from || !node.has_synced() || cluster.is_overwritten(node) || best.offset > node.offset
            };
            if let Some(better) = loss::freshest(cluster, shard).filter(is_better) {
                return Err(format!("{} has writes that {name} lacks; promote that one", cluster.name(better.id)));
            }
            let is_kin = |id: NodeId| cluster.successor(id) == Some(shard.id) || cluster.heir(from) == Some(id);
            if let Some((id, _)) = cluster.missing.iter().find(|(id, kin)| kin.absent.why.is_alive() && is_kin(**id)) {
                return Err(format!(
                    "{} runs but does not answer the leader, and may have writes that {name} lacks; mend or stop it",
                    cluster.name(*id)
                ));
            }
            draft.electing.insert(shard.id);
            let step = Step::FailOver { from, to, mode: FailoverMode::Takeover };
            draft.attempt(super::guard::may_take_over(cluster, shard, node, None), step, Purpose::Request);
        }
    }
    Ok(())
}

/// Under a pause, drops every step that no stop, crash or request needs, and halts the moves.
pub fn obey_pause(cluster: &Cluster, draft: &mut Draft) {
    let Some(pause) = &cluster.snapshot.pause else { return };
    let urgent = pending(cluster).is_some() || cluster.serving().any(|shard| cluster.is_leaving(shard.id));
    let wanted = draft.steps.len();
    draft.steps.retain(|Planned { step, purpose }| match purpose {
        Purpose::Handover | Purpose::Crash | Purpose::Request => true,
        Purpose::Join | Purpose::Repair => urgent,
        _ => matches!(step, Step::Halt { .. }),
    });
    let held_back = draft.steps.len() < wanted;
    for transfer in cluster
        .snapshot
        .moving
        .iter()
        .filter(|transfer| transfer.kind == TransferKind::Fresh && !cluster.is_leaving(transfer.from))
    {
        let halt = Step::Halt { from: transfer.from, to: transfer.to };
        draft.steps.retain(|planned| planned.step != halt);
        draft.take(halt, Purpose::Pause);
    }
    let (message, remedy) = (format!("paused since {}: {}", pause.since, pause.reason), "Go on with `attache resume`");
    let blocking = held_back || !cluster.snapshot.moving.is_empty();
    draft.note(if blocking { Reason::Paused.blocks(message, remedy) } else { Reason::Paused.warns(message, remedy) });
}
