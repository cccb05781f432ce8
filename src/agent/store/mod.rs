//! What this agent reads and writes in Consul.

pub mod follow;
pub mod history;
pub mod record;
pub mod retry;
pub mod session;
