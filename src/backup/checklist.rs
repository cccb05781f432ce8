//! The name of every key that a restore brings, by which it proves at its end that they are on the nodes. The list is
//! in a file, so that the command's memory does not grow with the keys.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::future::try_join_all;
use indicatif::ProgressBar;

use super::owners::Owners;
use crate::clock;
use crate::model::{SlotSet, Timestamp, slot_of};

const KEYS_AT_ONCE: usize = 4_000;
const NAME_BYTES_AT_ONCE: usize = 512 << 10;
/// Clocks differ, and an expiry from Redis 6.2 is reckoned anew at each reading.
const MARGIN: Duration = Duration::from_secs(1);

/// One key.
pub struct Item {
    /// The position of its file among the backup's.
    pub part: usize,
    pub database: u32,
    pub gone_at: Option<Timestamp>,
    pub name: Vec<u8>,
}

pub struct Checklist {
    file: BufWriter<File>,
    length: u64,
}

/// What the nodes have of the list.
#[derive(Default)]
pub struct Tally {
    pub found: u64,
    /// Those that are not there and have not expired.
    pub missing: u64,
    /// The name of one of them.
    pub example: Vec<u8>,
    /// Their slots, by the position of their file.
    slots: BTreeMap<usize, BTreeSet<u16>>,
}

impl Tally {
    /// The slots in which keys of this file are missing.
    pub fn gaps(&self, part: usize) -> SlotSet {
        self.slots.get(&part).into_iter().flatten().copied().collect()
    }

    /// Takes in the answers about these keys, each with its slot. An owner's clock may be so far `ahead`.
    async fn add(&mut self, owners: &mut Owners<'_>, asked: Vec<(u16, Item)>, ahead: Duration) -> Result<()> {
        for (slot, Item { part, gone_at, name, .. }) in asked {
            if owners.of(slot).has_key().await? {
                self.found += 1;
            } else if gone_at.is_none_or(|at| at.since(clock::now()) > ahead) {
                (self.missing, self.example) = (self.missing + 1, name);
                self.slots.entry(part).or_default().insert(slot);
            }
        }
        Ok(())
    }
}

impl Checklist {
    pub fn new() -> Result<Self> {
        Ok(Self { file: BufWriter::new(tempfile::tempfile().map_err(failed)?), length: 0 })
    }

    pub fn add(&mut self, Item { part, database, gone_at, name }: &Item) -> Result<()> {
        let numbers = [*part as u64, u64::from(*database), gone_at.map_or(0, |at| at.0.max(1)), name.len() as u64];
        self.length += 1;
        self.file.write_all(numbers.map(u64::to_le_bytes).as_flattened()).and(self.file.write_all(name)).map_err(failed)
    }

    /// Ends the list.
    pub fn close(&mut self) -> Result<()> {
        self.file.flush().map_err(failed)
    }

    /// Asks the owners for each key of `scope`.
    pub async fn check(&self, owners: &mut Owners<'_>, scope: &SlotSet, bar: &ProgressBar) -> Result<Tally> {
        let (mut file, mut tally) = (BufReader::new(self.file.get_ref()), Tally::default());
        file.rewind().map_err(failed)?;
        let ahead = owners.clocks_ahead().await? + MARGIN;
        bar.set_length(self.length);
        bar.set_position(0);
        let (mut next, mut selected, mut awaited) = (read(&mut file).map_err(failed)?, None, Vec::new());
        while let Some(database) = next.as_ref().map(|item| item.database) {
            if selected.replace(database) != Some(database) {
                tally.add(owners, std::mem::take(&mut awaited), ahead).await?;
                owners.select(database).await?;
            }
            let (mut asked, mut bytes) = (Vec::new(), 0);
            let has_room = |asked: &Vec<_>, bytes| asked.len() < KEYS_AT_ONCE && bytes < NAME_BYTES_AT_ONCE;
            while let Some(item) = next.take_if(|item| item.database == database && has_room(&asked, bytes)) {
                let slot = slot_of(&item.name);
                if scope.contains(slot) {
                    owners.of(slot).ask_for(&item.name);
                    bytes += item.name.len();
                    asked.push((slot, item));
                }
                next = read(&mut file).map_err(failed)?;
            }
            try_join_all(owners.writers().iter_mut().map(|writer| writer.send())).await?;
            bar.inc(asked.len() as u64);
            // The nodes answer one batch while the next is read.
            tally.add(owners, std::mem::replace(&mut awaited, asked), ahead).await?;
        }
        tally.add(owners, awaited, ahead).await.map(|()| tally)
    }
}

fn read(file: &mut impl BufRead) -> io::Result<Option<Item>> {
    if file.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut numbers = [[0; 8]; 4];
    file.read_exact(numbers.as_flattened_mut())?;
    let [part, database, gone_at, length] = numbers.map(u64::from_le_bytes);
    let mut name = vec![0; length as usize];
    Read::read_exact(file, &mut name)?;
    let gone_at = (gone_at > 0).then_some(Timestamp(gone_at));
    Ok(Some(Item { part: part as usize, database: database as u32, gone_at, name }))
}

fn failed(error: io::Error) -> anyhow::Error {
    anyhow!("cannot keep the list of keys in a temporary file: {error}. Point TMPDIR at a disk with room")
}
