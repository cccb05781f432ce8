//! `attache restore`: fills a cluster from a backup, or from the files of any Redis.

use anyhow::{Result, bail};

use super::backup::{WaitLimit, access};
use super::backups::Loader;
use super::connect::Target;
use super::login::RedisFlags;
use super::{interrupt, output, read};
use crate::backup::{Location, Restoration, Restored, Wanted};
use crate::model::{Scope, quoted};
use crate::report;

/// Fill the cluster, whatever its shape, from a backup or from any Redis's RDB file, append-only file or data folder.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache restore --cluster cache --from s3://backups/cache
  attache restore --cluster cache --from /srv/backups --id cache-20261229T030000.125Z --replace
  attache restore --cluster cache --from dump.rdb.gz --missing

If it is interrupted, the same command goes on where it stopped.")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Where backups are kept; or an RDB file, an append-only file or a data folder
    #[arg(long, env = "ATTACHE_FROM", value_name = "DIR|URL|FILE")]
    from: Location,
    #[command(flatten)]
    choice: Choice,
    /// Restore into a cluster that holds keys, and overwrite those that the backup has. No other is touched
    // It has no variable: consent that lingers in an environment is none.
    #[arg(long)]
    replace: bool,
    /// Restore into a cluster that holds keys, and write only those that it lacks, deleted ones too
    #[arg(long, conflicts_with = "replace")]
    missing: bool,
    #[command(flatten)]
    wait_limit: WaitLimit,
    #[command(flatten)]
    redis: RedisFlags,
}

#[derive(clap::Args)]
pub struct Choice {
    /// The backup to restore [default: the latest]
    #[arg(long, env = "ATTACHE_ID", value_name = "ID", requires = "from")]
    pub id: Option<String>,
    #[command(flatten)]
    pub loader: Loader,
}

pub async fn run(mut args: Args) -> Result<()> {
    let store = args.target.store()?;
    let stop = interrupt::catch()?;
    let (report, contents) = interrupt::unless(&stop, args.wait_limit.consul(read::latest(&store))).await?;
    read::believe(&report)?;
    if !report.status.lost_slots.is_empty() {
        let remedy = match contents.restore.get().filter(|earlier| !matches!(earlier.scope, Scope::Lost(_))) {
            Some(_) => "Give them up with `attache recover --accept-data-loss`, and then run this again".to_owned(),
            None => format!(
                "`attache recover --accept-data-loss --from {}` puts those back",
                quoted(&args.from.to_string())
            ),
        };
        bail!("{} has lost slots. {}", store.cluster, store.cluster.complete(&remedy));
    }
    let scope = match (args.replace, args.missing) {
        (true, _) => Scope::Replace,
        (_, true) => Scope::Missing,
        _ => Scope::Fill,
    };
    let wanted = Wanted { from: args.from, id: args.choice.id, scope, server: args.choice.loader.redis_server };
    let _secret_files = interrupt::unless(&stop, args.wait_limit.consul(args.redis.complete(&store, "admin"))).await?;
    let access = access(store, args.redis, args.wait_limit.timeout);
    let restoration = interrupt::unless(&stop, Restoration::prepare(&access, wanted, &report.status)).await?;
    let restored = restoration.run(&stop).await?;
    access.bar.finish_and_clear();
    output::say(outcome(restored))
}

pub fn outcome(Restored { written, kept }: Restored) -> String {
    let kept =
        if kept > 0 { format!(", and left {} that were there already", report::count(kept)) } else { String::new() };
    format!("Restored {} keys{kept}.", report::count(written))
}
