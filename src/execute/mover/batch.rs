//! Sends the keys of an open slot, in batches that keep clients waiting no longer than a latency budget.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::error::Cause;
use super::pair::{PATIENCE, Pair};
use super::survey::{Load, within};
use super::window::Window;
use crate::redis::{self, Connection, Destination, Key, LARGE_KEY, Sent, blocking_time};

/// `MIGRATE` blocks the source, and the target with it. This is for how long, beyond the network's own delay.
const BUDGET: Duration = Duration::from_millis(2);
/// Batches are measured in units of work: one for each key, and one more for each kibibyte.
const LEAST_WORK: u64 = 64;
const MOST_WORK: u64 = 1_024;
/// How long the source waits for a silent target, serving nobody. It must stay well under the node timeout.
const TIMEOUT: Duration = Duration::from_secs(1);
/// Writes are held this long at a time, so that they resume soon if the leader dies.
const HOLD: Duration = Duration::from_secs(3);

/// The size of the next batch, learnt from how long the earlier ones took.
#[derive(Debug)]
pub(super) struct Pace {
    work: u64,
    quickest: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        Self { work: 2 * LEAST_WORK, quickest: Duration::MAX }
    }
}

impl Pace {
    fn learn(&mut self, work: u64, took: Duration) {
        self.quickest = self.quickest.min(took);
        if took > self.quickest + BUDGET {
            self.work = (self.work * 3 / 4).max(LEAST_WORK);
        } else if work > self.work / 2 {
            self.work = (self.work + LEAST_WORK / 4).min(MOST_WORK);
        }
    }
}

fn work(key: &Key) -> u64 {
    1 + (key.bytes >> 10)
}

/// Fails if sending so many bytes at once could block the source for long enough to be failed over.
pub(super) async fn ensure_sendable(pair: &Pair<'_>, bytes: u64) -> Result<(), Cause> {
    if !pair.source.can_migrate(bytes).await? {
        return Err(Cause::KeyTooLarge { bytes, needs: blocking_time(bytes) });
    }
    Ok(())
}

/// Sends all keys of `load`.
pub(super) async fn send(
    pair: &Pair<'_>,
    to: &Destination,
    load: &Load,
    window: &mut Window,
    pace: &mut Pace,
) -> Result<(), Cause> {
    let mut keys = load.keys.as_slice();
    while !keys.is_empty() {
        let mut batch = within(keys, pace.work, work);
        if !pair.job.halt.is_cancelled() {
            batch = &batch[..pair.shared.throttle.allowance(Duration::from_millis(100), batch.len() as u64) as usize];
            pair.admit(batch.len() as u64).await;
        }
        let took = migrate(pair, to, batch, window).await.map_err(|cause| cause.in_slot(load.slot))?;
        pace.learn(batch.iter().map(work).sum(), took);
        pair.tally_keys(batch.len() as u64);
        keys = &keys[batch.len()..];
    }
    Ok(())
}

/// Sends keys from the target to the source, which imports their slot for the moment.
pub(super) async fn send_back(pair: &Pair<'_>, target: &Connection, batch: &[Key]) -> Result<(), Cause> {
    let bytes = batch.iter().map(|key| key.bytes).sum();
    let to = pair.shared.connector.destination(&pair.job.source.address)?;
    let target = target.with_timeout(PATIENCE + blocking_time(bytes) * 2);
    let Sent::InDoubt(error) = target.migrate(&to, batch, TIMEOUT + blocking_time(bytes) / 2, HOLD).await? else {
        return Ok(());
    };
    pair.source.vitals().await?;
    pair.source.close_key_senders().await?;
    // The target keeps what it has not heard to have arrived, and the source must have no copy of that.
    let kept = target.weigh_imported(batch.iter().map(|key| key.name.clone()).collect()).await?;
    pair.source.discard_copies(kept.iter().filter(|key| key.bytes > 0).map(|key| key.name.as_slice())).await?;
    pair.target.release_writes().await?;
    Err(Cause::Interrupted(error))
}

/// Sends one batch, and returns how long that took once it had its turn.
async fn migrate(pair: &Pair<'_>, to: &Destination, batch: &[Key], window: &mut Window) -> Result<Duration, Cause> {
    let bytes: u64 = batch.iter().map(|key| key.bytes).sum();
    ensure_sendable(pair, bytes).await?;
    let (source, timeout) =
        (pair.source.with_timeout(PATIENCE + blocking_time(bytes) * 2), TIMEOUT + blocking_time(bytes) / 2);
    // Holding and releasing writes is for the whole source, so only one job at a time may do it.
    let _source_turn = pair.source_queue.alone().await;
    let target_turn =
        if bytes > LARGE_KEY { pair.target_queue.alone().await } else { pair.target_queue.shared().await };
    window.recheck(pair).await?;
    let _busy = pair.job.busy.lock().await;
    let start = Instant::now();
    let Sent::InDoubt(error) = source.migrate(to, batch, timeout, HOLD).await? else { return Ok(start.elapsed()) };
    drop(target_turn);
    let cleared = tokio::select! {
        biased;
        error = keep_holding(pair) => Err(error),
        cleared = clear_copies(pair, batch) => cleared,
    };
    pair.source.release_writes().await?;
    Err(cleared.map_or_else(Cause::CopiesLeft, |()| Cause::Interrupted(error)))
}

async fn keep_holding(pair: &Pair<'_>) -> redis::Error {
    loop {
        if let Err(error) = pair.source.hold_writes(HOLD).await {
            return error;
        }
        sleep(HOLD / 4).await;
    }
}

/// Leaves the target with no copy, now or later, of a key that the source still holds.
async fn clear_copies(pair: &Pair<'_>, batch: &[Key]) -> Result<(), redis::Error> {
    // Once the target has answered, it has also accepted the source's connection, which can then be found and closed.
    pair.target.vitals().await?;
    let _turn = pair.target_queue.alone().await;
    pair.target.close_key_senders().await?;
    let names = || batch.iter().map(|key| key.name.as_slice());
    let held = pair.source.weigh_keys(names()).await?;
    pair.target.discard_copies(names().zip(held).filter_map(|(name, size)| size.map(|_| name))).await
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where the pace settles when a batch takes a fixed `delay` and then so long for each unit of work.
    fn settled(delay: Duration, per_unit: Duration) -> u64 {
        let mut pace = Pace::default();
        for _ in 0..500 {
            pace.learn(pace.work, delay + per_unit * pace.work as u32);
        }
        pace.work
    }

    #[test]
    fn batches_grow_to_the_budget_and_no_further() {
        let per_unit = Duration::from_micros(10);
        assert!((240..=350).contains(&settled(Duration::ZERO, per_unit)));
        assert_eq!(settled(Duration::ZERO, per_unit / 10), MOST_WORK);
    }

    #[test]
    fn a_slow_network_does_not_shrink_batches() {
        let per_unit = Duration::from_micros(10);
        assert_eq!(settled(Duration::from_millis(30), per_unit), settled(Duration::ZERO, per_unit));
    }
}
