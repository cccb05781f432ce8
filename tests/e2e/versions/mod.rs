//! Each supported server, and several of them in one cluster.

mod mixed_servers;
mod upgrades;
