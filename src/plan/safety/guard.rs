//! The safety rules. Each says whether a step may be taken now, and if not, what it waits for.

use std::time::Duration;

use super::waiting::{Unfit, Until, Waiting};
use crate::model::{Absence, Flaw, Job, Node, NodeId, Peer, Restart, SlotSet, Snapshot, Steering, Transfer, View};
use crate::plan::facts::agreement::Sight;
use crate::plan::facts::freshness::{self, Freshness};
use crate::plan::facts::nodes::{self, Missing};
use crate::plan::facts::{Cluster, Shard, consent, likeness};
use crate::plan::live::lag;

pub type Verdict = Result<(), Waiting>;

/// Redis counts the time since a link went down in whole seconds, so that can be out by one at either end.
const LINK_SLACK: Duration = Duration::from_secs(2);

fn unless(holds: bool, otherwise: impl FnOnce() -> Waiting) -> Verdict {
    if holds { Ok(()) } else { Err(otherwise()) }
}

/// One cluster: nodes are not taken over while another cluster's agents are connected to any of them.
pub fn may_adopt<'n>(nodes: impl IntoIterator<Item = &'n Node>) -> Verdict {
    nodes.into_iter().try_for_each(|node| match node.agents.beside.first().or(node.agents.leaders.first()) {
        Some(cluster) => Err(Waiting::RunByAnother { node: node.id, cluster: cluster.clone() }),
        None => Ok(()),
    })
}

/// One cluster: none is formed while a member is, or may be, part of another.
pub fn may_form(cluster: &Cluster) -> Verdict {
    let snapshot = cluster.snapshot;
    let seeds = snapshot.seeds.iter().filter_map(|id| snapshot.nodes.get(id));
    let joined: Vec<_> =
        cluster.strangers.iter().copied().chain(seeds).filter(|node| !node.is_alone()).map(|node| node.id).collect();
    may_adopt(nodes::connected(snapshot, joined.iter().copied()).into_values())?;
    unless(joined.is_empty(), || Waiting::NotOneCluster(joined.clone()))?;
    cluster.silent_members().next().map_or(Ok(()), |member| Err(Waiting::MemberSilent(member.address.clone())))
}

/// One cluster: nothing is built on a shard in which two servers have one ID.
pub fn is_unique(cluster: &Cluster, node: NodeId) -> Verdict {
    let is_kin =
        |twin: &&NodeId| **twin == node || cluster.home(**twin).is_some_and(|home| Some(home) == cluster.home(node));
    cluster.snapshot.twins.keys().find(is_kin).map_or(Ok(()), |twin| Err(Waiting::Duplicate(*twin)))
}

/// Plan on agreement: a shard with open or disputed slots gets only repair steps.
pub fn is_settled<'a>(cluster: &Cluster, shard: &Shard<'a>) -> Result<&'a Node, Waiting> {
    let primary = shard.primary().ok_or(Waiting::PrimarySilent(shard.id))?;
    has_one_history(shard)?;
    let slots = cluster.open_on(shard, primary);
    unless(slots.is_empty(), || Waiting::SlotsOpen { shard: shard.id, slots: slots.clone() })?;
    voters_see(cluster, shard.id).map(|()| primary)
}

fn has_one_history(shard: &Shard) -> Verdict {
    shard.ahead.first().map_or(Ok(()), |replica| Err(Waiting::ReplicaAhead { shard: shard.id, replica: *replica }))
}

fn voters_see(cluster: &Cluster, node: NodeId) -> Verdict {
    let mut doubters = cluster.agreement.doubters(node).filter(|(viewer, _)| !viewer.slots.is_empty());
    doubters.next().map_or(Ok(()), |(viewer, _)| Err(Waiting::NotSeen { viewer: viewer.id, node }))
}

fn sees(cluster: &Cluster, viewer: &Node, node: &Node) -> Verdict {
    unless(cluster.agreement.sees(viewer, node), || Waiting::NotSeen { viewer: viewer.id, node: node.id })
}

fn row_is(viewer: &Node, node: &Node, is_right: impl FnOnce(&Peer) -> bool) -> Verdict {
    unless(viewer.view.peers.get(&node.id).is_some_and(is_right), || Waiting::NotSeen {
        viewer: viewer.id,
        node: node.id,
    })
}

