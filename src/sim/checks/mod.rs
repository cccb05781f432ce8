//! Holds all that the agents do to the safety rules.

mod audit;
pub mod excuse;
mod health;
mod judge;
pub mod ledger;
pub mod rules;
mod silence;
mod truth;
