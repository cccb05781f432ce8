//! Moves slots between primaries: atomically where both servers can, and key by key where not. A move may be cut off
//! at any instant; what it leaves on the nodes is enough for any leader to finish it.

mod atomic;
mod batch;
mod error;
mod introduction;
mod job;
mod keys;
mod pace;
mod pair;
mod retreat;
mod sender;
mod survey;
mod throttle;
mod turns;
mod window;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::FutureExt;

use self::error::Cause;
pub use self::error::MoveError;
pub use self::job::{Job, Method};
use self::keys::KeyMover;
use self::pair::{Pair, Shared};
use super::libraries;
use crate::model::{EventOutcome, MoveLimits, SlotSet, TransferKind, WhenFull};
use crate::redis::{self, Connector, Dialect, Fault};

const MOST_CALLED_OFF: u32 = 3;

/// Runs the jobs of one leader's term. Clones share the rate limit, and take turns on the nodes.
#[derive(Clone)]
pub struct Mover {
    method: Method,
    shared: Arc<Shared>,
}

impl Mover {
    pub fn new(method: Method, connector: Connector) -> Self {
        let (throttle, turns, may_evict, is_draining, has_stalled) = Default::default();
        let shared = Shared { connector: connector.for_moves(), throttle, turns, may_evict, is_draining, has_stalled };
        Self { method, shared: Arc::new(shared) }
    }

    /// Limits all jobs together, running ones too.
    pub fn set_limits(&self, limits: MoveLimits) {
        self.shared.throttle.set_rate(limits.keys_per_second);
        self.shared.may_evict.store(limits.when_full == WhenFull::Evict, Relaxed);
        self.shared.is_draining.store(limits.is_draining, Relaxed);
    }

    /// Runs a job until it is done or halted. The future may be dropped at any point.
    pub async fn run(&self, job: &Job) -> Result<EventOutcome, MoveError> {
        let mut left = job.transfer.slots.clone();
        let suspended = job.suspend.cancelled().then(|()| job.busy.lock());
        let ended = tokio::select! {
            ended = AssertUnwindSafe(self.transfer(job, &mut left)).catch_unwind() => ended,
            _ = suspended => return Ok(EventOutcome::Halted),
            () = job.cut_off.cancelled() => return Ok(EventOutcome::Halted),
        };
        let ended = ended.unwrap_or(Err(Cause::Panicked));
        if ended.as_ref().is_err_and(Cause::rules_out_keys) {
            self.shared.has_stalled.store(false, Relaxed);
        }
        match ended {
            Err(Cause::Redis(redis::Error { fault: Fault::FailingOver, .. })) => Ok(EventOutcome::Halted),
            ended => ended.map_err(|cause| MoveError::new(job, left, cause)),
        }
    }

    async fn transfer(&self, job: &Job, left: &mut SlotSet) -> Result<EventOutcome, Cause> {
        let pair = Pair::connect(&self.shared, job).await?;
        if job.target.slots.is_empty() {
            libraries::copy(&pair.source, &pair.target).await?;
        }
        let mut dialect = self.dialect(&pair).await?;
        let (mut by_key, mut called_off) = (KeyMover::new(&pair), 0);
        while !left.is_empty() {
            // The slots of a repair are all open, so it has no earlier place to stop.
            if job.halt.is_cancelled() && job.transfer.kind == TransferKind::Fresh {
                return Ok(EventOutcome::Halted);
            }
            match dialect.filter(|_| self.method == Method::Atomic || self.shared.throttle.rate().is_none()) {
                None => by_key.advance(left).await?,
                Some(spoken) => match atomic::advance(&pair, spoken, left).await {
                    // The next part waits for that replica. `MIGRATE` can also keep pace with one that is always slow.
                    Err(Cause::CalledOff) if called_off < MOST_CALLED_OFF => called_off += 1,
                    Err(cause @ (Cause::Atomic(_) | Cause::CalledOff)) if self.method == Method::Auto => {
                        pair.replicas_caught_up().await?;
                        tracing::warn!("{cause}; moving {} key by key instead", left.describe());
                        dialect = None;
                    }
                    Err(Cause::Stalled { state, after, .. }) if self.method == Method::Auto => {
                        self.shared.has_stalled.store(true, Relaxed);
                        return Err(Cause::Stalled { state, after, goes_on_by_key: true });
                    }
                    outcome => outcome?,
                },
            }
        }
        by_key.finish().map(|()| EventOutcome::Done)
    }

    /// The atomic dialect to use, if the job allows one and both servers speak it.
    async fn dialect(&self, pair: &Pair<'_>) -> Result<Option<Dialect>, Cause> {
        let Job { transfer, source, target, .. } = pair.job;
        if self.method == Method::Keys || transfer.kind == TransferKind::Repair || self.shared.has_stalled.load(Relaxed)
        {
            return Ok(None);
        }
        if let Some(dialect) =
            Dialect::of(source.version).filter(|_| source.version.migrates_atomically_to(target.version))
            && pair.source.migrations(dialect).await?.is_some()
            && pair.target.migrations(dialect).await?.is_some()
        {
            return Ok(Some(dialect));
        }
        match self.method {
            Method::Atomic => Err(Cause::NoAtomic { from: source.version, to: target.version }),
            _ => Ok(None),
        }
    }
}
