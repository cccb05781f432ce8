//! Tells a node with old copies of the cluster's keys from one with keys that the cluster lacks, by their names.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Node, NodeId, SLOT_COUNT, SlotSet, Snapshot};
use crate::redis::{Connection, Error};

const SLOTS_AT_ONCE: usize = 256;
const KEYS_OF_A_SLOT: u64 = 2;
const KEYS_SAMPLED: usize = 128;
/// One key in so many must be the cluster's too. The others may have been deleted or have expired since.
const LEAST_SHARE: usize = 10;

/// For [`Snapshot::akin`].
pub async fn find(snapshot: &Snapshot, connections: &BTreeMap<NodeId, Connection>) -> BTreeSet<NodeId> {
    let mut akin = BTreeSet::new();
    for node in snapshot.doubtful_disks() {
        if matches!(shares_keys(snapshot, connections, node).await, Ok(true)) {
            akin.insert(node.id);
        }
    }
    akin
}

/// For [`Snapshot::old_copies`].
pub async fn old_copies(snapshot: &Snapshot, connections: &BTreeMap<NodeId, Connection>) -> BTreeMap<NodeId, SlotSet> {
    let mut found = BTreeMap::new();
    for shard in snapshot.record.get().iter().flat_map(|record| record.shards.values()) {
        let primary =
            snapshot.nodes.get(&shard.primary).filter(|node| node.is_primary() && !shard.old_copies.is_empty());
        let Some((primary, connection)) = primary.zip(connections.get(&shard.primary)) else { continue };
        let left = connection.filled(&shard.old_copies).await;
        let marked = shard.old_copies.intersect(&primary.open_slots());
        found.insert(primary.id, left.map_or_else(|_| shard.old_copies.clone(), |left| left.union(&marked)));
    }
    found
}

/// Each owner of the node's slots must have its share: one of them may have restarted without its data.
async fn shares_keys(
    snapshot: &Snapshot,
    connections: &BTreeMap<NodeId, Connection>,
    node: &Node,
) -> Result<bool, Error> {
    let Some((own, record)) = connections.get(&node.id).zip(snapshot.record.get()) else { return Ok(false) };
    let (sample, mut judged) = (sample(own).await?, 0);
    for (owner, connection) in record.nodes.keys().filter_map(|id| snapshot.nodes.get(id).zip(connections.get(id))) {
        let owned = sample.iter().filter(|(slot, _)| owner.slots.contains(*slot));
        let names: Vec<_> = owned.map(|(_, name)| name.as_slice()).collect();
        let shared = connection.weigh_keys(names.iter().copied()).await?.into_iter().flatten().count();
        if shared * LEAST_SHARE < names.len() {
            return Ok(false);
        }
        judged += names.len();
    }
    Ok(judged > 0)
}

/// Some of a node's keys, each with its slot, from all over the slots.
async fn sample(node: &Connection) -> Result<Vec<(u16, Vec<u8>)>, Error> {
    let (stride, mut sample) = (SLOT_COUNT / SLOTS_AT_ONCE, Vec::new());
    for first in 0..stride {
        let limits: Vec<_> = (first..SLOT_COUNT).step_by(stride).map(|slot| (slot as u16, KEYS_OF_A_SLOT)).collect();
        for ((slot, _), names) in limits.iter().zip(node.list_keys(&limits).await?) {
            sample.extend(names.into_iter().map(|name| (*slot, name)));
        }
        if sample.len() >= KEYS_SAMPLED {
            break;
        }
    }
    Ok(sample)
}
