//! One batch of keys: how long it may take, and what is done when the target does not confirm it.
//!
//! When a batch times out, or a client has just deleted its last key, the source holds writes and drops the batches
//! behind it. That lasts one round trip, or about seven if the answer was lost too.

use std::time::Duration;

use tokio::time::sleep;

use super::error::Cause;
use super::pace;
use super::pair::{PATIENCE, Pair};
use crate::redis::{self, Connection, Destination, Fault, Key, Line, Sent, Shipment, WriteHold, blocking_time};

/// How long the source waits for a silent target, serving nobody. It must stay well under the node timeout.
pub(super) const TIMEOUT: Duration = Duration::from_secs(1);
/// Writes are held this long at a time, so that they resume soon if the leader dies.
const HOLD: Duration = Duration::from_secs(3);

/// Some keys of one slot.
#[derive(Clone, Copy)]
pub(super) struct Batch<'a> {
    pub slot: u16,
    pub keys: &'a [Key],
}

impl<'a> Batch<'a> {
    pub fn bytes(self) -> u64 {
        self.keys.iter().map(|key| key.bytes).sum()
    }

    /// No server can be set to turn away less than a mebibyte, and a key's size is an estimate.
    pub fn may_be_turned_away(self) -> bool {
        matches!(self.keys, [only] if only.bytes >= 1 << 19)
    }

    /// Why the target has refused it. Before it hangs up on a key that is too long it says so, which may yet arrive.
    pub fn refused(self, error: redis::Error) -> Cause {
        let is_too_long = matches!(&error.fault, Fault::Reply { detail, .. } if detail.contains("Protocol error"));
        let cause = if is_too_long { Cause::KeyTurnedAway(self.bytes()) } else { error.into() };
        cause.in_slot(self.slot)
    }

    pub fn work(self) -> u64 {
        self.keys.iter().map(pace::work).sum()
    }

    pub fn to(self, to: &'a Destination) -> Shipment<'a> {
        Shipment { keys: self.keys, to, timeout: TIMEOUT + blocking_time(self.bytes()) / 2, hold: HOLD }
    }

    /// Sends it, with no other batch under way on that connection.
    pub async fn send(self, from: &Connection, to: &Destination) -> Result<Sent, redis::Error> {
        from.with_timeout(PATIENCE + blocking_time(self.bytes()) * 2).migrate(self.to(to)).await
    }
}

/// Fails if sending so many bytes at once could block the source for long enough to be failed over.
pub(super) async fn ensure_sendable(pair: &Pair<'_>, bytes: u64) -> Result<(), Cause> {
    if !pair.source.can_migrate(bytes).await? {
        return Err(Cause::KeyTooLarge { bytes, needs: blocking_time(bytes) });
    }
    Ok(())
}

/// Sends keys from the target to the source, which imports their slot for the moment.
pub(super) async fn send_back(pair: &Pair<'_>, target: &Connection, batch: Batch<'_>) -> Result<(), Cause> {
    let source = pair.shared.connector.destination(&pair.source, &pair.job.source.address).await?;
    let failure = match batch.send(target, &source).await? {
        Sent::Moved | Sent::Unguarded => return Ok(()),
        Sent::Held(refusal) => refusal.map(Cause::Redis),
        Sent::InDoubt(error) => {
            pair.source.vitals().await?;
            pair.source.close_key_senders().await?;
            // The target keeps what it has not heard to have arrived, and the source must have no copy of that.
            let kept = target.weigh_imported(batch.keys.iter().map(|key| key.name.clone()).collect()).await?;
            pair.source.discard_copies(kept.iter().filter(|key| key.bytes > 0).map(|key| key.name.as_slice())).await?;
            Some(Cause::Interrupted(error))
        }
    };
    WriteHold::on(&pair.target).release().await?;
    failure.map_or(Ok(()), Err)
}

/// Clears the target of copies from batches that are in doubt, while the source holds its writes. `line` is the one
/// that they went on, if any.
pub(super) async fn settle(pair: &Pair<'_>, batches: &[Batch<'_>], line: Option<Line>) -> Result<(), Cause> {
    let hold = WriteHold::on(&pair.source);
    let cleared = tokio::select! { biased; error = keep_up(&hold) => Err(error),
        cleared = clear_copies(pair, batches, line) => cleared,
    };
    hold.release().await?;
    cleared.map_err(Cause::CopiesLeft)
}

async fn keep_up(hold: &WriteHold) -> redis::Error {
    loop {
        if let Err(error) = hold.renew(HOLD).await {
            return error;
        }
        sleep(HOLD / 4).await;
    }
}

/// Leaves the target with no copy, now or later, of a key that the source still holds.
async fn clear_copies(pair: &Pair<'_>, batches: &[Batch<'_>], line: Option<Line>) -> Result<(), redis::Error> {
    if let Some(line) = line {
        line.close_at(&pair.source).await?;
    }
    // Once the target has answered, it has also accepted the source's connection, which can then be found and closed.
    pair.target.vitals().await?;
    let _turn = pair.target_queue.alone().await;
    pair.target.close_key_senders().await?;
    let names: Vec<_> = batches.iter().flat_map(|batch| batch.keys).map(|key| key.name.as_slice()).collect();
    let held = pair.source.weigh_keys(names.iter().copied()).await?;
    pair.target.discard_copies(names.iter().zip(held).filter_map(|(name, size)| size.map(|_| *name))).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_the_target_calls_too_long_holds_up_no_other_slot() {
        let keys = [Key { name: b"list".into(), bytes: 3 << 20 }];
        for (said, is_about_the_key) in [("ERR Protocol error: invalid bulk length", true), ("OOM", false)] {
            let fault =
                Fault::Reply { code: "ERR".into(), detail: format!("Target instance replied with error: {said}") };
            let cause = Batch { slot: 7, keys: &keys }.refused(redis::Error { address: "a:1".parse().unwrap(), fault });
            assert!(matches!(cause, Cause::InSlot(7, cause) if cause.is_about_a_key() == is_about_the_key), "{said}");
        }
    }
}
