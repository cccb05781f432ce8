//! The writes made to one key, and the judge of what it holds.
//!
//! Each write appends its serial number, so a later write never hides an earlier one, and one that is made twice does
//! no harm. A delete would hide them all, so the key is read just before it.

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::{Context, Result};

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

/// The serial numbers in a value. A key that does not exist has none.
pub(super) type Tokens = BTreeSet<u64>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Change {
    Append,
    /// With what the key held, if the node that deleted it had just said so.
    Delete(Option<Tokens>),
}

#[derive(Clone, Debug)]
pub(super) struct Write {
    pub serial: u64,
    pub change: Change,
    pub outcome: Outcome,
    /// When it was first attempted.
    pub at: SystemTime,
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub key: String,
    /// In the order of their serial numbers.
    pub writes: Vec<Write>,
}

/// One way in which a key breaks the promise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Breach {
    /// The append with this number is gone.
    Missing(u64),
    /// The key holds something from before the delete with this number.
    Undone(u64),
    /// The key holds this number, though every attempt to append it was refused, or none was made.
    Unwritten(u64),
}

impl Write {
    fn is_promised(&self, promise: Promise) -> bool {
        match promise {
            Promise::Acknowledged => self.outcome != Outcome::InDoubt,
            Promise::Confirmed => self.outcome == Outcome::Confirmed,
        }
    }

    pub fn is_delete(&self) -> bool {
        self.change != Change::Append
    }
}

impl Entry {
    /// Judges what the key holds now, and what it held before each promised delete.
    pub fn breaches(&self, found: &Tokens, promise: Promise) -> BTreeSet<Breach> {
        let mut breaches = judge(&self.writes, found, promise);
        for (position, write) in self.writes.iter().enumerate().filter(|(_, write)| write.is_promised(promise)) {
            if let Change::Delete(Some(held)) = &write.change {
                breaches.extend(judge(&self.writes[..position], held, promise));
            }
        }
        breaches
    }
}

/// The text that a write appends.
pub(super) fn token(serial: u64) -> String {
    format!("{serial} ")
}

/// Reads a value that was made of [`token`]s.
pub(super) fn tokens(value: Option<String>) -> Result<Tokens> {
    let value = value.unwrap_or_default();
    let tokens = value.split_whitespace().map(str::parse).collect::<Result<_, _>>();
    tokens.with_context(|| format!("the ledger never wrote {value:?}"))
}

fn judge(writes: &[Write], found: &Tokens, promise: Promise) -> BTreeSet<Breach> {
    let was_appended = |serial: u64| {
        writes.binary_search_by_key(&serial, |write| write.serial).is_ok_and(|position| !writes[position].is_delete())
    };
    let (known, unknown): (Vec<u64>, Vec<u64>) = found.iter().partition(|&&serial| was_appended(serial));
    let mut breaches: BTreeSet<_> = unknown.into_iter().map(Breach::Unwritten).collect();
    for write in writes.iter().rev() {
        let holds_older = known.first().is_some_and(|&oldest| oldest < write.serial);
        match (write.is_delete(), write.is_promised(promise)) {
            // Nothing older is left, so the delete took effect, promised or not.
            (true, _) if !holds_older => break,
            (true, true) => {
                breaches.insert(Breach::Undone(write.serial));
                break;
            }
            (false, true) if !found.contains(&write.serial) => _ = breaches.insert(Breach::Missing(write.serial)),
            _ => {}
        }
    }
    breaches
}

#[cfg(test)]
mod tests {
    use super::Breach::{Missing, Undone, Unwritten};
    use super::Change::{Append, Delete};
    use super::Outcome::{Acknowledged, Confirmed, InDoubt};
    use super::*;

    /// The writes are numbered from 1.
    fn breaches(writes: &[(Change, Outcome)], value: &str, promise: Promise) -> Vec<Breach> {
        let write = |((change, outcome), serial)| Write { serial, change, outcome, at: SystemTime::now() };
        let entry = Entry { key: "key".into(), writes: writes.iter().cloned().zip(1..).map(write).collect() };
        entry.breaches(&tokens(Some(value.into())).unwrap(), promise).into_iter().collect()
    }

