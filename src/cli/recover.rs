//! `attache recover`: gives lost slots a new owner on the operator's word, and their keys from a backup if there is one.

use anyhow::{Result, bail, ensure};

use super::backup::access;
use super::connect::Target;
use super::login::RedisFlags;
use super::request::{self, LeaderTimeout};
use super::restore::{self, Choice};
use super::{interrupt, output, read};
use crate::backup::{Location, Restoration, Wanted};
use crate::model::{Action, Reason, Scope, SlotSet, Status};

/// Put lost slots back into service: empty, or with their keys as a backup has them.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache status --cluster cache
  attache recover --cluster cache --accept-data-loss --from s3://backups/cache
  attache recover --cluster cache --accept-data-loss

If a disk with the data survives, start its node again instead.")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Confirm that what the lost slots held is given up, but for what a backup has
    // It has no variable: consent that lingers in an environment is none.
    #[arg(long, required = true)]
    accept_data_loss: bool,
    /// Where backups are kept, or files as restore takes them. Only the lost slots are filled, and no key is overwritten
    #[arg(long, env = "ATTACHE_FROM", value_name = "DIR|URL|FILE")]
    from: Option<Location>,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    patience: LeaderTimeout,
    #[command(flatten)]
    redis: RedisFlags,
}

pub async fn run(mut args: Args) -> Result<()> {
    let store = args.target.store()?;
    let (report, contents) = read::latest(&store).await?;
    read::believe(&report)?;
    let (status, lost) = (&*report.status, &report.status.lost_slots);
    let is_unfinished = contents.restore.get().is_some_and(|restore| matches!(restore.scope, Scope::Lost(_)));
    if !(is_unfinished && args.from.is_some()) {
        ensure_lost(status)?;
    }
    if status.paused.is_some() && *lost == SlotSet::all() {
        bail!("{} is paused, and cannot be formed anew until `attache resume`", store.cluster);
    }
    let restores = args.from.is_some();
    let give_up = async |status: &Status| {
        request::submit(&store, status, Action::Recover { slots: lost.clone(), restores }, &args.patience).await
    };
    let Some(from) = args.from else {
        give_up(status).await?;
        return output::say(format!(
            "Given a new owner: {}. `attache wait` returns once they are served.",
            lost.describe()
        ));
    };
    let _secret_files = args.redis.complete(&store, "admin").await?;
    let access = access(store.clone(), args.redis, *args.patience.timeout);
    let wanted =
        Wanted { from, id: args.choice.id, scope: Scope::Lost(lost.clone()), server: args.choice.loader.redis_server };
    let stop = interrupt::catch()?;
    let mut restoration = interrupt::unless(&stop, Restoration::prepare(&access, wanted, status)).await?;
    if !lost.is_empty() {
        // Loading the files takes time, in which a node may have come back with newer data than theirs.
        let (now, _) = interrupt::unless(&stop, read::latest(&store)).await?;
        read::believe(&now)?;
        if now.status.lost_slots != *lost {
            bail!("the lost slots have changed meanwhile, so nothing was done; see `attache status`");
        }
        restoration.record().await?;
        ensure!(!stop.is_cancelled(), "interrupted before any slot was given up; the same command goes on");
        give_up(&now.status).await?;
        output::note(format!("Given a new owner: {}.", lost.describe()));
    }
    let restored = restoration.run(&stop).await?;
    access.bar.finish_and_clear();
    output::say(restore::outcome(restored))
}

fn ensure_lost(Status { cluster, conditions, lost_slots, .. }: &Status) -> Result<()> {
    match conditions.iter().find(|condition| condition.reason == Reason::SlotsUnavailable) {
        _ if !lost_slots.is_empty() => Ok(()),
        Some(condition) => bail!("no slot of {cluster} counts as lost yet: {condition}"),
        None => bail!("no slot of {cluster} is lost, so there is nothing to recover"),
    }
}
