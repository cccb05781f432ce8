//! Measures the slots of one primary, in exchanges so small and so far apart that its clients do not notice.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::model::{Node, Portion, SlotSet};
use crate::redis::{Connection, Error, SlotStats};

pub const NODES_AT_ONCE: usize = 4;
const SLOTS_AT_ONCE: usize = 64;
const KEYS_AT_ONCE: u64 = 32;
const BETWEEN_EXCHANGES: Duration = Duration::from_millis(1);
/// About how many keys the first pass weighs, beside one of each slot.
const FIRST_PASS: u64 = 2_048;
/// A server lists only a slot's first keys, and all in one reply.
const MOST_OF_A_SLOT: u64 = 256;
/// How many keys are weighed in search of memory that the first pass has not explained.
const MOST_IN_SEARCH: u64 = 400_000;
/// A slot is heavy if it holds so many times the node's average.
const HEAVY: u64 = 4;
/// How many heavy slots, and how many runs of light ones, all primaries have together.
const HEAVY_SLOTS: usize = 384;
const RUNS: usize = 64;
const BUSIEST: usize = 3;
const BUSY_SPAN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
struct Slot {
    number: u16,
    keys: u64,
    /// The server's own figure for its bytes.
    told: Option<u64>,
    /// How many keys were weighed, with their sum and the largest.
    weighed: u64,
    sum: u64,
    largest: u64,
}

impl Slot {
    /// One huge key says nothing of those that were not weighed.
    fn bytes(&self) -> u64 {
        let usual = if self.weighed > 1 { (self.sum - self.largest) / (self.weighed - 1) } else { self.sum };
        self.told.unwrap_or(self.sum.saturating_add(usual.saturating_mul(self.keys.saturating_sub(self.weighed))))
    }

    fn can_tell_more(&self) -> bool {
        self.weighed < self.keys.min(MOST_OF_A_SLOT)
    }
}

fn total(slots: &[Slot]) -> u64 {
    slots.iter().map(Slot::bytes).fold(0, u64::saturating_add)
}

/// The portions of one of so many `primaries`.
pub async fn portions(connection: &Connection, node: &Node, primaries: usize) -> Result<Vec<Portion>, Error> {
    let mut slots = count(connection, node).await?;
    let most_heavy = (HEAVY_SLOTS / primaries).max(4);
    let is_told = slots.iter().all(|slot| slot.told.is_some());
    if !is_told {
        weigh(connection, &mut slots, |keys| keys.saturating_mul(FIRST_PASS).div_ceil(node.keys.max(1))).await?;
    }
    let heavy = heavy_ones(&mut slots, most_heavy);
    weigh(connection, &mut slots[..heavy], |keys| keys).await?;

    // A few huge keys among many small ones escape a sample, and show only in the node's total.
    let explained = (node.memory.data / 10 * 7).saturating_sub(2 << 20);
    let (mut searched, mut found) = (0, total(&slots));
    for page in slots.chunks_mut(SLOTS_AT_ONCE) {
        if is_told || found >= explained || searched >= MOST_IN_SEARCH {
            break;
        }
        let before = total(page);
        weigh(connection, page, |keys| keys).await?;
        found = found.saturating_sub(before).saturating_add(total(page));
        searched += page.iter().map(|slot| slot.weighed).sum::<u64>();
    }
    if !is_told && found < explained {
        share_out(&mut slots, node.memory.data - found);
    }

    let heavy = heavy_ones(&mut slots, most_heavy);
    let (heavy, light) = slots.split_at_mut(heavy);
    light.sort_by_key(|slot| slot.number);
    let run = light.len().div_ceil((RUNS / primaries).max(2)).max(1);
    let mut portions = Vec::new();
    for slots in heavy.chunks(1).chain(light.chunks(run)).filter(|slots| total(slots) > 0) {
        let largest_key = slots.iter().map(|slot| slot.largest).max().unwrap_or(0);
        portions.push(Portion {
            slots: slots.iter().map(|slot| slot.number).collect(),
            keys: slots.iter().map(|slot| slot.keys).sum(),
            bytes: total(slots),
            largest_key,
            blocks_migrate: !connection.can_migrate(largest_key).await?,
        });
    }
    Ok(portions)
}

/// Sorts the slots by size, and tells how many of the first are heavy.
fn heavy_ones(slots: &mut [Slot], most: usize) -> usize {
    slots.sort_by_key(|slot| (Reverse(slot.bytes()), slot.number));
    let mut rest = total(slots);
    let is_heavy = |(position, slot): &(usize, &Slot)| {
        rest = rest.saturating_sub(slot.bytes());
        // Against the lighter ones, so that one giant does not hide the next. A node's last slots are all heavy.
        slot.bytes() > (rest / (slots.len() - position - 1).max(1) as u64).saturating_mul(HEAVY).max(64 << 10)
    };
    slots.iter().enumerate().take(most).take_while(is_heavy).count()
}

