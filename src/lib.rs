//! A sidecar that runs Redis Cluster on Nomad.

mod agent;
mod backup;
mod cli;
mod clock;
mod consul;
mod credentials;
mod deploy;
mod diagnose;
mod dropin;
mod environment;
mod execute;
mod http;
mod lease;
mod logging;
mod metrics;
mod model;
mod nomad;
mod observe;
mod plan;
mod redis;
mod report;
#[cfg(test)]
mod sim;
#[cfg(test)]
mod testing;
mod timing;
mod vault;

pub use cli::main;
pub use dropin::{check_main, control_main};
