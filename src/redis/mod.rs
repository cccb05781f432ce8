//! The only place that knows Redis: connections, typed commands, and the parsing of replies.

mod atomic;
mod batch;
mod caller;
mod commands;
mod connection;
mod disk;
mod error;
mod keyspace;
mod log;
mod migrate;
mod parse;
mod permissions;
mod precedence;
mod probe;
mod restore;
mod scratch;
mod setup;
mod signs;
mod slot_stats;
mod snapshot;
mod wire;

pub use atomic::Dialect;
pub use batch::{Destination, Line, Sent, Shipment};
pub use caller::{Caller, Clients, Term};
pub use commands::Mark;
pub use connection::{Connection, Connector, Settings};
pub use error::{Error, Fault};
pub use keyspace::{Database, Facts, Keyspace};
pub use log::last_words;
pub use migrate::{Key, LARGE_KEY, blocking_time};
pub use parse::{Nodes, Replication, Vitals};
pub use restore::{Existing, Intake, Limit};
pub use scratch::{Form, Scratch};
pub use signs::{Counters, Signs};
pub use slot_stats::SlotStats;
pub use snapshot::{Position, Route, SnapshotFeed};