/// A primary that has been succeeded without hearing of it is about to drop all that it holds.
fn is_not_outranked(cluster: &Cluster, primary: &Node) -> Verdict {
    let kept = cluster.shards.get(&primary.id).map(|shard| shard.slots.union(&cluster.moving)).unwrap_or_default();
    unless(primary.slots.minus(&kept).is_empty(), || Waiting::Outranked(primary.id))
}

/// While a replica and a voter still mark a primary as failed, it may be succeeded at any moment.
fn is_not_challenged(cluster: &Cluster, primary: NodeId) -> Verdict {
    let doubters = cluster.agreement.doubters(primary).map(|(viewer, _)| viewer);
    let by: Vec<_> = doubters.filter(|viewer| viewer.view.peers.get(&primary).is_some_and(|row| row.failed)).collect();
    let may_fall =
        by.iter().any(|node| node.follows() == Some(primary)) && by.iter().any(|node| !node.slots.is_empty());
    unless(!may_fall, || Waiting::MarkedFailed { node: primary, by: by.iter().map(|node| node.id).collect() })
}

/// The copies of a shard that can be counted on.
pub fn copies<'a>(cluster: &Cluster, shard: &Shard<'a>) -> Vec<&'a Node> {
    shard.nodes().filter(|node| shard.is_copy(node) && cluster.is_dependable(node.id)).collect()
}

/// Data never flows from a newer server to an older one.
pub fn flows(from: &Node, to: &Node) -> Verdict {
    unless(from.version.can_send_to(to.version), || Waiting::OlderServer {
        from: (from.id, from.version),
        to: (to.id, to.version),
    })
}

/// A node is made a replica only of a primary that it knows as one, and never of a newer server.
pub fn may_replicate(node: &Node, primary: &Node) -> Verdict {
    flows(primary, node)?;
    row_is(node, primary, |row| row.connected && row.follows.is_none())
}

/// As a replica, a node finds its `cluster_state` ok only if it knows who has the slots.
pub fn may_wake(node: &Node, beside: &Node) -> Verdict {
    unless(node.view.has_every_slot(), || Waiting::ClusterDown(node.id))?;
    may_replicate(beside, node)?;
    row_is(node, beside, |row| row.connected && row.follows.is_none() && row.slots.is_empty())
}

/// Make before break: a replica is reset only if its shard keeps the desired copies without it and without `going`.
pub fn may_release(cluster: &Cluster, shard: &Shard, node: &Node, going: &[NodeId], desired: usize) -> Verdict {
    unless(cluster.is_managed(node.id), || Waiting::AgentAway(node.id))?;
    // Replication goes by address, so a follower would copy the emptied node.
    if let Some(follower) = shard.replicas.iter().find(|other| other.follows() == Some(node.id)) {
        return Err(Waiting::StillFollowed { node: node.id, replica: follower.id });
    }
    // Once reset, it would answer those clients with CLUSTERDOWN. An emptied shard's readers are redirected as long.
    let mut redirecting = shard.nodes().filter(|other| other.health.is_redirecting);
    unless(!redirecting.any(|other| other.id == node.id || !shard.serving), || Waiting::Redirecting(node.id))?;
    if !shard.serving {
        shard.primary().map_or(Ok(()), |primary| is_not_outranked(cluster, primary))?;
        unless(cluster.unclaimed.is_empty(), || Waiting::SlotsUnserved(node.id))?;
        // A stop has moved the slots of a primary that had started again without some of this replica's writes.
        let restart = cluster.recorded(node.id).and_then(|known| known.primary_restart);
        let is_ahead = restart.is_some_and(Restart::may_have_lost_writes) && !consent::is_delegated(cluster.snapshot);
        let has_strays = if node.is_primary() { !node.is_empty() } else { is_ahead && node.keys > 0 };
        return unless(!has_strays, || Waiting::HoldsStrayKeys { node: node.id, keys: node.keys });
    }
    is_settled(cluster, shard)?;
    // A copy that the voters do not know could not be elected.
    let stays = |id: NodeId| id != node.id && !going.contains(&id) && voters_see(cluster, id).is_ok();
    let left = copies(cluster, shard).iter().filter(|copy| stays(copy.id)).count();
    unless(left >= desired || !shard.is_copy(node), || Waiting::LastCopies { node: node.id, desired })
}

