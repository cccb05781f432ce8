//! `attache backups`: lists the backups of a place, and proves them. It needs no cluster.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;

use super::backup::{WaitLimit, progress_bar};
use super::interrupt;
use super::output::{Format, Text, cell};
use crate::backup::{self, Archive, Entry, Location, Manifest};
use crate::{clock, report};

/// List backups, the newest first, and check them.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache backups --from /srv/backups
  attache backups --from s3://backups/cache --verify --json

Exits with 1 if there is none, or if one is damaged.")]
pub struct Args {
    /// Where backups are kept
    #[arg(long, env = "ATTACHE_FROM", value_name = "DIR|URL")]
    from: Location,
    /// Only the backup with this ID
    #[arg(long, env = "ATTACHE_ID", value_name = "ID")]
    id: Option<String>,
    /// Check each file's sum, load it, and count its keys
    #[arg(long, env = "ATTACHE_VERIFY", value_parser = clap::builder::FalseyValueParser::new())]
    verify: bool,
    #[command(flatten)]
    loader: Loader,
    #[command(flatten)]
    wait_limit: WaitLimit,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Loader {
    /// The server that loads a backup's files, on this machine; best of the cluster's release
    ///
    /// If the data needs modules, give a script that adds --loadmodule.
    #[arg(long, env = "ATTACHE_REDIS_SERVER", value_name = "PATH", default_value = "redis-server")]
    pub redis_server: PathBuf,
}

#[derive(Serialize)]
struct Row {
    id: String,
    #[serde(flatten)]
    manifest: Option<Manifest>,
    /// With `--verify`, the keys that were loaded. Those that have expired since are not.
    verified_keys: Option<u64>,
    fault: Option<String>,
}

pub async fn run(args: Args) -> Result<()> {
    interrupt::unless(&interrupt::catch()?, list(args)).await
}

async fn list(args: Args) -> Result<()> {
    let (archive, bar, mut rows) = (Archive::open(args.from, args.wait_limit.timeout)?, progress_bar(), Vec::new());
    let loader =
        backup::Loader { server: args.loader.redis_server, patience: args.wait_limit.timeout, bar: bar.clone() };
    let entries = match &args.id {
        Some(id) => Vec::from_iter(backup::named(&archive, id).await),
        None => backup::list(&archive).await?,
    };
    for entry in entries {
        let Entry { id, manifest, fault, .. } = entry.clone();
        let mut row = Row { id, manifest, verified_keys: None, fault };
        if args.verify && row.fault.is_none() {
            match backup::verify(&archive, entry, &loader).await {
                Ok(keys) => row.verified_keys = Some(keys),
                Err(error) => row.fault = Some(format!("{error:#}")),
            }
        }
        rows.push(row);
    }
    bar.finish_and_clear();
    args.format.print(&json!({ "backups": rows }), || text(&rows))?;
    ensure!(!rows.is_empty(), "{} has no such backup. A folder without a manifest is none", archive.location);
    let faults = rows.iter().filter(|row| row.fault.is_some()).count();
    ensure!(faults == 0, "{faults} of the {} backups in {} cannot be restored", rows.len(), archive.location);
    Ok(())
}

fn text(rows: &[Row]) -> Text {
    let row = |Row { id, manifest, verified_keys, fault }: &Row| {
        let of = |figure: fn(&Manifest) -> String| cell(manifest.as_ref().map(figure));
        let verified = verified_keys.map(|keys| format!("verified: {} keys loaded", report::count(keys)));
        [
            id.clone(),
            of(|manifest| report::age(manifest.taken_at, clock::now())),
            of(|manifest| manifest.shards.len().to_string()),
            of(|manifest| report::count(manifest.keys())),
            of(|manifest| report::bytes(manifest.bytes())),
            of(|manifest| if manifest.one_instant { "yes" } else { "no" }.to_owned()),
            cell(fault.clone().or(verified)),
        ]
    };
    let mut text = Text::default();
    text.table(["ID", ">AGE", ">SHARDS", ">KEYS", ">SIZE", "ONE INSTANT", "NOTES"], rows.iter().map(row));
    text
}
