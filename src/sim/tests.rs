//! Runs the seeds, with and without sabotage.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;
use std::{env, thread};

use super::checks::rules::Rule;
use super::faults::event::Event::*;
use super::sabotage::Sabotage;
use super::trace::Trace;
use super::world::{Tally, World};

/// Makes the world of a seed.
type Setting = fn(u64, Option<Sabotage>, Trace) -> World;

/// `SEEDS=5000` runs the first so many, and `SEEDS=17..18` runs just those.
fn seeds() -> Range<u64> {
    let text = env::var("SEEDS").unwrap_or("16".into());
    let (first, end) = text.split_once("..").unwrap_or(("0", &text));
    let number = |text: &str| text.parse().expect("SEEDS must be a count, or a range such as 17..18");
    number(first)..number(end)
}

/// Runs a seed again, and tells all that happened and how the servers were left.
fn story(setting: Setting, seed: u64, sabotage: Option<Sabotage>) -> String {
    let (first, _) = setting(seed, sabotage, Trace::default()).run();
    let (world, verdict) = World { followed_key: first.followed_key, ..setting(seed, sabotage, Trace::kept()) }.run();
    let mut end = String::new();
    for at in world.ours() {
        writeln!(end, "index {}: {}", world.allocations[at].index, world.net[at]).unwrap();
    }
    world.conditions.iter().for_each(|condition| writeln!(end, "{}: {}", condition.reason, condition.message).unwrap());
    verdict.err().into_iter().for_each(|violation| writeln!(end, "{violation}").unwrap());
    world.net.trace.into_text() + &end
}

#[test]
fn every_seed_keeps_the_rules_and_comes_to_rest() {
    run_all(World::new, seeds());
}

#[test]
fn every_seed_of_failovers_keeps_the_rules_and_comes_to_rest() {
    let seeds = seeds();
    let tally = run_all(World::of_failovers, seeds.start..seeds.start + (seeds.end - seeds.start).div_ceil(3));
    assert!(tally.events < 100 || tally.armed_faults > 0, "no armed fault struck");
}

#[test]
fn every_seed_with_partitions_keeps_the_rules_and_comes_to_rest() {
    // These runs are slower, so there are fewer.
    let seeds = seeds();
    let count = (seeds.end - seeds.start).div_ceil(10);
    let tally = run_all(World::partitioned, seeds.start..seeds.start + count);
    assert!(count < 10 || (tally.elections > 0 && tally.holds > 0), "no host was found silent");
}

#[test]
fn shards_that_are_balanced_by_memory_keep_the_rules_and_come_to_rest() {
    for seed in seeds().take(8) {
        if let Err(violation) = World::skewed(seed).run().1 {
            panic!("seed {seed}: {violation}");
        }
    }
}

fn run_all(setting: Setting, seeds: Range<u64>) -> Tally {
    let (start, next) = (Instant::now(), AtomicU64::new(seeds.start));
    let work = || {
        let (mut sum, mut failures) = (Tally::default(), Vec::new());
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|seed| *seed < seeds.end)
        {
            let Ok((world, verdict)) = std::panic::catch_unwind(|| setting(seed, None, Trace::default()).run()) else {
                println!("seed {seed}: a panic");
                failures.push(seed);
                continue;
            };
            if let Err(violation) = verdict {
                println!("seed {seed}: {violation}");
                failures.push(seed);
            }
            sum += world.tally;
        }
        (sum, failures)
    };
    let (mut sum, mut failures) = (Tally::default(), BTreeSet::new());
    thread::scope(|scope| {
        let workers: Vec<_> =
            (0..thread::available_parallelism().map_or(1, usize::from)).map(|_| scope.spawn(work)).collect();
        for (tally, found) in workers.into_iter().map(|worker| worker.join().unwrap()) {
            sum += tally;
            failures.extend(found);
        }
    });
    println!("seeds {seeds:?}: {sum:?} in {:.0?}", start.elapsed());
    if let Some(first) = failures.first() {
        println!("{}", story(setting, *first, None));
        panic!("{} seeds failed; the trace is of the first: make soak SEEDS={first}..{}", failures.len(), first + 1);
    }
    sum
}

