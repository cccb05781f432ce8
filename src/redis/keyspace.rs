//! Goes through one database of a scratch server: its names, what there is to know of each key, and the keys themselves.

use anyhow::{Result, anyhow};

use super::wire::{Head, Wire};
use super::{Existing, Fault, KeyWriter};
use crate::model::{Timestamp, Version};

const KEYS_A_SCAN: &[u8] = b"1000";
/// When the last field of a hash expires, and the hash with it; -1 if one lasts, and for any other key.
const LAST_FIELD: &str = "
if redis.call('TYPE', KEYS[1]).ok ~= 'hash' then return -1 end
local cursor, last = '0', 1
repeat
  local page = redis.call('HSCAN', KEYS[1], cursor, 'NOVALUES')
  cursor = page[1]
  for _, field in ipairs(page[2]) do
    local at = redis.call('HPEXPIRETIME', KEYS[1], 'FIELDS', 1, field)[1]
    if at == -1 then return -1 end
    last = math.max(last, at)
  end
until cursor == '0'
return last";

/// A database that has keys.
#[derive(Clone, Copy, Debug)]
pub struct Database {
    pub number: u32,
    pub keys: u64,
    pub(super) has_expiring_keys: bool,
    pub(super) has_expiring_fields: bool,
}

/// What is known of a key without its value.
#[derive(Clone, Copy, Debug)]
pub struct Facts {
    /// The memory that it takes.
    pub bytes: u64,
    /// When it goes by itself, by its own expiry or by that of its last field.
    pub gone_at: Option<Timestamp>,
}

/// One pass over a database.
pub struct Keyspace {
    wire: Wire,
    database: Database,
    version: Version,
    /// It has asked for the next page, which the server finds while this one is worked on. `None` after the last.
    scanner: Option<Wire>,
}

impl Keyspace {
    pub(super) async fn open([mut wire, mut scanner]: [Wire; 2], database: Database, version: Version) -> Result<Self> {
        for wire in [&mut wire, &mut scanner] {
            wire.call(&[b"SELECT", database.number.to_string().as_bytes()]).await.map_err(failed)?;
        }
        scan(&mut scanner, b"0").await.map_err(failed)?;
        Ok(Self { wire, database, version, scanner: Some(scanner) })
    }

    /// The names of the next keys, or `None` after the last.
    pub async fn page(&mut self) -> Result<Option<Vec<Vec<u8>>>> {
        let Some(mut scanner) = self.scanner.take() else { return Ok(None) };
        let read = async {
            array(&mut scanner).await?;
            let next = scanner.bulk().await?.filter(|next| next != b"0");
            if let Some(cursor) = &next {
                scan(&mut scanner, cursor).await?;
            }
            let mut names = Vec::new();
            for _ in 0..array(&mut scanner).await? {
                names.extend(scanner.bulk().await?);
            }
            self.scanner = next.map(|_| scanner);
            Ok(Some(names))
        };
        read.await.map_err(failed)
    }

    /// For each key; `None` for one that has expired. `now` is this machine's time.
    pub async fn facts(&mut self, names: &[Vec<u8>], now: Timestamp) -> Result<Vec<Option<Facts>>> {
        let has_fields = self.database.has_expiring_fields;
        self.ask_for_expiries(names);
        for name in names {
            // A sample of its elements could miss the one that is large.
            self.wire.command(&[b"MEMORY", b"USAGE", name, b"SAMPLES", b"0"]);
            if has_fields {
                self.wire.command(&[b"EVAL", LAST_FIELD.as_bytes(), b"1", name]);
            }
        }
        let read = async {
            self.wire.send().await?;
            let mut facts = Vec::with_capacity(names.len());
            for expires_at in self.expiries(names.len(), now).await? {
                let bytes = self.wire.number().await?;
                let last_field = if has_fields { self.wire.number().await?.and_then(|at| moment(at, 0)) } else { None };
                let gone_at = expires_at.into_iter().chain(last_field).min();
                facts.push(bytes.map(|bytes| Facts { bytes: bytes.unsigned_abs(), gone_at }));
            }
            Ok(facts)
        };
        read.await.map_err(failed)
    }

