//! One Redis or Valkey server, its settings, and connections to it.

mod config;
mod connection;
mod server;
mod view;

pub use self::config::{Host, RedisConfig};
pub use self::connection::{Access, Login};
pub use self::server::{Disk, Redis, calls_in};
pub use self::view::{Row, SLOTS, View, slot_of, tag_of};
