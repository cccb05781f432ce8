//! What the snapshot means. Every rule reads these, and none changes them.

pub mod agreement;
pub mod capacity;
pub mod cluster;
pub mod consent;
pub mod freshness;
pub mod likeness;
pub mod location;
pub mod nodes;
pub mod ownership;
pub mod placement;
pub mod shard;
pub mod standing;
