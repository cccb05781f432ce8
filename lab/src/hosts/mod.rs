//! Several machines on an internal Docker network, and the shipped job on them with `raw_exec`.
//!
//! Each host has a Consul client agent and an unprivileged Nomad client. Three more machines are Consul's servers, and
//! the first of them is also Nomad's. Nomad's ACLs are on, and the lab holds the management token.
//!
//! ```no_run
//! # async fn scenario() -> anyhow::Result<()> {
//! let mut hosts = lab::hosts::Hosts::start("target/debug/attache", 3).await?;
//! hosts.job.resize(3, 3).await?;
//! hosts.drain(0).await?;
//! hosts[1].power_off().await?;
//! hosts.job.converged_to(3, 3).await?;
//! println!("{:?}", hosts.placement().await?);
//! hosts.finish()
//! # }
//! ```

mod config;
mod fleet;
mod machine;
mod network;
mod operator;
mod shards;

pub use self::fleet::Hosts;
pub use self::machine::Direction;
pub use self::machine::Machine;
pub use self::operator::Placement;
pub use self::shards::Placed;