/// A shard is left short of a copy only when no drain or update can be about to stop its primary.
pub fn is_calm(snapshot: &Snapshot) -> bool {
    let is_unread = snapshot.job.as_ref().is_some_and(|job| job.steering == Steering::Reading);
    snapshot.calm_for >= snapshot.grace && !is_unread && !is_nomad_busy(snapshot)
}

/// Nomad is known to be deploying, draining or placing, which can take any time.
pub fn is_nomad_busy(snapshot: &Snapshot) -> bool {
    matches!(&snapshot.job, Some(Job { steering: Steering::On(schedule), .. }) if !schedule.is_at_rest())
}

/// A failover that can wait needs a settled shard with no move, and a replica that the voters know.
pub fn may_fail_over(cluster: &Cluster, shard: &Shard, to: &Node) -> Verdict {
    let primary = is_settled(cluster, shard)?;
    let is_moving = cluster.snapshot.moving.iter().any(|transfer| transfer.other_end(shard.id).is_some());
    unless(!is_moving && primary.open_slots().is_empty(), || Waiting::MoveRunning(shard.id))?;
    unless(cluster.has_quorum(), || Waiting::NoQuorum(shard.id))?;
    unless(cluster.is_dependable(to.id), || Waiting::AgentAway(to.id))?;
    may_hand_over(cluster, shard, to)?;
    sees(cluster, to, primary)?;
    voters_see(cluster, to.id)
}

/// A planned promotion makes nothing worse for clients.
pub fn is_fit_to_succeed(cluster: &Cluster, shard: &Shard, to: &Node) -> Verdict {
    unless(!shard.is_too_small(to), || Waiting::TooSmall(to.id))?;
    let is_shared = |flaw: &Flaw| shard.primary().is_some_and(|primary| primary.health.flaws().any(|own| own == *flaw));
    to.health
        .flaws()
        .find(|flaw| !is_shared(flaw))
        .map_or(Ok(()), |flaw| Err(Waiting::Flawed { node: to.id, flaw }))?;
    is_like_the_others(cluster, to)
}

/// Clients that use a user or a module would fail on a node without it.
pub fn is_like_the_others(cluster: &Cluster, node: &Node) -> Verdict {
    likeness::lack(cluster, node).map_or(Ok(()), |lack| Err(Waiting::Unlike { node: node.id, lack }))
}

/// A node joins only once it has the present settings and users. An agent of the release before keeps neither.
pub fn is_configured(cluster: &Cluster, node: NodeId) -> Verdict {
    let reporter = lag::reporter(cluster, node).filter(|reporter| reporter.state.is_some());
    let is_current =
        reporter.zip(cluster.record).is_none_or(|(reporter, record)| reporter.has_settings(&record.settings));
    unless(is_current, || Waiting::NotConfigured(node))
}

/// A primary that refuses writes cannot finish its moves either, so only a quorum is asked beyond a stop's needs.
pub fn may_relieve(cluster: &Cluster, shard: &Shard, to: &Node) -> Verdict {
    unless(cluster.has_quorum(), || Waiting::NoQuorum(shard.id))?;
    may_hand_over(cluster, shard, to)
}

/// What a stop cannot do without. Open slots are no obstacle, since the replica is promoted with their marks.
pub fn may_hand_over(cluster: &Cluster, shard: &Shard, to: &Node) -> Verdict {
    let primary = shard.primary().ok_or(Waiting::PrimarySilent(shard.id))?;
    unless(shard.is_copy(to), || Waiting::NotInSync(to.id))?;
    is_not_outranked(cluster, primary)?;
    is_not_challenged(cluster, shard.id)?;
    if !cluster.has_quorum() {
        no_sibling_is_silent(cluster, shard)?;
    }
    let moves = cluster.snapshot.moving.iter().chain(cluster.recorded_moves());
    let marks = primary.migrating.keys().chain(primary.importing.keys()).copied();
    for other in moves.filter_map(|transfer| transfer.other_end(shard.id)).chain(marks) {
        let is_silent = cluster.missing.get(&other).is_some_and(|end| !end.absent.why.is_dead() && !end.failed);
        unless(!is_silent, || Waiting::OtherEndSilent { node: shard.id, other })?;
        cluster.nodes.get(&other).map_or(Ok(()), |other| is_not_outranked(cluster, other))?;
    }
    let mut targets = primary.migrating.iter().filter(|(_, slots)| slots.overlaps(&primary.slots));
    unless(targets.all(|(target, _)| cluster.home(*target) == Some(*target)), || Waiting::MarksOutdated(shard.id))?;
    row_is(to, primary, |row| row.connected && row.follows.is_none())?;
    row_is(primary, to, |row| row.connected && row.follows == Some(shard.id))
}

