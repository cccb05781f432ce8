//! The operator's limit on keys per second, over all jobs.

use std::num::NonZeroU32;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

/// How much unused time is made up for, so that late timers do not lower the rate.
const SLACK: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Throttle(watch::Sender<Option<Limit>>);

#[derive(Clone, Copy)]
struct Limit {
    rate: NonZeroU32,
    /// When the keys admitted so far are paid for.
    free_at: Instant,
}

impl Throttle {
    pub fn rate(&self) -> Option<NonZeroU32> {
        self.0.borrow().map(|limit| limit.rate)
    }

    pub fn set_rate(&self, rate: Option<NonZeroU32>) {
        if rate != self.rate() {
            self.0.send_replace(rate.map(|rate| Limit { rate, free_at: Instant::now() }));
        }
    }

    /// How many keys the limit allows in `span`: at least one, and at most `most`.
    pub fn allowance(&self, span: Duration, most: u64) -> u64 {
        self.rate().map_or(most, |rate| ((f64::from(rate.get()) * span.as_secs_f64()) as u64).clamp(1, most))
    }

    /// Waits until so many keys may go. Callers are served in order, and start over when the limit changes.
    pub async fn admit(&self, keys: u64) {
        loop {
            let (mut changes, mut turn) = (self.0.subscribe(), None);
            self.0.send_if_modified(|limit| {
                if let Some(Limit { rate, free_at }) = limit {
                    let now = Instant::now();
                    let start = now.checked_sub(SLACK).unwrap_or(now).max(*free_at);
                    *free_at = start + Duration::from_secs_f64(keys as f64 / f64::from(rate.get()));
                    turn = Some(start);
                }
                false
            });
            let Some(turn) = turn else { return };
            tokio::select! {
                () = sleep_until(turn) => return,
                _ = changes.changed() => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, poll};

    use super::*;

    #[tokio::test]
    async fn keys_wait_for_those_before_them_until_the_limit_is_lifted() {
        let throttle = Throttle::default();
        throttle.set_rate(NonZeroU32::new(1));
        throttle.admit(3_600).await;

        let mut next = std::pin::pin!(throttle.admit(1));
        assert!(poll!(&mut next).is_pending());
        throttle.set_rate(NonZeroU32::new(1));
        assert!(poll!(&mut next).is_pending());
        throttle.set_rate(None);
        assert_eq!(next.now_or_never(), Some(()));
    }

    #[test]
    fn the_lowest_limit_still_allows_one_key() {
        let (throttle, tenth) = (Throttle::default(), Duration::from_millis(100));
        for (rate, keys) in [(0, 500), (1, 1), (1_000, 100), (u32::MAX, 500)] {
            throttle.set_rate(NonZeroU32::new(rate));
            assert_eq!(throttle.allowance(tenth, 500), keys);
        }
    }
}
