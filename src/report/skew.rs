//! The findings of `doctor` about shards that are larger or busier than the others, and about the slots that make them so.

use std::time::Duration;

use super::shards::{Layout, Shard};
use super::words;
use crate::model::{Balance, Status, Timestamp, quoted};

/// A shard is large if it has so many times the others' average, and at least so much more.
const LARGE: f64 = 1.5;
const LEAST_EXCESS: f64 = (4 << 20) as f64;
const SETTLED_AFTER: Duration = Duration::from_secs(5);
const SLOTS_NAMED: usize = 3;

/// The largest shard, if it stands out.
pub fn large_shard(status: &Status, _: Timestamp) -> Option<(String, String)> {
    let layout = Layout::of(status);
    let data = |shard: &Shard| Some(shard.primary().filter(|_| !shard.slots.is_empty())?.memory.data);
    let all: Vec<_> = layout.shards.iter().filter_map(data).map(|data| data as f64).collect();
    let shard = layout.shards.iter().max_by_key(|shard| data(shard)).filter(|_| all.len() > 1)?;
    let own = data(shard)?;
    let others = (all.iter().sum::<f64>() - own as f64) / (all.len() - 1) as f64;
    if status.progress.or(status.halted).is_some() || (own as f64) < (LARGE * others).max(others + LEAST_EXCESS) {
        return None;
    }
    let (own_size, usual) = (words::bytes(own), words::bytes(others as u64));
    let mut message = format!("shard {} holds {own_size}, and the others {usual} on average", shard.label);
    let heavy = status.sizes.heaviest(&shard.slots);
    let named = heavy.iter().take(SLOTS_NAMED).map(|one| format!("{} ({})", one.slots, words::bytes(one.bytes)));
    if !heavy.is_empty() {
        message += &format!("; its heaviest slots are {}", named.collect::<Vec<_>>().join(", "));
    }
    let measured = status.sizes.of(&shard.slots).bytes;
    let remedy = match heavy.first().filter(|top| top.bytes > measured / 2) {
        Some(top) if top.largest_key > measured / 2 => format!(
            "One key of {} in slot {} is the cause, so more shards will not help. `{} --memkeys` finds it; split it",
            words::bytes(top.largest_key),
            top.slots,
            redis_cli(shard)
        ),
        Some(top) => format!(
            "One slot is the cause, so more shards will not help. `{} CLUSTER GETKEYSINSLOT {} 10` shows its hash tag; \
             spread those keys over several tags",
            redis_cli(shard),
            top.slots
        ),
        None if status.spec.is_some_and(|spec| spec.balance == Balance::Memory) => {
            match status.converged && !heavy.is_empty() {
                true => "Whole slots allow no better balance. Spread those slots' keys over more hash tags".to_owned(),
                false => "`balance: memory` is set, and `attache status` shows what its moves wait for".to_owned(),
            }
        }
        None => "Set `balance: memory` in the spec; `attache plan --balance memory` shows what would move".to_owned(),
    };
    Some((message, remedy))
}

/// The busiest shard, if it stands out.
pub fn hot_shard(status: &Status, _: Timestamp) -> Option<(String, String)> {
    let layout = Layout::of(status);
    // The target of an atomic migration replays its keys as commands, which still count for a moment after it.
    let is_settled = status.converged_since.is_none_or(|since| status.updated_at.since(since) >= SETTLED_AFTER);
    let serving =
        || layout.shards.iter().filter(|shard| !shard.slots.is_empty() && status.progress.is_none() && is_settled);
    let loads: Vec<_> = serving().filter_map(Shard::load).collect();
    let shard = serving().max_by_key(|shard| shard.load().map(|load| load.operations_per_second))?;
    let load = shard.load().filter(|load| load.is_hot_among(&loads))?;
    let all = loads.iter().map(|load| load.operations_per_second).fold(0, u64::saturating_add);
    let mut message = format!(
        "shard {} runs {} of the cluster's {} commands a second",
        shard.label,
        words::count(load.operations_per_second),
        words::count(all)
    );
    let busiest = status.sizes.busiest.iter().filter(|(slot, percent)| shard.slots.contains(**slot) && **percent > 0);
    let mut busiest: Vec<_> = busiest.collect();
    busiest.sort_by_key(|(_, percent)| std::cmp::Reverse(**percent));
    let named: Vec<_> = busiest.iter().map(|(slot, percent)| format!("{slot} ({percent}% of its time)")).collect();
    if !named.is_empty() {
        message += &format!("; its busiest slots are {}", named.join(", "));
    }
    let cli = redis_cli(shard);
    let remedy = match busiest.first() {
        Some((slot, 50..)) => format!(
            "One slot is the cause, so more shards will not help. `{cli} CLUSTER GETKEYSINSLOT {slot} 10` shows its \
             keys; spread them over more slots, or cache them in the clients"
        ),
        Some(_) => "No one slot is the cause, so more primaries would share the load".to_owned(),
        None => format!(
            "If one key is the cause, more shards will not help. `{cli} --hotkeys` finds it under an LFU \
                 policy. With cluster-slot-stats-enabled (Redis 8.2, Valkey 8) this finding names the slots"
        ),
    };
    Some((message, remedy))
}

fn redis_cli(shard: &Shard) -> String {
    let address = shard.primary().and_then(|primary| primary.address.as_ref());
    let flags = address.map(|address| format!(" -h {} -p {}", quoted(&address.host), address.port));
    format!("redis-cli{}", flags.unwrap_or_default())
}
