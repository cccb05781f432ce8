//! The safety rules. Each says whether a step may be taken now, and if not, what it waits for.

use super::cluster::{Cluster, Missing, Shard};
use crate::model::{Absence, Condition, Node, NodeId, Peer, Reason, SlotSet, Transfer, View};

type Verdict = Result<(), Condition>;

/// One cluster: none is formed while a member is, or may be, part of another.
pub fn may_form(cluster: &Cluster) -> Verdict {
    let snapshot = cluster.snapshot;
    let seeds = snapshot.seeds.iter().filter_map(|id| snapshot.nodes.get(id));
    let joined: Vec<_> = cluster.strangers.iter().copied().chain(seeds).filter(|node| !node.is_alone()).collect();
    if !joined.is_empty() {
        return Err(Reason::SeveralClusters.blocks(
            format!(
                "no cluster is formed, because nodes belong to one that cannot be adopted: {}",
                cluster.names(joined.iter().map(|node| node.id))
            ),
            "The members must make up exactly one cluster with all slots assigned, or be empty. Stop or reset the rest",
        ));
    }
    match super::health::silent_members(cluster).next() {
        Some(member) => Err(Reason::NodeMissing.blocks(
            format!("no cluster is formed until {} answers, since it may belong to one", member.address),
            "Start it, or stop its agent",
        )),
        None => Ok(()),
    }
}

/// Plan on agreement: a shard with open or disputed slots gets only repair steps.
pub fn is_settled<'a>(cluster: &Cluster, shard: &Shard<'a>) -> Result<&'a Node, Condition> {
    let Some(primary) = shard.primary else {
        let message = format!("the primary {} does not answer", cluster.name(shard.id));
        return Err(Reason::NodeMissing.blocks(message, "Check that it runs"));
    };
    let open = cluster.open_on(shard, primary);
    if !open.is_empty() {
        return Err(Reason::SlotsOpen.blocks(
            format!("{} has {} half moved or claimed twice", cluster.name(shard.id), open.describe()),
            "This is repaired by itself, unless a move-failed condition or a pause says why not",
        ));
    }
    // Its claim may be older than that of a successor that is silent. Voters that joined since know of no such claim.
    // Nodes that joined under the successor do, but pass for strangers if the record is from before their time.
    let outranks = |(id, missing): &(&NodeId, &Missing)| {
        let mut told = cluster.strangers.iter().filter_map(|stranger| stranger.view.peers.get(id));
        let is_later = |epoch, slots: &SlotSet| epoch > primary.epoch && slots.overlaps(&shard.slots);
        (is_later(missing.epoch, &missing.credited) || told.any(|row| is_later(row.epoch, &row.slots)))
            && !cluster.snapshot.is_overdue(missing.absent)
    };
    match cluster.missing.iter().find(outranks) {
        Some((successor, _)) => Err(awaited(cluster, *successor)),
        None => agreed(cluster, cluster.agreement.among_voters(shard.id), shard.id).map(|()| primary),
    }
}

fn awaited(cluster: &Cluster, successor: NodeId) -> Condition {
    Reason::NodeMissing.blocks(
        format!(
            "{} does not answer, and may have later writes of slots that another node claims",
            cluster.name(successor)
        ),
        "Start it again. If it is down for the grace period, the cluster goes on without it",
    )
}

/// The replica has data of a missing primary that is still waited for.
fn is_kept_for(cluster: &Cluster, replica: &Node, primary: &Missing) -> bool {
    replica.keys > 0 && (cluster.is_linked(replica) || !cluster.snapshot.is_overdue(primary.absent))
}

fn agreed(cluster: &Cluster, agreed: bool, node: NodeId) -> Verdict {
    if agreed {
        return Ok(());
    }
    Err(Reason::Disagreement.blocks(
        format!("not all nodes know yet how {} stands", cluster.name(node)),
        "This passes within a node timeout; if not, check that the nodes reach each other's bus ports",
    ))
}

