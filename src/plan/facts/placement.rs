//! Who stays, and which shards survive.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::cluster::Cluster;
use super::shard::Shard;
use crate::model::{Absence, Node, NodeId, Spec};
use crate::plan::moves::allocation::{Allocation, Overflow};

/// The shape to work towards.
pub struct Placement {
    pub spec: Option<Spec>,
    /// The answering nodes that make up the spec's total.
    pub kept: BTreeSet<NodeId>,
    /// How many nodes the spec lacks, counting only those that answer.
    pub short: usize,
    /// The serving shards that remain. `None` holds the present shape, because it is no time to change it.
    pub survivors: Option<Vec<NodeId>>,
    /// Why a shrink is refused.
    pub refusal: Option<Overflow>,
}

/// Among equal indexes, those that would cost more to replace come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stake {
    Slots,
    Joined,
    Newcomer,
    Missing,
    Spare,
}

impl Placement {
    pub fn new(cluster: &Cluster) -> Self {
        let spec = cluster.spec();
        let ranked = rank(cluster, spec.is_some());
        let total = spec.map_or(ranked.len(), |spec| spec.total());
        let answers = |id: &NodeId| !cluster.missing.contains_key(id);
        let kept: BTreeSet<_> = ranked.into_iter().take(total).filter(answers).collect();
        let short = if spec.is_some() { total - kept.len() } else { 0 };
        let mut placement = Self { spec, kept, short, survivors: None, refusal: None };
        // A shard that cannot drain before its upgrade gets the next free node as its replica, if the spec has one left.
        // A longer hold would leave an updated node without a role, and so stop the upgrade.
        let replicas: usize = cluster.serving().map(|shard| shard.replicas.len()).sum();
        let lacks_replicas = spec.is_some_and(|spec| replicas < spec.replicas);
        let troubled = |shard: &Shard| {
            shard.primary().is_none()
                || is_stranded(cluster, shard)
                || (lacks_replicas && cluster.awaits_upgrade(shard))
        };
        if let Some(spec) =
            spec.filter(|_| short == 0 && cluster.unclaimed.is_empty() && !cluster.serving().any(troubled))
        {
            let survivors = placement.choose_survivors(cluster, spec);
            if cluster.serving().count() > survivors.len() {
                placement.refusal =
                    Allocation::towards(cluster, &survivors, 0, &[]).fits(cluster, spec.when_full).err();
            }
            placement.survivors = placement.refusal.is_none().then_some(survivors);
        }
        placement
    }

    /// The spec, if the shape is being changed towards it.
    pub fn target(&self) -> Option<(Spec, &[NodeId])> {
        self.spec.zip(self.survivors.as_deref())
    }

    pub fn keeps(&self, node: &Node) -> bool {
        self.kept.contains(&node.id)
    }

    /// How many copies each slot should have at least. With no spec, all that it has.
    pub fn copies(&self) -> usize {
        self.spec.map_or(usize::MAX, |spec| spec.copies())
    }

    /// Shards with more copies come first, or the others could not give them their slots. Each measure can only grow
    /// for a survivor and fall for a shard that drains, so the choice holds to the end of the move.
    fn choose_survivors(&self, cluster: &Cluster, spec: Spec) -> Vec<NodeId> {
        let mut shards: Vec<_> = cluster.serving().collect();
        shards.sort_by_cached_key(|shard| {
            let staying = shard.nodes().filter(|node| !cluster.is_leaving(node.id)).count().min(spec.copies());
            let kept = shard.nodes().filter(|node| self.keeps(node)).count().min(spec.copies());
            let index = shard.nodes().filter_map(|node| cluster.index(node.id)).min();
            (Reverse((staying, kept, shard.slots.len())), index, shard.id)
        });
        shards.iter().take(spec.primaries).map(|shard| shard.id).collect()
    }
}

/// Its primary is leaving, and it has no replica that stays and will get in sync.
pub fn is_stranded(cluster: &Cluster, shard: &Shard) -> bool {
    let is_heir = |node: &&Node| cluster.is_dependable(node.id) && !is_hopeless(shard, node);
    shard.serving && cluster.is_leaving(shard.id) && !shard.replicas.iter().any(is_heir)
}

/// Waiting will not get the replica in sync.
pub fn is_hopeless(shard: &Shard, replica: &Node) -> bool {
    replica.health.cannot_sync() || shard.has_outgrown(replica)
}

/// The nodes in the order in which they are kept: Nomad stops the highest indexes first.
fn rank(cluster: &Cluster, with_newcomers: bool) -> Vec<NodeId> {
    let mut ranked = Vec::new();
    for node in cluster.nodes.values() {
        ranked.push((node.id, if node.slots.is_empty() { Stake::Joined } else { Stake::Slots }));
    }
    for id in cluster.newcomers.keys().filter(|_| with_newcomers) {
        ranked.push((*id, if cluster.is_spare(*id) { Stake::Spare } else { Stake::Newcomer }));
    }
    ranked.retain(|(id, _)| !cluster.is_leaving(*id));
    // A missing node holds its place for a while, so that a restart does not reshuffle the cluster.
    let taken: BTreeSet<_> = ranked.iter().filter_map(|(id, _)| cluster.index(*id)).collect();
    for (id, missing) in &cluster.missing {
        let absent = missing.absent;
        let expected =
            absent.why.is_alive() || (absent.why != Absence::Replaced && absent.since < cluster.snapshot.grace);
        if expected && cluster.index(*id).is_none_or(|index| !taken.contains(&index)) {
            ranked.push((*id, Stake::Missing));
        }
    }
    ranked.sort_by_cached_key(|&(id, stake)| {
        // A node that someone else runs is never removed, so it must not push one of ours into its place.
        let ours = cluster.host(id).is_some() || stake == Stake::Missing;
        (ours, cluster.index(id).unwrap_or(u32::MAX), stake, id)
    });
    ranked.into_iter().map(|(id, _)| id).collect()
}
