//! Which of the nodes that answered are this cluster's, and what they say of those that did not.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::agreement::Agreement;
use crate::model::{Absence, Absent, Holding, Node, NodeId, Record, SlotSet, Snapshot, Version};

pub type Nodes<'a> = BTreeMap<NodeId, &'a Node>;

/// A node that did not answer, as the others see it.
pub struct Missing<'a> {
    pub absent: &'a Absent,
    /// The highest epoch under which a view gives it slots, and those slots.
    pub epoch: u64,
    pub slots: SlotSet,
    /// What any view gives it, however outdated.
    pub slots_in_view: SlotSet,
    pub follows: Option<NodeId>,
    /// Redis marks it failed, or has seen another node at its address, after which it never will.
    pub failed: bool,
    /// Some node has a link to it and no doubt about it.
    pub heard: bool,
}

/// The recorded nodes that answer, and those that have joined them. One whose data was given up counts only while
/// another still knows it.
pub fn ours<'a>(snapshot: &'a Snapshot, record: &Record) -> Nodes<'a> {
    let knows_us = |node: &Node| node.view.peers.keys().any(|id| *id != node.id && record.nodes.contains_key(id));
    let recorded = record.nodes.iter().filter(|(_, recorded)| recorded.holding != Holding::GivenUp);
    let recorded = recorded.filter_map(|(id, _)| snapshot.nodes.get(id));
    let roots = recorded.filter(|node| !is_taken(node) || knows_us(node)).map(|node| node.id);
    reach(snapshot, roots, |node| !is_taken(node))
}

/// Only another cluster's agent sits beside it. A node that was reset by hand keeps its ID, and Redis finishes a
/// `CLUSTER MEET` with whichever node has come to the address.
fn is_taken(node: &Node) -> bool {
    node.agents.is_unattended && !node.agents.beside.is_empty()
}

/// The answering nodes that can be reached from `roots` through what each knows.
pub fn connected(snapshot: &Snapshot, roots: impl IntoIterator<Item = NodeId>) -> Nodes<'_> {
    reach(snapshot, roots, |_| true)
}

fn reach(snapshot: &Snapshot, roots: impl IntoIterator<Item = NodeId>, is_wanted: fn(&Node) -> bool) -> Nodes<'_> {
    let mut queue: Vec<_> = roots.into_iter().filter_map(|id| snapshot.nodes.get(&id)).collect();
    let mut found: Nodes = queue.iter().map(|node| (node.id, *node)).collect();
    let mut seen_views = BTreeSet::new();
    while let Some(node) = queue.pop() {
        if !seen_views.insert(Arc::as_ptr(&node.view)) {
            continue;
        }
        for peer in node.view.peers.keys().filter_map(|id| snapshot.nodes.get(id)) {
            let belongs = || peer.view.peers.contains_key(&node.id) || (peer.is_alone() && peer.is_empty());
            if !found.contains_key(&peer.id) && belongs() && is_wanted(peer) {
                found.insert(peer.id, peer);
                queue.push(peer);
            }
        }
    }
    found
}

/// The absent nodes that the record or one of our views names.
pub fn missing<'a>(
    snapshot: &'a Snapshot,
    record: Option<&Record>,
    agreement: &Agreement,
) -> BTreeMap<NodeId, Missing<'a>> {
    let describe = |(id, absent): (&NodeId, &'a Absent)| {
        let rows: Vec<_> = agreement.views().filter_map(|view| view.peers.get(id)).collect();
        if rows.is_empty() && record.is_none_or(|record| !record.nodes.contains_key(id)) {
            return None;
        }
        let claims = || rows.iter().filter(|row| !row.slots.is_empty());
        let epoch = claims().map(|row| row.epoch).max().unwrap_or(0);
        let missing = Missing {
            absent,
            epoch,
            slots: claims().filter(|row| row.epoch == epoch).map(|row| &row.slots).collect(),
            slots_in_view: claims().map(|row| &row.slots).collect(),
            follows: rows.iter().find_map(|row| row.follows),
            failed: rows.is_empty() || rows.iter().any(|row| row.failed || row.address.is_none()),
            heard: rows.iter().any(|row| row.is_heard()),
        };
        Some((*id, missing))
    };
    snapshot.absent.iter().filter_map(describe).collect()
}

/// The replica's link is up, but to another server at its dead primary's address, whose data it has copied.
pub fn is_overwritten(snapshot: &Snapshot, replica: &Node) -> bool {
    let known = replica.follows().and_then(|primary| replica.view.peers.get(&primary));
    let is_replaced = |primary: &Absent| {
        primary.why == Absence::Replaced
            || known.is_some_and(|row| row.address.is_none())
            || snapshot.nodes.values().any(|other| replica.upstream.as_ref() == Some(&other.address))
    };
    replica.in_sync() && replica.follows().and_then(|primary| snapshot.absent.get(&primary)).is_some_and(is_replaced)
}

/// The version of the cluster's primaries, if the node can neither read the data of any of them nor send them its own.
pub fn unreadable_for(nodes: &Nodes, node: &Node) -> Option<Version> {
    let mut versions = nodes.values().filter(|other| !other.slots.is_empty()).map(|other| other.version);
    let is_apart = |other: Version| !other.can_send_to(node.version) && !node.version.can_send_to(other);
    versions.clone().next().filter(|_| versions.all(is_apart))
}
