//! Seeded clusters with skewed data, balanced until they rest.

use crate::model::{NodeId, Portion, SLOT_COUNT, Sizes, SlotSet};
use crate::plan::moves::by_memory::{ShardLoad, transfers};

fn sizes(background: u64, heavy: &[(u16, u64)]) -> Sizes {
    let portion = |slots, bytes| Portion { slots, bytes, keys: 1, ..Portion::default() };
    let light = SlotSet::all().minus(&heavy.iter().map(|(slot, _)| *slot).collect());
    let heavy = heavy.iter().map(|(slot, bytes)| portion(SlotSet::from_iter([*slot]), *bytes));
    Sizes { portions: heavy.chain([portion(light, background)]).collect(), ..Sizes::default() }
}

fn even(count: usize) -> Vec<SlotSet> {
    let mut all = SlotSet::all();
    (0..count).map(|_| all.take(SLOT_COUNT.div_ceil(count))).collect()
}

/// Moves slots until none is to move, and gives the bytes that were. Only the first shards are `staying`.
fn settle(shards: &mut [SlotSet], staying: usize, sizes: &Sizes) -> u64 {
    let mut moved = 0;
    for _ in 0..20 {
        let shard = |(at, slots)| {
            ShardLoad::new(Some(NodeId([at as u8; 20])), slots, at >= staying, &SlotSet::default(), sizes)
        };
        let transfers = transfers(
            shards.iter().enumerate().filter(|(at, slots)| *at < staying || !slots.is_empty()).map(shard).collect(),
        );
        if transfers.is_empty() {
            return moved;
        }
        assert!(transfers.iter().all(|(from, ..)| transfers.iter().all(|(_, to, _)| *to != Some(*from))));
        let is_shrinking = shards[staying..].iter().any(|slots| !slots.is_empty());
        assert!(transfers.iter().all(|(from, ..)| !is_shrinking || usize::from(from.0[0]) >= staying));
        for (from, to, slots) in transfers {
            let [from, to] = [from, to.unwrap()].map(|id| usize::from(id.0[0]));
            (shards[from], shards[to]) = (shards[from].minus(&slots), shards[to].union(&slots));
            moved += sizes.of(&slots).bytes;
        }
    }
    panic!("the moves do not end");
}

#[test]
fn skewed_shards_come_within_a_tenth_of_the_mean_by_little_more_than_the_least_move() {
    for seed in 0..200 {
        let mut dice = fastrand::Rng::with_seed(seed);
        let heavy: Vec<_> = (0..dice.u16(..60)).map(|nth| (nth * 50, dice.u64(1 << 20..4 << 20))).collect();
        let (sizes, (before, after)) = (sizes(300 << 20, &heavy), (dice.usize(1..7), dice.usize(1..7)));
        let mut shards = even(before);
        shards.resize(before.max(after), SlotSet::default());
        let mean = sizes.of(&SlotSet::all()).bytes as f64 / after as f64;
        let loads = |shards: &[SlotSet]| shards.iter().map(|slots| sizes.of(slots).bytes as f64).collect::<Vec<_>>();
        let (mut over, mut under) = (loads(&shards)[after..].iter().sum::<f64>(), 0.0);
        for load in &loads(&shards)[..after] {
            (over, under) = (over + (load - 1.1 * mean).max(0.0), under + (0.9 * mean - load).max(0.0));
        }

        let moved = settle(&mut shards, after, &sizes) as f64;

        assert!(loads(&shards)[..after].iter().all(|load| (load / mean - 1.0).abs() < 0.101), "seed {seed}");
        assert!(shards[after..].iter().all(SlotSet::is_empty), "seed {seed}");
        assert!(moved <= over.max(under) + 0.035 * mean * after as f64, "seed {seed}");
    }
}

#[test]
fn lumpy_data_comes_to_rest_and_a_measurement_that_differs_a_little_moves_nothing_back() {
    for seed in 0..300 {
        let mut dice = fastrand::Rng::with_seed(seed);
        let heavy: Vec<_> = (0..dice.u16(1..8)).map(|nth| (nth * 700, dice.u64(10 << 20..200 << 20))).collect();
        let (count, background) = (dice.usize(2..6), dice.u64(..100) << 20);
        let mut shards = even(count);
        settle(&mut shards, count, &sizes(background, &heavy));
        assert!(shards.iter().all(|slots| !slots.is_empty()), "seed {seed}");

        let mut remeasure = || {
            let heavy: Vec<_> =
                heavy.iter().map(|(slot, bytes)| (*slot, bytes / 1_000 * dice.u64(997..1_003))).collect();
            settle(&mut shards, count, &sizes(background, &heavy))
        };
        // One that lay just inside the outer band may be pulled in once.
        (0..20).for_each(|_| _ = remeasure());
        assert_eq!((0..20).map(|_| remeasure()).filter(|moved| *moved > 1 << 20).count(), 0, "seed {seed}");
    }
}

#[test]
fn a_giant_slot_is_left_alone_with_its_shard_and_the_others_are_evened() {
    let (sizes, mut shards) = (sizes(60 << 20, &[(7, 200 << 20)]), even(3));
    settle(&mut shards, 3, &sizes);
    assert_eq!(shards[0], SlotSet::from_iter([7]));
    assert!(shards[1].len().abs_diff(shards[2].len()) < SLOT_COUNT / 10);
}
