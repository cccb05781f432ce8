//! Loads a backup's files without writing anywhere, to learn whether they are whole and what they hold.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};

use anyhow::Result;

use super::archive::Archive;
use super::catalog::Entry;
use super::checklist::{Checklist, Item};
use super::source::{Loader, Source};
use crate::clock;
use crate::model::{SLOT_COUNT, SlotSet, slot_of};
use crate::redis::{Facts, Key, Keyspace, Scratch};

/// What the servers' tables take for a key beyond what `MEMORY USAGE` counts.
const OVERHEAD: u64 = 16;
const LONGEST_SAMPLE: usize = 1_024;
/// No server can be set to refuse a command of less than 1 MiB.
pub const ALWAYS_TAKEN: u64 = 512 << 10;
/// A key of more than this counts towards the size of its batch.
const HEAVY: u64 = 16 << 10;
/// The scratch server holds the dumps of one batch.
const BATCH_BYTES: u64 = 16 << 20;
/// Modules that are part of a server.
const BUILT_IN: [&str; 2] = ["lua", "vectorset"];
const CORE_TYPES: [&str; 7] = ["none", "string", "list", "set", "zset", "hash", "stream"];

/// What some files hold, and so what a cluster must offer to take them.
pub struct Survey {
    pub databases: BTreeSet<u32>,
    /// The memory that each slot's keys take.
    pub bytes: Vec<u64>,
    /// For each slot a key of database 0, by which to tell how much a cluster has already.
    pub samples: Vec<Option<Key>>,
    /// For the slots of each shard the key with the longest dump, and that length.
    pub longest: Vec<(SlotSet, Option<Key>)>,
    /// For each type of a module, the dump of one small key.
    pub module_samples: BTreeMap<String, Vec<u8>>,
    pub libraries: BTreeSet<Vec<u8>>,
    pub indexes: BTreeSet<String>,
    pub weights: Weights,
    pub checklist: Checklist,
}

/// What the heavy keys weigh, by a hash of their names.
#[derive(Default)]
pub struct Weights(HashMap<u64, u64>, RandomState);

impl Weights {
    /// How many of these keys, from the first on, make one batch.
    pub fn batch(&self, names: &[Vec<u8>]) -> usize {
        if self.0.is_empty() {
            return names.len();
        }
        let sums = names.iter().scan(0, |sum, name| {
            *sum += self.0.get(&self.1.hash_one(name)).unwrap_or(&0);
            Some(*sum)
        });
        sums.take_while(|sum| *sum <= BATCH_BYTES).count().max(1)
    }
}

impl Survey {
    /// `shards` are the slots of the shards that are to take the keys, as far as those are known.
    pub fn new(shards: impl Iterator<Item = SlotSet>) -> Result<Self> {
        let (databases, module_samples, libraries, indexes, weights) = Default::default();
        let (bytes, samples, checklist) = (vec![0; SLOT_COUNT], vec![None; SLOT_COUNT], Checklist::new()?);
        let longest = shards.chain([SlotSet::all()]).map(|slots| (slots, None)).collect();
        Ok(Self { databases, bytes, samples, longest, module_samples, libraries, indexes, weights, checklist })
    }

    /// Takes in the keys of `slots` that a server has loaded from the file at position `part`.
    pub async fn add(&mut self, scratch: &Scratch, part: usize, slots: &SlotSet) -> Result<()> {
        self.libraries.extend(scratch.libraries().await?);
        self.indexes.extend(scratch.indexes().await?);
        let has_modules = scratch.modules().await?.iter().any(|module| !BUILT_IN.contains(&module.as_str()));
        for database in scratch.databases().await? {
            let mut keyspace = scratch.keyspace(database).await?;
            while let Some(mut names) = keyspace.page().await? {
                names.retain(|name| slots.contains(slot_of(name)));
                let facts = keyspace.facts(&names, clock::now()).await?;
                if has_modules {
                    self.collect_module_samples(&mut keyspace, &names, &facts).await?;
                }
                self.databases.extend(facts.iter().any(Option::is_some).then_some(database.number));
                for (name, facts) in names.into_iter().zip(facts) {
                    let Some(Facts { bytes, gone_at }) = facts else { continue };
                    if bytes > ALWAYS_TAKEN {
                        self.measure(&mut keyspace, &name, bytes).await?;
                    }
                    let item = Item { part, database: database.number, gone_at, name };
                    self.checklist.add(&item)?;
                    self.weigh(item, bytes);
                }
            }
        }
        self.checklist.close()
    }

    fn weigh(&mut self, Item { database, name, .. }: Item, bytes: u64) {
        let slot = usize::from(slot_of(&name));
        self.bytes[slot] += bytes + OVERHEAD;
        if bytes > HEAVY {
            self.weights.0.insert(self.weights.1.hash_one(&name), bytes);
        }
        if database == 0 && name.len() <= LONGEST_SAMPLE {
            self.samples[slot].get_or_insert(Key { name, bytes });
        }
    }

    /// Finds the length of a large key's dump, if that could be the longest of its shard.
    async fn measure(&mut self, keyspace: &mut Keyspace, name: &[u8], weight: u64) -> Result<()> {
        let slot = slot_of(name);
        let Some((_, longest)) = self.longest.iter_mut().find(|(slots, _)| slots.contains(slot)) else { return Ok(()) };
        let so_far = longest.as_ref().map_or(0, |key| key.bytes);
        if weight > so_far {
            let bytes = keyspace.dump_size(name).await?.max(name.len()) as u64;
            if bytes > so_far {
                *longest = Some(Key { name: name[..name.len().min(LONGEST_SAMPLE)].to_vec(), bytes });
            }
        }
        Ok(())
    }

    async fn collect_module_samples(
        &mut self,
        keyspace: &mut Keyspace,
        names: &[Vec<u8>],
        facts: &[Option<Facts>],
    ) -> Result<()> {
        for ((name, kind), facts) in names.iter().zip(keyspace.types(names).await?).zip(facts) {
            // Any will do, and a small one is better.
            let is_small = facts.is_some_and(|facts| facts.bytes <= ALWAYS_TAKEN);
            let is_better =
                self.module_samples.get(&kind).is_none_or(|dump| is_small && dump.len() as u64 > ALWAYS_TAKEN);
            if is_better && facts.is_some() && !CORE_TYPES.contains(&kind.as_str()) {
                self.module_samples.extend(keyspace.dump(name).await?.map(|dump| (kind, dump)));
            }
        }
        Ok(())
    }
}

/// Checks a backup's sums, loads each of its files, and gives the number of their keys.
pub async fn verify(archive: &Archive, entry: Entry, loader: &Loader) -> Result<u64> {
    let (source, mut keys) = (Source::of(archive.clone(), entry)?, 0);
    for part in &source.parts {
        keys += source.load(part, loader).await?.databases().await?.iter().map(|database| database.keys).sum::<u64>();
    }
    Ok(keys)
}
