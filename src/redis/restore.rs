//! The commands that put a backup's keys and functions into a node, and that find them there again.

use std::time::Duration;

use super::signs::calls;
use super::wire::{Head, Wire};
use super::{Connection, Connector, Error, Fault};
use crate::model::{Address, Timestamp};

/// What to do with a key or a library that the node has already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Existing {
    Keep,
    Replace,
}

/// What keeps a node from taking a large value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// `proto-max-bulk-len`.
    Bulk,
    /// It hung up without a word, as for `client-query-buffer-limit` or `maxmemory-clients`.
    Buffer,
}

/// A connection on which a node is sent many keys, or asked for many, before its replies are read.
pub struct KeyWriter {
    address: Address,
    wire: Wire,
    unanswered: usize,
}

impl Connector {
    /// `patience` is the longest that the node may stand still.
    pub async fn key_writer(&self, address: &Address, patience: Duration) -> Result<KeyWriter, Error> {
        let wire = self.wire(address, patience, &[format!("CLIENT SETNAME {}", self.caller())]).await?;
        Ok(KeyWriter { address: address.clone(), wire, unanswered: 0 })
    }
}

impl KeyWriter {
    /// Only while no reply is awaited.
    pub async fn select(&mut self, database: u32) -> Result<(), Error> {
        self.wire.call(&[b"SELECT", database.to_string().as_bytes()]).await.map_err(|fault| self.error(fault))
    }

    /// Starts a `RESTORE` whose payload has so many bytes. [`Self::add`] gives them, and [`Self::end_key`] ends it.
    pub(super) fn begin_key(&mut self, name: &[u8], expires_at: Option<Timestamp>, bytes: usize, existing: Existing) {
        self.wire.begin(if existing == Existing::Replace { 6 } else { 5 });
        self.wire.word(b"RESTORE");
        self.wire.word(name);
        self.wire.word(itoa::Buffer::new().format(expires_at.map_or(0, |at| at.0)).as_bytes());
        self.wire.begin_word(bytes);
    }

    pub(super) async fn add(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.wire.add(bytes).await.map_err(|fault| self.error(fault))
    }

    pub(super) fn end_key(&mut self, existing: Existing) {
        self.wire.end_word();
        self.wire.word(b"ABSTTL");
        if existing == Existing::Replace {
            self.wire.word(b"REPLACE");
        }
        self.unanswered += 1;
    }

    pub async fn send(&mut self) -> Result<(), Error> {
        self.wire.send().await.map_err(|fault| self.error(fault))
    }

    /// How many keys have been queued or sent, and have no reply yet.
    pub fn unanswered(&self) -> usize {
        self.unanswered
    }

    /// Reads the replies to the first `count` of those, once all are sent. Gives the number that were kept as they were.
    pub async fn settle(&mut self, count: usize) -> Result<u64, Error> {
        let mut kept = 0;
        for _ in 0..count {
            self.wire.nudge().await.map_err(|fault| self.error(fault))?;
            match self.wire.head().await.map_err(|fault| self.error(fault))? {
                Head::Okay => {}
                other => match other.unexpected() {
                    Fault::Reply { code, .. } if code == "BUSYKEY" => kept += 1,
                    fault => return Err(self.error(fault)),
                },
            }
            self.unanswered -= 1;
        }
        Ok(kept)
    }

    /// Queues the question whether a key exists. It is put in a way that needs no right to read the key.
    pub fn ask_for(&mut self, name: &[u8]) {
        self.wire.command(&[b"MEMORY", b"USAGE", name]);
    }

    /// The answer to the next of those questions.
    pub async fn has_key(&mut self) -> Result<bool, Error> {
        self.wire.number().await.map(|bytes| bytes.is_some()).map_err(|fault| self.error(fault))
    }

    /// What keeps the node from taking a value of so many bytes. It is tried, as the argument of a command that then
    /// fails, since a restore has no right to read the settings.
    pub async fn limit_on(mut self, bytes: usize) -> Result<Option<Limit>, Error> {
        const FILLER: [u8; 16 << 10] = [b'x'; 16 << 10];
        let trial = async {
            self.wire.begin(2);
            self.wire.word(b"SELECT");
            self.wire.begin_word(bytes);
            for start in (0..bytes).step_by(FILLER.len()) {
                self.wire.add(&FILLER[..FILLER.len().min(bytes - start)]).await?;
            }
            self.wire.end_word();
            self.wire.send().await
        };
        // A node that has hung up may have said why.
        let reply = match trial.await {
            Ok(()) | Err(Fault::Broken(_)) => self.wire.head().await.map_or_else(|fault| fault, Head::unexpected),
            Err(fault) => fault,
        };
        match reply {
            Fault::Reply { detail, .. } => Ok(detail.starts_with("Protocol error").then_some(Limit::Bulk)),
            Fault::Broken(_) => Ok(Some(Limit::Buffer)),
            fault => Err(self.error(fault)),
        }
    }

    /// Whether the node can read this dump. Nothing is written, since the key has expired. It must own `name`.
    pub async fn can_read(&mut self, name: &[u8], payload: &[u8]) -> Result<bool, Error> {
        match self.wire.call(&[b"RESTORE", name, b"1", payload, b"ABSTTL"]).await {
            Ok(()) => Ok(true),
            Err(Fault::Reply { code, .. }) if code == "ERR" => Ok(false),
            Err(fault) => Err(self.error(fault)),
        }
    }

    fn error(&self, fault: Fault) -> Error {
        Error { address: self.address.clone(), fault }
    }
}

impl Connection {
    pub async fn select(&self, database: u32) -> Result<(), Error> {
        self.call(redis::cmd("SELECT").arg(database)).await
    }

    pub async fn load_library(&self, code: &[u8], existing: Existing) -> Result<(), Error> {
        let replace = (existing == Existing::Replace).then_some("REPLACE");
        match self.call(redis::cmd("FUNCTION").arg("LOAD").arg(replace).arg(code)).await {
            Err(Error { fault: Fault::Reply { detail, .. }, .. })
                if replace.is_none() && detail.contains("already exists") =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// How often the node has run `FLUSHALL` or `FLUSHDB`, by its own statistics.
    pub async fn flushes(&self) -> Result<u64, Error> {
        let stats: String = self.call(redis::cmd("INFO").arg("commandstats")).await?;
        let flushes = calls(&stats).filter(|(command, _)| ["flushall", "flushdb"].contains(command));
        Ok(flushes.map(|(_, count)| count).fold(0, u64::saturating_add))
    }
}
