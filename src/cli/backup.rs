//! `attache backup`, and what it shares with the commands that read backups.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::connect::Target;
use super::login::RedisFlags;
use super::{interrupt, output, read};
use crate::backup::{self, Access, Archive, Location};
use crate::consul::Store;
use crate::redis::{Caller, Connector};
use crate::report;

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
    /// Then remove all but the newest N of this cluster's backups there [default: remove none]
    #[arg(long, env = "ATTACHE_KEEP", value_name = "N")]
    keep: Option<NonZeroUsize>,
    #[command(flatten)]
    stillness: Stillness,
    #[command(flatten)]
    redis: RedisFlags,
}

#[derive(clap::Args)]
pub struct Stillness {
    /// How long to wait for every shard to have a primary, and for moves to reach a boundary
    #[arg(long, env = "ATTACHE_TIMEOUT", value_name = "TIME", default_value = "5m")]
    pub timeout: humantime::Duration,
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

pub async fn run(args: Args) -> Result<()> {
    let (store, start) = (args.target.store()?, Instant::now());
    read::existing(&store).await?;
    let (archive, access) = (Archive::create(args.to)?, access(store, args.redis, *args.stillness.timeout));
    let taken = backup::take(&access, &archive, &interrupt::catch()?).await?;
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
    let Some(keep) = args.keep else { return Ok(()) };
    backup::ensure_no_restore(&access).await.context("the backup is whole, but older ones are left")?;
    let removed = backup::prune(&archive, &access.store.cluster, keep.get(), &taken.id).await;
    removed
        .context("the backup is whole, but older ones are left")?
        .iter()
        .try_for_each(|id| output::say(format!("Removed {id}.")))
}
