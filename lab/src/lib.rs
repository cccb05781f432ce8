//! Runs real Consul, Nomad, Redis and attache, on loopback or in containers, for the tests, the benchmarks and the demo.
//!
//! attache is a black box here: the lab knows only its binaries, its HTTP routes and its Consul keys. Start with
//! [`Cluster`], which ties the other parts together.

pub mod addr;
pub mod agent;
pub mod browser;
pub mod chaos;
pub mod client;
pub mod cluster;
pub mod consul;
pub mod dataset;
pub mod docker;
pub mod hosts;
pub mod interrupt;
pub mod ledger;
pub mod libraries;
pub mod nomad;
mod password;
pub mod pinned;
pub mod pki;
pub mod ports;
pub mod process;
pub mod proxy;
pub mod redis;
pub mod s3;
pub mod secure;
pub mod servers;
pub mod stand_ins;
pub mod status;
pub mod tap;
pub mod usage;
pub mod vault;
pub mod wait;
pub mod workspace;

pub use crate::addr::Addr;
pub use crate::agent::{Agent, Flags};
pub use crate::client::Client;
pub use crate::cluster::{BigSlot, Cluster, End, Node, NodeConfig, Shape, Shard};
pub use crate::consul::{Consul, ConsulConfig};
pub use crate::dataset::Dataset;
pub use crate::ledger::{Ledger, Report, Workload};
pub use crate::password::password;
pub use crate::pinned::PinnedClient;
pub use crate::pki::{Identity, KeyForm, Pki};
pub use crate::process::{Output, Process, Signal};
pub use crate::proxy::{Impairment, Proxy};
pub use crate::redis::{Access, Disk, Host, Login, Redis, RedisConfig};
pub use crate::s3::S3;
pub use crate::servers::{Server, Tool};
pub use crate::status::{Condition, Status};
pub use crate::tap::{Tap, Trap};
pub use crate::vault::Vault;
pub use crate::wait::{eventually, eventually_within, throughout};
pub use crate::workspace::Workspace;
