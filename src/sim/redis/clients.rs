//! The connections that the servers have taken.

use std::time::Duration;

use tokio_util::sync::DropGuard;

use super::address::At;

pub type ClientId = u64;

pub struct Client {
    pub server: At,
    pub name: String,
    /// The commands since `MULTI`.
    pub queue: Option<Vec<Vec<String>>>,
    /// For the judge: the term of the leader that has read the server on it.
    pub term: u32,
    pub(super) last_command_at: Duration,
    /// A key, and what it held.
    pub(super) watched: Option<(usize, u64)>,
    pub(super) is_asking: bool,
    pub(super) _closes: DropGuard,
}
