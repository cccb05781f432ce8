//! The sidecar. `sidecar` starts its tasks, which share only `state`.

mod condition_log;
mod config;
mod failover;
mod health;
mod leader;
mod live;
mod lock;
mod node;
mod sidecar;
mod state;
mod store;
mod timer_grid;

pub use config::{Config, GoTool};
#[cfg(test)]
pub use sidecar::Sidecar;
pub use sidecar::run;
