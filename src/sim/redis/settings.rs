//! What is the same on all servers.

use std::time::Duration;

/// The wall clock when a run begins.
pub const EPOCH: Duration = Duration::from_secs(1_800_000_000);
/// `cluster-node-timeout`, unless a script sets another.
pub const NODE_TIMEOUT: Duration = Duration::from_secs(5);

/// What redis.conf says, the same on all servers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// Keys survive a restart.
    pub persistent: bool,
    /// They do so in dumps, which tell their place in the stream of writes. An append-only file does not.
    pub dumps: bool,
    /// `cluster-allow-replica-migration`, as far as it makes a primary follow whoever took its last slot.
    pub replica_migration: bool,
    /// `cluster-require-full-coverage`.
    pub full_coverage: bool,
    /// `CLUSTER FORGET` spreads by gossip, as it does from 7.2 on.
    pub gossips_bans: bool,
}
