//! Whether one node has the data of another. The same verdict guards a promotion, and every step that makes a node
//! drop its copy. What is not known never counts as proven.

use super::nodes;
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

/// The node has nothing that the primary did not send it. Its word that it is in sync proves nothing: a node that was
/// frozen says so of a process that has ended since.
pub fn has_nothing_more(primary: &Node, node: &Node) -> bool {
    let is_continued = |(parent, end): &(String, u64)| *parent == node.stream.id && *end >= node.offset;
    node.keys == 0 || primary.stream.id == node.stream.id || primary.stream.parent.as_ref().is_some_and(is_continued)
}

/// Whether a primary has gone on from what a replica or an earlier primary of its shard holds. It has, unless it has
/// started again since.
pub fn of_primary(snapshot: &Snapshot, record: Option<&Record>, primary: &Node, replica: &Node) -> Freshness {
    let restart = primary_restart(snapshot, record, Some(primary), replica.id);
    let Some(restart) = restart.filter(|_| !has_nothing_more(primary, replica)) else { return Freshness::Proven };
    // A dump names its place in the stream, though Redis 6.2 reads that only on a replica. An append-only file names none.
    let are_dumps = !primary.health.is_appending && !replica.health.is_appending && replica.offset > 1;
    match primary.stream.parent.as_ref().filter(|_| are_dumps) {
        Some((parent, _)) if *parent == replica.stream.id => Freshness::Behind,
        Some(_) => Freshness::Unknown,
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
        let keys = keys_at_start(snapshot, primary);
        let was_behind = recorded(member).is_none_or(|known| known.holding != Holding::Copy);
        has_restarted(record, primary).unwrap_or(keys == 0 && primary.keys == 0).then_some(Restart {
            keys,
            was_behind,
            from_dump: !primary.health.is_appending,
        })
    };
    let worse =
        |one: Restart, other: Restart| Restart { from_dump: one.from_dump || other.from_dump, ..one.min(other) };
    primary.and_then(restart).into_iter().chain(recorded(member).and_then(|known| known.primary_restart)).reduce(worse)
}

/// The primary has just been found to have started again, empty or from a dump, which is as old as its last save.
pub fn may_have_lost_writes(snapshot: &Snapshot, record: Option<&Record>, primary: &Node) -> bool {
    has_restarted(record, primary) == Some(true)
        && (!primary.health.is_appending || keys_at_start(snapshot, primary) == 0)
}

/// Whether the record knows another process of the node than this one. `None` if it knows none.
fn has_restarted(record: Option<&Record>, node: &Node) -> Option<bool> {
    Some(*record?.nodes.get(&node.id)?.process.as_ref()? != ProcessId::of(node))
}

/// Its agent may have read it before clients filled it.
fn keys_at_start(snapshot: &Snapshot, node: &Node) -> u64 {
    let starts = snapshot.members.iter().filter_map(|member| member.start.as_ref());
    let process = ProcessId::of(node);
    starts
        .filter(|start| start.process == process)
        .map(|start| start.keys)
        .fold(node.health.most_keys_at_start, u64::min)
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

/// A replica has synced, or has keys all the same.
pub fn has_data(snapshot: &Snapshot, replica: &Node) -> bool {
    is_synced(snapshot, replica) || replica.keys > 0
}

/// It has had a full sync from its own primary, and none from another server at that one's address.
pub fn is_synced(snapshot: &Snapshot, replica: &Node) -> bool {
    replica.has_synced() && !nodes::is_overwritten(snapshot, replica)
}

/// Orders the replicas of a shard by how much of its `primary`'s data they have. More is greater.
pub fn rank(snapshot: &Snapshot, primary: NodeId, replica: &Node) -> (bool, bool, u64) {
    (replica.follows() == Some(primary), is_synced(snapshot, replica), replica.offset)
}
