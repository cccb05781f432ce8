//! Keys that are loaded once, and must all still be there later.

use std::ops::Range;

use anyhow::{Result, ensure};
use redis::{Cmd, Value};

use crate::client::Client;

const BATCH: usize = 5_000;

/// The keys `key:0`, `key:1` and so on, each with a value that follows from its number.
#[derive(Clone, Copy, Debug)]
pub struct Dataset {
    pub keys: usize,
    pub value_size: usize,
}

impl Dataset {
    /// So many keys of 100 bytes each.
    pub fn new(keys: usize) -> Self {
        Self { keys, value_size: 100 }
    }

    /// The name of a key.
    pub fn key(number: usize) -> String {
        format!("key:{number}")
    }

    /// The value of a key. It is random, so that Redis cannot compress it in transit.
    pub fn value(&self, number: usize) -> Vec<u8> {
        let mut value = vec![0; self.value_size];
        fastrand::Rng::with_seed(number as u64).fill(&mut value);
        value
    }

    /// Writes every key.
    pub async fn load(&self, client: &mut Client) -> Result<()> {
        for batch in self.batches() {
            let set = |number| (Self::key(number), Cmd::set(Self::key(number), self.value(number)));
            client.pipeline(&batch.map(set).collect::<Vec<_>>()).await?;
        }
        Ok(())
    }

    /// The names of the keys that are missing or have a wrong value.
    pub async fn damaged(&self, client: &mut Client) -> Result<Vec<String>> {
        let mut damaged = Vec::new();
        for batch in self.batches() {
            let reads: Vec<_> = batch.clone().map(Self::key).map(|key| (key.clone(), Cmd::get(key))).collect();
            let replies = batch.zip(client.pipeline(&reads).await?);
            let wrong = replies.filter(|(number, reply)| *reply != Value::BulkString(self.value(*number)));
            damaged.extend(wrong.map(|(number, _)| Self::key(number)));
        }
        Ok(damaged)
    }

    /// Fails unless every key has its value.
    pub async fn verify(&self, client: &mut Client) -> Result<()> {
        let damaged = self.damaged(client).await?;
        ensure!(damaged.is_empty(), "{} of {} keys are missing or wrong, as {}", damaged.len(), self.keys, damaged[0]);
        Ok(())
    }

    fn batches(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.keys).step_by(BATCH).map(|start| start..self.keys.min(start + BATCH))
    }
}
