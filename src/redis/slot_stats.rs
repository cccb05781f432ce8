//! `CLUSTER SLOT-STATS`.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use super::commands::cluster;
use super::{Connection, Error};

/// What a server knows of one slot. It gives bytes and time only under `cluster-slot-stats-enabled`.
pub struct SlotStats {
    pub slot: u16,
    pub keys: u64,
    pub bytes: Option<u64>,
    pub cpu_microseconds: Option<u64>,
}

impl Connection {
    /// The figures of those of these slots that the node's shard owns.
    pub async fn slot_stats(&self, slots: RangeInclusive<u16>) -> Result<Vec<SlotStats>, Error> {
        let rows: Vec<redis::Value> =
            self.call(cluster("SLOT-STATS").arg("SLOTSRANGE").arg(slots.start()).arg(slots.end())).await?;
        let stats = |row| {
            let (slot, figures): (u16, HashMap<String, u64>) = self.decode(row)?;
            let figure = |name: &str| figures.get(name).copied();
            let keys = figure("key-count").unwrap_or(0);
            Ok(SlotStats { slot, keys, bytes: figure("memory-bytes"), cpu_microseconds: figure("cpu-usec") })
        };
        rows.into_iter().map(stats).collect()
    }
}