/// A replica that does not answer may be winning an election of its own.
pub fn no_sibling_is_silent(cluster: &Cluster, shard: &Shard) -> Verdict {
    let mut silent =
        cluster.missing_members(shard.id).filter(|(id, other)| *id != shard.id && !other.absent.why.is_dead());
    silent.next().map_or(Ok(()), |(sibling, _)| Err(Waiting::SiblingSilent(sibling)))
}

/// Never worse than Redis alone: a replica is promoted unasked only if Redis would let it stand, and if it was in sync
/// until its primary stopped.
pub fn is_electable(cluster: &Cluster, shard: &Shard, replica: &Node) -> Result<(), Unfit> {
    let candidacy = replica.candidacy;
    let is_synced = freshness::is_synced(cluster.snapshot, replica);
    if candidacy.forbidden {
        return Err(Unfit::Forbidden);
    } else if !is_synced || replica.follows() != Some(shard.id) {
        return Err(Unfit::NeverSynced);
    }
    let Some(primary) = cluster.snapshot.absent.get(&shard.id) else { return Ok(()) };
    let (missed, freshness) =
        (candidacy.data_age.saturating_sub(primary.quiet_for), freshness::of_replica(replica, primary));
    if freshness == Freshness::Unknown {
        Err(Unfit::Unseen)
    } else if !replica.in_sync() && missed > LINK_SLACK {
        // One digit, so that the message does not change with the rounding of the two clocks.
        let unit = 10_u64.pow(missed.as_secs().ilog10());
        Err(Unfit::LinkWasDown(Duration::from_secs((missed.as_secs() + unit / 2) / unit * unit)))
    } else if freshness == Freshness::Behind {
        Err(Unfit::Behind)
    } else if candidacy.valid_for.is_some_and(|limit| candidacy.data_age > limit) {
        Err(Unfit::TooOld)
    } else {
        Ok(())
    }
}

/// The slots that a replica takes its primary to own, and those of them that are still its shard's. If it has missed
/// the end of a move, it would take the others back from their new owner, which would then drop their keys.
pub fn claim(cluster: &Cluster, shard: &Shard, to: &Node) -> (SlotSet, SlotSet) {
    let slots_in_view =
        to.follows().and_then(|primary| to.view.peers.get(&primary)).map(|row| row.slots.clone()).unwrap_or_default();
    // A source can still claim slots that the dead primary had taken from it, if it did not hear of that.
    let due =
        slots_in_view.intersect(&cluster.inbound(shard).iter().map(|(_, slots)| slots).chain([&shard.slots]).collect());
    (slots_in_view, due)
}

/// Whether a replica may take over unelected when nobody has asked. If a move's target is down too, it may have taken
/// slots that only the dead primary's `last` view, or nobody, knows of.
pub fn may_take_over_unasked(cluster: &Cluster, shard: &Shard, to: &Node, last: Option<&View>) -> Verdict {
    let (slots_in_view, due) = claim(cluster, shard, to);
    unless(slots_in_view == due, || Waiting::WouldTakeSlotsBack { replica: to.id, slots: slots_in_view.minus(&due) })?;
    unless(to.current_epoch >= shard.epoch, || Waiting::EpochUnheard(to.id))?;
    let is_down = |node| cluster.home_of(node).is_none_or(|other| other.id != shard.id && other.primary().is_none());
    let moves = cluster.recorded_moves().filter(|one| cluster.home(one.from) == Some(shard.id) && is_down(one.to));
    let rows = last.into_iter().flat_map(|view| &view.peers);
    let gone = rows.filter(|(id, row)| row.epoch > shard.epoch && is_down(**id)).map(|(_, row)| &row.slots);
    let slots = moves.map(|transfer| &transfer.slots).chain(gone).collect::<SlotSet>().intersect(&shard.slots);
    unless(slots.is_empty(), || Waiting::WouldTakeSlotsBack { replica: to.id, slots: slots.clone() })
}