/// The copies of a shard that can be counted on.
pub fn copies<'a>(cluster: &Cluster, shard: &Shard<'a>) -> Vec<&'a Node> {
    shard.nodes().filter(|node| shard.is_copy(node) && cluster.is_dependable(node.id)).collect()
}

/// Data never flows from a newer server to an older one.
pub fn flows(cluster: &Cluster, from: &Node, to: &Node) -> Verdict {
    if from.version.can_send_to(to.version) {
        return Ok(());
    }
    Err(Reason::VersionOrder.blocks(
        format!(
            "{} runs {} and cannot take data from {}, which runs {}",
            cluster.name(to.id),
            to.version,
            cluster.name(from.id),
            from.version
        ),
        "Finish the upgrade, so that all nodes run the newer version",
    ))
}

fn depends(cluster: &Cluster, node: NodeId) -> Verdict {
    if cluster.is_dependable(node) {
        return Ok(());
    }
    let message = format!("{} is given nothing while its agent is away or leaving", cluster.name(node));
    Err(Reason::NoAgent.blocks(message, "Start its agent, or stop the node"))
}

/// Only an empty primary or a copy of the same shard is made a replica, and never of a newer server.
pub fn may_replicate(cluster: &Cluster, node: &Node, primary: &Node) -> Verdict {
    flows(cluster, primary, node)?;
    follows_no_rival(cluster, node, primary)?;
    follows_no_successor(cluster, node, primary)?;
    let known = node.view.peers.get(&primary.id).is_some_and(|peer| peer.connected && peer.follows.is_none());
    agreed(cluster, known, primary.id)
}

/// Two replicas can succeed one primary in the same epoch, and neither claim then outranks the other.
fn follows_no_rival(cluster: &Cluster, node: &Node, primary: &Node) -> Verdict {
    let is_rival = |missing: &Missing| missing.epoch >= primary.epoch && missing.credited.overlaps(&primary.slots);
    match node.follows().and_then(|id| cluster.missing.get_key_value(&id)) {
        Some((rival, missing)) if is_rival(missing) && is_kept_for(cluster, node, missing) => {
            Err(awaited(cluster, *rival))
        }
        _ => Ok(()),
    }
}

/// The nodes are not read in the same instant, so a replica can show a failover that its two ends do not show yet.
fn follows_no_successor(cluster: &Cluster, node: &Node, primary: &Node) -> Verdict {
    let was_read_as_replica = |id: &NodeId| cluster.nodes.get(id).is_some_and(|followed| !followed.is_primary());
    let Some(followed) = node.follows().filter(was_read_as_replica) else { return Ok(()) };
    let row = node.view.peers.get(&followed).filter(|row| row.is_heard());
    let succeeds = row.is_some_and(|row| row.epoch > primary.epoch && !row.slots.is_empty());
    agreed(cluster, !succeeds, followed)
}

/// Make before break: a replica is reset only if its shard keeps the desired copies without it and without `going`.
pub fn may_release(cluster: &Cluster, shard: &Shard, node: &Node, going: &[NodeId], desired: usize) -> Verdict {
    if !cluster.is_managed(node.id) {
        let message = format!(
            "{} is not needed where it is, but a node without an agent is never removed",
            cluster.name(node.id)
        );
        return Err(Reason::NoAgent.blocks(message, "Start its agent, or stop the node"));
    }
    // Replication goes by address, so a follower would copy the emptied node.
    if let Some(follower) = shard.replicas.iter().find(|other| other.follows() == Some(node.id)) {
        return agreed(cluster, false, follower.id);
    }
    if !shard.serving {
        return holds_nothing(cluster, shard, node);
    }
    follows_no_rival(cluster, node, is_settled(cluster, shard)?)?;
    // A copy that the voters do not know could not be elected.
    let stays = |id: NodeId| id != node.id && !going.contains(&id) && cluster.agreement.among_voters(id);
    let left = copies(cluster, shard).iter().filter(|copy| stays(copy.id)).count();
    if left < desired && shard.is_copy(node) {
        return Err(Reason::Syncing.blocks(
            format!(
                "{} stays until the shard of {} has {desired} other copies in sync",
                cluster.name(node.id),
                cluster.name(shard.id)
            ),
            "Wait for the sync",
        ));
    }
    Ok(())
}