    /// The type of each key, as `TYPE` names it.
    pub async fn types(&mut self, names: &[Vec<u8>]) -> Result<Vec<String>> {
        names.iter().for_each(|name| self.wire.command(&[b"TYPE", name]));
        self.wire.send().await.map_err(failed)?;
        let mut types = Vec::with_capacity(names.len());
        for _ in names {
            match self.wire.head().await.map_err(failed)? {
                Head::Status(name) => types.push(name),
                other => return Err(failed(other.unexpected())),
            }
        }
        Ok(types)
    }

    /// A key as `RESTORE` takes it.
    pub async fn dump(&mut self, name: &[u8]) -> Result<Option<Vec<u8>>> {
        self.wire.ask(&[b"DUMP", name]).await.map_err(failed)?;
        self.wire.bulk().await.map_err(failed)
    }

    /// How many bytes that is.
    pub async fn dump_size(&mut self, name: &[u8]) -> Result<usize> {
        self.wire.ask(&[b"DUMP", name]).await.map_err(failed)?;
        let Some(bytes) = self.wire.bulk_length().await.map_err(failed)? else { return Ok(0) };
        self.wire.skip(bytes).await.map(|()| bytes).map_err(failed)
    }

    /// Passes each key that has not expired on to the one of `writers` that `owner` names. None is ever held whole.
    pub async fn pass_on(
        &mut self,
        names: &[Vec<u8>],
        writers: &mut [KeyWriter],
        owner: impl Fn(&[u8]) -> usize,
        existing: Existing,
        now: Timestamp,
    ) -> Result<()> {
        self.ask_for_expiries(names);
        names.iter().for_each(|name| self.wire.command(&[b"DUMP", name]));
        self.wire.send().await.map_err(failed)?;
        for (name, expires_at) in names.iter().zip(self.expiries(names.len(), now).await.map_err(failed)?) {
            let Some(mut left) = self.wire.bulk_length().await.map_err(failed)? else { continue };
            let writer = &mut writers[owner(name)];
            writer.begin_key(name, expires_at, left, existing);
            while left > 0 {
                let piece = self.wire.piece(left).await.map_err(failed)?;
                left -= piece.len();
                writer.add(piece).await?;
            }
            writer.end_key(existing);
            self.wire.skip(0).await.map_err(failed)?;
        }
        Ok(())
    }

    fn ask_for_expiries(&mut self, names: &[Vec<u8>]) {
        let command: &[u8] = if self.version.major >= 7 { b"PEXPIRETIME" } else { b"PTTL" };
        for name in names.iter().filter(|_| self.database.has_expiring_keys) {
            self.wire.command(&[command, name]);
        }
    }

    async fn expiries(&mut self, count: usize, now: Timestamp) -> Result<Vec<Option<Timestamp>>, Fault> {
        let (base, mut expiries) = (if self.version.major >= 7 { 0 } else { now.0 }, vec![None; count]);
        for expiry in expiries.iter_mut().filter(|_| self.database.has_expiring_keys) {
            *expiry = self.wire.number().await?.and_then(|time| moment(time, base));
        }
        Ok(expiries)
    }
}

async fn scan(wire: &mut Wire, cursor: &[u8]) -> Result<(), Fault> {
    wire.ask(&[b"SCAN", cursor, b"COUNT", KEYS_A_SCAN]).await
}

async fn array(wire: &mut Wire) -> Result<usize, Fault> {
    match wire.head().await? {
        Head::Array(length) => Ok(length),
        other => Err(other.unexpected()),
    }
}

/// A negative time stands for none.
fn moment(time: i64, base: u64) -> Option<Timestamp> {
    u64::try_from(time).ok().map(|time| Timestamp(base.saturating_add(time)))
}

pub(super) fn failed(fault: Fault) -> anyhow::Error {
    let hint = match fault {
        Fault::Broken(_) => "; it needs memory for the whole file",
        Fault::TimedOut => "; raise --timeout if it is only slow",
        _ => "",
    };
    anyhow!("the scratch server failed: {fault}{hint}")
}
