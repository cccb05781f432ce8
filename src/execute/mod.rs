//! Carries out steps under a lease, and makes no choices.

mod failover;
pub mod mover;
mod moves;
mod runner;
mod step;

pub use runner::{Attempt, Runner};
pub use step::{StepError, perform};
