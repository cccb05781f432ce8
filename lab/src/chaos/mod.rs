//! Runs a seeded schedule of faults on real servers, under clients that keep a ledger. docs/testing.md has the method.

mod backups;
mod episodes;
mod excuse;
mod injector;
mod log;
pub mod partitions;
mod schedule;

pub use self::episodes::{Outcome, run};
pub use self::schedule::{BackupCommand, Fault};
