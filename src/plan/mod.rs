//! Decides what to do: a snapshot in, a plan out. No I/O, no clock, no memory of earlier plans.

mod agreement;
mod ailments;
mod allocation;
mod assignment;
mod backup;
mod balance;
mod cluster;
mod consent;
mod draft;
mod exposure;
mod form;
mod guard;
mod health;
mod join;
mod likeness;
pub mod local;
mod location;
mod loss;
mod membership;
mod ownership;
mod pause;
mod placement;
mod preview;
mod primaries;
mod promote;
pub mod readiness;
mod record;
mod recreate;
mod repair;
mod replicas;
mod report;
mod request;
mod retire;
mod risks;
mod rules;
mod shard;
pub mod shutdown;
pub mod silence;
mod slots;
mod steer;
#[cfg(test)]
mod tests;
mod trade;
mod waiting;

pub use preview::{Preview, PreviewMove, preview};
pub use rules::plan;