#[test]
fn a_seed_tells_the_same_story_every_time() {
    for seed in [2, 5] {
        assert!(story(World::new, seed, None) == story(World::new, seed, None), "seed {seed} does not");
    }
}

/// Each break, the rule that must catch it, and the first seed that was found to show that.
const BREAKS: [(Sabotage, Rule, u64); 20] = [
    (Sabotage::TrustStrangers, Rule::OneCluster, 2),
    (Sabotage::RecreateUnasked, Rule::OnlyCopy, 11),
    (Sabotage::TrustUnsynced, Rule::MakeBeforeBreak, 0),
    (Sabotage::ForgetTheSilent, Rule::AbsenceIsNotDeath, 0),
    (Sabotage::ShrinkWithoutSpec, Rule::NoSpecNoChange, 85),
    (Sabotage::EarnHealthAnew, Rule::HealthLasts, 0),
    (Sabotage::OverlookMarks, Rule::PlanOnAgreement, 5),
    (Sabotage::DrainedAtOnce, Rule::TrueStatus, 6),
    (Sabotage::ForceHandover, Rule::Promise, 0),
    (Sabotage::SkipHold, Rule::Promise, 0),
    (Sabotage::DropMarks, Rule::Promise, 7),
    (Sabotage::TrustOneLink, Rule::NoWorseThanRedis, 11),
    (Sabotage::NeverHold, Rule::Promise, 0),
    (Sabotage::NeverForget, Rule::Convergence, 0),
    (Sabotage::TrustAddresses, Rule::OneCluster, 1),
    (Sabotage::OverlookAgents, Rule::OneCluster, 1),
    (Sabotage::OverlookTwins, Rule::OneCluster, 0),
    (Sabotage::PromoteForbidden, Rule::NoWorseThanRedis, 9),
    (Sabotage::PromoteOutdated, Rule::Promise, 9),
    (Sabotage::IgnoreLaterLeader, Rule::OneActor, 9),
];

/// A world in which the break has its chances. Where those are rare, it has only the events that give them.
fn world_for(kind: Sabotage, seed: u64, sabotage: Option<Sabotage>) -> World {
    let events: &[_] = match kind {
        Sabotage::TrustOneLink | Sabotage::NeverHold => return World::partitioned(seed, sabotage, Trace::default()),
        Sabotage::TrustStrangers => &[Intrude, Scale],
        Sabotage::RecreateUnasked => &[LoseShard, PauseRedis],
        Sabotage::ForgetTheSilent => &[Bar],
        Sabotage::ShrinkWithoutSpec => &[SpoilSpec, Scale],
        Sabotage::DropMarks => &[Scale, StopUnready],
        Sabotage::TrustAddresses | Sabotage::OverlookAgents => &[Misname, ReuseAddress, Scale],
        Sabotage::OverlookTwins => &[CopyDisk],
        Sabotage::PromoteForbidden => &[ForbidFailover, ForbidFailover, KillBoth],
        Sabotage::PromoteOutdated => &[LockOut, PauseRedis, KillBoth],
        Sabotage::IgnoreLaterLeader => &[Scale, BlackHole],
        _ => return World::new(seed, sabotage, Trace::default()),
    };
    World::of_events(events, seed, sabotage)
}

/// A change to the agent or the models may change what a seed does, and the search then goes on to the next that shows
/// the break. `BREAK=SkipHold` searches for that one alone, from the first of `SEEDS`.
#[test]
fn each_rule_is_caught_when_it_is_broken() {
    let only = env::var("BREAK").ok();
    let breaks =
        BREAKS.iter().filter(|(sabotage, ..)| only.as_ref().is_none_or(|name| *name == format!("{sabotage:?}")));
    for &(sabotage, rule, known) in breaks {
        let verdict = |seed, with| world_for(sabotage, seed, with).run().1;
        let shows_it = |seed| {
            let violation = verdict(seed, Some(sabotage)).err().filter(|found| found.rule == rule)?;
            verdict(seed, None).is_ok().then_some((seed, violation))
        };
        let first = if only.is_some() { seeds().start } else { known };
        let caught = (first..first + 5_000).find_map(shows_it);
        let (seed, violation) = caught.unwrap_or_else(|| panic!("no seed shows that {sabotage:?} breaks {rule:?}"));
        println!("{sabotage:?}, seed {seed}: {violation}");
    }
}
