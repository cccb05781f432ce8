//! How busy a node is.

use serde::{Deserialize, Serialize};

/// A primary with fewer commands a second than this is not hot, however idle the others are.
const LEAST_HOT: u64 = 1_000;

/// A node's work for its clients over the last few seconds. While they use it, its time and its bytes are the server's
/// totals, replication included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub operations_per_second: u64,
    /// Of one core.
    pub cpu_percent: u64,
    pub clients: u64,
    pub evictions_per_second: u64,
    pub input_bytes_per_second: u64,
    pub output_bytes_per_second: u64,
}

impl Load {
    /// Whether this primary runs over twice as many commands as the others do on average. `all` include its own.
    pub fn is_hot_among(&self, all: &[Self]) -> bool {
        let own = self.operations_per_second;
        let others = all.iter().map(|load| load.operations_per_second as f64).sum::<f64>() - own as f64;
        all.len() > 1 && own >= LEAST_HOT && own as f64 > 2.0 * others / (all.len() - 1) as f64
    }
}
