//! Has the servers move slots by themselves. Until the target takes over, the source owns and serves all of them, so a
//! migration that fails or is cancelled leaves nothing to repair.

use std::time::Duration;

use futures::future::try_join;
use tokio::time::Instant;

use super::error::Cause;
use super::job::Job;
use super::pair::{PATIENCE, Pair, pause_between_polls};
use super::survey::within;
use super::turns::{NodePermit, RightOfWay, Way};
use crate::model::SlotSet;
use crate::redis::{Connection, Dialect, Error, Fault};

/// A large job goes in parts, which show progress and free the source's memory early. Each costs the source a fork and
/// a short pause of writes, so they are few and not small.
const MOST_PARTS: u64 = 8;
const LEAST_PART_KEYS: u64 = 250_000;
/// Redis retries for ever, and its first attempt can fail merely because the source is busy.
const MOST_RETRIES: u64 = 2;
/// A migration is cancelled after this long without progress, and the time that its snapshot took.
const STALLED_AFTER: Duration = Duration::from_secs(10);
const CHECK_PROGRESS_EVERY: Duration = Duration::from_secs(1);

/// Moves the next part of the slots that are `left`. It gives way, maybe with none moved, when the job is told to halt
/// or the rate limit changes.
pub(super) async fn advance(pair: &Pair<'_>, dialect: Dialect, left: &mut SlotSet) -> Result<(), Cause> {
    let Pair { job, shared, .. } = pair;
    let rate = shared.throttle.rate();
    let counts = pair.source.count_keys(left.iter()).await?;
    let job_keys = job.source.keys * job.transfer.slots.len() as u64 / job.source.slots.len().max(1) as u64;
    let most = shared.throttle.allowance(Duration::from_secs(1), (job_keys / MOST_PARTS).max(LEAST_PART_KEYS));
    let counts = within(&counts, most, |&(_, count)| count);
    let part: SlotSet = counts.iter().map(|&(slot, _)| slot).collect();
    let keys = counts.iter().map(|&(_, count)| count).sum();

    pair.admit(keys).await;
    let is_wanted = || !job.halt.is_cancelled() && shared.throttle.rate() == rate;
    let Some(turns) = job.halt.run_until_cancelled(turns(pair, dialect)).await.filter(|_| is_wanted()) else {
        return Ok(());
    };
    pair.ensure_room(estimated_bytes(job, keys)).await?;
    pair.replicas_caught_up().await?;
    let busy = job.busy.lock().await;
    let failure = migrate(pair, dialect, &part, is_wanted).await?;
    if !is_taken_over(pair, &part).await? {
        if dialect == Dialect::Import {
            // A source that had begun the handover would hold writes until that timed out.
            pair.source.cancel_migrations(dialect).await?;
        }
        return failure.map_or(Ok(()), Err);
    }
    drop((turns, busy));
    pair.tally_keys(keys);
    pair.tally_slots(&part, left);
    pair.replicas_caught_up().await
}

async fn turns<'a>(pair: &'a Pair<'_>, dialect: Dialect) -> ([RightOfWay<'a>; 2], [NodePermit<'a>; 2]) {
    let (way, source) = (pair.right_of(Way::Atomic).await, pair.source_queue.alone().await);
    match dialect {
        Dialect::Import => (way, [source, pair.target_queue.alone().await]),
        Dialect::Export => (way, [source, pair.target_queue.shared().await]),
    }
}

fn estimated_bytes(job: &Job, keys: u64) -> u64 {
    (job.source.memory.data as f64 * (keys as f64 / job.source.keys.max(1) as f64).min(1.0)) as u64
}

/// Runs one migration until it has ended, and returns what to say if the slots then prove not to have moved.
async fn migrate(
    pair: &Pair<'_>,
    dialect: Dialect,
    part: &SlotSet,
    is_wanted: impl Fn() -> bool,
) -> Result<Option<Cause>, Cause> {
    let driver = if dialect == Dialect::Import { &pair.target } else { &pair.source };
    match driver.start_migration(dialect, part, pair.job.target.id).await {
        Err(error @ Error { fault: Fault::Reply { .. } | Fault::Permission(_), .. }) => {
            // It may be in the way of this one: a job that was dropped cannot cancel its own.
            driver.cancel_running_migrations().await?;
            return Ok(Some(Cause::Atomic(error.to_string())));
        }
        started => started?,
    }
    let outcome = tokio::select! { biased; outcome = follow(pair, driver, dialect, part, is_wanted) => outcome, () = pair.a_replica_lags() => Ok(Some(Cause::CalledOff)), };
    driver.cancel_running_migrations().await?;
    outcome
}

async fn follow(
    pair: &Pair<'_>,
    driver: &Connection,
    dialect: Dialect,
    part: &SlotSet,
    is_wanted: impl Fn() -> bool,
) -> Result<Option<Cause>, Cause> {
    let since = Instant::now();
    let mut watch = Watch { state: String::new(), bytes: 0, checked: since, advanced: since, snapshot: Duration::ZERO };
    while is_wanted() {
        pause_between_polls(since).await;
        match driver.migrations(dialect).await?.into_iter().flatten().find(|migration| migration.slots == *part) {
            Some(migration) if migration.running && migration.retries <= MOST_RETRIES => {
                if let Some(after) = watch.stalled_for(pair, migration.state).await? {
                    return Ok(Some(Cause::Stalled { state: watch.state, after, goes_on_by_key: false }));
                }
            }
            Some(migration) if !migration.error.is_empty() => return Ok(Some(Cause::Atomic(migration.error))),
            _ => return Ok(Some(Cause::Atomic("it was cancelled".into()))),
        }
    }
    Ok(None)
}

/// The progress of one migration: a new state, or more of its snapshot. After the snapshot, bytes prove nothing, since
/// the clients' writes may keep the target behind for ever.
struct Watch {
    state: String,
    bytes: u64,
    checked: Instant,
    advanced: Instant,
    snapshot: Duration,
}

impl Watch {
    async fn stalled_for(&mut self, pair: &Pair<'_>, state: String) -> Result<Option<Duration>, Cause> {
        if state != self.state {
            (self.state, self.advanced) = (state, Instant::now());
        }
        if self.checked.elapsed() >= CHECK_PROGRESS_EVERY {
            let (source, target) = try_join(pair.source.vitals(), pair.target.vitals()).await?;
            let bytes = std::mem::replace(&mut self.bytes, target.signs.counters.imported_bytes);
            if source.signs.is_forked && bytes != self.bytes {
                (self.advanced, self.snapshot) = (Instant::now(), self.snapshot + self.checked.elapsed());
            }
            self.checked = Instant::now();
        }
        let limit = STALLED_AFTER + self.snapshot;
        Ok((self.advanced.elapsed() > limit).then_some(limit))
    }
}

/// Ownership is the only word on success: a migration can be reported as failed after the target took over.
async fn is_taken_over(pair: &Pair<'_>, part: &SlotSet) -> Result<bool, Cause> {
    let since = Instant::now();
    loop {
        let (source, target) = pair.views().await?;
        match (source.own.slots.overlaps(part), part.minus(&target.own.slots).is_empty()) {
            (false, true) => return Ok(true),
            (true, false) => return Ok(false),
            _ if target.own.follows.is_some() || source.own.follows.is_some() => return Err(Cause::Reassigned),
            _ if since.elapsed() > PATIENCE => return Err(Cause::Reassigned),
            _ => pause_between_polls(since).await,
        }
    }
}
