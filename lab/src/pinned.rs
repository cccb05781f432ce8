//! A client that stays with one node whatever it answers, and counts up one key there.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::addr::Addr;
use crate::redis::{Access, tag_of};
use crate::wait::PATIENCE;

const PAUSE: Duration = Duration::from_millis(5);

/// Dropping it stops it.
pub struct PinnedClient {
    pub key: String,
    seen: watch::Receiver<Seen>,
    _task: JoinSet<()>,
}

/// What a pinned client has seen so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Seen {
    pub acknowledged: u64,
    pub errors: u64,
    pub first_at: Option<Instant>,
    pub last_at: Option<Instant>,
    /// The longest time between two acknowledgements.
    pub longest_gap: Duration,
}

impl PinnedClient {
    /// Starts writing to a new key of `slot`.
    pub async fn start(addr: &Addr, slot: u16) -> Result<Self> {
        let mut connection = Access::default().connect(addr).await?;
        let key = format!("{}:{}", tag_of(slot), fastrand::u32(..));
        let ((sender, seen), mut task, write) =
            (watch::channel(Seen::default()), JoinSet::new(), redis::Cmd::incr(&key, 1));
        task.spawn(async move {
            loop {
                let is_acknowledged = write.exec_async(&mut connection).await.is_ok();
                sender.send_modify(|seen| if is_acknowledged { seen.acknowledge() } else { seen.errors += 1 });
                tokio::time::sleep(PAUSE).await;
            }
        });
        Ok(Self { key, seen, _task: task })
    }

    pub fn seen(&self) -> Seen {
        *self.seen.borrow()
    }

    /// Waits for one more acknowledgement.
    pub async fn progress(&self) -> Result<Seen> {
        let (mut seen, before) = (self.seen.clone(), self.seen().acknowledged);
        let next = tokio::time::timeout(PATIENCE, seen.wait_for(|now| now.acknowledged > before)).await;
        Ok(*next.with_context(|| format!("waiting for a write to {}", self.key))??)
    }
}

impl Seen {
    fn acknowledge(&mut self) {
        let now = Instant::now();
        self.longest_gap = self.longest_gap.max(now - self.last_at.unwrap_or(now));
        (self.first_at, self.last_at) = (self.first_at.or(Some(now)), Some(now));
        self.acknowledged += 1;
    }
}
