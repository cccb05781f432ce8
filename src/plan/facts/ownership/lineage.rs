//! What the record remembers of each shard.

use std::collections::BTreeMap;

use crate::model::{Holding, NodeId, Record, ShardId, SlotSet};

/// A shard as it was last recorded.
pub struct Lineage {
    /// `None` for a shard that the record does not have yet.
    pub name: Option<ShardId>,
    pub primary: NodeId,
    pub epoch: u64,
    pub slots: SlotSet,
    pub inherited: SlotSet,
    /// The slots of recorded moves to it, with the position of their source.
    pub inbound: Vec<(usize, SlotSet)>,
    /// The slots of recorded moves from it.
    pub outbound: SlotSet,
}

impl Lineage {
    pub fn unnamed(primary: NodeId) -> Self {
        let (name, epoch, slots, inherited, inbound, outbound) = Default::default();
        Self { name, primary, epoch, slots, inherited, inbound, outbound }
    }

    /// No slots are on record for it.
    pub fn is_blank(&self) -> bool {
        self.slots.is_empty() && self.inbound.is_empty()
    }

    /// The slots that its primary may claim by right.
    pub fn range(&self) -> SlotSet {
        match self.is_blank() {
            true => SlotSet::all(),
            false => self.inbound.iter().map(|(_, slots)| slots).chain([&self.slots]).collect(),
        }
    }
}

/// Every shard that is remembered, and each node's place among them.
#[derive(Default)]
pub struct Lineages {
    pub all: Vec<Lineage>,
    pub homes: BTreeMap<NodeId, usize>,
    holdings: BTreeMap<NodeId, Holding>,
}

impl Lineages {
    pub fn of(record: &Record) -> Self {
        let mut lineages = Self::default();
        let mut named = BTreeMap::new();
        for (name, shard) in &record.shards {
            let (slots, inherited) = (shard.slots.clone(), shard.inherited.clone());
            let unnamed = Lineage::unnamed(shard.primary);
            named.insert(
                *name,
                lineages.add(Lineage { name: Some(*name), epoch: shard.epoch, slots, inherited, ..unnamed }),
            );
        }
        for (id, node) in &record.nodes {
            if let Some(home) = node.member_of.and_then(|name| named.get(&name)) {
                lineages.homes.entry(*id).or_insert(*home);
                lineages.holdings.insert(*id, node.holding);
            }
        }
        for transfer in record.transfers() {
            if let Some((&from, &to)) = lineages.homes.get(&transfer.from).zip(lineages.homes.get(&transfer.to)) {
                lineages.all[from].outbound = lineages.all[from].outbound.union(&transfer.slots);
                lineages.all[to].inbound.push((from, transfer.slots.clone()));
            }
        }
        lineages
    }

    /// Adds one, makes it the home of its primary, and gives its position.
    pub fn add(&mut self, lineage: Lineage) -> usize {
        self.homes.insert(lineage.primary, self.all.len());
        self.all.push(lineage);
        self.all.len() - 1
    }

    /// The shard that a node is recorded in.
    pub fn home(&self, node: NodeId) -> Option<&Lineage> {
        Some(&self.all[*self.homes.get(&node)?])
    }

    pub fn holding(&self, node: NodeId) -> Holding {
        self.holdings.get(&node).copied().unwrap_or_default()
    }
}
