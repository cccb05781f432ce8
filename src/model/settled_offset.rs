//! How far a primary's replication stream had come a little while ago.

use std::time::Duration;

use crate::timing::UNSEEN_AT_MOST;

/// A replica that keeps up has every write within this time.
const SETTLES_IN: Duration = Duration::from_secs(2);

/// Follows one node's offset from reading to reading.
#[derive(Clone, Copy, Debug)]
pub struct SettledOffset {
    /// Any replica that is in sync has reached this.
    pub settled: u64,
    /// The offset that is to settle next, and how long ago it was read.
    next: (u64, Duration),
}

impl SettledOffset {
    /// Until an offset has settled, a replica must have reached the first one that was read.
    pub fn starting_at(offset: u64) -> Self {
        Self { settled: offset, next: (offset, Duration::ZERO) }
    }

    /// Takes in an offset that was read `elapsed` after the last.
    pub fn advance(self, elapsed: Duration, offset: u64) -> Self {
        let (next, age) = (self.next.0, self.next.1 + elapsed);
        match age >= SETTLES_IN {
            // What was read before a long gap says nothing of the last seconds.
            _ if offset < next || elapsed > UNSEEN_AT_MOST => Self::starting_at(offset),
            true => Self { settled: next, next: (offset, Duration::ZERO) },
            false => Self { next: (next, age), ..self },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offset_from_before_a_long_gap_proves_nothing() {
        let after = |seconds| SettledOffset::starting_at(10).advance(Duration::from_secs(seconds), 500).settled;
        assert_eq!((after(2), after(25)), (10, 500));
    }
}