/// A node of a shard without slots may hold the only copy of keys from a move that was cut off. And a primary whose
/// claim is outranked has been succeeded without hearing of it: its replicas are about to follow the successor.
fn holds_nothing(cluster: &Cluster, shard: &Shard, node: &Node) -> Verdict {
    if !cluster.unclaimed.is_empty() || shard.primary.is_some_and(|primary| !primary.slots.is_empty()) {
        return agreed(cluster, false, shard.id);
    }
    // A predecessor that has come back claims the slots of this missing primary, whose replica has the later writes.
    if let Some(missing) = cluster.missing.get(&shard.id).filter(|missing| !missing.credited.is_empty())
        && is_kept_for(cluster, node, missing)
    {
        return Err(awaited(cluster, shard.id));
    }
    if node.is_primary() && !node.is_empty() {
        return Err(Reason::NodeRefused.blocks(
            format!("{} holds {} keys but is not the owner of their slots", cluster.name(node.id), node.keys),
            "It is left untouched. If this lasts, save what you need of them, then empty or replace the node",
        ));
    }
    Ok(())
}

/// A planned failover needs a settled shard, and a replica that is in sync and that the voters know.
pub fn may_fail_over(cluster: &Cluster, shard: &Shard, to: &Node) -> Verdict {
    let primary = is_settled(cluster, shard)?;
    let is_moving = cluster.snapshot.moving.iter().any(|transfer| transfer.from == shard.id || transfer.to == shard.id);
    if is_moving || !primary.open_slots().is_empty() {
        let message = format!("{} fails over once its move has halted", cluster.name(shard.id));
        return Err(Reason::SlotsOpen.blocks(message, "Wait for the open slots to be closed"));
    }
    if !shard.is_copy(to) {
        return Err(Reason::Syncing.blocks(format!("{} is not in sync", cluster.name(to.id)), "Wait for the sync"));
    }
    if !cluster.has_quorum() {
        let message = format!("{} cannot fail over while most primaries are down", cluster.name(shard.id));
        return Err(
            Reason::NoQuorum.blocks(message, "Bring them back, or promote their replicas with `attache failover`")
        );
    }
    depends(cluster, to.id)?;
    agreed(cluster, cluster.agreement.sees(to, primary), shard.id)?;
    agreed(cluster, cluster.agreement.sees(primary, to) && cluster.agreement.among_voters(to.id), to.id)
}

/// A replica that takes over unelected claims its primary's slots as it knows them. If it has missed the end of a
/// move, it takes slots back from their new owner, which then drops their keys. Should that one be down too, only the
/// primary's `last` view may tell.
pub fn may_take_over(cluster: &Cluster, shard: &Shard, to: &Node, last: Option<&View>) -> Verdict {
    let claim = to.follows().and_then(|primary| to.view.peers.get(&primary));
    let Some(claim) = claim else { return agreed(cluster, false, shard.id) };
    // A source can still claim slots that the dead primary had taken from it, if it did not hear of that.
    let sources = cluster.nodes.values().filter(|node| node.is_primary() && node.epoch < claim.epoch);
    let due: SlotSet = sources.filter_map(|node| node.migrating.get(&shard.id)).chain([&shard.slots]).collect();
    let claimed_elsewhere = !claim.slots.minus(&due).is_empty();
    // A view that merely lacks the claim is no objection: the dead primary will never tell it better.
    let outranks = |(id, peer): (&NodeId, &Peer)| {
        *id != shard.id
            && cluster.snapshot.absent.contains_key(id)
            && peer.epoch > claim.epoch
            && cluster.less_given_away(*id, peer.epoch, peer.slots.clone()).overlaps(&claim.slots)
    };
    if let Some((owner, _)) = last.and_then(|view| view.peers.iter().find(|row| outranks(*row))) {
        let message = format!(
            "{} would take back slots that went to {}, which does not answer; start that node before any failover",
            cluster.name(to.id),
            cluster.name(*owner)
        );
        return Err(Reason::NodeMissing.blocks(message, "Start it again"));
    }
    let outranked = cluster.agreement.views().any(|view| view.peers.iter().any(outranks));
    agreed(cluster, !claimed_elsewhere && !outranked, shard.id)
}