/// A new claim must outrank all others, and must not lift an outdated one with it.
pub fn may_claim(cluster: &Cluster, node: &Node, slots: &SlotSet) -> Verdict {
    let own = cluster.shards.get(&node.id).map(|shard| shard.slots.union(slots)).unwrap_or_default();
    unless(node.slots.minus(&own).is_empty(), || Waiting::Outranked(node.id))?;
    unless(cluster.nodes.values().all(|other| other.current_epoch <= node.current_epoch), || {
        Waiting::EpochUnheard(node.id)
    })?;
    // A source whose epoch rose past its target's would take back a slot that is just changing hands.
    unless(cluster.snapshot.moving.iter().all(|transfer| transfer.from != node.id), || Waiting::MoveRunning(node.id))?;
    // The voters need only know it. One that missed a move to a node now dead will name it as the owner of those slots for ever.
    let mut doubters = cluster.agreement.doubters(node.id);
    let unlinked = doubters.find(|(viewer, sight)| !viewer.slots.is_empty() && *sight == Sight::Unlinked);
    unlinked.map_or(Ok(()), |(viewer, _)| Err(Waiting::NotSeen { viewer: viewer.id, node: node.id }))
}

/// Whether a move may start.
pub fn may_move(cluster: &Cluster, from: &Shard, to: &Shard, desired: usize) -> Verdict {
    let (source, target) = (is_settled(cluster, from)?, is_settled(cluster, to)?);
    no_copy_is_away(cluster, from)?;
    may_keep_moving(cluster, from, to, desired)?;
    // A target that heard of its replica only later could have its epoch set back by that news.
    let is_known = |copy: &&Node| voters_see(cluster, copy.id).and_then(|()| sees(cluster, target, copy));
    copies(cluster, to).iter().try_for_each(is_known)?;
    flows(source, target)?;
    may_hand_slots(cluster, source, target)?;
    sees(cluster, source, target)?;
    sees(cluster, target, source)
}

/// A primary that has started again empty, or from a dump, gives no slot away while a replica that had their keys may yet
/// return. Its copy would then belong to no shard. A stop cannot wait for that.
fn no_copy_is_away(cluster: &Cluster, shard: &Shard) -> Verdict {
    let has_the_keys = |id: &NodeId| {
        let restart = freshness::primary_restart(cluster.snapshot, cluster.record, shard.primary(), *id);
        restart.is_some_and(Restart::may_have_lost_writes) && !cluster.is_leaving(shard.id)
    };
    cluster
        .missing_members(shard.id)
        .map(|(id, _)| id)
        .find(has_the_keys)
        .map_or(Ok(()), |id| Err(Waiting::CopyAway(id)))
}

/// Make before break: slots go only to a shard with as many copies as they have, or as they should have.
pub fn may_keep_moving(cluster: &Cluster, from: &Shard, to: &Shard, desired: usize) -> Verdict {
    unless(cluster.is_dependable(to.id), || Waiting::AgentAway(to.id))?;
    let is_refusing = to.primary().is_some_and(|target| target.health.cannot_persist());
    unless(!is_refusing, || Waiting::Flawed { node: to.id, flaw: Flaw::Disk })?;
    // In an upgrade, a newer replica is about to succeed the source, and could not close the slots that are open then.
    if let Some(target) = to.primary().filter(|_| !cluster.is_leaving(from.id)) {
        from.replicas.iter().try_for_each(|replica| flows(replica, target))?;
    }
    // A frozen replica would lack the keys, and Redis may elect it.
    let is_frozen =
        |replica: &Missing| replica.follows == Some(to.id) && replica.absent.why == Absence::Silent && !replica.failed;
    if let Some((replica, _)) = cluster.missing.iter().find(|(_, one)| is_frozen(one) && !cluster.is_leaving(from.id)) {
        return Err(Waiting::TargetsReplicaSilent(*replica));
    }
    // A replica that is syncing, silent or back before its agent may be a copy in a moment. A primary that is leaving
    // cannot wait for it.
    let is_going = |id| cluster.is_leaving(id) && (cluster.member(id).is_some() || cluster.is_leaving(from.id));
    let staying = from.nodes().filter(|node| !is_going(node.id));
    let is_gone = |replica: &Missing| replica.absent.why.is_dead() || (replica.failed && !replica.heard);
    let unseen = cluster.missing_replicas(from.id).filter(|replica| replica.absent.why.is_alive() || !is_gone(replica));
    let needed = desired.min(match cluster.is_leaving(from.id) {
        true => staying.filter(|node| from.is_copy(node)).count(),
        false => staying.count() + unseen.count(),
    });
    unless(copies(cluster, to).len() >= needed, || Waiting::TargetUnreplicated { shard: to.id, needed })
}

