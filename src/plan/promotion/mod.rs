//! Every failover. `ranking` says which replica is promoted, and the others say when.

pub mod local;
pub mod planned;
pub mod primary_down;
pub mod primary_restarted;
pub mod ranking;
pub mod request;
pub mod shutdown;
pub mod silence;
