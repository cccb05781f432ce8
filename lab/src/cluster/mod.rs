//! A cluster under test: one Consul, and nodes that are each a Redis with its agent. The test plays the scheduler and
//! the operator.
//!
//! ```no_run
//! # async fn scenario() -> anyhow::Result<()> {
//! let mut cluster = lab::Cluster::new("target/debug/attache").await?;
//! cluster.resize(3, 3).await?;
//! let ledger = cluster.ledger(lab::Workload::default());
//! cluster.resize(4, 4).await?;
//! ledger.verify().await?;
//! cluster.finish()
//! # }
//! ```

mod big_slot;
mod by_hand;
mod node;
mod operator;
mod scheduler;
mod shape;
mod stored;

pub use self::big_slot::{BigSlot, End};
pub use self::node::{Node, NodeConfig};
pub use self::scheduler::Cluster;
pub use self::shape::{Shape, Shard};
pub use self::stored::Event;
