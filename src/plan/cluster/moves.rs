//! Which keys may lie between two shards, as the marks and the record show it.

use super::{Cluster, Shard};
use crate::model::{Node, NodeId, SlotSet, Transfer, TransferKind};

impl<'a> Cluster<'a> {
    /// The moves that may have been started, by this leader or an earlier one.
    pub fn recorded_moves(&self) -> impl Iterator<Item = &'a Transfer> + use<'a> {
        self.record.into_iter().flat_map(|record| &record.moves)
    }

    /// What is left of a recorded move, if no mark may show it. Redis does not replicate the marks, so once both ends
    /// have failed over, only the record knows that the target's successor may hold keys.
    pub fn orphaned(&self, transfer: &Transfer) -> Option<Transfer> {
        let (from, to) = (self.shard_of(transfer.from)?, self.shard_of(transfer.to)?);
        let slots = transfer.slots.intersect(&from.slots);
        let both = from.id != transfer.from && to.id != transfer.to;
        // The repair of such a move can be cut off before it has marked anything.
        let unfinished = transfer.kind == TransferKind::Repair && from.id != transfer.from && to.primary.is_some();
        let is_orphaned = (both || unfinished) && from.id != to.id && !slots.is_empty();
        is_orphaned.then_some(Transfer { from: from.id, to: to.id, slots, kind: TransferKind::Repair })
    }

    /// Slots that their owners still mark as migrating to this shard, by owner.
    pub fn inbound(&self, shard: &Shard) -> Vec<(NodeId, SlotSet)> {
        let sources = self.nodes.values().filter(|node| node.is_primary());
        let marks = sources.flat_map(|node| node.migrating.iter().map(move |(to, slots)| (node, *to, slots)));
        marks
            .filter(|(_, to, _)| self.successor(*to) == Some(shard.id))
            .map(|(node, _, slots)| (node.id, slots.intersect(&node.slots)))
            .collect()
    }

    /// The half-moved or disputed slots of which a shard may hold keys, but for those of a running move.
    pub fn open_on(&self, shard: &Shard, primary: &Node) -> SlotSet {
        let mut open = vec![primary.slots.union(&primary.open_slots()).intersect(&self.open)];
        if !self.open.is_empty() {
            open.extend(self.inbound(shard).into_iter().map(|(_, slots)| slots));
        }
        let unmarked = self.orphaned_moves.iter().filter(|one| one.from == shard.id || one.to == shard.id);
        open.iter().chain(unmarked.map(|transfer| &transfer.slots)).collect::<SlotSet>().minus(&self.moving)
    }
}
