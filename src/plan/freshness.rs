//! Whether one node has the data of another. The same verdict guards a promotion, and every step that makes a node
//! drop its copy. What is not known never counts as proven.

use super::membership;
use crate::model::{Absent, Holding, Node, NodeId, ProcessId, Record, Restart, SlotSet, Snapshot};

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
pub fn of_primary(snapshot: &Snapshot, record: Option<&Record>, primary: &Node, replica: &Node) -> Freshness {
    let has_nothing_more = replica.in_sync() || replica.keys == 0 || primary.stream.id == replica.stream.id;
    let Some(restart) = primary_restart(snapshot, record, Some(primary), replica.id).filter(|_| !has_nothing_more)
    else {
        return Freshness::Proven;
    };
    // A dump names its place in the stream, though Redis 6.2 reads that only on a replica. An append-only file names none.
    let are_dumps = !primary.health.is_appending && !replica.health.is_appending && replica.offset > 1;
    match primary.stream.parent.as_ref().filter(|_| are_dumps) {
        Some((parent, end)) if *parent == replica.stream.id => by_offset(*end, Some(replica.offset)),
        Some(_) if !restart.was_behind => Freshness::Unknown,
        // A primary with its own disk has all that it ever sent.
        _ if restart.keys >= replica.keys.div_ceil(if restart.was_behind { 10 } else { 2 }) => Freshness::Proven,
        _ => Freshness::Unknown,
    }
}

/// For [`Recorded::primary_restart`](crate::model::Recorded::primary_restart). A primary that no leader has seen before
/// counts as started again only if it is empty.
pub fn primary_restart(
    snapshot: &Snapshot,
    record: Option<&Record>,
    primary: Option<&Node>,
    member: NodeId,
) -> Option<Restart> {
    let recorded = |id| record?.nodes.get(&id);
    let restart = |primary: &Node| {
        let process = ProcessId::of(primary);
        let by_its_agent =
            snapshot.members.iter().filter_map(|member| member.start.as_ref()).find(|start| start.process == process);
        let now = primary.keys.saturating_add(primary.health.dropped_keys);
        let before = recorded(primary.id).and_then(|known| known.process.as_ref());
        let keys =
            if primary.health.has_started_empty { 0 } else { by_its_agent.map_or(now, |start| start.keys.min(now)) };
        let was_behind = recorded(member).is_none_or(|known| known.holding != Holding::Copy);
        before.map_or(now == 0, |before| *before != process).then_some(Restart { keys, was_behind })
    };
    primary.and_then(restart).into_iter().chain(recorded(member).and_then(|known| known.primary_restart)).min()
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
