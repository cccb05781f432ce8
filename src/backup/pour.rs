//! Sends the keys and functions of one loaded file to their present owners.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::{try_join, try_join_all};
use indicatif::ProgressBar;

use super::topology::Shard;
use crate::clock;
use crate::model::{SLOT_COUNT, SlotSet, slot_of};
use crate::redis::{Dump, Existing, Key, Scratch};

/// Two batches are in memory at a time, so this bounds the command's, but for a single key that is larger.
const BATCH_BYTES: u64 = 4 << 20;
/// For a replica to take in the last batches.
const REPLICATED_WITHIN: Duration = Duration::from_secs(30);

/// How many keys were written, and how many were there already and were kept.
#[derive(Clone, Copy, Debug, Default)]
pub struct Poured {
    pub written: u64,
    pub kept: u64,
}

/// The primaries that keys are sent to.
pub struct Owners<'a> {
    shards: &'a [Shard],
    /// For each slot, the position of its shard.
    positions: Vec<usize>,
    existing: Existing,
}

impl<'a> Owners<'a> {
    pub fn new(shards: &'a [Shard], existing: Existing) -> Self {
        let mut positions = vec![0; SLOT_COUNT];
        for (position, shard) in shards.iter().enumerate() {
            shard.slots().iter().for_each(|slot| positions[usize::from(slot)] = position);
        }
        Self { shards, positions, existing }
    }

    /// Returns once the replicas have the file's keys of `slots`, and those of the shards that own `scope` its functions.
    pub async fn pour(&self, scratch: &Scratch, slots: &SlotSet, scope: &SlotSet, bar: &ProgressBar) -> Result<Poured> {
        let touched = || self.shards.iter().filter(|shard| shard.slots().overlaps(scope));
        for code in scratch.libraries().await? {
            try_join_all(touched().map(|shard| shard.primary.connection.load_library(&code, self.existing))).await?;
        }
        let (databases, mut poured) = (scratch.databases().await?, Poured::default());
        bar.set_length(databases.iter().map(|(_, keys)| keys).sum());
        bar.set_position(0);
        for (database, _) in databases {
            try_join_all(touched().map(|shard| shard.primary.connection.select(database))).await?;
            let (mut reader, mut batch) =
                (Reader { scratch, database, slots, cursor: Some(0), listed: Vec::new() }, Some(Vec::new()));
            while let Some(dumps) = batch {
                let count = dumps.len() as u64;
                let (next, kept) = try_join(reader.next(), self.send(dumps)).await?;
                (poured.written, poured.kept, batch) = (poured.written + count - kept, poured.kept + kept, next);
                bar.inc(count);
            }
        }
        try_join_all(touched().map(confirm)).await?;
        Ok(poured)
    }

    /// Gives the number of keys that were kept.
    async fn send(&self, dumps: Vec<Dump>) -> Result<u64> {
        let mut shares: Vec<Vec<Dump>> = self.shards.iter().map(|_| Vec::new()).collect();
        dumps.into_iter().for_each(|dump| shares[self.positions[usize::from(slot_of(&dump.name))]].push(dump));
        let sends = self
            .shards
            .iter()
            .zip(&shares)
            .map(|(shard, share)| shard.primary.connection.restore(share, self.existing));
        Ok(try_join_all(sends).await?.into_iter().sum())
    }
}

/// A file counts as done only when a failover can no longer lose its keys.
async fn confirm(shard: &Shard) -> Result<()> {
    // `WAIT` would not cover the keys that an earlier attempt wrote.
    let ahead = shard.primary.connection.vitals().await?;
    let all = try_join_all(shard.replicas.iter().map(|replica| replica.catch_up(&ahead)));
    let all = tokio::time::timeout(REPLICATED_WITHIN, all).await;
    all.with_context(|| format!("the replicas of shard {} have not confirmed its keys", shard.name))??;
    shard.ensure_unchanged().await
}

/// Goes through one database of the scratch server.
struct Reader<'a> {
    scratch: &'a Scratch,
    database: u32,
    slots: &'a SlotSet,
    cursor: Option<u64>,
    listed: Vec<Key>,
}

impl Reader<'_> {
    async fn next(&mut self) -> Result<Option<Vec<Dump>>> {
        while self.listed.is_empty() {
            let Some(cursor) = self.cursor else { return Ok(None) };
            let (next, keys) =
                self.scratch.scan(self.database, cursor, |name| self.slots.contains(slot_of(name))).await?;
            (self.cursor, self.listed) = (Some(next).filter(|next| *next != 0), keys);
        }
        let sums = self.listed.iter().scan(0, |sum, key| {
            *sum += key.bytes;
            Some(*sum)
        });
        let count = sums.take_while(|sum| *sum <= BATCH_BYTES).count().max(1);
        let batch: Vec<_> = self.listed.drain(..count).collect();
        self.scratch.dump(&batch, clock::now()).await.map(Some)
    }
}
