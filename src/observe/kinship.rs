//! Tells a node that died just after its reset from one that was started in its place on other data, by its keys' names.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Node, NodeId, Snapshot};
use crate::redis::{Connection, Error};

const SLOTS_SAMPLED: usize = 64;
const KEYS_OF_A_SLOT: u64 = 2;
/// One key in so many must be the cluster's too. The others may have been deleted or have expired since.
const LEAST_SHARE: usize = 10;

/// For [`Snapshot::akin`].
pub async fn find(snapshot: &Snapshot, connections: &BTreeMap<NodeId, Connection>) -> BTreeSet<NodeId> {
    let mut akin = BTreeSet::new();
    for member in snapshot.members.iter().filter(|member| snapshot.was_reset_at(member)) {
        if let Some(node) = member.node.and_then(|id| snapshot.nodes.get(&id))
            && node.keys > 0
            && node.is_outside_any_cluster()
            && matches!(shares_keys(snapshot, connections, node).await, Ok(true))
        {
            akin.insert(node.id);
        }
    }
    akin
}

async fn shares_keys(
    snapshot: &Snapshot,
    connections: &BTreeMap<NodeId, Connection>,
    node: &Node,
) -> Result<bool, Error> {
    let Some((own, record)) = connections.get(&node.id).zip(snapshot.record.get()) else { return Ok(false) };
    // As it starts, a server claims every slot that has keys and no owner.
    let slots = node.slots.iter().step_by(node.slots.len().div_ceil(SLOTS_SAMPLED).max(1));
    let limits: Vec<_> = slots.map(|slot| (slot, KEYS_OF_A_SLOT)).collect();
    let lists = own.list_keys(&limits).await?;
    let mut shared = 0;
    for (owner, connection) in record.nodes.keys().filter_map(|id| snapshot.nodes.get(id).zip(connections.get(id))) {
        let owned = limits.iter().zip(&lists).filter(|((slot, _), _)| owner.slots.contains(*slot));
        let names: Vec<_> = owned.flat_map(|(_, names)| names).map(Vec::as_slice).collect();
        shared += connection.weigh_keys(names.into_iter()).await?.into_iter().flatten().count();
    }
    Ok(shared > 0 && shared * LEAST_SHARE >= lists.iter().map(Vec::len).sum())
}
