//! Where backups are kept: a folder or a prefix in S3. Files are named by their paths within it.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use hyper::body::Bytes;
use object_store::path::Path as ObjectPath;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::location::Location;
use super::s3::Bucket;

const PIECE: usize = 256 << 10;

/// An open location.
#[derive(Clone)]
pub struct Archive {
    pub location: Location,
    pub(super) store: Store,
    /// The longest that it may take to answer.
    patience: Duration,
}

#[derive(Clone)]
pub(super) enum Store {
    Disk(PathBuf),
    S3(Bucket, ObjectPath),
}

/// What a folder holds, in the order of the names. Whatever is neither a file nor a folder is left out.
#[derive(Debug, Default)]
pub(super) struct Listing {
    pub folders: Vec<String>,
    pub files: Vec<File>,
}

#[derive(Debug)]
pub(super) struct File {
    pub name: String,
    pub bytes: u64,
    pub modified: SystemTime,
}

impl Archive {
    pub fn open(location: Location, patience: Duration) -> Result<Self> {
        let store = match &location {
            Location::Local(path) => Store::Disk(path.clone()),
            Location::S3 { bucket, prefix } => Store::S3(Bucket::open(bucket, patience)?, prefix.clone()),
        };
        Ok(Self { location, store, patience })
    }

    /// The same, making a folder that is not there yet.
    pub async fn create(location: Location, patience: Duration) -> Result<Self> {
        let archive = Self::open(location, patience)?;
        if let Store::Disk(path) = &archive.store {
            archive.on_disk("make the folder", tokio::fs::create_dir_all(path)).await?;
        }
        Ok(archive)
    }

    /// The place that holds this one, and this one's name there.
    pub(super) fn parent(&self) -> Option<(Self, String)> {
        let (location, name) = self.location.split()?;
        let store = match (&location, &self.store) {
            (Location::S3 { prefix, .. }, Store::S3(bucket, _)) => Store::S3(bucket.clone(), prefix.clone()),
            (Location::Local(path), _) => Store::Disk(path.clone()),
            (Location::S3 { .. }, Store::Disk(_)) => return None,
        };
        Some((Self { location, store, ..*self }, name))
    }

    /// The store's error, which names its causes itself, with what to check.
    pub(super) fn failure(&self, action: &str, error: impl Display) -> anyhow::Error {
        let remedy = match self.store {
            Store::Disk(_) => "Check its free space and its permissions",
            Store::S3(..) => "Check the bucket, its policy and the AWS_* variables",
        };
        let words = error.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        anyhow!("cannot {action} {}: {words:.600}. {remedy}", self.location)
    }

