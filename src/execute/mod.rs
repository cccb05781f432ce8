//! Carries out steps under a lease, and makes no choices.

mod ballot;
mod discard;
mod driver;
mod fence;
mod libraries;
pub mod mover;
mod moves;
mod promotion;
mod recheck;
mod runner;
mod stalls;
mod step;
mod wipe;

pub use ballot::Ballot;
pub use driver::{Driver, log_and_count};
pub use recheck::StepError;
pub use runner::Runner;