/// Whether a move may start beside those in `under_way`.
pub fn may_move<'t>(
    cluster: &Cluster,
    from: &Shard,
    to: &Shard,
    desired: usize,
    under_way: impl Iterator<Item = &'t Transfer>,
) -> Verdict {
    let (source, target) = (is_settled(cluster, from)?, is_settled(cluster, to)?);
    may_keep_moving(cluster, from, to, desired)?;
    for copy in copies(cluster, to) {
        agreed(cluster, cluster.agreement.among_voters(copy.id), copy.id)?;
    }
    may_hand_slots(cluster, source, target, under_way)?;
    agreed(cluster, cluster.agreement.sees(source, target), to.id)?;
    agreed(cluster, cluster.agreement.sees(target, source), from.id)
}

/// Make before break: slots go only to a shard with as many copies as they have, or as they should have.
pub fn may_keep_moving(cluster: &Cluster, from: &Shard, to: &Shard, desired: usize) -> Verdict {
    depends(cluster, to.id)?;
    // A replica that is syncing or silent may be a copy in a moment. A primary that is leaving cannot wait for it.
    let staying = from.nodes().filter(|node| !cluster.is_leaving(node.id));
    let is_gone = |replica: &Missing| replica.absent.why.is_dead() || (replica.failed && !replica.heard);
    let unseen = cluster.missing_replicas(from.id).filter(|replica| replica.absent.why.is_alive() || !is_gone(replica));
    let needed = desired.min(match cluster.is_leaving(from.id) {
        true => staying.filter(|node| from.is_copy(node)).count(),
        false => staying.count() + unseen.count(),
    });
    if copies(cluster, to).len() < needed {
        let message = format!(
            "{} gets slots once it has {} in sync",
            cluster.name(to.id),
            if needed == 2 { "a replica" } else { "its replicas" }
        );
        return Err(Reason::Syncing.blocks(message, "Wait for the sync"));
    }
    Ok(())
}

/// What any move needs, a repair too. If the source's epoch rose past the target's while a slot changed hands, the
/// target would lose the slot and drop its keys. It rises when the source takes slots, or shares its epoch.
pub fn may_hand_slots<'t>(
    cluster: &Cluster,
    source: &Node,
    target: &Node,
    mut under_way: impl Iterator<Item = &'t Transfer>,
) -> Verdict {
    flows(cluster, source, target)?;
    if under_way.any(|other| {
        other.to == source.id || other.from == target.id || (other.from, other.to) == (source.id, target.id)
    }) {
        let message =
            format!("the move from {} to {} waits for another", cluster.name(source.id), cluster.name(target.id));
        return Err(Reason::SlotsOpen.blocks(message, "Wait for that move to end"));
    }
    // A primary that has been succeeded without hearing of it is about to drop all that it holds.
    for end in [source, target] {
        let kept = cluster.shards.get(&end.id).map(|shard| shard.slots.union(&cluster.moving)).unwrap_or_default();
        agreed(cluster, end.slots.minus(&kept).is_empty(), end.id)?;
        // While a replica and a voter still hold it for failed, it may be succeeded at any moment.
        let doubters = || {
            let all = cluster.agreement.doubters(end.id).map(|(viewer, _)| viewer);
            all.filter(|viewer| viewer.view.peers.get(&end.id).is_some_and(|peer| peer.failed))
        };
        if doubters().any(|node| node.follows() == Some(end.id)) && doubters().any(|node| !node.slots.is_empty()) {
            return Err(Reason::Disagreement.blocks(
                format!(
                    "{} is still held for failed by {}",
                    cluster.name(end.id),
                    cluster.names(doubters().map(|node| node.id))
                ),
                "This passes within two node timeouts; if not, check that they reach its bus port",
            ));
        }
    }
    let shared =
        cluster.nodes.values().any(|node| node.is_primary() && node.id != source.id && node.epoch == source.epoch);
    // The claim of a target that the bus does not reach would go unheard, and lose to the source's successor.
    let is_linked_primary = |peer: &&Peer| peer.follows.is_none() && peer.connected && !peer.suspected;
    let known =
        target.view.peers.get(&source.id).filter(is_linked_primary).is_some_and(|peer| peer.epoch == source.epoch);
    agreed(cluster, !shared && known, source.id)?;
    agreed(cluster, source.view.peers.get(&target.id).filter(is_linked_primary).is_some(), target.id)?;
    match [source, target].into_iter().find(|node| !node.state_ok) {
        Some(node) => Err(Reason::ClusterDown.blocks(
            format!("{} takes part in no move until its cluster_state is ok", cluster.name(node.id)),
            "Redis makes a primary that has just joined wait for up to 5 s",
        )),
        None => Ok(()),
    }
}

