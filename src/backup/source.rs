//! What a restore reads from: one backup, or files from anywhere.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;

use super::archive::{Archive, within};
use super::catalog::{self, Entry};
use super::foreign::{self, Part};
use super::manifest::{Manifest, ShardFile, cluster_of};
use super::retention::BackupSeries;
use super::unpack;
use crate::model::{ClusterName, quoted};
use crate::redis::{Form, Scratch};
use crate::{clock, report};

/// A backup that is dated further ahead was taken by a wrong clock, and may be of any age.
const CLOCKS_DIFFER: Duration = Duration::from_secs(3600);

pub struct Source {
    archive: Archive,
    /// `None` for files that attache did not write.
    pub backup: Option<(String, Manifest)>,
    pub parts: Vec<Part>,
    /// A sentence on what was passed over for it.
    pub instead: Option<String>,
}

/// How files are loaded.
#[derive(Clone)]
pub struct Loader {
    /// The program that does it.
    pub server: PathBuf,
    /// The longest that it may stand still.
    pub patience: Duration,
    pub bar: ProgressBar,
}

impl Source {
    /// What `--from` and `--id` name. Of several clusters' backups, those of `cluster` are meant.
    pub async fn find(archive: Archive, id: Option<&str>, cluster: &ClusterName) -> Result<Self> {
        let from = archive.location.clone();
        let unusable = || format!("{from} cannot be restored");
        if archive.is_file().await? {
            let (parent, name) = archive.parent().with_context(|| format!("the name of {from} is not text"))?;
            let part = foreign::file(&parent, &name).await.with_context(unusable)?;
            return Ok(Self { archive: parent, backup: None, parts: vec![part], instead: None });
        }
        if let Some(id) = id
            && let Some(entry) = catalog::named(&archive, id).await
        {
            return Self::of(archive, entry);
        }
        let listing = archive.list("").await?;
        let entries = if id.is_none() { catalog::among(&archive, &listing.folders).await } else { Vec::new() };
        // It may be the folder of one backup.
        if listing.files.iter().any(|file| file.name == Manifest::FILE)
            && let Some((parent, own)) = archive.parent()
            && let Some(entry) = catalog::entry(&parent, &own).await.filter(|_| id.is_none_or(|id| id.trim() == own))
            && (entry.fault.is_none() || entries.is_empty())
        {
            return Self::of(parent, entry);
        }
        if let Some(id) = id {
            let lister = format!("attache backups --from {}", quoted(&from.to_string()));
            bail!("{from} has no backup {id:?} with a manifest; `{lister}` lists them");
        }
        if let Some(latest) = latest(&entries, cluster)? {
            return Self::unless_emptied(archive, latest, &entries);
        }
        let (parts, instead) = foreign::folder(&archive, &listing).await.with_context(unusable)?;
        let inside =
            listing.folders.first().map(|name| format!(". If it is in a folder there, such as {name:?}, give that"));
        ensure!(
            !parts.is_empty(),
            "{from} has no backup with a manifest, no RDB file and no append-only file{}",
            inside.unwrap_or_default()
        );
        Ok(Self { archive, backup: None, parts, instead })
    }

    /// The latest backup, unless it follows a steep fall in keys. If it has none at all, nothing speaks for it.
    fn unless_emptied(archive: Archive, latest: &Entry, entries: &[Entry]) -> Result<Self> {
        let Some(manifest) = &latest.manifest else { return Self::of(archive, latest.clone()) };
        let fuller = BackupSeries::of(entries, &manifest.cluster).fuller_than(manifest);
        let fuller =
            fuller.and_then(|(fuller, fall)| Some((entries.iter().find(|entry| entry.id == fuller.id)?, fall)));
        let Some((fuller, fall)) = fuller else { return Self::of(archive, latest.clone()) };
        let mut later =
            entries.iter().take_while(|entry| entry.id != fuller.id).filter_map(|entry| entry.manifest.as_ref());
        ensure!(
            later.all(|one| one.cluster != manifest.cluster || one.keys() == 0),
            "the keys fell {} after the backup {fuller}. Choose with `--id {fuller}` for that one, or with `--id {}` for \
             the latest",
            report::fall(&fall),
            latest.id,
            fuller = fuller.id
        );
        let instead = Some(format!("The latest backup, {}, has no keys, so the last that has is taken.", latest.id));
        Ok(Self { instead, ..Self::of(archive, fuller.clone())? })
    }

