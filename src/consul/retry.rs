//! How long to wait after a failed request. The backoff crate is no longer maintained, and is used only here.

use std::time::Duration;

use backoff::backoff::Backoff;
use backoff::{ExponentialBackoff, ExponentialBackoffBuilder};
use tokio::time::Instant;

/// The waits between attempts, and when to give up.
#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    pub initial: Duration,
    pub max: Duration,
    /// Failures in a row; `None` never gives up.
    pub attempts: Option<u32>,
    /// Time since the first of the failures in a row; `None` never gives up.
    pub timeout: Option<Duration>,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self { initial: Duration::from_millis(250), max: Duration::from_secs(3), attempts: None, timeout: None }
    }
}

/// The state of one request that is being retried.
pub struct Retry {
    policy: RetryPolicy,
    waits: ExponentialBackoff,
    failures: u32,
    failing_since: Option<Instant>,
}

impl Retry {
    pub fn new(policy: RetryPolicy) -> Self {
        let waits = ExponentialBackoffBuilder::new()
            .with_initial_interval(policy.initial.min(policy.max))
            .with_max_interval(policy.max)
            .with_max_elapsed_time(None)
            .with_randomization_factor(0.0)
            .build();
        Self { policy, waits, failures: 0, failing_since: None }
    }

    pub fn succeeded(&mut self) {
        *self = Self::new(self.policy);
    }

    /// Counts a failure. Gives the jittered wait before the next attempt, or `None` once a bound is reached.
    pub fn failed(&mut self) -> Option<Duration> {
        self.failures = self.failures.saturating_add(1);
        let failing_for = self.failing_since.get_or_insert_with(Instant::now).elapsed();
        let left = self.policy.timeout.map_or(Some(Duration::MAX), |timeout| timeout.checked_sub(failing_for))?;
        // The crate's own jitter cannot be seeded.
        let wait = self.waits.next_backoff()?.mul_f32(0.5 + fastrand::f32()).min(self.policy.max).min(left);
        self.policy.attempts.is_none_or(|attempts| self.failures < attempts).then_some(wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_are_jittered_and_capped_and_by_default_never_end() {
        let policy = RetryPolicy::default();
        let mut retry = Retry::new(policy);
        let waits: Vec<_> = (0..10_000).map(|_| retry.failed().unwrap()).collect();
        assert!(waits[0] < policy.initial * 2 && waits.iter().all(|wait| *wait <= policy.max));
        assert!(waits[100..].iter().any(|wait| *wait < policy.max));
    }

    #[test]
    fn only_failures_in_a_row_count_towards_the_bound() {
        let mut retry = Retry::new(RetryPolicy { attempts: Some(2), ..RetryPolicy::default() });
        assert!(retry.failed().is_some());
        retry.succeeded();
        assert!(retry.failed().is_some());
        assert_eq!(retry.failed(), None);
    }
}