/// Gives memory that was not found to the keys that were not weighed.
fn share_out(slots: &mut [Slot], bytes: u64) {
    let unseen = |slot: &Slot| slot.keys.saturating_sub(slot.weighed);
    let each = bytes.checked_div(slots.iter().map(unseen).sum()).unwrap_or(0);
    slots.iter_mut().for_each(|slot| slot.told = Some(slot.bytes().saturating_add(each * unseen(slot))));
}

async fn count(connection: &Connection, node: &Node) -> Result<Vec<Slot>, Error> {
    if let Some(stats) = stats(connection, node).await {
        let slot = |one: SlotStats| Slot { number: one.slot, keys: one.keys, told: one.bytes, ..Slot::default() };
        return Ok(stats.into_iter().map(slot).collect());
    }
    let (mut left, mut slots) = (node.slots.clone(), Vec::new());
    while !left.is_empty() {
        let counts = connection.count_keys(left.take(SLOTS_AT_ONCE).iter()).await?;
        slots.extend(counts.into_iter().map(|(number, keys)| Slot { number, keys, ..Slot::default() }));
        sleep(BETWEEN_EXCHANGES).await;
    }
    Ok(slots)
}

/// `None` if the server lacks the command, or the agent's user the right.
async fn stats(connection: &Connection, node: &Node) -> Option<Vec<SlotStats>> {
    let (mut left, mut stats): (SlotSet, _) = (node.version.has_slot_stats().then(|| node.slots.clone())?, Vec::new());
    while !left.is_empty() {
        let page = left.take(SLOTS_AT_ONCE);
        let (first, last) = page.iter().next().zip(page.iter().last())?;
        stats.extend(connection.slot_stats(first..=last).await.ok()?);
        sleep(BETWEEN_EXCHANGES).await;
    }
    Some(stats)
}

/// Weighs the first keys of each slot: as many as `wanted` says of a slot with so many.
async fn weigh(connection: &Connection, slots: &mut [Slot], wanted: impl Fn(u64) -> u64) -> Result<(), Error> {
    let mut slots = slots.iter_mut().filter(|slot| slot.can_tell_more()).collect::<Vec<_>>().into_iter().peekable();
    while slots.peek().is_some() {
        let (mut page, mut limits, mut keys) = (Vec::new(), Vec::new(), 0);
        while let Some(slot) = slots.next_if(|_| keys < KEYS_AT_ONCE) {
            let limit = wanted(slot.keys).clamp(1, MOST_OF_A_SLOT);
            keys += limit;
            limits.push((slot.number, limit));
            page.push(slot);
        }
        let lists = connection.list_keys(&limits).await?;
        let (names, mut sizes) = (lists.concat(), Vec::new());
        for names in names.chunks(KEYS_AT_ONCE as usize) {
            sizes.extend(connection.weigh_keys(names.iter().map(Vec::as_slice)).await?);
            sleep(BETWEEN_EXCHANGES).await;
        }
        let mut sizes = sizes.into_iter().map(Option::unwrap_or_default);
        for (slot, names) in page.into_iter().zip(lists) {
            let own: Vec<_> = sizes.by_ref().take(names.len()).collect();
            (slot.weighed, slot.sum) = (own.len() as u64, own.iter().sum());
            slot.largest = own.into_iter().max().unwrap_or(0);
        }
    }
    Ok(())
}

/// The slots on which a primary spends the most time just now, with their percentages; none if it does not tell.
pub async fn busiest(connection: &Connection, node: &Node) -> BTreeMap<u16, u8> {
    let times = async || {
        let stats = stats(connection, node).await?;
        stats.into_iter().map(|one| Some((one.slot, one.cpu_microseconds?))).collect::<Option<BTreeMap<_, _>>>()
    };
    let start = Instant::now();
    let Some(before) = times().await else { return BTreeMap::new() };
    tokio::time::sleep_until(start + BUSY_SPAN).await;
    let spent = |(slot, time): (u16, u64)| Some((time.checked_sub(*before.get(&slot)?)?, slot));
    let mut spent: Vec<_> = times().await.into_iter().flatten().filter_map(spent).collect();
    let all = spent.iter().map(|(time, _)| *time as f64).sum::<f64>().max(1.0);
    spent.sort_by_key(|spent| Reverse(*spent));
    spent.into_iter().take(BUSIEST).map(|(time, slot)| (slot, (time as f64 * 100.0 / all) as u8)).collect()
}
