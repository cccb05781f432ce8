//! The node beside this agent: its process, its disk and its volume.

pub mod disk;
pub mod monitor;
pub mod own_node;
pub mod presence;
pub mod volume;