/// Absence is not death. `replaced` tells that the cluster has all its copies without the node.
pub fn may_forget(cluster: &Cluster, id: NodeId, missing: &Missing, replaced: bool) -> Verdict {
    let wait = |until: &str| {
        let message = format!("{} does not answer, and is remembered until {until}", cluster.name(id));
        Err(Reason::NodeMissing.blocks(message, "Start it again, or start a node in its place"))
    };
    let marked = |node: &&Node| node.is_primary() && node.migrating.contains_key(&id);
    // A predecessor that some view still credits has the last copy, if its successor never comes back.
    if missing.credited.overlaps(&cluster.unclaimed)
        || missing
            .follows
            .is_some_and(|primary| cluster.missing.get(&primary).is_some_and(|primary| !primary.slots.is_empty()))
    {
        return wait("its shard has a primary again");
    }
    // A node that joined after a primary died never learns its slots, so in time no view may name their holder.
    let accounted: SlotSet = cluster.missing.values().map(|missing| &missing.slots).collect();
    if missing.absent.why != Absence::Replaced && !cluster.unclaimed.minus(&accounted).is_empty() {
        return wait("every slot has an owner again");
    }
    // Forgetting a primary that a replica still follows would stop the others from voting for that replica.
    if cluster.nodes.values().any(|node| node.follows() == Some(id)) {
        return wait("no replica follows it");
    }
    // A target that still credits a dead source stays down, so the repair would wait for this as this waits for it.
    // The move can do without its name once the target answers, and neither a mark nor a search for heirs uses it.
    let holds_up_repair = |transfer: &Transfer| {
        missing.credited.overlaps(&transfer.slots)
            && cluster.shard_of(transfer.to).is_some_and(|target| target.primary.is_some())
            && cluster.orphaned(transfer).is_none()
            && !cluster.nodes.values().any(|node| node.importing.contains_key(&id))
    };
    let names_it = |transfer: &Transfer| transfer.to == id || (transfer.from == id && !holds_up_repair(transfer));
    if cluster.nodes.values().any(marked) || cluster.recorded_moves().any(names_it) {
        return wait("its move is repaired");
    }
    // Where a live node claims its slots unheeded, that is a predecessor come back, and this one has the later writes.
    if !missing.credited.is_empty() && missing.absent.since < cluster.snapshot.grace {
        return wait("no node credits it with slots or the grace period has passed");
    }
    if missing.absent.why == Absence::Replaced && cluster.member(id).is_none() {
        return Ok(());
    }
    if missing.absent.why.is_alive() || cluster.member(id).is_some() {
        return wait("it does, or its agent has left the roster");
    }
    if !missing.failed || missing.heard {
        return wait("Redis marks it failed");
    }
    if !replaced && missing.absent.since < cluster.snapshot.grace {
        return wait("a replacement is in sync or the grace period has passed");
    }
    Ok(())
}
