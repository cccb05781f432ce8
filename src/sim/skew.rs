//! Runs in which the data is skewed, and the shards are balanced by it.

use super::redis::{KEY_COUNT, slot_of};
use super::trace::Trace;
use super::world::World;
use crate::model::{Balance, Portion, SlotSet};

impl World {
    /// The same run under `balance: memory`. The first half of the keys' slots are heavy, but none so much that whole
    /// slots would not allow a balance.
    fn skewed(seed: u64) -> Self {
        let (mut world, mut dice) = (Self::new(seed, None, Trace::default()), fastrand::Rng::with_seed(seed));
        let heavy: SlotSet = (0..KEY_COUNT / 2).map(slot_of).collect();
        let portion = |slots, bytes| Portion { slots, keys: 1, bytes, ..Portion::default() };
        let portions = heavy.iter().map(|slot| portion(SlotSet::from_iter([slot]), dice.u64(20 << 20..40 << 20)));
        world.sizes.portions = portions.chain([portion(SlotSet::all().minus(&heavy), 1 << 30)]).collect();
        world.wish.balance = Balance::Memory;
        world
    }

    pub(super) fn has_its_share_of_the_data(&self, slots: &SlotSet, primaries: usize) -> bool {
        let mean = self.sizes.of(&SlotSet::all()).bytes as f64 / primaries as f64;
        (self.sizes.of(slots).bytes as f64 / mean - 1.0).abs() < 0.101
    }
}

#[test]
fn shards_that_are_balanced_by_memory_keep_the_rules_and_come_to_rest() {
    for seed in super::tests::seeds().take(8) {
        if let Err(violation) = World::skewed(seed).run().1 {
            panic!("seed {seed}: {violation}");
        }
    }
}
