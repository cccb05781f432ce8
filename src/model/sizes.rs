//! How much each slot holds, in a form that is small enough for the status. It names no key.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Node, SlotSet};

/// The leader's latest measurement. It goes by slot, so it stays true when slots move.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sizes {
    /// No slot is in two. Slots that are in none were empty, or have not been measured.
    pub portions: Vec<Portion>,
    /// The busiest slots of the hot shards, each with its percentage of the time that its shard spends on commands.
    pub busiest: BTreeMap<u16, u8>,
    /// The data has changed since, and a new measurement is on its way.
    pub outdated: bool,
    /// Why the last measurement failed.
    pub failure: Option<String>,
}

/// One heavy slot, or a run of light ones that are taken to be alike.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Portion {
    pub slots: SlotSet,
    pub keys: u64,
    pub bytes: u64,
    /// The size of the largest key that was seen.
    pub largest_key: u64,
    /// That key would block its node for so long that attache does not send it by `MIGRATE`.
    pub blocks_migrate: bool,
}

/// An estimate of what some slots hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Weight {
    pub keys: u64,
    pub bytes: u64,
}

impl std::iter::Sum for Weight {
    fn sum<I: Iterator<Item = Self>>(weights: I) -> Self {
        weights.fold(Self::default(), |sum, weight| Self {
            keys: sum.keys.saturating_add(weight.keys),
            bytes: sum.bytes.saturating_add(weight.bytes),
        })
    }
}

impl Sizes {
    /// What these slots held when they were measured.
    pub fn of(&self, slots: &SlotSet) -> Weight {
        let part = |portion: &Portion| {
            let (some, all) = (portion.slots.intersect(slots).len() as u64, portion.slots.len() as u64);
            Weight { keys: scaled(portion.keys, some, all), bytes: scaled(portion.bytes, some, all) }
        };
        self.portions.iter().filter(|portion| portion.slots.overlaps(slots)).map(part).sum()
    }

    /// What a node has now in these slots: its present totals, shared out as they were measured, or else evenly.
    pub fn on(&self, node: &Node, slots: &SlotSet) -> Weight {
        let slots = slots.intersect(&node.slots);
        let (mut some, mut all) = (self.of(&slots), self.of(&node.slots));
        if all.keys == 0 {
            [some, all] = [&slots, &node.slots].map(|set| Weight { keys: set.len() as u64, bytes: set.len() as u64 });
        }
        Weight { keys: scaled(node.keys, some.keys, all.keys), bytes: scaled(node.memory.data, some.bytes, all.bytes) }
    }

    /// The slots among these that stand out by their size, the heaviest first.
    pub fn heaviest(&self, slots: &SlotSet) -> Vec<&Portion> {
        let is_heavy = |portion: &&Portion| portion.slots.len() == 1 && portion.slots.overlaps(slots);
        let mut heavy: Vec<_> = self.portions.iter().filter(is_heavy).collect();
        heavy.sort_by_key(|portion| std::cmp::Reverse(portion.bytes));
        heavy
    }
}

fn scaled(amount: u64, some: u64, all: u64) -> u64 {
    u64::try_from(u128::from(amount) * u128::from(some) / u128::from(all.max(1))).unwrap_or(u64::MAX)
}