/// What any move needs, a repair too. If the source's epoch rose past the target's while a slot changed hands, the
/// target would lose the slot and drop its keys. It rises when the source shares its epoch.
pub fn may_hand_slots(cluster: &Cluster, source: &Node, target: &Node) -> Verdict {
    for end in [source, target] {
        is_not_outranked(cluster, end)?;
        is_not_challenged(cluster, end.id)?;
    }
    let mut others = cluster.nodes.values().filter(|node| node.is_primary() && node.id != source.id);
    unless(others.all(|node| node.epoch != source.epoch), || Waiting::SharedEpoch(source.id))?;
    // The claim of a target that the bus does not reach would go unheard, and lose to the source's successor.
    let is_linked_primary = |row: &Peer| row.follows.is_none() && row.connected && !row.suspected;
    row_is(target, source, |row| is_linked_primary(row) && row.epoch == source.epoch)?;
    row_is(source, target, is_linked_primary)?;
    [source, target].into_iter().try_for_each(|node| unless(node.state_ok, || Waiting::ClusterDown(node.id)))
}

/// Absence is not death, and no timer drops what may be the only copy. `replaced` tells that the cluster has all its
/// copies without the node.
pub fn may_forget(cluster: &Cluster, node: NodeId, missing: &Missing, replaced: bool) -> Verdict {
    let wait = |holds: bool, until| unless(holds, || Waiting::NotForgotten { node, until });
    let is_down = cluster.home_of(node).is_some_and(|shard| shard.serving && shard.primary().is_none());
    wait(!is_down && !missing.slots_in_view.overlaps(&cluster.unclaimed), Until::ShardServes)?;
    let is_replaced = missing.absent.why == Absence::Replaced;
    let accounted: SlotSet = cluster.shards.values().map(|shard| &shard.slots).collect();
    wait(is_replaced || cluster.unclaimed.minus(&accounted).is_empty(), Until::SlotsOwned)?;
    // Forgetting a primary that a replica still follows would stop the others from voting for that replica.
    wait(cluster.nodes.values().all(|other| other.follows() != Some(node)), Until::NotFollowed)?;
    let is_marked = cluster.nodes.values().any(|other| other.is_primary() && other.migrating.contains_key(&node));
    // Redis drops the marks that name a forgotten node. Those of a source that does not answer cannot be seen, and
    // come back with its nodes.conf.
    let is_silent = |source| cluster.missing.contains_key(&source);
    let may_mark = |transfer: &Transfer| transfer.other_end(node).is_some() || is_silent(transfer.from);
    wait(!is_marked && !cluster.recorded_moves().any(may_mark), Until::MoveRepaired)?;
    if (could_undo_a_choice(cluster, node) && !missing.heard) || (is_replaced && cluster.member(node).is_none()) {
        return Ok(());
    }
    wait(!missing.absent.why.is_alive() && cluster.member(node).is_none(), Until::AgentGone)?;
    wait(missing.failed && !missing.heard, Until::MarkedFailed)?;
    wait(replaced || cluster.is_given_up(node) || cluster.snapshot.is_overdue(missing.absent), Until::Replaced)
}

/// The operator has given up its data, but the chosen primary is not known to have a higher epoch than its own, or its
/// primary's. On its return Redis could make the chosen one its replica, and a lone primary cannot raise its epoch.
pub fn could_undo_a_choice(cluster: &Cluster, node: NodeId) -> bool {
    let rival = cluster.missing.get(&node).and_then(|missing| missing.follows).unwrap_or(node);
    let rows = cluster.agreement.views().filter_map(|view| view.peers.get(&rival));
    let epoch = || rows.filter(|row| row.follows.is_none()).map(|row| row.epoch).max();
    let outranks = |(shard, epoch): (&Shard, u64)| shard.id != rival && shard.epoch > epoch;
    cluster.is_given_up(node) && !cluster.home_of(node).zip(epoch()).is_some_and(outranks)
}
