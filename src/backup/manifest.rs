//! The file that makes a folder a backup. It is written last.

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use crate::model::{Census, ClusterName, Count, NodeId, SlotSet, Timestamp, Version};

/// Raised only for a change that this release would misread. Adding a field is no such change.
const VERSION: u64 = 1;

/// What a backup holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u64,
    pub cluster: ClusterName,
    /// Tells the cluster from one that was formed anew under its name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<NodeId>,
    /// The primary whose data the cluster had last given up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_loss: Option<NodeId>,
    pub taken_at: Timestamp,
    /// All shards were taken in the same instant.
    pub one_instant: bool,
    /// Present exactly when they were not.
    pub not_one_instant_because: Option<String>,
    pub shards: Vec<ShardFile>,
}

/// One shard's RDB file, compressed with Zstandard.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardFile {
    /// A name within the backup's folder.
    pub file: String,
    /// Only the keys of these count. A node can hold others, left from a move.
    pub slots: SlotSet,
    pub server: Version,
    /// Where the snapshot stands in its primary's replication stream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    /// As the primary counted them. The file can honestly give another number, so only the sum judges it.
    pub keys: u64,
    /// How many of them expire.
    pub volatile_keys: u64,
    /// Of the file as it is stored, like the sum.
    pub bytes: u64,
    pub sha256: String,
}

impl Manifest {
    pub const FILE: &str = "manifest.json";
    /// Far more than 1,000 shards with scattered slots need.
    pub const MAX_BYTES: u64 = 4 << 20;

    pub fn new(cluster: ClusterName, taken_at: Timestamp, flaw: Option<String>, shards: Vec<ShardFile>) -> Self {
        let (version, one_instant, identity, last_loss) = (VERSION, flaw.is_none(), None, None);
        Self { version, cluster, identity, last_loss, taken_at, one_instant, not_one_instant_because: flaw, shards }
    }

    /// The ID that the backup is given, such as `cache-20261229T084146.123Z`.
    pub fn id(&self) -> String {
        let seconds = self.taken_at.to_string().replace(['-', ':', 'Z'], "");
        format!("{}-{seconds}.{:03}Z", self.cluster, self.taken_at.0 % 1_000)
    }

    pub fn read(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: u64,
        }
        let damaged = |error: serde_json::Error| anyhow!("its manifest is damaged: {:.200}", error.to_string());
        // An editor may have added a byte order mark.
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let Header { version } = serde_json::from_slice(bytes).map_err(damaged)?;
        ensure!(
            version == VERSION,
            "it has format version {version}, and this release reads version {VERSION}; use a newer attache"
        );
        let manifest: Self = serde_json::from_slice(bytes).map_err(damaged)?;
        let slots = || manifest.shards.iter().map(|shard| &shard.slots);
        let is_whole = slots().collect::<SlotSet>() == SlotSet::all()
            && slots().map(SlotSet::len).sum::<usize>() == SlotSet::all().len();
        ensure!(is_whole, "its manifest is damaged: the shards do not have each slot once");
        ensure!(
            manifest.shards.iter().all(|shard| shard_of(&shard.file).is_some()),
            "its manifest is damaged: it names a file that is no shard's"
        );
        Ok(manifest)
    }

    pub fn keys(&self) -> u64 {
        self.shards.iter().map(|shard| shard.keys).fold(0, u64::saturating_add)
    }

    pub fn census(&self) -> Census {
        let count = |ShardFile { file, slots, keys, volatile_keys, .. }: &ShardFile| {
            let count = Count { slots: slots.len(), keys: *keys, volatile_keys: *volatile_keys };
            (shard_of(file).unwrap_or(file).to_owned(), count)
        };
        self.shards.iter().map(count).collect()
    }

    pub fn bytes(&self) -> u64 {
        self.shards.iter().map(|shard| shard.bytes).fold(0, u64::saturating_add)
    }
}

pub fn file_name(shard: &str) -> String {
    format!("shard-{shard}.rdb.zst")
}

/// The cluster that an ID names, if it has the form that [`Manifest::id`] gives.
pub fn cluster_of(id: &str) -> Option<&str> {
    let (cluster, time) = id.rsplit_once('-')?;
    let form = time.replace(|letter: char| letter.is_ascii_digit(), "0");
    (form == "00000000T000000.000Z").then_some(cluster)
}

/// The shard whose file this is. Pruning deletes what a manifest names, so it may name nothing else.
pub fn shard_of(file: &str) -> Option<&str> {
    let shard = file.strip_prefix("shard-").and_then(|rest| rest.strip_suffix(".rdb.zst"));
    shard.filter(|shard| shard.chars().all(|letter| letter.is_ascii_alphanumeric()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fixture() -> String {
        crate::testing::read_doc("tests/fixtures/backup/v1/manifest.json")
    }

    #[test]
    fn the_first_format_is_read_whole_and_written_the_same() {
        let manifest = Manifest::read(fixture().as_bytes()).unwrap();
        assert_eq!(
            serde_json::to_value(&manifest).unwrap(),
            serde_json::from_str::<serde_json::Value>(&fixture()).unwrap()
        );
    }

    #[test]
    fn a_manifest_that_is_newer_or_damaged_is_refused_with_the_cause() {
        for (from, to, cause) in [
            ("\"version\": 1", "\"version\": 2", "format version 2"),
            ("shard-A.rdb.zst", "../shard-A.rdb.zst", "no shard's"),
            ("16383", "16382", "each slot once"),
            ("{", "", "damaged"),
        ] {
            let error = Manifest::read(fixture().replacen(from, to, 1).as_bytes()).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
