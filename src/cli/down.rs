//! `attache down`: stops a cluster, and on request deletes it.

use anyhow::{Result, bail, ensure};
use tokio::time::timeout;

use super::connect::Target;
use super::exit::with_remedy;
use super::waiting::Waiting;
use super::{output, read};
use crate::consul::Key;
use crate::deploy::{self, Site};

/// Stop the cluster's jobs. Its volumes, passwords and spec stay, and `attache up` brings it back.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache down --cluster cache
  attache down --cluster cache --delete-data")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Also delete its volumes with every key, its passwords, and its keys in Consul. Backups stay
    #[arg(long)]
    delete_data: bool,
    /// When to give up
    #[arg(long, env = "ATTACHE_TIMEOUT", value_name = "TIME", default_value = "10m")]
    timeout: humantime::Duration,
}

pub async fn run(args: Args) -> Result<()> {
    take_down(&args).await.map_err(with_remedy)
}

async fn take_down(args: &Args) -> Result<()> {
    let site = Site::read(args.target.store()?, None).await?;
    let name = &site.store.cluster;
    let is_known = site.job.is_some() || site.stored.get().is_some() || read::exists(&site.contents);
    if !(is_known || (args.delete_data && site.has_leftovers().await?)) {
        bail!(read::unknown(&site.store).await);
    }
    site.ensure_no_unknown_agents().await?;
    ensure!(
        args.delete_data || !site.is_running() || !site.variables.text("volume").is_empty(),
        "{name} has no volumes, so a stop loses every key. Add --delete-data if you mean that, or first run `attache up \
         --var ephemeral=false`"
    );
    for key in [Key::Job, Key::Scaling, Key::Record].into_iter().filter(|_| args.delete_data) {
        site.store.may_write(key).await?;
    }
    let is_remembered = match args.delete_data {
        true => deploy::check_deletion(&site).await.map(|_| false)?,
        false => site.remember_present().await?,
    };
    let mut waiting = Waiting::default();
    match timeout(*args.timeout, waiting.until(async || deploy::stop(&site).await)).await {
        Ok(stopped) => stopped?,
        Err(_) => {
            bail!("timed out after {}: {}; {} shows them", args.timeout, waiting.now, site.name.status_command())
        }
    }
    if !args.delete_data {
        let up = if is_remembered { "`attache up`" } else { "`attache up --var-file`, with all its variables," };
        return output::say(format!("{name} is stopped. Its keys and passwords stay, and {up} brings it back."));
    }
    let left = deploy::delete(&site).await?;
    output::say(format!("{name} is deleted."))?;
    left.iter().try_for_each(|thing| output::say(format!("Left for you to remove: {thing}.")))
}
