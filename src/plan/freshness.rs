//! Whether one node has the data of another. The same verdict guards a promotion, and every step that makes a node
//! drop its copy. What is not known never counts as proven.

use super::membership;
use crate::model::{Absent, Node, NodeId, ProcessId, Record, SlotSet, Snapshot};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    Proven,
    Behind,
    Unknown,
}

fn by_offset(reached: u64, due: Option<u64>) -> Freshness {
    match due {
        Some(due) if reached >= due => Freshness::Proven,
        Some(_) => Freshness::Behind,
        None => Freshness::Unknown,
    }
}

/// Whether a replica has what its primary had until its last seconds. A replica that was frozen reports a link that
/// has only just gone down, so its own word proves nothing.
pub fn of_replica(replica: &Node, primary: &Absent) -> Freshness {
    by_offset(replica.offset, primary.offset)
}

/// Whether a primary has gone on from what a replica of its shard holds. It has, unless it has started again since.
pub fn of_primary(record: Option<&Record>, primary: &Node, replica: &Node) -> Freshness {
    let Some(keys) = primary_restarted_with(record, Some(primary), replica.id).filter(|_| !replica.in_sync()) else {
        return Freshness::Proven;
    };
    match &primary.stream.parent {
        _ if replica.keys == 0 || primary.stream.id == replica.stream.id => Freshness::Proven,
        Some((parent, end)) if *parent == replica.stream.id => by_offset(*end, Some(replica.offset)),
        // An append-only file names no stream. A primary with its own has all that it ever sent.
        _ if keys >= replica.keys.div_ceil(2) => Freshness::Proven,
        _ => Freshness::Unknown,
    }
}

/// For [`Recorded::primary_restarted_with`](crate::model::Recorded::primary_restarted_with). A process that no leader
/// has seen before may be a new one.
pub fn primary_restarted_with(record: Option<&Record>, primary: Option<&Node>, member: NodeId) -> Option<u64> {
    let recorded = |id| record?.nodes.get(&id);
    let is_new =
        |node: &&Node| recorded(node.id).and_then(|known| known.process.as_ref()) != Some(&ProcessId::of(node));
    let now = primary.filter(is_new).map(|node| node.keys.saturating_add(node.health.dropped_keys));
    now.into_iter().chain(recorded(member).and_then(|known| known.primary_restarted_with)).min()
}

/// The slots that a node was already importing when a leader first saw its process, having seen the one before.
pub fn marked_at_start(record: Option<&Record>, node: &Node) -> SlotSet {
    let importing: SlotSet = node.importing.values().collect();
    match record.and_then(|record| record.nodes.get(&node.id)).and_then(|known| Some((known.process.as_ref()?, known)))
    {
        Some((process, known)) if *process == ProcessId::of(node) => known.marked_at_start.intersect(&importing),
        Some(_) => importing,
        None => SlotSet::default(),
    }
}

/// Orders the replicas of a shard by how much of its `primary`'s data they have. More is greater.
pub fn rank(snapshot: &Snapshot, primary: NodeId, replica: &Node) -> (bool, bool, u64) {
    let is_synced = replica.has_synced() && !membership::is_overwritten(snapshot, replica);
    (replica.follows() == Some(primary), is_synced, replica.offset)
}
