//! Compares what each node says of itself with what the others believe.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::model::{Node, NodeId, SlotSet, Snapshot, View};

/// How well a view shows a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sight {
    Right,
    /// It is not in the view, or there is no link to it.
    Unlinked,
    /// Its role, slots or epoch are out of date, or it is marked failed.
    Stale,
}

/// Who is seen wrongly, and by whom.
pub struct Agreement<'a> {
    /// The nodes, grouped by the view that they share.
    viewers: Vec<Vec<&'a Node>>,
    moving: SlotSet,
    /// Their epochs rise with every slot that they take.
    targets: BTreeSet<NodeId>,
    /// Each node that is seen wrongly, with the groups of viewers that do so.
    doubts: BTreeMap<NodeId, Vec<(usize, Sight)>>,
}

impl<'a> Agreement<'a> {
    pub fn new(nodes: &BTreeMap<NodeId, &'a Node>, snapshot: &Snapshot, moving: &SlotSet) -> Self {
        let mut positions = BTreeMap::new();
        let mut viewers: Vec<Vec<&Node>> = Vec::new();
        for node in nodes.values() {
            let position = *positions.entry(Arc::as_ptr(&node.view)).or_insert(viewers.len());
            viewers.resize_with(viewers.len().max(position + 1), Vec::new);
            viewers[position].push(node);
        }
        let targets = snapshot.moving.iter().map(|transfer| transfer.to).collect();
        let mut agreement = Self { viewers, moving: moving.clone(), targets, doubts: BTreeMap::new() };
        for node in nodes.values() {
            let sights = agreement.viewers.iter().map(|group| agreement.sight(&group[0].view, node));
            let wrong: Vec<_> = sights.enumerate().filter(|(_, sight)| *sight != Sight::Right).collect();
            if !wrong.is_empty() {
                agreement.doubts.insert(node.id, wrong);
            }
        }
        agreement
    }

    /// Each distinct view.
    pub fn views(&self) -> impl Iterator<Item = &'a View> + '_ {
        self.viewers.iter().map(|group| &*group[0].view)
    }

    pub fn sight(&self, view: &View, node: &Node) -> Sight {
        let Some(peer) = view.peers.get(&node.id).filter(|peer| peer.connected) else { return Sight::Unlinked };
        let slots = peer.slots == node.slots || peer.slots.minus(&self.moving) == node.slots.minus(&self.moving);
        // Redis 7.2 lets a new replica of the same shard set its primary's epoch back, and peers keep the higher one. With
        // its first slots that primary takes a new one anyway.
        let is_set_back = node.slots.is_empty() && peer.epoch > node.epoch;
        let epoch = !node.is_primary() || peer.epoch == node.epoch || is_set_back || self.targets.contains(&node.id);
        if slots && epoch && peer.follows == node.follows() && !peer.failed { Sight::Right } else { Sight::Stale }
    }

    pub fn sees(&self, viewer: &Node, node: &Node) -> bool {
        self.sight(&viewer.view, node) == Sight::Right
    }

    /// The nodes that somebody sees wrongly.
    pub fn doubted(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.doubts.keys().copied()
    }

    /// Who sees the node wrongly, and how.
    pub fn doubters(&self, node: NodeId) -> impl Iterator<Item = (&'a Node, Sight)> + '_ {
        let groups = self.doubts.get(&node).into_iter().flatten();
        groups.flat_map(|(group, sight)| self.viewers[*group].iter().map(|viewer| (*viewer, *sight)))
    }

    /// Every primary with a vote sees the node as it is. A newcomer that is still learning holds nobody up.
    pub fn among_voters(&self, node: NodeId) -> bool {
        self.doubters(node).all(|(viewer, _)| viewer.slots.is_empty())
    }
}
