//! Sends the keys of one loaded file to their present owners, and tells what has befallen those since.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use indicatif::ProgressBar;

use super::topology::{Access, Shard};
use crate::clock;
use crate::model::{SLOT_COUNT, SlotSet, slot_of};
use crate::redis::{self, Existing, KeyWriter, Scratch};
use crate::report;

/// The primaries that keys are sent to.
pub struct Owners<'a> {
    shards: Vec<&'a Shard>,
    /// One for each shard.
    writers: Vec<KeyWriter>,
    /// For each slot, the position of its shard.
    positions: Vec<usize>,
}

impl<'a> Owners<'a> {
    /// The owners of `slots`. No other slot may be asked for.
    pub async fn connect(access: &Access, shards: &'a [Shard], slots: &SlotSet, patience: Duration) -> Result<Self> {
        let shards: Vec<_> = shards.iter().filter(|shard| shard.slots().overlaps(slots)).collect();
        let mut positions = vec![0; SLOT_COUNT];
        for (position, shard) in shards.iter().enumerate() {
            shard.slots().iter().for_each(|slot| positions[usize::from(slot)] = position);
        }
        let writers =
            shards.iter().map(|shard| access.connector.key_writer(shard.primary.connection.address(), patience));
        Ok(Self { writers: try_join_all(writers).await?, shards, positions })
    }

    pub fn of(&mut self, slot: u16) -> &mut KeyWriter {
        &mut self.writers[self.positions[usize::from(slot)]]
    }

    pub fn writers(&mut self) -> &mut [KeyWriter] {
        &mut self.writers
    }

    pub async fn select(&mut self, database: u32) -> Result<(), redis::Error> {
        try_join_all(self.writers.iter_mut().map(|writer| writer.select(database))).await.map(drop)
    }

    /// By how much the clock of any of them is ahead of this machine's.
    pub async fn clocks_ahead(&self) -> Result<Duration> {
        let vitals = try_join_all(self.shards.iter().map(|shard| shard.primary.connection.vitals())).await?;
        Ok(vitals.iter().map(|vitals| vitals.now.since(clock::now())).max().unwrap_or_default())
    }

    pub async fn load_libraries(&self, libraries: &BTreeSet<Vec<u8>>, existing: Existing) -> Result<()> {
        for code in libraries {
            try_join_all(self.shards.iter().map(|shard| shard.primary.connection.load_library(code, existing))).await?;
        }
        Ok(())
    }

    /// Writes the keys of `slots`, in batches as long as `batch` says, and gives the number that were kept as they were.
    pub async fn send_keys(
        &mut self,
        scratch: &Scratch,
        slots: &SlotSet,
        existing: Existing,
        batch: impl Fn(&[Vec<u8>]) -> usize,
        bar: &ProgressBar,
    ) -> Result<u64> {
        let (databases, mut kept) = (scratch.databases().await?, 0);
        bar.set_length(databases.iter().map(|database| database.keys).sum());
        bar.set_position(0);
        for database in databases {
            let (mut keyspace, mut is_selected) = (scratch.keyspace(database).await?, false);
            while let Some(mut names) = keyspace.page().await? {
                bar.inc(names.len() as u64);
                names.retain(|name| slots.contains(slot_of(name)));
                let mut rest = names.as_slice();
                while !rest.is_empty() {
                    if !std::mem::replace(&mut is_selected, true) {
                        self.select(database.number).await?;
                    }
                    let (names, earlier);
                    (names, rest) = rest.split_at(batch(rest));
                    // The nodes work on one batch while the next is read, so their replies are one batch behind.
                    earlier = self.unanswered();
                    let owner = |name: &[u8]| self.positions[usize::from(slot_of(name))];
                    keyspace.pass_on(names, &mut self.writers, owner, existing, clock::now()).await?;
                    kept += self.settle(earlier).await?;
                }
            }
            kept += self.settle(self.unanswered()).await?;
        }
        Ok(kept)
    }

    fn unanswered(&self) -> Vec<usize> {
        self.writers.iter().map(KeyWriter::unanswered).collect()
    }

    /// Sends what is queued, and reads so many replies of each owner.
    async fn settle(&mut self, counts: Vec<usize>) -> Result<u64, redis::Error> {
        let settle = async |(writer, count): (&mut KeyWriter, usize)| {
            writer.send().await?;
            writer.settle(count).await
        };
        Ok(try_join_all(self.writers.iter_mut().zip(counts).map(settle)).await?.into_iter().sum())
    }
}

/// What tells whether a shard may have lost keys: its primary's process and epoch, and how often that was flushed.
pub struct ShardHistories(Vec<((String, u64), u64, SlotSet)>);

impl ShardHistories {
    pub async fn read(shards: &[Shard]) -> Result<Self> {
        let history = async |shard: &Shard| {
            let flushes = shard.primary.connection.flushes().await?;
            shard.ensure_unchanged().await?;
            let primary = (shard.primary.vitals.run_id.clone(), shard.primary.nodes.own.epoch);
            anyhow::Ok((primary, flushes, shard.slots().clone()))
        };
        try_join_all(shards.iter().map(history)).await.map(Self)
    }

    pub fn primaries(&self) -> Vec<(String, u64)> {
        self.0.iter().map(|(primary, ..)| primary.clone()).collect()
    }

    /// The slots of the shards that have restarted, failed over, taken slots or been flushed.
    pub fn disturbed_since(&self, earlier: &Self) -> SlotSet {
        self.0.iter().filter(|history| !earlier.0.contains(history)).map(|(.., slots)| slots).collect()
    }
}

/// How many keys each process had evicted when the restore began.
pub struct Evictions(HashMap<String, u64>);

impl Evictions {
    pub fn of(shards: &[Shard]) -> Self {
        let nodes = shards.iter().flat_map(|shard| shard.replicas.iter().chain([&shard.primary]));
        Self(nodes.map(|node| (node.vitals.run_id.clone(), node.vitals.signs.counters.evicted_keys)).collect())
    }

    /// Fails if an owner of `slots` has evicted more. Each further key would cost another, the backup's or a client's.
    pub async fn ensure_none(&self, shards: &[Shard], slots: &SlotSet) -> Result<()> {
        let check = async |shard: &Shard| {
            let now = shard.primary.connection.vitals().await?;
            let evicted = now.signs.counters.evicted_keys.saturating_sub(*self.0.get(&now.run_id).unwrap_or(&0));
            ensure!(
                evicted == 0,
                "the cluster is too small: shard {} has reached its maxmemory, and has evicted {} keys. Raise that, or add \
                 primaries",
                shard.name,
                report::count(evicted)
            );
            Ok(())
        };
        try_join_all(shards.iter().filter(|shard| shard.slots().overlaps(slots)).map(check)).await.map(drop)
    }
}
