//! Runs a seeded schedule of faults on real servers, under clients that keep a ledger. docs/testing.md has the method.

mod episodes;
mod errands;
mod excuse;
mod log;
pub mod partitions;
mod schedule;
mod stage;

pub use self::episodes::{Outcome, run};
pub use self::schedule::{Errand, Fault};
