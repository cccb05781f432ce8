//! The form of attache's own values: a JSON object with a `version`, whose unknown fields are passed over.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::model::{Holding, Phase, Record, RecordedShard, ShardId};

/// Raised only for a change that this release would misread. Adding a field is no such change.
const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    value: T,
}

pub(super) fn encode<T: Serialize>(value: &T) -> Vec<u8> {
    serde_json::to_vec(&Versioned { version: VERSION, value }).expect("stored types are structs with text keys")
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    #[derive(Deserialize)]
    struct Header {
        version: u64,
    }
    let corrupt = |error: serde_json::Error| format!("it is corrupt ({:.200})", error.to_string());
    match serde_json::from_slice::<Header>(bytes).map_err(corrupt)?.version {
        VERSION => serde_json::from_slice(bytes).map_err(corrupt),
        other => Err(format!("it has format version {other}, and this release reads version {VERSION}")),
    }
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::deserialize(deserializer).map(from_first_release)
    }
}

/// The first release wrote no generation and no shards, and only each node's primary. The shards get their names here,
/// and their slots and epochs from the next plan.
fn from_first_release(mut record: Record) -> Record {
    if record.generation > 0 || !record.shards.is_empty() || record.phase != Phase::Formed {
        return record;
    }
    let mut nodes: Vec<_> = record.nodes.iter_mut().collect();
    nodes.sort_by_key(|(_, node)| node.index.unwrap_or(u32::MAX));
    for (id, node) in nodes {
        let known = record.shards.iter().find(|(_, shard)| shard.primary == node.shard);
        let name = known.map_or(ShardId(record.shards.len() as u32), |(name, _)| *name);
        record.shards.entry(name).or_insert_with(|| RecordedShard::of(node.shard));
        (node.member_of, node.holding) = (Some(name), if node.shard == *id { Holding::Unknown } else { Holding::Copy });
    }
    record
}

#[cfg(test)]
mod tests;
