//! `attache backup`, and what it shares with the commands that read backups.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::connect::Target;
use super::login::RedisFlags;
use super::{interrupt, output, read};
use crate::backup::{self, Access, Archive, BackupSeries, Kept, Location, Skew, Taken};
use crate::consul::Store;
use crate::model::{LastBackup, quoted};
use crate::redis::{Caller, Connector};
use crate::{clock, report};

/// Copy every shard, as of one instant, to a folder or to S3.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache backup --cluster cache --to /srv/backups --keep 7
  attache backup --cluster cache --to s3://backups/cache

S3 is found and logged in to by the standard AWS_* variables.")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Where backups are kept; each gets a folder of its own there
    #[arg(long, env = "ATTACHE_TO", value_name = "DIR|URL")]
    to: Location,
    /// Then remove all but the newest N of this cluster's backups there, and the last from before a loss of keys [default: remove none]
    #[arg(long, env = "ATTACHE_KEEP", value_name = "N")]
    keep: Option<NonZeroUsize>,
    /// Take the backup even if its shards cannot be of one instant
    #[arg(long, env = "ATTACHE_ALLOW_SEVERAL_INSTANTS", value_parser = clap::builder::FalseyValueParser::new())]
    allow_several_instants: bool,
    #[command(flatten)]
    wait_limit: WaitLimit,
    #[command(flatten)]
    redis: RedisFlags,
}

#[derive(clap::Args)]
pub struct WaitLimit {
    /// The longest that any one wait may last: for the shards to stand still, another command, a node or the store
    #[arg(long, env = "ATTACHE_TIMEOUT", value_name = "TIME", default_value = "5m", value_parser = super::time)]
    pub timeout: Duration,
}

impl WaitLimit {
    /// Waits for a read of Consul.
    pub async fn consul<T>(&self, read: impl Future<Output = Result<T>>) -> Result<T> {
        let silent = || format!("gave up after {} of waiting (--timeout) for Consul", report::duration(self.timeout));
        tokio::time::timeout(self.timeout, read).await.ok().with_context(silent)?
    }
}

/// A bar on standard error, if that is a terminal.
pub fn progress_bar() -> ProgressBar {
    let bar = if output::is_screen(&std::io::stderr()) { ProgressBar::no_length() } else { ProgressBar::hidden() };
    let style =
        ProgressStyle::with_template("{elapsed} {msg} {wide_bar} {percent:>3}%").expect("the template is valid");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

pub fn access(store: Store, redis: RedisFlags, patience: Duration) -> Access {
    let (connector, bar) = (Connector::new(redis.settings(), Caller::Visitor(store.cluster.clone())), progress_bar());
    let shown = bar.downgrade();
    let say = move |line: &str| shown.upgrade().iter().for_each(|bar| bar.suspend(|| output::note(line)));
    Access { store, connector, patience, bar, say: Box::new(say) }
}

pub async fn run(mut args: Args) -> Result<()> {
    let (store, start, stop) = (args.target.store()?, Instant::now(), interrupt::catch()?);
    let patience = args.wait_limit.timeout;
    let open = async {
        args.wait_limit.consul(read::existing(&store)).await?;
        let secret_files = args.wait_limit.consul(args.redis.complete(&store, "backup")).await?;
        Ok((Archive::create(args.to, patience).await?, secret_files))
    };
    let (archive, _secret_files) = interrupt::unless(&stop, open).await?;
    let access = access(store, args.redis, patience);
    let skew = if args.allow_several_instants { Skew::Accept } else { Skew::Refuse };
    let taken = backup::take(&access, &archive, skew, &stop).await?;
    access.bar.finish_and_clear();
    let manifest = &taken.manifest;
    output::say(format!(
        "Took {} into {}: {} keys, {}, in {}. Writes were held for {} ms.",
        taken.id,
        archive.location,
        report::count(manifest.keys()),
        report::bytes(manifest.bytes()),
        report::duration(start.elapsed()),
        taken.held_for.as_millis()
    ))?;
    if let Some(why) = &manifest.not_one_instant_because {
        output::note(format!("warning: each shard is whole, but they are not of one instant: {why}."));
    }
    let series = interrupt::unless(&stop, record(&access, &archive, &taken)).await;
    let series = series.with_context(|| format!("the backup {} is whole, but Consul does not know of it", taken.id))?;
    let Some(keep) = args.keep else { return Ok(()) };
    let pruned = interrupt::unless(&stop, async { prune(&access, &archive, &series?, keep, &taken).await }).await;
    pruned.context("the backup is whole, but older ones are left")
}

/// Tells Consul of the backup, and the operator if it follows a steep fall in keys. Gives the backups beside it.
async fn record(
    access: &Access,
    archive: &Archive,
    Taken { id, manifest, .. }: &Taken,
) -> Result<Result<BackupSeries>> {
    let series = BackupSeries::read(archive, &manifest.cluster).await;
    let fuller = series.as_ref().ok().and_then(|series| series.fuller_than(manifest));
    let last = LastBackup {
        id: id.clone(),
        location: archive.location.to_string(),
        taken_at: manifest.taken_at,
        one_instant: manifest.one_instant,
        keys: manifest.census(),
        fuller: fuller.clone().map(|(fuller, _)| fuller),
    };
    let earlier = backup::record(access, &last).await?;
    let elsewhere = earlier.and_then(|earlier| Some((earlier.keys.fall_to(&last.keys)?, earlier.id, earlier.location)));
    if let Some((fall, id, from)) = fuller.map(|(fuller, fall)| (fall, fuller.id, last.location)).or(elsewhere) {
        let remedy =
            format!("`attache restore --from {} --id {} --missing` puts them back", quoted(&from), quoted(&id));
        output::note(format!(
            "warning: the keys have fallen {} since the backup {id}, which --keep leaves alone. {}.",
            report::fall(&fall),
            manifest.cluster.complete(&remedy)
        ));
    }
    Ok(series)
}

async fn prune(
    access: &Access,
    archive: &Archive,
    series: &BackupSeries,
    keep: NonZeroUsize,
    taken: &Taken,
) -> Result<()> {
    backup::ensure_no_restore(access).await?;
    let mut stuck = Ok(());
    for (id, kept) in series.prune(archive, keep, &taken.manifest, clock::now()).await? {
        match kept {
            Kept::Not => output::say(format!("Removed {id}."))?,
            Kept::Because(why) => output::say(format!("Kept {id}: {why}. Delete its folder once you do not need it."))?,
            Kept::Stuck(error) => stuck = Err(error.context(id)),
        }
    }
    stuck
}
