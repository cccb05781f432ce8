//! Lists the backups of an archive. What is wrong with one of them, or with anything else there, touches no other.

use anyhow::{Result, anyhow, ensure};
use futures::StreamExt;

use super::archive::{Archive, File, within};
use super::manifest::{Manifest, cluster_of, shard_of};

/// A backup with this file in its folder is never pruned. The file says why.
pub(super) const KEEP_FILE: &str = "keep.txt";
const READ_AT_ONCE: usize = 16;

/// A folder that has a manifest.
#[derive(Clone)]
pub struct Entry {
    /// The folder's name.
    pub id: String,
    /// `None` if it cannot be read, or the folder cannot.
    pub manifest: Option<Manifest>,
    /// Why it cannot be restored, as far as the manifest and the files' sizes tell.
    pub fault: Option<String>,
    /// It has a [`KEEP_FILE`].
    pub is_kept: bool,
}

/// The backups, the newest first. A folder without a manifest is none.
pub async fn list(archive: &Archive) -> Result<Vec<Entry>> {
    Ok(among(archive, &archive.list("").await?.folders).await)
}

/// The same, of these folders.
pub(super) async fn among(archive: &Archive, folders: &[String]) -> Vec<Entry> {
    let entries = futures::stream::iter(folders).map(|id| entry(archive, id)).buffer_unordered(READ_AT_ONCE);
    let mut entries: Vec<_> = entries.collect::<Vec<_>>().await.into_iter().flatten().collect();
    entries.sort_by_key(|entry| std::cmp::Reverse((entry.manifest.as_ref().map(|one| one.taken_at), entry.id.clone())));
    entries
}

/// The backup with an ID as it was typed. No other is read.
pub async fn named(archive: &Archive, id: &str) -> Option<Entry> {
    let id = id.trim().trim_end_matches('/');
    if ["", ".", ".."].contains(&id) || id.contains('/') { None } else { entry(archive, id).await }
}

/// The backup in the folder `id`, if there is one.
pub(super) async fn entry(archive: &Archive, id: &str) -> Option<Entry> {
    let read = archive.read(&within(id, Manifest::FILE), Manifest::MAX_BYTES).await.transpose()?;
    let (manifest, listing) = (read.and_then(|bytes| Manifest::read(&bytes)), archive.list(id).await);
    // Other programs write files of this name too, and a folder such as `lost+found` cannot be read at all.
    let has_shards = listing.iter().flat_map(|listing| &listing.files).any(|file| shard_of(&file.name).is_some());
    if manifest.is_err() && !has_shards && cluster_of(id).is_none() {
        return None;
    }
    let id = id.to_owned();
    Some(match (manifest, listing) {
        (Ok(manifest), Ok(listing)) => Entry {
            id,
            fault: check_sizes(&manifest, &listing.files).err().map(|error| error.to_string()),
            manifest: Some(manifest),
            is_kept: listing.files.iter().any(|file| file.name == KEEP_FILE),
        },
        (Err(error), _) | (_, Err(error)) => {
            Entry { id, manifest: None, fault: Some(error.to_string()), is_kept: false }
        }
    })
}

fn check_sizes(manifest: &Manifest, files: &[File]) -> Result<()> {
    for shard in &manifest.shards {
        let found = files.iter().find(|file| file.name == shard.file);
        let size = found.ok_or_else(|| anyhow!("{} is missing", shard.file))?.bytes;
        ensure!(size == shard.bytes, "{} is damaged: it has {size} bytes, and should have {}", shard.file, shard.bytes);
    }
    Ok(())
}
