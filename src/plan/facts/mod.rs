//! What the snapshot means. Every rule reads these, and none changes them.

pub mod agreement;
pub mod capacity;
mod cluster;
pub mod consent;
pub mod freshness;
pub mod likeness;
pub mod location;
pub mod nodes;
pub mod ownership;
mod placement;
mod shard;
pub mod standing;

pub use cluster::Cluster;
pub use placement::{Placement, is_stranded};
pub use shard::{Shard, State};
