//! The only place that knows Redis: connections, typed commands, and the parsing of replies.

mod commands;
mod connection;
mod error;
mod parse;
mod permissions;
mod probe;

pub use commands::Mark;
pub use connection::{Connection, Connector, Settings};
pub use error::{Error, Fault};
pub use parse::{Nodes, Replication, Vitals};
