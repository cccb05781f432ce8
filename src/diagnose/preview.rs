//! What a spec would come to in the end, from a stored status and by the planner's own rules.

use bytesize::ByteSize;

use super::explain::plan_and_explain;
use super::imagined::snapshot_of;
use super::waiting;
use crate::model::{
    Address, Condition, Memory, NodeId, NodeStatus, Reason, Sizes, SlotSet, Snapshot, Spec, SpecState, Standing,
    Status, Weight,
};
use crate::plan::facts::{Cluster, Placement};
use crate::plan::moves::allocation::Share;
use crate::plan::moves::reshard;
use crate::plan::promotion::planned;
use crate::plan::replicas::assignment;
use crate::plan::safety::Waiting;

/// The whole of a change, not only its next steps.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Preview {
    /// Primaries that hand their role over, each with the replica that takes it.
    pub failovers: Vec<(NodeId, NodeId)>,
    pub moves: Vec<PreviewMove>,
    /// Nodes of the cluster that end as spares.
    pub spares: Vec<NodeId>,
    /// Empty nodes that join.
    pub joining: Vec<NodeId>,
    /// How many more nodes must be started. The rest is previewed as if they had been.
    pub nodes_missing: usize,
    /// About what the targets will evict to make room.
    pub evicted: Weight,
    /// What stands in the way.
    pub conditions: Vec<Condition>,
}

/// Slots that change shard, with an estimate of what they hold.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct PreviewMove {
    pub from: NodeId,
    /// `None` is a node that is still to be freed or started.
    pub to: Option<NodeId>,
    pub slots: usize,
    pub keys: u64,
    pub bytes: u64,
}

/// Previews `spec` on the cluster that `status` shows.
pub fn preview(status: &Status, spec: Spec) -> Preview {
    let imagine = |rows: &[NodeStatus]| Snapshot {
        spec: SpecState { good: Some(spec), ..SpecState::default() },
        sizes: Sizes { outdated: false, ..status.sizes.clone() },
        ..snapshot_of(rows, status.identity)
    };
    let snapshot = imagine(&status.nodes);
    let nodes_missing = Placement::new(&Cluster::new(&snapshot, snapshot.record.get())).short;
    // A status shows no views, marks or keys of ours, so only the leader knows of trouble with those.
    let recomputed = |reason| {
        matches!(reason, Reason::TooFewNodes | Reason::WouldNotFit | Reason::ReplicasMissing | Reason::VersionOrder)
    };
    let mut conditions = plan_and_explain(&snapshot).conditions;
    conditions.retain(|condition| recomputed(condition.reason) && condition.reason != Reason::ReplicasMissing);
    let is_in_the_way = |one: &&Condition| one.is_blocking() || one.reason == Reason::Paused;
    conditions.extend(status.conditions.iter().filter(is_in_the_way).filter(|one| !recomputed(one.reason)).cloned());
    conditions.sort();
    let mut preview = Preview { nodes_missing, conditions, ..Preview::default() };

    let Some(model) = status.nodes.iter().find(|row| row.version.is_some()) else { return preview };
    let imagined = (0..nodes_missing as u16).map(|number| {
        let mut id = [0; 20];
        id[..2].copy_from_slice(&number.to_be_bytes());
        let host = format!("new-{number}");
        NodeStatus {
            id: Some(NodeId(id)),
            address: Some(Address { host: host.clone(), port: 1 }),
            host: Some(host),
            zone: None,
            index: None,
            allocation: None,
            role: Standing::Newcomer,
            primary: None,
            slots: SlotSet::default(),
            keys: 0,
            memory: Memory { used: 0, data: 0, ..model.memory },
            agent: true,
            leaving: false,
            ..model.clone()
        }
    });
    let rows: Vec<_> = status.nodes.iter().cloned().chain(imagined).collect();
    let full = imagine(&rows);
    let cluster = Cluster::new(&full, full.record.get());
    let placement = Placement::new(&cluster);
    let refusal = placement.refusal.clone().map(Waiting::WouldNotFit);
    preview.conditions.extend(refusal.map(|why| waiting::condition(&cluster, &why)));
    preview.conditions.sort();
    preview.conditions.dedup();
    let is_real = |id: &NodeId| snapshot.nodes.contains_key(id);
    preview.joining =
        cluster.newcomers.keys().filter(|id| placement.kept.contains(id)).copied().filter(is_real).collect();
    let Some((_, survivors)) = placement.target().filter(|_| !cluster.nodes.is_empty()) else { return preview };

    let assignment = assignment::choose(&cluster, &placement, |_| false);
    let retired = |id: &&NodeId| !placement.kept.contains(id) && cluster.is_managed(**id);
    preview.spares = cluster.nodes.keys().filter(retired).copied().collect();
    // A shard with no node that stays gets one of those that are assigned, released or drained.
    let drained = cluster.serving().filter(|shard| !survivors.contains(&shard.id)).flat_map(|shard| shard.nodes());
    let released = assignment.release.iter().map(|(id, _)| *id);
    let mut freed = released.chain(drained.filter(|node| placement.keeps(node)).map(|node| node.id));
    for shard in survivors.iter().filter(|id| !placement.kept.contains(id)).filter_map(|id| cluster.shards.get(id)) {
        let own = planned::heir(&cluster, shard, |node| placement.keeps(node)).ok();
        let assigned = assignment.attach.iter().find(|one| one.primary == shard.id).map(|one| one.node);
        let heir = own.map(|node| node.id).or(assigned).or_else(|| freed.next());
        preview.failovers.extend(heir.map(|to| (shard.id, to)));
    }
    let (allocation, _) = reshard::allocate(&cluster, &placement, &assignment, &[]);
    preview.evicted = allocation.evicted(&cluster);
    for share in allocation.shares() {
        let weight = share.weight(&cluster);
        preview.conditions.extend(obstacle(&cluster, spec, &share));
        preview.moves.push(PreviewMove {
            from: share.from,
            to: share.to.filter(is_real),
            slots: share.slots.len(),
            keys: weight.keys,
            bytes: weight.bytes,
        });
    }
    preview
}

/// A key that will stop this move, where it has to go by `MIGRATE`.
fn obstacle(cluster: &Cluster, spec: Spec, share: &Share) -> Option<Condition> {
    let source = cluster.nodes.get(&share.from)?;
    let target = share.to.and_then(|to| cluster.snapshot.nodes.get(&to)).unwrap_or(source);
    let is_atomic = spec.max_keys_per_second.is_none() && source.version.migrates_atomically_to(target.version);
    let mut portions = cluster.snapshot.sizes.portions.iter().filter(|_| !is_atomic);
    let portion = portions.find(|portion| portion.blocks_migrate && portion.slots.overlaps(&share.slots))?;
    Some(Reason::MoveFailed.blocks(
        format!(
            "the move from {} will stop at {}, where a key of about {} is too large for MIGRATE",
            cluster.name(source.id),
            portion.slots.describe(),
            ByteSize(portion.largest_key)
        ),
        "Split or delete that key first, or raise cluster-node-timeout. Redis 8.4 and Valkey 9 move it atomically, \
         unless max-keys-per-second is set",
    ))
}
