//! Loads a backup's files without writing anywhere, to learn whether they are whole and what they need.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use indicatif::ProgressBar;

use super::archive::Archive;
use super::catalog::Entry;
use super::source::{Part, Source};
use crate::model::{SLOT_COUNT, SlotSet, slot_of};
use crate::redis::Scratch;

/// What the servers' tables take for a key beyond what `MEMORY USAGE` counts.
const OVERHEAD: u64 = 16;

/// What a cluster must offer to take some files.
pub struct Needs {
    pub databases: BTreeSet<u32>,
    /// For each slot, if the keys were weighed.
    pub bytes: Vec<u64>,
}

impl Needs {
    pub fn new() -> Self {
        Self { databases: BTreeSet::new(), bytes: vec![0; SLOT_COUNT] }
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
                keys.iter().for_each(|key| self.bytes[usize::from(slot_of(&key.name))] += key.bytes + OVERHEAD);
                cursor = Some(next).filter(|next| *next != 0);
            }
        }
        Ok(())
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
