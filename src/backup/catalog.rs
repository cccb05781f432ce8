//! Lists the backups of an archive, and removes old ones.

use anyhow::{Result, anyhow, ensure};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt};

use super::archive::{Archive, path};
use super::manifest::Manifest;
use crate::model::ClusterName;

const READ_AT_ONCE: usize = 16;

/// A folder that has a manifest.
pub struct Entry {
    /// The folder's name.
    pub id: String,
    /// `None` if it cannot be read.
    pub manifest: Option<Manifest>,
    /// Why it cannot be restored, as far as the manifest and the files' sizes tell.
    pub fault: Option<String>,
}

/// The backups, the newest first. A folder without a manifest is none.
pub async fn list(archive: &Archive) -> Result<Vec<Entry>> {
    let listing = archive.store.list_with_delimiter(None).await.map_err(|error| archive.failure("list", error))?;
    let ids = listing.common_prefixes.iter().filter_map(Path::filename);
    let entries = futures::stream::iter(ids).map(|id| entry(archive, id)).buffer_unordered(READ_AT_ONCE);
    let mut entries: Vec<_> = entries.try_collect::<Vec<_>>().await?.into_iter().flatten().collect();
    entries.sort_by_key(|entry| std::cmp::Reverse((entry.manifest.as_ref().map(|one| one.taken_at), entry.id.clone())));
    Ok(entries)
}

/// The backup in the folder `id`, if there is one.
pub(super) async fn entry(archive: &Archive, id: &str) -> Result<Option<Entry>> {
    let unusable = |fault: String| Ok(Some(Entry { id: id.to_owned(), manifest: None, fault: Some(fault) }));
    let found = match archive.store.get(&path(id, Manifest::FILE)?).await {
        Ok(found) if found.meta.size > Manifest::MAX_BYTES => return unusable("its manifest is over 4 MiB".into()),
        Ok(found) => found,
        Err(object_store::Error::NotFound { .. }) => return Ok(None),
        // Such as `lost+found`, or another user's backup.
        Err(error) if error.to_string().contains("Permission denied") => {
            return if id == "lost+found" { Ok(None) } else { unusable("this user may not read it".into()) };
        }
        Err(error) => return Err(archive.failure("read from", error)),
    };
    let manifest = match Manifest::read(&found.bytes().await.map_err(|error| archive.failure("read from", error))?) {
        Ok(manifest) => manifest,
        Err(error) => return unusable(error.to_string()),
    };
    let listing = archive.store.list_with_delimiter(Some(&Path::parse(id)?)).await;
    let files = listing.map_err(|error| archive.failure("list", error))?.objects;
    let fault = check_sizes(&manifest, &files).err().map(|error| error.to_string());
    Ok(Some(Entry { id: id.to_owned(), manifest: Some(manifest), fault }))
}

fn check_sizes(manifest: &Manifest, files: &[ObjectMeta]) -> Result<()> {
    for shard in &manifest.shards {
        let found = files.iter().find(|file| file.location.filename() == Some(&shard.file));
        let size = found.ok_or_else(|| anyhow!("{} is missing", shard.file))?.size;
        ensure!(size == shard.bytes, "{} is damaged: it has {size} bytes, and should have {}", shard.file, shard.bytes);
    }
    Ok(())
}

/// Removes this cluster's backups but for the newest `keep` whole ones and `spared`, and gives their IDs. One that has
/// been renamed, or whose manifest cannot be read, is somebody else's.
pub async fn prune(archive: &Archive, cluster: &ClusterName, keep: usize, spared: &str) -> Result<Vec<String>> {
    let (mut whole, mut removed) = (1, Vec::new());
    for Entry { id, manifest, fault } in list(archive).await? {
        let is_ours = |manifest: &Manifest| manifest.cluster == *cluster && id == name(manifest) && id != spared;
        let Some(manifest) = manifest.filter(is_ours) else { continue };
        if whole < keep {
            whole += usize::from(fault.is_none());
            continue;
        }
        // The manifest goes first, so that what is left after a failure is no backup.
        let files = manifest.shards.iter().map(|shard| shard.file.as_str());
        archive.remove(&id, [Manifest::FILE].into_iter().chain(files)).await?;
        removed.push(id);
    }
    Ok(removed)
}

/// The ID that a backup is given, such as `cache-20261229T084146.123Z`.
pub(super) fn name(Manifest { cluster, taken_at, .. }: &Manifest) -> String {
    let seconds = taken_at.to_string().replace(['-', ':', 'Z'], "");
    format!("{cluster}-{seconds}.{:03}Z", taken_at.0 % 1_000)
}
