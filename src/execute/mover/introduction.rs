//! Lets clients hear of a new primary by `MOVED`, before an `ASK` names it.
//!
//! redis-py raises `AttributeError` on an `ASK` to a node that it has not heard of. An open slot cannot be kept from
//! answering `ASK`, but it can be made far rarer than one that has moved. So while the source has more such clients than
//! the target, the target's share grows only in proportion to itself. A client then meets an open slot first about as
//! often as the time for which one is open goes into [`GROWTH`], however busy that client is.

use std::time::Duration;

use futures::future::try_join;
use tokio::time::{Instant, sleep_until};

use super::error::Cause;
use super::pair::Pair;
use crate::model::TransferKind;

/// A window lasts the part of this that its slots are of the target's, with the rest after it.
const GROWTH: Duration = Duration::from_secs(2);
/// A window has one slot, and one more for so many that the target owns.
const OWNED_FOR_ONE_OPEN: usize = 128;
/// A long list of clients is slow to make.
const COUNT_EVERY: Duration = Duration::from_millis(250);

/// The time in one job for which its windows are narrow.
pub(super) struct Introduction {
    counted: Option<Instant>,
    /// No job opens another window towards the target before this.
    rest_until: Instant,
}

impl Introduction {
    /// There is one only for a target that clients may not know: one with far fewer slots than the source.
    pub fn begin(pair: &Pair<'_>) -> Option<Self> {
        let job = pair.job;
        let is_new = job.transfer.kind == TransferKind::Fresh && job.target.slots.len() * 2 < job.source.slots.len();
        is_new.then(|| Self { counted: None, rest_until: Instant::now() })
    }

    pub async fn is_over(&mut self, pair: &Pair<'_>) -> Result<bool, Cause> {
        if self.counted.is_some_and(|at| at.elapsed() < COUNT_EVERY) {
            return Ok(false);
        }
        let (source, target) = try_join(pair.source.clients_lost_on_ask(), pair.target.clients_lost_on_ask()).await?;
        if source <= target {
            return Ok(true);
        }
        if self.counted.replace(Instant::now()).is_none() {
            let (from, to) = (pair.source.address(), pair.target.address());
            tracing::info!("slots leave {from} slowly at first, until its redis-py clients have found {to}");
        }
        Ok(false)
    }

    /// Begins a window, and tells how many slots it may have if the target owns so many.
    pub fn next_width(&mut self, owned: usize) -> usize {
        let width = 1 + owned / OWNED_FOR_ONE_OPEN;
        self.rest_until = Instant::now() + GROWTH * width as u32 / (owned + width) as u32;
        width
    }

    pub async fn rest(&self, pair: &Pair<'_>) {
        pair.job.halt.run_until_cancelled(sleep_until(self.rest_until)).await;
    }
}
