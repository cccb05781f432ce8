//! Moves slots between primaries: atomically where both servers can, and key by key where not. A move may be cut off
//! at any instant; what it leaves on the nodes is enough for any leader to finish it.

mod atomic;
mod batch;
mod error;
mod keys;
mod pair;
mod survey;
mod throttle;
mod turns;
mod window;

use std::num::NonZeroU32;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use futures::FutureExt;
use tokio_util::sync::CancellationToken;

use self::error::Cause;
pub use self::error::MoveError;
use self::keys::KeyMover;
use self::pair::Pair;
use self::throttle::Throttle;
use self::turns::Turns;
use crate::model::{Node, SlotSet, Transfer, TransferKind};
use crate::redis::{self, Connection, Connector, Dialect};

/// How slots are moved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Method {
    /// Atomically, unless a server cannot or a rate limit is set
    #[default]
    Auto,
    /// Only by the servers' atomic migration (Redis 8.4+, Valkey 9+)
    Atomic,
    /// Only key by key, with MIGRATE
    Keys,
}

/// One transfer, and the nodes as they were when it was planned.
pub struct Job {
    pub transfer: Transfer,
    pub source: Node,
    pub target: Node,
    /// Those that are in sync.
    pub target_replicas: Vec<Node>,
    /// Ends the job as soon as none of its slots is open.
    pub halt: CancellationToken,
    pub tally: Arc<Tally>,
}

/// What has been moved so far.
#[derive(Debug, Default)]
pub struct Tally {
    pub slots: AtomicU64,
    pub keys: AtomicU64,
}

/// How a job ended well. Either way, none of its slots is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ended {
    Done,
    Halted,
}

/// Runs the jobs of one leader's term. Clones share the rate limit, and take turns on the nodes.
#[derive(Clone)]
pub struct Mover {
    method: Method,
    connector: Connector,
    throttle: Arc<Throttle>,
    turns: Arc<Turns>,
}

impl Mover {
    pub fn new(method: Method, connector: Connector) -> Self {
        Self { method, connector, throttle: Arc::default(), turns: Arc::default() }
    }

    /// Limits all jobs together, running ones too.
    pub fn set_rate(&self, keys_per_second: Option<NonZeroU32>) {
        self.throttle.set_rate(keys_per_second);
    }

    /// Runs a job. The future may be dropped at any point.
    pub async fn run(&self, job: Job) -> Result<Ended, MoveError> {
        let mut left = job.transfer.slots.clone();
        let ended = AssertUnwindSafe(self.transfer(&job, &mut left)).catch_unwind().await;
        ended.unwrap_or(Err(Cause::Panicked)).map_err(|cause| MoveError::new(&job, left, cause))
    }

    async fn transfer(&self, job: &Job, left: &mut SlotSet) -> Result<Ended, Cause> {
        let pair = Pair::connect(self, job).await?;
        let mut dialect = self.dialect(&pair).await?;
        let mut by_key = KeyMover::new(&pair);
        while !left.is_empty() {
            // The slots of a repair are all open, so it has no earlier place to stop.
            if job.halt.is_cancelled() && job.transfer.kind == TransferKind::Fresh {
                return Ok(Ended::Halted);
            }
            match dialect.filter(|_| self.method == Method::Atomic || self.throttle.rate().is_none()) {
                None => by_key.advance(left).await?,
                Some(spoken) => match atomic::advance(&pair, spoken, left).await {
                    Err(cause @ Cause::Atomic(_)) if self.method == Method::Auto => {
                        tracing::warn!("{cause}; moving {} key by key instead", left.describe());
                        dialect = None;
                    }
                    outcome => outcome?,
                },
            }
        }
        by_key.finish().map(|()| Ended::Done)
    }

    /// The atomic dialect to use, if the job allows one and both servers speak it.
    async fn dialect(&self, pair: &Pair<'_>) -> Result<Option<Dialect>, Cause> {
        let Job { transfer, source, target, .. } = pair.job;
        if self.method == Method::Keys || transfer.kind == TransferKind::Repair {
            return Ok(None);
        }
        if let Some(dialect) = Dialect::of(source.version).filter(|&own| Dialect::of(target.version) == Some(own))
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

/// Ends the atomic migrations that an earlier leader left running on a node.
pub async fn cancel_inherited(connection: &Connection) -> Result<(), redis::Error> {
    let vitals = connection.vitals().await?;
    let Some(dialect) = Dialect::of(vitals.version).filter(|_| vitals.replication.is_primary) else { return Ok(()) };
    if connection.migrations(dialect).await?.into_iter().flatten().any(|migration| migration.running) {
        connection.cancel_migrations(dialect).await?;
    }
    Ok(())
}
