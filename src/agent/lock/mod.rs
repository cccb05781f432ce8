//! How an agent comes to lead, stays leader, and takes the lock from one that is dead.

pub mod campaign;
pub mod pulse;
pub mod succession;
