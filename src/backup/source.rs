//! What a restore reads from: one backup, or one RDB file from anywhere.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;

use super::archive::{Archive, Location, path};
use super::catalog::{self, Entry};
use super::manifest::{Manifest, ShardFile};
use crate::model::{ClusterName, SlotSet};
use crate::redis::Scratch;

pub struct Source {
    archive: Archive,
    /// The backup's folder. It is empty for a single file.
    folder: String,
    /// `None` for a single file.
    pub manifest: Option<Manifest>,
    pub parts: Vec<Part>,
}

/// One RDB file.
pub struct Part {
    pub file: String,
    /// Only the keys of these count.
    pub slots: SlotSet,
    pub recorded: Option<ShardFile>,
    /// The recorded counts are of the snapshot's very instant.
    pub is_exact: bool,
}

impl Source {
    /// What `--from` and `--id` name. Of several clusters' backups, those of `cluster` are meant.
    pub async fn find(from: &Location, id: Option<&str>, cluster: &ClusterName) -> Result<Self> {
        let is_file = match from {
            Location::Local(path) => path.is_file(),
            Location::S3 { prefix, .. } => [".rdb", ".rdb.zst"].iter().any(|end| prefix.as_ref().ends_with(end)),
        };
        if let Some((folder, file)) = from.split().filter(|_| is_file) {
            ensure!(file != Manifest::FILE, "{from} is a manifest; give its folder");
            let parts = vec![Part { file, slots: SlotSet::all(), recorded: None, is_exact: false }];
            return Ok(Self { archive: Archive::open(folder)?, folder: String::new(), manifest: None, parts });
        }
        ensure!(!matches!(from, Location::Local(path) if !path.exists()), "{from} does not exist");
        let archive = Archive::open(from.clone())?;
        let mut entries = catalog::list(&archive).await?;
        // It may be the folder of one backup.
        if let Some((parent, own)) = from.split().filter(|_| entries.is_empty()) {
            let parent = Archive::open(parent)?;
            if let Some(entry) = catalog::entry(&parent, &own).await?.filter(|_| id.is_none_or(|id| id == own)) {
                return Self::of(parent, entry);
            }
        }
        let chosen = match id {
            Some(id) => entries.iter().position(|entry| entry.id == id.trim().trim_end_matches('/')),
            None => latest(&entries, cluster)?,
        };
        let listing = format!("`attache backups --from {}` lists them", crate::model::quoted(&from.to_string()));
        let position = chosen.ok_or_else(|| match id {
            Some(id) => anyhow!("{from} has no backup {id:?} with a manifest; {listing}"),
            None => anyhow!("{from} has no backup with a manifest that can be read"),
        })?;
        Self::of(archive, entries.swap_remove(position))
    }

    pub fn of(archive: Archive, Entry { id, manifest, fault }: Entry) -> Result<Self> {
        let manifest = manifest.filter(|_| fault.is_none());
        let manifest =
            manifest.ok_or_else(|| anyhow!("the backup {id} cannot be used: {}", fault.unwrap_or_default()))?;
        let is_exact = manifest.one_instant && manifest.shards.len() > 1;
        let part = |shard: &ShardFile| Part {
            file: shard.file.clone(),
            slots: shard.slots.clone(),
            recorded: Some(shard.clone()),
            is_exact,
        };
        Ok(Self { archive, folder: id, parts: manifest.shards.iter().map(part).collect(), manifest: Some(manifest) })
    }

    pub fn id(&self) -> Option<&str> {
        self.manifest.as_ref().map(|_| self.folder.as_str())
    }

    /// Checks a file's sum, and has a scratch server load it.
    pub async fn load(&self, part: &Part, server: &Path, bar: &ProgressBar) -> Result<Scratch> {
        let load = async {
            let private = std::fs::Permissions::from_mode(0o700);
            let folder =
                tempfile::Builder::new().prefix("attache-").permissions(private).tempdir().context("set TMPDIR")?;
            bar.set_message(format!("Reading {}", part.file));
            let sum =
                self.archive.fetch(&path(&self.folder, &part.file)?, &folder.path().join(Scratch::FILE), bar).await?;
            ensure!(
                part.recorded.as_ref().is_none_or(|recorded| recorded.sha256 == sum),
                "it is damaged: its sum is not the manifest's"
            );
            let hint = match &part.recorded {
                Some(recorded) => format!(
                    "It was written by {}, so --redis-server must be that or later, with the same modules",
                    recorded.server
                ),
                None => "It is damaged, is no RDB file, or needs a later --redis-server or a module".to_owned(),
            };
            Scratch::load(server, folder)
                .await
                .map_err(|error| anyhow!("{}. {hint}", error.to_string().trim_end_matches('.')))
        };
        load.await.with_context(|| {
            format!("{} cannot be used", path(&self.folder, &part.file).map_or(part.file.clone(), String::from))
        })
    }
}

/// The newest backup of `cluster`, or of the only cluster that has any. One that is damaged is not passed over, since
/// an older one is the operator's choice.
fn latest(entries: &[Entry], cluster: &ClusterName) -> Result<Option<usize>> {
    let of = |entry: &Entry| entry.manifest.as_ref().map(|manifest| manifest.cluster.clone());
    let clusters: BTreeSet<_> = entries.iter().filter_map(of).collect();
    let meant = match clusters.first() {
        Some(only) if clusters.len() == 1 => only,
        Some(_) if !clusters.contains(cluster) => {
            bail!("several other clusters have backups there; choose one with --id")
        }
        _ => cluster,
    };
    // An ID ends in its time, so the newest sorts last even if its manifest cannot be read.
    let is_its = |entry: &Entry| of(entry).map_or(entry.id.starts_with(&format!("{meant}-2")), |own| own == *meant);
    let newest = entries.iter().position(|entry| of(entry).is_some() && is_its(entry));
    let is_later =
        |entry: &Entry| of(entry).is_none() && is_its(entry) && newest.is_none_or(|at| entry.id > entries[at].id);
    Ok(entries.iter().position(is_later).or(newest))
}
