//! The least that a move can take: the servers' own commands, issued with no check and no pacing.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use lab::redis::{SLOTS, slot_of};
use lab::{Cluster, Dataset, Server};

use crate::case::Move;
use crate::watch::Watch;

/// Valkey makes each `SETSLOT` wait for its replicas, so slots are marked on many connections at once.
const LANES: usize = 64;
const SLOTS_AT_ONCE: usize = 64;

/// Slots to go from one primary to another.
pub struct Transfer {
    source: usize,
    target: usize,
    slots: RangeInclusive<u16>,
    /// A name that belongs to one of the slots.
    key: String,
}

/// The fewest transfers that make the shards even.
pub fn transfers(change: Move) -> Vec<Transfer> {
    let share = |shard: usize, count: usize| {
        if shard < count { SLOTS * (shard + 1) / count - SLOTS * shard / count } else { 0 }
    };
    let shards = 0..change.from.max(change.to);
    let surplus = |shard| {
        let count = share(shard, change.from).saturating_sub(share(shard, change.to));
        (SLOTS * shard / change.from..).take(count).map(move |slot| (2 * shard, slot as u16))
    };
    let gaps =
        |shard| std::iter::repeat_n(2 * shard, share(shard, change.to).saturating_sub(share(shard, change.from)));
    let slots: Vec<_> = shards.clone().flat_map(surplus).zip(shards.flat_map(gaps)).collect();
    let transfer = |run: &[((usize, u16), usize)]| {
        let ((source, first), target) = run[0];
        let key = (0..).map(Dataset::key).find(|key| slot_of(key.as_bytes()) == first).unwrap_or_default();
        Transfer { source, target, slots: first..=run[run.len() - 1].0.1, key }
    };
    slots.chunk_by(|a, b| (a.0.0, a.1) == (b.0.0, b.1)).map(transfer).collect()
}

/// Starts each atomic migration as soon as its nodes are free.
pub async fn migrate_atomically(watch: &mut Watch, server: Server, transfers: &[Transfer]) -> Result<()> {
    let driver = |transfer: &Transfer| if server == Server::Valkey9 { transfer.source } else { transfer.target };
    let (mut waiting, mut running) = (Vec::from_iter(transfers), Vec::<&Transfer>::new());
    while !(waiting.is_empty() && running.is_empty()) {
        let mut busy: BTreeSet<_> = running.iter().flat_map(|transfer| [transfer.source, driver(transfer)]).collect();
        for transfer in std::mem::take(&mut waiting) {
            if busy.contains(&transfer.source) || busy.contains(&driver(transfer)) {
                waiting.push(transfer);
                continue;
            }
            let (mut command, range) = (redis::cmd("CLUSTER"), (transfer.slots.start(), transfer.slots.end()));
            match server {
                Server::Valkey9 => {
                    command.arg(("MIGRATESLOTS", "SLOTSRANGE", range, "NODE", watch.id(transfer.target).await?))
                }
                _ => command.arg(("MIGRATION", "IMPORT", range)),
            };
            command.exec_async(&mut watch.0[driver(transfer)]).await?;
            busy.extend([transfer.source, driver(transfer)]);
            running.push(transfer);
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
        for transfer in std::mem::take(&mut running) {
            if watch.serves(transfer.source, &transfer.key).await? {
                running.push(transfer);
            }
        }
    }
    Ok(())
}

/// Marks every slot as on its way.
pub async fn open(cluster: &Cluster, transfers: &[Transfer]) -> Result<()> {
    for Transfer { source, target, slots, .. } in transfers {
        mark(cluster, *target, slots, "IMPORTING", *source).await?;
        mark(cluster, *source, slots, "MIGRATING", *target).await?;
    }
    Ok(())
}

/// Sends the keys of all transfers at once.
pub async fn send_keys(cluster: &Cluster, transfers: &[Transfer]) -> Result<()> {
    let send = async |Transfer { source, target, slots, .. }: &Transfer| {
        let (mut connection, to) =
            (cluster[*source].redis.connect_from_afar().await?, cluster[*target].redis.announced());
        for slots in slots.clone().collect::<Vec<_>>().chunks(SLOTS_AT_ONCE) {
            let (mut listing, mut sending) = (redis::pipe(), redis::pipe());
            slots.iter().for_each(|slot| _ = listing.cmd("CLUSTER").arg(("GETKEYSINSLOT", slot, i32::MAX)));
            let lists: Vec<Vec<Vec<u8>>> = listing.query_async(&mut connection).await?;
            for keys in lists.iter().filter(|keys| !keys.is_empty()) {
                sending.cmd("MIGRATE").arg((&to.host, to.port, "", 0, 10_000, "KEYS", keys));
            }
            if !sending.is_empty() {
                sending.exec_async(&mut connection).await?;
            }
        }
        anyhow::Ok(())
    };
    try_join_all(transfers.iter().map(send)).await.map(drop)
}

/// Gives every slot to its target.
pub async fn close(cluster: &Cluster, transfers: &[Transfer]) -> Result<()> {
    for Transfer { source, target, slots, .. } in transfers {
        for node in [target, source] {
            mark(cluster, *node, slots, "NODE", *target).await?;
        }
    }
    Ok(())
}

async fn mark(cluster: &Cluster, node: usize, slots: &RangeInclusive<u16>, word: &str, peer: usize) -> Result<()> {
    let peer = cluster[peer].redis.id().await?;
    let lane = async |lane: usize| {
        let mut commands = redis::pipe();
        for slot in slots.clone().skip(lane).step_by(LANES) {
            commands.cmd("CLUSTER").arg(("SETSLOT", slot, word, &peer));
        }
        anyhow::Ok(commands.exec_async(&mut cluster[node].redis.connect().await?).await?)
    };
    try_join_all((0..LANES.min(slots.len())).map(lane)).await.map(drop)
}
