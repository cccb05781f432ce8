//! A model of Redis Cluster: what each server believes, and how beliefs and data travel between servers.
//!
//! It knows nothing of attache. `fidelity` runs it beside real servers.

mod address;
mod atomic;
mod bus;
mod claim;
mod clients;
mod commands;
mod election;
mod happening;
mod info;
mod network;
mod protocol;
mod replication;
mod server;
mod settings;
mod stream;

pub use self::address::{At, CLIENT_PORT, Port, address, port_of};
pub use self::clients::ClientId;
pub use self::commands::{BAN, Mark, Reply, require};
pub use self::happening::{Claim, Grounds, Happening};
pub use self::network::{Cut, Disk, Network};
pub use self::protocol::{Outcome, Words, is_change, split};
pub use self::server::{Id, KEY_COUNT, Keys, Life, Order, Row, Server, holds, slot_of};
pub use self::settings::{EPOCH, Settings};
