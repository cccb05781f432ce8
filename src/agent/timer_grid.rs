//! Lines up the timers of an agent's tasks. At rest, waking the process costs more than the work that it wakes for.

use std::time::Duration;

use tokio::time::Instant;

/// The whole seconds since the agent's start.
pub struct TimerGrid {
    first: Instant,
}

impl TimerGrid {
    pub fn new() -> Self {
        Self { first: Instant::now() }
    }

    /// The end of a wait that starts at `from`. One of a second or more is cut short, to end on a whole second.
    pub fn after(&self, from: Instant, wait: Duration) -> Instant {
        let end = from + wait;
        if wait < Duration::from_secs(1) { end } else { self.first + Duration::from_secs((end - self.first).as_secs()) }
    }

    /// Sleeps for `wait` at most.
    pub async fn sleep(&self, wait: Duration) {
        tokio::time::sleep_until(self.after(Instant::now(), wait)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_waits_end_together_and_never_late_and_short_ones_are_kept() {
        let timers = TimerGrid::new();
        let ms = Duration::from_millis;
        for (from, wait, end) in [(0, 1_000, 1_000), (1_002, 2_000, 3_000), (999, 3_000, 3_000), (950, 100, 1_050)] {
            assert_eq!(timers.after(timers.first + ms(from), ms(wait)), timers.first + ms(end));
        }
    }
}
