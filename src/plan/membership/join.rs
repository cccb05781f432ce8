//! Introduces nodes to each other: newcomers, nodes on new addresses, and nodes that gossip has yet to reach.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::old_disks;
use crate::model::{Node, NodeId, Purpose, Step};
use crate::plan::admission::Admitted;
use crate::plan::facts::Cluster;
use crate::plan::facts::agreement::Sight;
use crate::plan::proposal::{Claim, Proposal};
use crate::plan::safety::guard;

/// Gossip would take up to half a node timeout, and a greeting takes a tenth of a second. But each makes both nodes
/// write their nodes.conf, so in a large cluster gossip does most of the work.
const MOST_NUDGES: usize = 48;

/// It has heard from no node of the cluster yet. Two such that met would settle their shared epoch on a low one. An
/// outdated primary with that epoch would then raise its own, and take the slots back from its successor.
fn is_unaware(node: &Node) -> bool {
    node.current_epoch == 0 && node.is_primary() && node.slots.is_empty()
}

/// The node that introduces others: one with the most links, or another where introductions have come to nothing.
fn anchor<'a>(cluster: &Cluster<'a>) -> Option<&'a Node> {
    let links = |view: &crate::model::View| view.peers.values().filter(|peer| peer.connected).count();
    if !cluster.snapshot.setbacks.is_empty() {
        let serving = cluster.nodes.values().copied().filter(|node| !node.slots.is_empty());
        return serving.min_by_key(|node| (cluster.setbacks(node.id), Reverse(links(&node.view)), node.id));
    }
    let best = cluster.agreement.views().max_by_key(|view| links(view))?;
    let holders = cluster.nodes.values().copied().filter(|node| std::ptr::eq(&*node.view, best));
    holders.min_by_key(|node| (node.slots.is_empty(), Reverse(node.state_ok), node.id))
}

/// Brings a node into the cluster, if it is a newcomer. One that was reset has its disk emptied first.
pub fn invite(cluster: &Cluster, node: NodeId, purpose: Purpose) -> Option<Proposal> {
    // While slots are down, an old disk may have their last copy. Another shard's replica is no reason to empty it.
    let can_wait = matches!(purpose, Purpose::Replicas | Purpose::Grow) && !cluster.unclaimed.is_empty();
    match old_disks::wipe(cluster, node) {
        Some(wipe) => (!can_wait).then_some(wipe),
        None => cluster.newcomers.contains_key(&node).then(|| Proposal::claim(Claim::Join(node, purpose))),
    }
}

pub fn propose(cluster: &Cluster, plan: &Admitted) -> Vec<Proposal> {
    let resets = plan.resets();
    let Some(anchor) = anchor(cluster) else { return Vec::new() };
    let anchor = match resets.contains(&anchor.id) || is_unaware(anchor) || cluster.is_kept_apart(anchor.id) {
        true => cluster
            .nodes
            .values()
            .find(|node| !node.slots.is_empty() && !cluster.is_kept_apart(node.id))
            .map_or(anchor.id, |node| node.id),
        false => anchor.id,
    };
    let meet = |(to, purpose)| {
        Proposal::step(Step::Meet { from: anchor, to }, purpose).guarded_by(guard::is_configured(cluster, to))
    };
    let invited = plan.joining().map(meet);
    let mut pairs = BTreeSet::new();
    let mut nudges = 0;
    for node in cluster.agreement.doubted().filter(|node| !resets.contains(node)) {
        for (viewer, sight) in cluster.agreement.doubters(node).filter(|(viewer, _)| !resets.contains(&viewer.id)) {
            // Links to and from the anchor are all that gossip needs to mend the rest.
            let essential = sight == Sight::Unlinked && (viewer.id == anchor || node == anchor);
            if viewer.id != node && (essential || nudges < MOST_NUDGES) {
                let known = viewer.view.peers.contains_key(&node);
                // A greeting renews the greeter's address for the other, and tells the other how the greeter stands.
                let pair = if sight == Sight::Unlinked && known { (viewer.id, node) } else { (node, viewer.id) };
                let met = !known && pairs.contains(&(pair.1, pair.0));
                nudges += usize::from(!met && pairs.insert(pair) && !essential);
            }
        }
    }
    pairs.retain(|(from, to)| !cluster.is_kept_apart(*from) && !cluster.is_kept_apart(*to));
    let unaware = |id: &NodeId| cluster.nodes.get(id).is_some_and(|node| is_unaware(node));
    pairs.retain(|(from, to)| *from == anchor || *to == anchor || !unaware(from) || !unaware(to));
    let greetings = pairs.into_iter().map(|(from, to)| Proposal::step(Step::Meet { from, to }, Purpose::Join));
    invited.chain(greetings).chain(cluster.agreement.doubted().find_map(|node| new_epoch(cluster, node))).collect()
}

/// Peers that dial a primary's old bus port, and reach another node there, credit it with that one's epoch for good. Once
/// greetings have failed it takes a higher one, but only while all nodes answer and give it just the slots that it claims.
fn new_epoch(cluster: &Cluster, id: NodeId) -> Option<Proposal> {
    let node = cluster.nodes.get(&id).filter(|node| !node.slots.is_empty() && !cluster.is_kept_apart(id))?;
    let rows = || cluster.agreement.views().map(|view| view.peers.get(&id));
    let is_due = cluster.setbacks(id) > 0
        && cluster.missing.is_empty()
        && cluster.open.is_empty()
        && cluster.moving.is_empty()
        && rows().all(|row| row.is_some_and(|row| row.is_heard() && row.slots == node.slots))
        && rows().flatten().any(|row| row.epoch > node.epoch);
    let step = is_due.then(|| Step::Assign { node: id, slots: node.slots.clone() })?;
    Some(Proposal::step(step, Purpose::Join).guarded_by(guard::may_claim(cluster, node, &node.slots)))
}
