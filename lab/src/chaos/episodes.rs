//! Plays each episode, and reads every write back after it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::backups::BackupRunner;
use super::injector::Injector;
use super::log::log;
use super::schedule;
use super::schedule::{BackupCommand, Episode, Fault};
use crate::dataset::Dataset;
use crate::ledger::{Promise, Report, Workload};
use crate::servers::Server;

/// Enough keys that a move, at the spec's rate limit, lasts long enough to be struck.
const KEYS: usize = 900;

/// What a run did, and what its clients saw.
#[derive(Debug, Default)]
pub struct Outcome {
    pub faults: BTreeMap<Fault, usize>,
    /// For each kind, how many ran, and how many of them succeeded among the faults.
    pub backup_commands: BTreeMap<BackupCommand, (usize, usize)>,
    pub episodes: usize,
    pub acknowledged: u64,
    /// Crashes that struck a primary while it had slots open.
    pub crashes_in_moves: usize,
    /// Keys of those slots that lost a promised write in a way that Redis alone does.
    pub lost_in_open_slots: usize,
    /// The longest time from the end of an episode's faults to convergence.
    pub slowest_recovery: Duration,
}

/// The writes of one episode, which are read back again after every later one.
struct EpisodeWrites {
    report: Report,
    promise: Promise,
    /// The keys whose loss was excused. They are not read again.
    excused: BTreeSet<String>,
}

/// Runs whole episodes until there are `enough`. Fails if a promised write is lost or the cluster does not converge.
pub async fn run(attache: &Path, server: Server, seed: u64, enough: impl Fn(&Outcome) -> bool) -> Result<Outcome> {
    let mut injector = Injector::new(attache, server).await?;
    let dataset = injector.cluster.load(KEYS).await?;
    let mut backups = BackupRunner::new(attache, &injector.cluster, dataset).await?;
    let (mut outcome, mut accounts) = (Outcome::default(), Vec::new());
    for episode in schedule::episodes(seed) {
        if enough(&outcome) {
            break;
        }
        outcome.episodes += 1;
        let context = format!("in episode {} of seed {seed}", outcome.episodes);
        accounts.push(play(&mut injector, &mut backups, &episode, &mut outcome).await.context(context.clone())?);
        let excused = audit(&mut injector, dataset, &mut accounts, &mut outcome).await.context(context.clone())?;
        backups.audit(&excused).await.context(context)?;
    }
    backups.finish()?;
    injector.cluster.finish()?;
    Ok(outcome)
}

async fn play(
    injector: &mut Injector,
    backups: &mut BackupRunner,
    episode: &Episode,
    outcome: &mut Outcome,
) -> Result<EpisodeWrites> {
    let promise = episode.promise();
    let workload = if promise == Promise::Confirmed { Workload::confirmed() } else { Workload::default() };
    let ledger = injector.cluster.ledger(workload);
    ledger.progress().await?;
    let (backup, moment) = episode.backup;
    backups.prepare(&injector.cluster, backup).await?;
    for (position, strike) in episode.strikes.iter().enumerate() {
        tokio::time::sleep(strike.after).await;
        if position == moment {
            backups.start(&injector.cluster, backup)?;
            log(format_args!("{backup:?}: started"));
        }
        if let Some(victim) = injector.strike(strike.fault, strike.choice).await? {
            *outcome.faults.entry(strike.fault).or_default() += 1;
            log(format_args!("{:?}: {victim}", strike.fault));
        }
    }
    tokio::time::sleep(episode.hold).await;
    log(format_args!("the faults end"));
    let start = Instant::now();
    injector.heal().await?;
    let (succeeded, (ran, successes)) =
        (backups.end(&injector.cluster).await?, outcome.backup_commands.entry(backup).or_default());
    (*ran, *successes) = (*ran + 1, *successes + usize::from(succeeded));
    injector.settle().await?;
    outcome.slowest_recovery = outcome.slowest_recovery.max(start.elapsed());
    ledger.progress().await?;
    let report = ledger.stop().await;
    ensure!(promise == Promise::Acknowledged || report.confirmed > 0, "no replica confirmed any write: {report}");
    log(format_args!("episode {} converged after {:.1?}: {report}", outcome.episodes, start.elapsed()));
    outcome.acknowledged += report.acknowledged;
    Ok(EpisodeWrites { report, promise, excused: BTreeSet::new() })
}

/// Reads back every key that the run has written, and gives the old keys whose loss was excused.
async fn audit(
    injector: &mut Injector,
    dataset: Dataset,
    accounts: &mut [EpisodeWrites],
    outcome: &mut Outcome,
) -> Result<Vec<String>> {
    let (half_moved, client) = (injector.half_moved.take(), &mut injector.cluster.client());
    outcome.crashes_in_moves += usize::from(half_moved.is_some());
    let latest = accounts.len() - 1;
    for (episode, EpisodeWrites { report, promise, excused }) in accounts.iter_mut().enumerate() {
        let mut lost = Vec::new();
        for loss in report.losses(client, *promise, |key| !excused.contains(key)).await? {
            if half_moved.as_ref().is_some_and(|half_moved| half_moved.excuses(&loss, episode == latest)) {
                log(format_args!("excused: {}", loss.description));
                outcome.lost_in_open_slots += 1;
                excused.insert(loss.key);
            } else {
                lost.push(loss.description);
            }
        }
        ensure!(lost.is_empty(), "{} keys lost a write:\n{}", lost.len(), lost[..lost.len().min(10)].join("\n"));
    }
    let damaged = dataset.damaged(client).await?;
    let is_excused = |key: &str| half_moved.as_ref().is_some_and(|half_moved| half_moved.was_only_on_target(key));
    let unexplained: Vec<_> = damaged.iter().filter(|key| !is_excused(key)).collect();
    ensure!(unexplained.is_empty(), "{} old keys are damaged, such as {}", unexplained.len(), unexplained[0]);
    outcome.lost_in_open_slots += damaged.len();
    if !damaged.is_empty() {
        dataset.load(client).await?;
    }
    Ok(damaged)
}

impl Outcome {
    /// How many faults have struck.
    pub fn fault_count(&self) -> usize {
        self.faults.values().sum()
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} faults in {} episodes: {:?}", self.fault_count(), self.episodes, self.faults)?;
        writeln!(f, "{} writes acknowledged; slowest recovery {:.1?}", self.acknowledged, self.slowest_recovery)?;
        for (backup, (ran, succeeded)) in &self.backup_commands {
            writeln!(f, "{backup:?}: {ran} ran, and {succeeded} succeeded among the faults")?;
        }
        let Self { crashes_in_moves: crashes, lost_in_open_slots: lost, .. } = self;
        write!(f, "{crashes} crashes found slots open, and {lost} keys of those slots lost a write; no other key did")
    }
}
