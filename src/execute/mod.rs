//! Carries out steps under a lease, and makes no choices.

mod attempt;
mod ballot;
mod discard;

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

pub use attempt::{Attempt, Undecided};
pub use ballot::Ballot;
pub use recheck::StepError;
pub use runner::Runner;
pub use step::perform;
