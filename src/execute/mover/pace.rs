//! How large a batch may be and how many may be under way, learnt from how long the servers take.

use std::time::Duration;

use crate::redis::Key;

/// `MIGRATE` blocks the source, and the target with it. This is for how long, beyond the network's own delay.
const BUDGET: Duration = Duration::from_millis(2);
/// Batches are measured in units of work: one for each key, and one more for each kibibyte.
const LEAST_WORK: u64 = 64;
const MOST_WORK: u64 = 512;
const MOST_BATCHES: usize = 8;

pub(super) fn work(key: &Key) -> u64 {
    1 + (key.bytes >> 10)
}

#[derive(Debug)]
pub(super) struct Pace {
    /// The size of the next batch.
    pub work: u64,
    /// The least that a batch has taken from the agent's side, with no other under way.
    quickest: Option<Duration>,
    /// What such batches have taken lately, and their size.
    usual: Option<Duration>,
    usual_work: u64,
    /// The least that an exchange with the source has taken.
    round_trip: Option<Duration>,
}

impl Default for Pace {
    fn default() -> Self {
        Self { work: 2 * LEAST_WORK, quickest: None, usual: None, usual_work: 0, round_trip: None }
    }
}

impl Pace {
    pub fn learn(&mut self, work: u64, took: Duration) {
        self.usual = Some((self.usual.unwrap_or(took) + took) / 2);
        self.usual_work = (self.usual_work + work).div_ceil(2);
        if took > lower(&mut self.quickest, took) + BUDGET {
            self.work = (self.work * 3 / 4).max(LEAST_WORK);
        } else if work > self.work / 2 {
            self.work = (self.work + LEAST_WORK / 4).min(MOST_WORK);
        }
    }

    pub fn learn_round_trip(&mut self, took: Duration) {
        lower(&mut self.round_trip, took);
    }

    /// So many batches under way keep the source from waiting for the agent. More would only keep its clients waiting.
    pub fn batches_at_once(&self) -> usize {
        let Some((round_trip, service)) = self.round_trip.zip(self.service()) else { return 1 };
        let further = (round_trip.as_secs_f64() / service.as_secs_f64().max(1e-6) - 0.25).ceil();
        (further as usize).min(MOST_BATCHES - 1) + 1
    }

    /// Whether a batch takes about as long as those by which [`Self::batches_at_once`] goes.
    pub fn is_usual(&self, work: u64) -> bool {
        work <= 2 * self.usual_work
    }

    /// The way to the source is short beside the work there.
    pub fn is_near(&self) -> bool {
        self.round_trip.is_some_and(|round_trip| round_trip < BUDGET / 2)
    }

    /// Batches that arrive together are answered together, after which the source is idle. This gap keeps them apart,
    /// where it is long enough for a timer.
    pub fn gap(&self) -> Duration {
        self.service().map(|service| service / 2).filter(|gap| gap.as_millis() > 0).unwrap_or_default()
    }

    /// How long a batch blocks the source.
    fn service(&self) -> Option<Duration> {
        Some(self.usual?.saturating_sub(self.round_trip?))
    }
}

fn lower(least: &mut Option<Duration>, took: Duration) -> Duration {
    *least.insert(least.map_or(took, |least| least.min(took)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where the pace settles when a batch takes a fixed `delay` and then so long for each unit of work.
    fn settled(delay: Duration, per_unit: Duration) -> u64 {
        let mut pace = Pace::default();
        for _ in 0..500 {
            pace.learn(pace.work, delay + per_unit * pace.work as u32);
        }
        pace.work
    }

    #[test]
    fn batches_grow_to_the_budget_and_no_further() {
        let per_unit = Duration::from_micros(10);
        assert!((240..=350).contains(&settled(Duration::ZERO, per_unit)));
        assert_eq!(settled(Duration::ZERO, per_unit / 10), MOST_WORK);
    }

    #[test]
    fn a_slow_network_does_not_shrink_batches() {
        let per_unit = Duration::from_micros(10);
        assert_eq!(settled(Duration::from_millis(30), per_unit), settled(Duration::ZERO, per_unit));
    }

    #[test]
    fn one_tiny_batch_does_not_have_the_later_ones_queue_up_at_a_near_source() {
        let mut pace = Pace::default();
        pace.learn_round_trip(Duration::from_micros(100));
        for (work, micros) in [(60, 1_500), (1, 110), (60, 1_500)] {
            pace.learn(work, Duration::from_micros(micros));
            assert_eq!(pace.batches_at_once(), 1);
        }
    }

    #[test]
    fn a_large_batch_does_not_pass_for_one_of_the_tiny_ones_before_it() {
        let mut pace = Pace::default();
        (0..8).for_each(|_| pace.learn(1, Duration::from_micros(110)));
        assert!(pace.is_usual(2) && !pace.is_usual(LEAST_WORK));
    }

    #[test]
    fn only_the_way_to_the_source_puts_more_batches_under_way() {
        assert_eq!(Pace::default().batches_at_once(), 1);
        for (round_trip, service, batches) in [(50, 500, 1), (50, 20_000, 1), (4_000, 4_500, 2), (20_000, 500, 8)] {
            let mut pace = Pace::default();
            pace.learn_round_trip(Duration::from_micros(round_trip));
            pace.learn(1, Duration::from_micros(round_trip + service));
            assert_eq!(pace.batches_at_once(), batches, "{round_trip} and {service} microseconds");
        }
    }
}
