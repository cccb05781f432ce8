//! One move.

use std::sync::atomic::AtomicU64;

use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::model::{Node, Transfer};

/// How slots are moved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Method {
    /// Atomically, unless a server cannot or a rate limit is set
    #[default]
    Auto,
    /// Only by the servers' atomic migration (Redis 8.4+, Valkey 9+)
    Atomic,
    /// Only key by key, with MIGRATE
    Keys,
}

/// One transfer, and the nodes as they were when it was planned.
pub struct Job {
    pub transfer: Transfer,
    pub source: Node,
    pub target: Node,
    /// Those that are in sync.
    pub target_replicas: Vec<Node>,
    /// Ends the job as soon as none of its slots is open.
    pub halt: CancellationToken,
    /// Ends the job as soon as it is not `busy`, with its slots open. It halts the job too.
    pub suspend: CancellationToken,
    /// Ends the job at once, whatever it waits for.
    pub cut_off: CancellationToken,
    /// Held while batches are under way, and while slots are opened or change hands.
    pub busy: Mutex<()>,
    /// What has been moved so far.
    pub slots_moved: AtomicU64,
    pub keys_moved: AtomicU64,
}
