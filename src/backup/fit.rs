//! Refuses, before the first write, what the cluster cannot hold or be sent.

use anyhow::{Result, bail, ensure};
use futures::future::try_join_all;

use super::inspect::{ALWAYS_TAKEN, Survey};
use super::topology::{Access, Shard};
use crate::model::{SlotSet, slot_of};
use crate::redis::{self, Fault, Key, Limit};
use crate::report;

const SAMPLES_AT_ONCE: usize = 256;

/// Fails unless the shards can take the survey's keys of `scope`.
pub async fn check(access: &Access, survey: &Survey, shards: &[Shard], scope: &SlotSet) -> Result<()> {
    let shards: Vec<_> = shards.iter().filter(|shard| shard.slots().overlaps(scope)).collect();
    for database in survey.databases.iter().chain([&0]) {
        match try_join_all(shards.iter().map(|shard| shard.primary.connection.select(*database))).await {
            Err(redis::Error { fault: Fault::Reply { .. }, .. }) => bail!(
                "there are keys in database {database}, which the cluster lacks. Move them to database 0 on the server \
                 that they come from, or use Valkey 9 with a higher cluster-databases"
            ),
            selected => drop(selected?),
        }
    }
    for shard in &shards {
        memory(survey, shard, scope).await?;
    }
    // Only now, since the trial of a long value takes that much of the node's memory.
    for shard in &shards {
        length(access, survey, shard).await?;
        types(access, survey, shard).await?;
    }
    Ok(())
}

async fn memory(survey: &Survey, shard: &Shard, scope: &SlotSet) -> Result<()> {
    let slots = shard.slots().intersect(scope);
    let coming: u64 = slots.iter().map(|slot| survey.bytes[usize::from(slot)]).sum();
    let limit = [&shard.primary].into_iter().chain(&shard.replicas).filter_map(|node| node.vitals.memory.max).min();
    let Some(limit) = limit.filter(|_| coming > 0) else { return Ok(()) };
    let memory = shard.primary.vitals.memory;
    let there = (coming as f64 * share_held(survey, shard, &slots).await?) as u64;
    // A key that replaces one is in memory twice for a moment, and so is one that turns out to be there.
    let in_transit = longest(survey, shard).map_or(0, |key| key.bytes.min(there));
    let needed = coming.saturating_add(in_transit).saturating_add(memory.used.saturating_sub(there.min(memory.data)));
    ensure!(
        needed <= limit,
        "the cluster is too small: shard {} would need about {}, and its maxmemory is {}. Raise that, or add primaries",
        shard.name,
        report::bytes(needed),
        report::bytes(limit)
    );
    Ok(())
}

/// About what share of the bytes that are coming to these slots takes the place of bytes that the shard has.
async fn share_held(survey: &Survey, shard: &Shard, slots: &SlotSet) -> Result<f64> {
    let sample = |slot: usize| Some((survey.samples[slot].as_ref()?, survey.bytes[slot] as f64));
    let samples: Vec<_> = slots.iter().map(usize::from).filter_map(sample).collect();
    let (mut held, mut all) = (0.0, 0.0);
    for page in samples.chunks(SAMPLES_AT_ONCE).filter(|_| shard.primary.vitals.keys > 0) {
        let sizes = shard.primary.connection.weigh_keys(page.iter().map(|(key, _)| key.name.as_slice())).await?;
        for ((key, bytes), size) in page.iter().zip(sizes) {
            held += bytes * (size.unwrap_or(0) as f64 / key.bytes.max(1) as f64).min(1.0);
            all += bytes;
        }
    }
    Ok(held / f64::max(all, 1.0))
}

/// The key with the longest dump of those that go to the shard, as far as any is long.
fn longest<'s>(survey: &'s Survey, shard: &Shard) -> Option<&'s Key> {
    let mut left = shard.slots().clone();
    let own = survey.longest.iter().filter(|(slots, _)| {
        let overlaps = left.overlaps(slots);
        left = left.minus(slots);
        overlaps
    });
    own.filter_map(|(_, key)| key.as_ref()).max_by_key(|key| key.bytes)
}

/// A key travels as one argument of one command.
async fn length(access: &Access, survey: &Survey, shard: &Shard) -> Result<()> {
    let Some(key) = longest(survey, shard).filter(|key| key.bytes > ALWAYS_TAKEN) else { return Ok(()) };
    let address = shard.primary.connection.address();
    let writer = access.connector.key_writer(address, access.patience).await?;
    let Some(limit) = writer.limit_on(key.bytes as usize).await? else { return Ok(()) };
    let (cause, also) = match limit {
        Limit::Bulk => ("its proto-max-bulk-len", "proto-max-bulk-len and client-query-buffer-limit"),
        Limit::Buffer => {
            ("its client-query-buffer-limit, maxmemory-clients or proto-max-bulk-len", "each of them that is lower")
        }
    };
    bail!(
        "the key {:.100?} takes {} to send, and the primary of shard {} at {address} refuses that for {cause}. Set {also} \
         to {}mb or more on every node",
        String::from_utf8_lossy(&key.name),
        report::bytes(key.bytes),
        shard.name,
        key.bytes.div_ceil(1 << 20) + 1
    )
}

/// A module's keys need that module.
async fn types(access: &Access, survey: &Survey, shard: &Shard) -> Result<()> {
    for (kind, dump) in &survey.module_samples {
        let mut names = std::iter::repeat_with(|| format!("attache-trial-{:016x}", fastrand::u64(..)));
        let name = names.find(|name| shard.slots().contains(slot_of(name.as_bytes()))).unwrap_or_default();
        let address = shard.primary.connection.address();
        ensure!(
            access.connector.key_writer(address, access.patience).await?.can_read(name.as_bytes(), dump).await?,
            "there are keys of the type {kind:?}, which the primary of shard {} at {address} cannot read. Load the module \
             of that type on every node",
            shard.name
        );
    }
    Ok(())
}