    /// Waits for a disk, which may be a mount that hangs.
    pub(super) async fn on_disk<T>(&self, action: &str, work: impl Future<Output = io::Result<T>>) -> Result<T> {
        let outcome = tokio::time::timeout(self.patience, work).await;
        outcome.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into())).map_err(|error| self.failure(action, error))
    }

    /// Whether the location is that of a file.
    pub(super) async fn is_file(&self) -> Result<bool> {
        match &self.store {
            Store::Disk(path) => {
                ensure!(self.on_disk("read", tokio::fs::try_exists(path)).await?, "{} does not exist", self.location);
                Ok(!self.on_disk("read", tokio::fs::metadata(path)).await?.is_dir())
            }
            Store::S3(_, prefix) if prefix.as_ref().is_empty() => Ok(false),
            Store::S3(bucket, path) => match bucket.exists(path).await {
                Ok(()) => Ok(true),
                // A refusal of this request names no cause. That of the listing which follows will.
                Err(error) if !error.to_string().contains("timed out") => Ok(false),
                Err(error) => Err(self.failure("read from", error)),
            },
        }
    }

    /// What lies directly in a folder, or with "" in the place itself.
    pub(super) async fn list(&self, folder: &str) -> Result<Listing> {
        let mut listing = match &self.store {
            Store::Disk(root) => {
                let path = root.join(folder);
                self.on_disk("list", async { tokio::task::spawn_blocking(move || read_folder(&path)).await? }).await?
            }
            Store::S3(bucket, prefix) => {
                let within = object(prefix, folder)?;
                let found = bucket.list(&within).await.map_err(|error| self.failure("list", error))?;
                // Consoles stand for a folder by an empty object of its name.
                let files = found.objects.iter().filter(|object| object.location != within).filter_map(|object| {
                    let name = object.location.filename()?.to_owned();
                    Some(File { name, bytes: object.size, modified: object.last_modified.into() })
                });
                let folders = found.common_prefixes.iter().filter_map(|prefix| Some(prefix.filename()?.to_owned()));
                Listing { folders: folders.collect(), files: files.collect() }
            }
        };
        listing.folders.sort();
        listing.files.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(listing)
    }

    /// A small file, or `None` if there is none.
    pub(super) async fn read(&self, path: &str, most: u64) -> Result<Option<Bytes>> {
        let bytes = match &self.store {
            Store::Disk(root) => {
                let (path, mut bytes) = (root.join(path), Vec::new());
                let read = async {
                    match tokio::fs::metadata(&path).await {
                        Err(error) if [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) => {
                            Ok(None)
                        }
                        // Opening a pipe would wait for its writer.
                        Ok(found) if !found.is_file() => {
                            Err(io::Error::other(format!("{} is no file", path.display())))
                        }
                        _ => tokio::fs::File::open(&path).await?.take(most + 1).read_to_end(&mut bytes).await.map(Some),
                    }
                };
                let Some(length) = self.on_disk("read from", read).await? else { return Ok(None) };
                (length as u64 <= most).then(|| bytes.into())
            }
            Store::S3(bucket, prefix) => match bucket.read(&object(prefix, path)?, most).await {
                Err(object_store::Error::NotFound { .. }) => return Ok(None),
                read => read.map_err(|error| self.failure("read from", error))?,
            },
        };
        bytes.map(Some).with_context(|| format!("{path} is over {}", crate::report::bytes(most)))
    }

    /// Hands a file to `take` piece by piece, each with the file's size, until that returns false.
    pub(super) async fn download(&self, path: &str, mut take: impl AsyncFnMut(Bytes, u64) -> bool) -> Result<()> {
        let root = match &self.store {
            Store::Disk(root) => root,
            Store::S3(bucket, prefix) => {
                let download = bucket.download(&object(prefix, path)?, take).await;
                return download.map_err(|error| self.failure("read from", error));
            }
        };
        let mut file = self.on_disk("read from", tokio::fs::File::open(root.join(path))).await?;
        let size = self.on_disk("read from", file.metadata()).await?.len();
        loop {
            let mut piece = Vec::with_capacity(PIECE);
            if self.on_disk("read from", file.read_buf(&mut piece)).await? == 0 || !take(piece.into(), size).await {
                return Ok(());
            }
        }
    }

    /// Makes the folder of one backup. It holds all the data, so on a disk only its owner may enter it.
    pub(super) async fn make_folder(&self, id: &str) -> Result<()> {
        let Store::Disk(root) = &self.store else { return Ok(()) };
        let make = async {
            tokio::fs::DirBuilder::new().mode(0o700).create(root.join(id)).await?;
            sync_folder(root).await
        };
        self.on_disk("write to", make).await
    }

    /// Writes a small file of a backup, whole or not at all. It and the files beside it then outlast a power cut.
    pub(super) async fn put(&self, id: &str, name: &str, bytes: Bytes) -> Result<()> {
        let folder = match &self.store {
            Store::Disk(root) => root.join(id),
            Store::S3(bucket, prefix) => {
                let put = bucket.put(&object(prefix, &within(id, name))?, &bytes).await;
                return put.map_err(|error| self.failure("write to", error));
            }
        };
        let draft = folder.join(format!(".{name}.{:08x}", fastrand::u32(..)));
        let write = async {
            let mut file = tokio::fs::File::create(&draft).await?;
            file.write_all(&bytes).await?;
            file.flush().await?;
            file.sync_all().await?;
            tokio::fs::rename(&draft, folder.join(name)).await?;
            sync_folder(&folder).await
        };
        let written = self.on_disk("write to", write).await;
        if written.is_err() {
            self.on_disk("delete from", tokio::fs::remove_file(&draft)).await.ok();
        }
        written
    }

    /// Deletes these files of a backup in their order, and its folder if that leaves it empty.
    pub(super) async fn remove<'a>(&self, id: &str, files: impl IntoIterator<Item = &'a str>) -> Result<()> {
        for path in files.into_iter().map(|file| within(id, file)) {
            match &self.store {
                Store::Disk(root) => {
                    let remove = async {
                        let removed = tokio::fs::remove_file(root.join(path)).await;
                        removed.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
                    };
                    self.on_disk("delete from", remove).await?;
                }
                Store::S3(bucket, prefix) => match bucket.delete(&object(prefix, &path)?).await {
                    Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
                    Err(error) => return Err(self.failure("delete from", error)),
                },
            }
        }
        if let Store::Disk(root) = &self.store {
            self.on_disk("delete from", tokio::fs::remove_dir(root.join(id))).await.ok();
        }
        Ok(())
    }
}

/// The path of a file in a folder. With "" for the folder it lies in the place itself.
pub(super) fn within(folder: &str, file: &str) -> String {
    if folder.is_empty() { file.to_owned() } else { format!("{folder}/{file}") }
}

pub(super) fn object(prefix: &ObjectPath, path: &str) -> Result<ObjectPath> {
    ObjectPath::parse(within(prefix.as_ref(), path)).map_err(|_| anyhow!("{path:?} is no name that S3 takes"))
}

fn read_folder(path: &Path) -> io::Result<Listing> {
    let mut listing = Listing::default();
    for entry in std::fs::read_dir(path)? {
        let entry = entry?;
        let Ok(name) = entry.file_name().into_string() else { continue };
        match std::fs::metadata(entry.path()) {
            Ok(found) if found.is_dir() => listing.folders.push(name),
            Ok(found) if found.is_file() => {
                listing.files.push(File { name, bytes: found.len(), modified: found.modified()? })
            }
            _ => {}
        }
    }
    Ok(listing)
}

async fn sync_folder(path: &Path) -> io::Result<()> {
    tokio::fs::File::open(path).await?.sync_all().await
}