    #[test]
    fn a_later_write_does_not_hide_the_loss_of_an_earlier_one() {
        let writes = [(Append, Acknowledged), (Append, Acknowledged), (Append, Acknowledged)];
        assert_eq!(breaches(&writes, "1 2 3 ", Promise::Acknowledged), []);
        assert_eq!(breaches(&writes, "1 3 ", Promise::Acknowledged), [Missing(2)]);
        assert_eq!(breaches(&writes, "3 ", Promise::Acknowledged), [Missing(1), Missing(2)]);
        assert_eq!(breaches(&writes, "", Promise::Acknowledged), [Missing(1), Missing(2), Missing(3)]);
    }

    #[test]
    fn a_delete_does_not_hide_the_loss_of_an_earlier_write() {
        let deleted = |held: &[u64]| {
            let delete = Delete(Some(held.iter().copied().collect()));
            [(Append, Acknowledged), (Append, Acknowledged), (delete, Acknowledged)]
        };
        assert_eq!(breaches(&deleted(&[1, 2]), "", Promise::Acknowledged), []);
        assert_eq!(breaches(&deleted(&[2]), "", Promise::Acknowledged), [Missing(1)]);
    }

    #[test]
    fn a_deleted_key_must_not_come_back_even_under_later_writes() {
        let mut writes = vec![(Append, Acknowledged), (Delete(None), Acknowledged)];
        assert_eq!(breaches(&writes, "", Promise::Acknowledged), []);
        assert_eq!(breaches(&writes, "1 ", Promise::Acknowledged), [Undone(2)]);
        writes.push((Append, Acknowledged));
        assert_eq!(breaches(&writes, "3 ", Promise::Acknowledged), []);
        assert_eq!(breaches(&writes, "1 3 ", Promise::Acknowledged), [Undone(2)]);
        writes.push((Delete(Some([1, 3].into())), Acknowledged));
        assert_eq!(breaches(&writes, "", Promise::Acknowledged), [Undone(2)]);
    }

    #[test]
    fn an_append_in_doubt_may_have_happened_any_number_of_times() {
        let writes = [(Append, Acknowledged), (Append, InDoubt)];
        for value in ["1 ", "1 2 ", "1 2 2 "] {
            assert_eq!(breaches(&writes, value, Promise::Acknowledged), []);
        }
        assert_eq!(breaches(&writes, "2 ", Promise::Acknowledged), [Missing(1)]);
    }

    #[test]
    fn a_delete_in_doubt_takes_all_earlier_writes_or_none() {
        let writes = [(Append, Acknowledged), (Append, Acknowledged), (Delete(None), InDoubt)];
        assert_eq!(breaches(&writes, "", Promise::Acknowledged), []);
        assert_eq!(breaches(&writes, "1 2 ", Promise::Acknowledged), []);
        assert_eq!(breaches(&writes, "1 ", Promise::Acknowledged), [Missing(2)]);
    }

    #[test]
    fn a_crash_may_take_only_the_writes_that_no_replica_confirmed() {
        let writes = [(Append, Confirmed), (Append, Acknowledged), (Append, Confirmed), (Delete(None), Acknowledged)];
        assert_eq!(breaches(&writes, "1 3 ", Promise::Confirmed), []);
        assert_eq!(breaches(&writes, "2 3 ", Promise::Confirmed), [Missing(1)]);
        assert_eq!(breaches(&writes, "1 3 ", Promise::Acknowledged), [Undone(4)]);
    }

    #[test]
    fn a_key_must_not_hold_what_was_never_written_to_it() {
        assert_eq!(breaches(&[(Append, Acknowledged)], "1 7 ", Promise::Acknowledged), [Unwritten(7)]);
        assert!(tokens(Some("1 x".into())).is_err());
    }
}
