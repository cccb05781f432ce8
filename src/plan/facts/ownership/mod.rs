//! The one place that says which shard owns each slot, who its primary is, and what state it is in. It starts from what
//! the record remembers, and takes in what the nodes show has happened since. No rule weighs epochs by itself.

mod claims;
mod lineage;
mod slots;

use std::collections::BTreeMap;

use super::agreement::Agreement;
use super::freshness;
use super::nodes::{Missing, Nodes};
use super::ownership::lineage::Lineages;
use super::shard::{Shard, State};
use crate::model::{Node, NodeId, Record, SlotSet, Snapshot};

/// A chain of replicas that is longer than this is a circle, as the nodes show in the middle of a failover.
const LONGEST_CHAIN: usize = 8;

pub struct Ownership<'a> {
    /// By latest primary. Every primary that answers is here, though it may have no slots.
    pub shards: BTreeMap<NodeId, Shard<'a>>,
    /// The shard that each node is or was a member of, by its latest primary.
    pub homes: BTreeMap<NodeId, NodeId>,
}

pub fn find<'a>(
    snapshot: &'a Snapshot,
    record: Option<&Record>,
    nodes: &Nodes<'a>,
    missing: &BTreeMap<NodeId, Missing>,
    agreement: &Agreement,
) -> Ownership<'a> {
    let mut lineages = record.map(Lineages::of).unwrap_or_default();
    let claims = claims::rank(nodes, missing, &mut lineages);
    let latest: BTreeMap<_, _> = claims.iter().filter(|one| one.is_latest).map(|one| (one.home, one.id)).collect();
    let members = lineages.homes.iter().filter_map(|(id, home)| Some((*id, *latest.get(home)?)));
    let mut ownership = Ownership { shards: BTreeMap::new(), homes: members.collect() };
    for (claim, share) in claims.iter().zip(slots::share(&claims, &lineages, agreement)) {
        if claim.is_latest || !share.slots.is_empty() {
            let shard = ownership.add(claim.id, claim.node);
            shard.name = lineages.all[claim.home].name.filter(|_| claim.is_latest);
            shard.serving = !share.slots.is_empty() || !share.inherited.is_empty();
            (shard.epoch, shard.slots, shard.inherited) = (claim.epoch, share.slots, share.inherited);
            ownership.homes.insert(claim.id, claim.id);
        } else if claim.node.is_some() {
            ownership.homes.insert(claim.id, latest[&claim.home]);
        }
    }
    for node in nodes.values().filter(|node| node.is_primary()) {
        ownership.add(node.id, Some(node));
        // An empty primary is nobody's member, whatever it was or is about to become.
        if node.is_empty() {
            ownership.homes.insert(node.id, node.id);
        }
        ownership.homes.entry(node.id).or_insert(node.id);
    }
    ownership.add_replicas(nodes, missing);
    ownership.judge(snapshot);
    ownership
}

impl<'a> Ownership<'a> {
    fn add(&mut self, id: NodeId, primary: Option<&'a Node>) -> &mut Shard<'a> {
        self.shards.entry(id).or_insert_with(|| Shard {
            id,
            name: None,
            state: primary.map_or(State::Lost, |primary| State::Serving { primary }),
            epoch: primary.map_or(0, |primary| primary.epoch),
            slots: SlotSet::default(),
            inherited: SlotSet::default(),
            replicas: Vec::new(),
            serving: false,
            too_small: Vec::new(),
            ahead: Vec::new(),
        })
    }

    /// A replica is with the node that it follows, whatever the record says: Redis and people move replicas too.
    fn add_replicas(&mut self, nodes: &Nodes<'a>, missing: &BTreeMap<NodeId, Missing>) {
        for (id, followed) in missing.iter().filter_map(|(id, missing)| Some((*id, missing.follows?))) {
            if let Some(home) = self.homes.get(&followed).copied() {
                self.homes.entry(id).or_insert(home);
            }
        }
        for replica in nodes.values().filter(|node| !node.is_primary()) {
            let chain = std::iter::successors(replica.follows(), |id| nodes.get(id)?.follows());
            let Some(top) =
                chain.take(LONGEST_CHAIN).last().filter(|id| nodes.get(id).is_none_or(|top| top.is_primary()))
            else {
                continue;
            };
            let home = *self.homes.entry(top).or_insert(top);
            self.homes.insert(replica.id, home);
            self.add(if nodes.contains_key(&top) { top } else { home }, None).replicas.push(replica);
        }
    }

    /// Gives the shards whose primary does not answer their state.
    fn judge(&mut self, snapshot: &Snapshot) {
        let outranked = self.shards.values().filter(|shard| shard.slots.is_empty()).filter_map(Shard::primary);
        let outranked: Vec<_> = outranked.filter(|node| !node.slots.is_empty()).collect();
        for shard in self.shards.values_mut().filter(|shard| shard.primary().is_none()) {
            let claimants = outranked.iter().copied().filter(|node| node.slots.overlaps(&shard.slots));
            shard.state = match claimants.max_by_key(|node| node.epoch) {
                Some(claimant) => State::Stale { claimant },
                None if shard.replicas.iter().any(|node| freshness::has_data(snapshot, node)) => State::Headless,
                None => State::Lost,
            };
        }
    }
}
