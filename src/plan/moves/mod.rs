//! Which slots move, and how half-moved ones are closed.

pub mod allocation;
pub mod by_memory;
pub mod repair;
pub mod reshard;
