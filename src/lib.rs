//! A sidecar that runs Redis Cluster on Nomad.

mod consul;
mod credentials;
mod execute;
mod lease;
mod model;
mod redis;
#[cfg(test)]
mod testing;