    pub fn of(archive: Archive, Entry { id, manifest, fault, .. }: Entry) -> Result<Self> {
        let manifest = manifest.filter(|_| fault.is_none());
        let manifest =
            manifest.ok_or_else(|| anyhow!("the backup {id} cannot be used: {}", fault.unwrap_or_default()))?;
        let part = |shard: &ShardFile| Part {
            name: shard.file.clone(),
            main: within(&id, &shard.file),
            beside: None,
            slots: shard.slots.clone(),
            recorded: Some(shard.clone()),
        };
        let parts = manifest.shards.iter().map(part).collect();
        Ok(Self { archive, parts, backup: Some((id, manifest)), instead: None })
    }

    pub fn id(&self) -> Option<&str> {
        self.backup.as_ref().map(|(id, _)| id.as_str())
    }

    /// Checks a file's sum, and has a scratch server load it.
    pub async fn load(&self, part: &Part, loader: &Loader) -> Result<Scratch> {
        let load = async {
            let private = std::fs::Permissions::from_mode(0o700);
            let folder =
                tempfile::Builder::new().prefix("attache-").permissions(private).tempdir().context("set TMPDIR")?;
            loader.bar.set_message(format!("Reading {}", part.name));
            let form = self.lay_out(part, folder.path(), &loader.bar).await?;
            let hint = match (&part.recorded, form) {
                (Some(recorded), _) => format!(
                    "It was written by {}, so --redis-server must be that or later, with the same modules",
                    recorded.server
                ),
                (None, Form::Rdb) => "It is damaged, or needs a later --redis-server or a module".to_owned(),
                (None, _) => {
                    "It needs a later --redis-server or a module, or is damaged; see redis-check-aof".to_owned()
                }
            };
            let loaded = Scratch::load(&loader.server, folder, form, loader.patience).await;
            loaded.map_err(|error| anyhow!("{}. {hint}", error.to_string().trim_end_matches('.')))
        };
        load.await.with_context(|| format!("{} cannot be used", part.main))
    }

    /// Puts a part's files where a server in `folder` looks for them.
    async fn lay_out(&self, part: &Part, folder: &Path, bar: &ProgressBar) -> Result<Form> {
        let (Part { main, beside, .. }, arrived) = (part, folder.join("arrived"));
        let sum = unpack::fetch(&self.archive, main, &arrived, bar).await?;
        let form = match (&part.recorded, beside) {
            (Some(recorded), _) if recorded.sha256 != sum => bail!("it is damaged: its sum is not the manifest's"),
            (Some(_), _) => Form::Rdb,
            (None, Some(_)) => Form::AppendOnlyFolder,
            (None, None) => unpack::form(&arrived, unpack::plain_name(main))?,
        };
        let place = folder.join(form.path());
        std::fs::create_dir_all(place.with_file_name(""))?;
        std::fs::rename(arrived, &place)?;
        for path in beside.iter().flatten() {
            let name = unpack::plain_name(path.rsplit('/').next().unwrap_or(path));
            unpack::fetch(&self.archive, path, &place.with_file_name(name), bar).await.context(path.clone())?;
        }
        Ok(form)
    }
}

/// The newest backup of `cluster`, or of the only cluster that has any. One that is damaged is not passed over, since
/// an older one is the operator's choice.
fn latest<'a>(entries: &'a [Entry], cluster: &ClusterName) -> Result<Option<&'a Entry>> {
    let of = |entry: &Entry| match &entry.manifest {
        Some(manifest) => Some(manifest.cluster.to_string()),
        None => cluster_of(&entry.id).map(str::to_owned),
    };
    let (clusters, own): (BTreeSet<_>, _) = (entries.iter().filter_map(of).collect(), cluster.to_string());
    let meant = match clusters.first() {
        Some(only) if clusters.len() == 1 => only,
        Some(_) if !clusters.contains(&own) => bail!("several other clusters have backups there; choose one with --id"),
        _ => &own,
    };
    // An ID ends in its time, so the newest sorts last even if its manifest cannot be read.
    let its = entries.iter().filter(|entry| of(entry).as_ref() == Some(meant));
    let id = |entry: &Entry| entry.manifest.as_ref().map_or_else(|| entry.id.clone(), Manifest::id);
    let is_past =
        |entry: &Entry| entry.manifest.as_ref().is_none_or(|own| own.taken_at.since(clock::now()) < CLOCKS_DIFFER);
    // Of two copies of one backup, the whole one.
    Ok(its.max_by_key(|entry| (is_past(entry), id(entry), entry.fault.is_none())))
}
