//! The writes made to one key, and the values that it may therefore hold.

use std::time::SystemTime;

/// Which writes must have survived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promise {
    /// All that a primary acknowledged: the promise for a planned change.
    Acknowledged,
    /// All that a replica confirmed: the promise for a crash.
    Confirmed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    InDoubt,
    Acknowledged,
    Confirmed,
}

#[derive(Clone, Debug)]
pub(super) struct Write {
    /// `None` deletes the key.
    pub value: Option<u64>,
    pub outcome: Outcome,
    pub at: SystemTime,
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub key: String,
    pub writes: Vec<Write>,
}

impl Entry {
    /// The key must hold the last value that was promised, or one written after it.
    pub fn allows(&self, found: Option<u64>, promise: Promise) -> bool {
        let promised = |write: &Write| match promise {
            Promise::Acknowledged => write.outcome != Outcome::InDoubt,
            Promise::Confirmed => write.outcome == Outcome::Confirmed,
        };
        match self.writes.iter().rposition(promised) {
            Some(last) => self.writes[last..].iter().any(|write| write.value == found),
            None => found.is_none() || self.writes.iter().any(|write| write.value == found),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Outcome::{Acknowledged, Confirmed, InDoubt};
    use super::*;

    fn allowed(writes: &[(Option<u64>, Outcome)], promise: Promise) -> Vec<Option<u64>> {
        let writes = writes.iter().map(|&(value, outcome)| Write { value, outcome, at: SystemTime::now() }).collect();
        let entry = Entry { key: "key".into(), writes };
        [None, Some(1), Some(2), Some(3)].into_iter().filter(|&found| entry.allows(found, promise)).collect()
    }

    #[test]
    fn an_acknowledged_write_rules_out_all_earlier_values() {
        assert_eq!(allowed(&[(Some(1), Confirmed), (Some(2), Acknowledged)], Promise::Acknowledged), [Some(2)]);
    }

    #[test]
    fn a_deleted_key_must_not_come_back() {
        assert_eq!(allowed(&[(Some(1), Acknowledged), (None, Acknowledged)], Promise::Acknowledged), [None]);
    }

    #[test]
    fn a_write_in_doubt_may_or_may_not_have_happened() {
        assert_eq!(allowed(&[(Some(1), InDoubt)], Promise::Acknowledged), [None, Some(1)]);
        assert_eq!(allowed(&[(Some(1), Acknowledged), (Some(2), InDoubt)], Promise::Acknowledged), [Some(1), Some(2)]);
    }

    #[test]
    fn a_crash_may_take_a_key_back_to_its_last_confirmed_write_and_no_further() {
        let writes = [(Some(1), Confirmed), (Some(2), Confirmed), (Some(3), Acknowledged)];
        assert_eq!(allowed(&writes, Promise::Confirmed), [Some(2), Some(3)]);
    }
}
