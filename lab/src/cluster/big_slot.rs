//! A cluster of two shards, the second of which owns one very large slot and nothing else. A shrink moves just that.

use std::time::Duration;

use anyhow::{Result, ensure};
use redis::FromRedisValue;

use super::scheduler::Cluster;
use super::shape::Shard;
use crate::ledger::Workload;
use crate::redis::{SLOTS, tag_of};
use crate::wait::eventually;

const FILL: &str = "for number = ARGV[1], ARGV[2] do redis.call('SET', KEYS[1] .. number, number) end";
const COUNT: &str = "local whole = 0
    for number = ARGV[1], ARGV[2] do
        if tonumber(redis.call('GET', KEYS[1] .. number)) == number then whole = whole + 1 end
    end
    return whole";
const BATCH: usize = 10_000;

/// One end of the slot's move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Source,
    Target,
}

impl End {
    /// The node that is the primary at this end.
    pub fn primary(self) -> usize {
        if self == Self::Target { 0 } else { 2 }
    }

    /// The opposite end.
    pub fn other(self) -> Self {
        if self == Self::Target { Self::Source } else { Self::Target }
    }

    /// Its replica.
    pub fn replica(self) -> usize {
        self.primary() + 1
    }
}

/// The keys that fill the slot.
#[derive(Clone, Copy, Debug)]
pub struct BigSlot {
    pub keys: usize,
}

impl BigSlot {
    /// The slot's number.
    pub const SLOT: u16 = SLOTS as u16 - 1;

    /// Joins the first four nodes, which are empty and have no agents, and fills the slot.
    pub async fn lay_out(cluster: &Cluster, keys: usize) -> Result<Self> {
        let shards = [End::Target, End::Source].map(|end| vec![end.primary(), end.replica()]);
        cluster.join_by_hand_with(&shards, |shard| if shard == 0 { 0..SLOTS - 1 } else { SLOTS - 1..SLOTS }).await?;
        let whole = |shard: &Shard| shard.replicas.len() == 1;
        cluster.shape_where("both shards to be whole", |shape| shape.shards.iter().all(whole)).await?;
        let slot = Self { keys };
        slot.run(cluster, FILL).await?;
        eventually("the replica to have every key", async || {
            ensure!(cluster[End::Source.replica()].redis.key_count().await? == keys, "it lacks some");
            Ok(slot)
        })
        .await
    }

    /// Clients that keep appending to a few keys of the slot.
    pub fn workload() -> Workload {
        let pause = Some(Duration::from_millis(4));
        Workload { pause, keys_per_writer: 100, slot: Some(Self::SLOT), ..Workload::patient() }
    }

    /// Fails unless every key has its value. The move must be over.
    pub async fn verify(self, cluster: &Cluster) -> Result<()> {
        let whole = self.run(cluster, COUNT).await?;
        ensure!(whole == self.keys, "{whole} of the slot's {} keys are left", self.keys);
        Ok(())
    }

    /// Has the server run a script over the keys' numbers, and adds up what it returns.
    async fn run(self, cluster: &Cluster, script: &str) -> Result<usize> {
        let (prefix, mut client, mut sum) = (format!("{}old:", tag_of(Self::SLOT)), cluster.client(), 0);
        for first in (1..=self.keys).step_by(BATCH) {
            let last = self.keys.min(first + BATCH - 1);
            let reply =
                client.insist(prefix.as_bytes(), redis::cmd("EVAL").arg((script, 1, &prefix, first, last))).await?;
            sum += Option::<usize>::from_redis_value(reply)?.unwrap_or(0);
        }
        Ok(sum)
    }
}
