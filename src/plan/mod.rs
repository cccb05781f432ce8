//! Decides what to do: a snapshot in, decisions out. No I/O, no clock, and no memory but the record.
//!
//! `facts` makes sense of the snapshot. `rules` then asks the rules of the other folders, in order, for their
//! proposals, and `admission` says which go ahead. What an operator reads of all that is worded in `diagnose`.

mod admission;
pub mod facts;
pub mod job;
pub mod live;
pub mod membership;
pub mod moves;
pub mod promotion;
mod proposal;
mod record;
pub mod replicas;
mod rules;
pub mod safety;
#[cfg(test)]
mod tests;

pub use proposal::{Refusal, Reply};
pub use rules::{Decisions, decide};
