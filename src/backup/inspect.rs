//! Loads a backup's files without writing anywhere, to learn whether they are whole and what they need.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};
use indicatif::ProgressBar;

use super::archive::Archive;
use super::catalog::Entry;
use super::source::{Part, Source};
use super::topology::Shard;
use crate::model::{SLOT_COUNT, SlotSet, slot_of};
use crate::redis::{Key, Scratch};

/// What the servers' tables take for a key beyond what `MEMORY USAGE` counts.
const OVERHEAD: u64 = 16;
const LONGEST_SAMPLE: usize = 1_024;
const SAMPLES_AT_ONCE: usize = 256;

/// What a cluster must offer to take some files.
pub struct Needs {
    pub databases: BTreeSet<u32>,
    /// For each slot, if the keys were weighed.
    pub bytes: Vec<u64>,
    /// Keys of database 0, at most one of each slot, by which to tell how much a cluster has already.
    samples: BTreeMap<u16, Key>,
}

impl Needs {
    pub fn new() -> Self {
        Self { databases: BTreeSet::new(), bytes: vec![0; SLOT_COUNT], samples: BTreeMap::new() }
    }

    pub async fn add(&mut self, scratch: &Scratch, part: &Part) -> Result<()> {
        count(scratch, part).await?;
        self.databases.extend(scratch.databases().await?.into_iter().map(|(database, _)| database));
        Ok(())
    }

    pub async fn weigh(&mut self, scratch: &Scratch, slots: &SlotSet) -> Result<()> {
        for (database, _) in scratch.databases().await? {
            let mut cursor = Some(0);
            while let Some(from) = cursor {
                let (next, keys) = scratch.scan(database, from, |name| slots.contains(slot_of(name))).await?;
                for key in keys {
                    let slot = slot_of(&key.name);
                    self.bytes[usize::from(slot)] += key.bytes + OVERHEAD;
                    if database == 0 && key.name.len() <= LONGEST_SAMPLE {
                        self.samples.entry(slot).or_insert(key);
                    }
                }
                cursor = Some(next).filter(|next| *next != 0);
            }
        }
        Ok(())
    }

    /// About what share of the bytes that are coming to a shard takes the place of bytes that it has.
    pub async fn share_held_by(&self, shard: &Shard) -> Result<f64> {
        let samples: Vec<_> = self.samples.iter().filter(|(slot, _)| shard.slots().contains(**slot)).collect();
        let (mut held, mut all) = (0.0, 0.0);
        for page in samples.chunks(SAMPLES_AT_ONCE).filter(|_| shard.primary.vitals.keys > 0) {
            let sizes = shard.primary.connection.weigh_keys(page.iter().map(|(_, key)| key.name.as_slice())).await?;
            for ((slot, key), size) in page.iter().zip(sizes) {
                let bytes = self.bytes[usize::from(**slot)] as f64;
                held += bytes * (size.unwrap_or(0) as f64 / key.bytes.max(1) as f64).min(1.0);
                all += bytes;
            }
        }
        Ok(held / f64::max(all, 1.0))
    }
}

/// The keys that a file has and that have not expired.
async fn count(scratch: &Scratch, part: &Part) -> Result<u64> {
    let keys = scratch.databases().await?.into_iter().map(|(_, keys)| keys).sum();
    let lasting = part.recorded.as_ref().map_or(0, |recorded| recorded.keys.saturating_sub(recorded.volatile_keys));
    ensure!(
        !part.is_exact || keys >= lasting,
        "{} has {keys} keys, and its shard had {lasting} that never expire",
        part.file
    );
    Ok(keys)
}

/// Checks a backup's sums, loads each of its files, and gives the number of their keys.
pub async fn verify(archive: &Archive, entry: Entry, server: &Path, bar: &ProgressBar) -> Result<u64> {
    let (source, mut keys) = (Source::of(archive.clone(), entry)?, 0);
    for part in &source.parts {
        keys += count(&source.load(part, server, bar).await?, part).await?;
    }
    Ok(keys)
}
