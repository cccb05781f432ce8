//! The kinds of run, beside the one of all events that [`World::new`] makes.

use super::faults::event::{Event, EventMix};
use super::redis::{KEY_COUNT, slot_of};
use super::sabotage::Sabotage;
use super::trace::Trace;
use super::world::World;
use crate::model::{Balance, Portion, SlotSet};

impl World {
    /// A run in which the counts stay, and nearly every event calls for a failover. Moves take most of the others' time.
    pub fn of_failovers(seed: u64, sabotage: Option<Sabotage>, trace: Trace) -> Self {
        let mut world = Self::new(seed, sabotage, trace);
        world.expect_crashes();
        (world.mix, world.events_left) = (EventMix::Failovers, 12);
        world
    }

    /// A run with just these events, so that few seeds are needed to reach what they lead to.
    pub fn of_events(events: &'static [Event], seed: u64, sabotage: Option<Sabotage>) -> Self {
        let mut world = Self::of_failovers(seed, sabotage, Trace::default());
        if events.contains(&Event::Scale) {
            (world.mix, world.events_left) = (EventMix::Crashes, 6);
        }
        Self { only_events: events, ..world }
    }

    /// A run under `host-timeout`, in which most events are partitions.
    pub fn partitioned(seed: u64, sabotage: Option<Sabotage>, trace: Trace) -> Self {
        let mut world = Self::new(seed, sabotage, trace);
        world.spec.host_timeout = "2s".to_owned().try_into().ok();
        world.job.hosts += 2;
        world.expect_crashes();
        world
    }

    /// A run under `balance: memory`. The first half of the keys' slots are heavy, but none so much that whole
    /// slots would not allow a balance.
    pub fn skewed(seed: u64) -> Self {
        let (mut world, mut dice) = (Self::new(seed, None, Trace::default()), fastrand::Rng::with_seed(seed));
        let heavy: SlotSet = (0..KEY_COUNT / 2).map(slot_of).collect();
        let portion = |slots, bytes| Portion { slots, keys: 1, bytes, ..Portion::default() };
        let portions = heavy.iter().map(|slot| portion(SlotSet::from_iter([slot]), dice.u64(20 << 20..40 << 20)));
        world.sizes.portions = portions.chain([portion(SlotSet::all().minus(&heavy), 1 << 30)]).collect();
        world.spec.balance = Balance::Memory;
        world
    }
}
