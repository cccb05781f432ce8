//! Who has taken whose place, as far as the nodes and the record can tell.

use super::Cluster;
use crate::model::{Node, NodeId, SlotSet};

impl<'a> Cluster<'a> {
    /// The present primary of the shard that `node` is or was in. It is missing if nobody has taken over.
    /// `None` for an unknown node, and when a snapshot taken in the middle of a failover shows a circle.
    pub fn successor(&self, mut node: NodeId) -> Option<NodeId> {
        // The trail of a missing node can end in a circle, or at a node that has been forgotten.
        let mut last_known = None;
        for _ in 0..8 {
            let next = match (self.nodes.get(&node), self.missing.get(&node)) {
                (Some(live), _) => live.follows(),
                (None, Some(missing)) => {
                    last_known.get_or_insert(node);
                    self.heir(node).or(missing.follows).filter(|_| missing.slots.is_empty())
                }
                (None, None) if self.heir(node).is_none() => break,
                (None, None) => self.heir(node),
            };
            match next {
                Some(next) => node = next,
                None => return Some(node),
            }
        }
        last_known
    }

    /// Who, by the record, has the place of a missing node, or had it last.
    pub fn heir(&self, node: NodeId) -> Option<NodeId> {
        let noted = self.recorded(node).map(|recorded| recorded.shard).filter(|shard| *shard != node);
        self.heirs.get(&node).copied().or(noted)
    }

    /// The answering primary that has taken a missing node's place, and not merely had it before.
    pub fn living_heir(&self, node: NodeId) -> Option<&'a Node> {
        let heir = self.shard_of(self.heir(node)?)?.primary;
        heir.filter(|heir| self.missing.contains_key(&node) && self.may_succeed(heir.epoch, node))
    }

    /// Who, by the record, has taken the place of a primary that answers and still claims that one's slots.
    pub fn unheard_heir(&self, node: NodeId) -> Option<NodeId> {
        let (old, heir) = (self.nodes.get(&node)?, self.shard_of(self.recorded(node)?.shard)?);
        (heir.id != node && heir.slots.overlaps(&old.slots)).then_some(heir.id)
    }

    /// Finds the recorded replicas that are primaries now. Of two in one shard, the later is the heir.
    pub(super) fn find_heirs(&mut self) {
        let epoch_as_primary = |id| match self.nodes.get(id) {
            Some(node) => (node.is_primary() && !node.is_alone()).then_some(node.epoch),
            None => self.missing.get(id).filter(|missing| !missing.slots.is_empty()).map(|missing| missing.epoch),
        };
        let replicas = self.record.iter().flat_map(|record| &record.nodes).filter(|(id, was)| was.shard != **id);
        let mut promoted: Vec<_> =
            replicas.filter_map(|(id, was)| Some((epoch_as_primary(id)?, was.shard, *id))).collect();
        promoted.retain(|(epoch, old, _)| self.may_succeed(*epoch, *old));
        promoted.sort_unstable();
        self.heirs = promoted.into_iter().map(|(_, old, heir)| (old, heir)).collect();
    }

    /// A primary with a lower epoch than a missing one is no heir, but a predecessor that has come back.
    fn may_succeed(&self, epoch: u64, old: NodeId) -> bool {
        self.missing.get(&old).is_none_or(|old| epoch >= old.epoch)
    }

    /// Takes from a dead primary's slots those that its successor does not claim, and the replica of another dead one
    /// would. A view that missed their move keeps them under the epoch that the former owner reached afterwards.
    pub fn less_given_away(&self, dead: NodeId, epoch: u64, slots: SlotSet) -> SlotSet {
        let shard = |id| self.recorded(id).map(|recorded| recorded.shard);
        let is_kin = |id| id == dead || shard(id) == Some(dead) || shard(dead) == Some(id);
        let succeeds = |node: &&Node| is_kin(node.id) && node.epoch > epoch && !node.slots.is_empty();
        if slots.is_empty() || !self.nodes.values().any(succeeds) {
            return slots;
        }
        let claims = self.nodes.values().filter(|node| node.keys > 0).filter_map(|replica| {
            let primary = replica.follows().filter(|id| *id != dead && self.snapshot.absent.contains_key(id))?;
            let is_other_shard = shard(primary).is_some_and(|other| other != dead && Some(other) != shard(dead));
            replica.view.peers.get(&primary).filter(|_| is_other_shard)
        });
        // Slots that came to it are another matter: its successor has their keys, with or without the news.
        let came: SlotSet = self.recorded_moves().filter(|one| is_kin(one.to)).map(|one| &one.slots).collect();
        slots.minus(&claims.map(|claim| &claim.slots).collect::<SlotSet>().minus(&came))
    }

    /// What a primary still claims, though a former replica took it over, fell silent, and has a copy that answers.
    /// Redis may never tell the primary: it takes the others' word only with an epoch that is new to it.
    pub(super) fn passed_on(&self, primary: &Node) -> SlotSet {
        let was_replica = |id: &&NodeId| primary.view.peers.get(id).is_some_and(|row| row.follows == Some(primary.id));
        let claims = self.snapshot.absent.keys().filter(was_replica).flat_map(|successor| {
            let is_copy = |node: &&&Node| node.follows() == Some(*successor) && (node.has_synced() || node.keys > 0);
            self.nodes.values().filter(is_copy).filter_map(|copy| copy.view.peers.get(successor)).collect::<Vec<_>>()
        });
        claims.filter(|claim| claim.epoch > primary.epoch).map(|claim| &claim.slots).collect()
    }
}
