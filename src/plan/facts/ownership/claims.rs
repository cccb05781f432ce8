//! Finds each shard's latest primary: the one with the highest epoch, whether it answers or is only remembered.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::lineage::{Lineage, Lineages};
use crate::model::{Holding, Node, NodeId, SlotSet};
use crate::plan::facts::nodes::{Missing, Nodes};

/// A node's claim to be a shard's primary.
pub struct Claim<'a> {
    pub id: NodeId,
    /// `None` if it does not answer. Its epoch and slots are then what the record and the others know.
    pub node: Option<&'a Node>,
    pub epoch: u64,
    pub slots: SlotSet,
    /// Its shard's position among the lineages.
    pub home: usize,
    /// No claim in that shard is stronger.
    pub is_latest: bool,
}

/// Every claim, the strongest first. A claimant that fits no remembered shard is added as a new one.
pub fn rank<'a>(nodes: &Nodes<'a>, missing: &BTreeMap<NodeId, Missing>, lineages: &mut Lineages) -> Vec<Claim<'a>> {
    let recorded_epoch = |id| lineages.home(id).filter(|home| home.primary == id).map(|home| home.epoch);
    let claim =
        |id, node, epoch, slots: &SlotSet| Claim { id, node, epoch, slots: slots.clone(), home: 0, is_latest: false };
    let mut claims = Vec::new();
    for node in nodes.values().filter(|node| node.is_primary()) {
        // A replica that succeeds a move's target may have keys before it has any slot.
        let is_successor = recorded_epoch(node.id).is_some() || lineages.holding(node.id) == Holding::Copy;
        if !node.slots.is_empty() || (is_successor && !node.is_alone()) {
            claims.push(claim(node.id, Some(*node), node.epoch, &node.slots));
        }
    }
    for (&id, missing) in missing.iter().filter(|(id, _)| lineages.holding(**id) != Holding::GivenUp) {
        if let Some(epoch) = recorded_epoch(id).max((!missing.slots.is_empty()).then_some(missing.epoch)) {
            claims.push(claim(id, None, epoch, &missing.slots));
        }
    }
    // Of two rivals in one epoch the silent one goes first, since only its writes are at risk of being dropped unseen.
    claims.sort_by_key(|claim| (Reverse(claim.epoch), claim.node.map(|node| node.slots.is_empty()), claim.id));
    let mut is_led = vec![false; lineages.all.len() + claims.len()];
    for claim in &mut claims {
        claim.home = home(claim, lineages).unwrap_or_else(|| lineages.add(Lineage::unnamed(claim.id)));
        claim.is_latest = !std::mem::replace(&mut is_led[claim.home], true);
    }
    claims
}

/// The shard that the record puts a claimant in, unless its slots show that it has gone to another since.
fn home(claim: &Claim, lineages: &Lineages) -> Option<usize> {
    let fits = |home: &usize| {
        let lineage = &lineages.all[*home];
        lineage.primary == claim.id || claim.slots.is_empty() || lineage.range().overlaps(&claim.slots)
    };
    lineages.homes.get(&claim.id).copied().filter(fits).or_else(|| {
        let shared = lineages.all.iter().map(|lineage| lineage.slots.intersect(&claim.slots).len());
        let (home, shared) = shared.enumerate().filter(|(_, shared)| *shared > 0).max_by_key(|(_, shared)| *shared)?;
        // With a few of a shard's slots and a later epoch, it is a new shard that was made by hand.
        let lineage = &lineages.all[home];
        (claim.epoch <= lineage.epoch || 2 * shared > lineage.slots.len()).then_some(home)
    })
}
