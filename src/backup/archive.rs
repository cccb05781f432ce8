//! Where backups are kept: a folder or a prefix in S3. It writes and reads their files, compressed and summed.

use std::fmt;
use std::io::Write;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use futures::TryStreamExt;
use indicatif::ProgressBar;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{MultipartUpload, ObjectStore, ObjectStoreExt};
use ring::digest::{self, SHA256};
use tokio::task::JoinSet;
use zstd::stream::write::{Decoder, Encoder};

use super::s3;

/// S3 takes at most 10,000 parts, of at least 5 MiB. Some stores want them all of one size.
const LEAST_PART: u64 = 5 << 20;
const PLANNED_PARTS: u64 = 5_000;
const COMPRESSION: i32 = 1;

/// A place as the operator names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// Absolute, so that it means the same in a message that is read elsewhere.
    Local(PathBuf),
    S3 {
        bucket: String,
        prefix: Path,
    },
}

impl FromStr for Location {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const EXPECTED: &str = "expected a folder or s3://BUCKET/PREFIX";
        let Some((scheme, rest)) = text.split_once("://") else {
            return std::path::absolute(text).map(Self::Local).map_err(|_| EXPECTED.to_owned());
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_name = !bucket.is_empty() && bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        match (scheme.to_lowercase().as_str(), Path::parse(prefix)) {
            ("file", _) if bucket.is_empty() => rest.parse(),
            ("s3", Ok(prefix)) if is_name => Ok(Self::S3 { bucket: bucket.to_owned(), prefix }),
            _ => Err(format!("{EXPECTED}; the endpoint and the keys go in the AWS_* variables")),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            Self::S3 { bucket, prefix } if prefix.as_ref().is_empty() => write!(f, "s3://{bucket}"),
            Self::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
        }
    }
}

impl Location {
    /// The place that holds this one, and this one's name there.
    pub(super) fn split(&self) -> Option<(Self, String)> {
        match self {
            Self::Local(path) => Some((Self::Local(path.parent()?.to_owned()), path.file_name()?.to_str()?.to_owned())),
            Self::S3 { bucket, prefix } => {
                let (parent, name) = prefix.as_ref().rsplit_once('/').unwrap_or(("", prefix.as_ref()));
                Some((Self::S3 { bucket: bucket.clone(), prefix: Path::parse(parent).ok()? }, name.to_owned()))
                    .filter(|_| !name.is_empty())
            }
        }
    }
}

/// An open location.
#[derive(Clone)]
pub struct Archive {
    pub location: Location,
    pub(super) store: Arc<dyn ObjectStore>,
}

impl Archive {
    pub fn open(location: Location) -> Result<Self> {
        let store: Arc<dyn ObjectStore> = match &location {
            Location::Local(path) => {
                ensure!(path.is_dir(), "{location} is not a folder");
                Arc::new(LocalFileSystem::new_with_prefix(path)?.with_fsync(true))
            }
            Location::S3 { bucket, prefix } => Arc::new(PrefixStore::new(s3::open(bucket)?, prefix.clone())),
        };
        Ok(Self { location, store })
    }

    /// The same, making a folder that is not there yet.
    pub fn create(location: Location) -> Result<Self> {
        if let Location::Local(path) = &location {
            std::fs::create_dir_all(path).with_context(|| format!("cannot make the folder {location}"))?;
        }
        Self::open(location)
    }

    /// The store's error, which names its causes itself, with what to check.
    pub(super) fn failure(&self, action: &str, error: object_store::Error) -> anyhow::Error {
        let remedy = match self.location {
            Location::Local(_) => "Check its free space and its permissions",
            Location::S3 { .. } => "Check the bucket, its policy and the AWS_* variables",
        };
        let words = error.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        anyhow!("cannot {action} {}: {words:.600}. {remedy}", self.location)
    }

    /// Makes the folder of one backup. It holds all the data, so on a disk only its owner may enter it.
    pub(super) fn make_folder(&self, id: &str) -> Result<()> {
        let Location::Local(path) = &self.location else { return Ok(()) };
        let mut builder = std::fs::DirBuilder::new();
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700)
            .create(path.join(id))
            .with_context(|| format!("cannot write to {}", self.location))
    }

    /// Starts a file that will be given about so many bytes.
    pub(super) async fn begin(&self, id: &str, file: &str, expected: u64) -> Result<Upload> {
        let upload =
            self.store.put_multipart(&path(id, file)?).await.map_err(|error| self.failure("write to", error))?;
        Ok(Upload {
            archive: self.clone(),
            upload,
            encoder: Encoder::new(Vec::new(), COMPRESSION)?,
            part_size: (expected / PLANNED_PARTS).max(LEAST_PART) as usize,
            in_flight: JoinSet::new(),
            sum: digest::Context::new(&SHA256),
            bytes: 0,
        })
    }

    /// Copies a file into `to`, decompressed if its name says so, and gives the sum of what is stored.
    pub(super) async fn fetch(&self, path: &Path, to: &std::path::Path, bar: &ProgressBar) -> Result<String> {
        let unreadable = |error| self.failure("read from", error);
        let found = self.store.get(path).await.map_err(unreadable)?;
        bar.set_length(found.meta.size);
        bar.set_position(0);
        let (mut parts, mut sum) = (found.into_stream(), digest::Context::new(&SHA256));
        let file = std::io::BufWriter::new(std::fs::File::create(to)?);
        let mut file: Box<dyn Write> =
            if path.extension() == Some("zst") { Box::new(Decoder::new(file)?) } else { Box::new(file) };
        let unwritten = |error: std::io::Error| match error.raw_os_error() {
            Some(_) => anyhow!("cannot unpack it into {}: {error}. Point TMPDIR at a disk with room", to.display()),
            None => anyhow!("it is damaged: {error}"),
        };
        while let Some(part) = parts.try_next().await.map_err(unreadable)? {
            sum.update(&part);
            file.write_all(&part).map_err(unwritten)?;
            bar.inc(part.len() as u64);
        }
        file.flush().map_err(unwritten)?;
        Ok(hex::encode(sum.finish()))
    }

    /// Deletes these files of a backup in their order, and its folder if that leaves it empty.
    pub(super) async fn remove<'a>(&self, id: &str, files: impl IntoIterator<Item = &'a str>) -> Result<()> {
        for file in files {
            match self.store.delete(&path(id, file)?).await {
                Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(self.failure("delete from", error)),
            }
        }
        if let Location::Local(folder) = &self.location {
            std::fs::remove_dir(folder.join(id)).ok();
        }
        Ok(())
    }
}

/// A file of the backup `id`. With an empty ID it lies in the archive itself.
pub(super) fn path(id: &str, file: &str) -> Result<Path> {
    Path::parse(format!("{id}/{file}")).map_err(|_| anyhow!("{id:?} and {file:?} do not name a file"))
}

/// A file on its way. It does not exist until it is finished.
pub(super) struct Upload {
    archive: Archive,
    upload: Box<dyn MultipartUpload>,
    encoder: Encoder<'static, Vec<u8>>,
    part_size: usize,
    in_flight: JoinSet<object_store::Result<()>>,
    sum: digest::Context,
    bytes: u64,
}

impl Upload {
    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.encoder.write_all(bytes)?;
        self.send(self.part_size).await
    }

    /// Gives the file's size and its sum.
    pub async fn finish(&mut self) -> Result<(u64, String)> {
        self.encoder.do_finish()?;
        self.send(1).await?;
        self.settle().await?;
        self.upload.complete().await.map_err(|error| self.archive.failure("write to", error))?;
        Ok((self.bytes, hex::encode(self.sum.clone().finish())))
    }

    /// Has the store drop the parts, which S3 would otherwise keep and charge for.
    pub async fn abort(&mut self) {
        self.in_flight.shutdown().await;
        self.upload.abort().await.ok();
    }

    /// Sends parts for as long as at least so many bytes are waiting. One is in flight while the next fills.
    async fn send(&mut self, least: usize) -> Result<()> {
        while self.encoder.get_ref().len() >= least {
            let waiting = self.encoder.get_mut();
            let rest = waiting.split_off(self.part_size.min(waiting.len()));
            let part = std::mem::replace(waiting, rest);
            self.sum.update(&part);
            self.bytes += part.len() as u64;
            self.settle().await?;
            self.in_flight.spawn(self.upload.put_part(part.into()));
        }
        Ok(())
    }

    async fn settle(&mut self) -> Result<()> {
        while let Some(sent) = self.in_flight.join_next().await {
            sent?.map_err(|error| self.archive.failure("write to", error))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Location;

    #[test]
    fn places_are_read_as_people_type_them_and_never_hold_a_key() {
        for (text, written) in [
            ("s3://bucket", "s3://bucket"),
            ("S3://bucket/", "s3://bucket"),
            ("s3://my.bucket/a b/c/", "s3://my.bucket/a b/c"),
            ("file:///srv/backups", "/srv/backups"),
        ] {
            assert_eq!(text.parse::<Location>().unwrap().to_string(), written);
        }
        for text in
            ["", "s3://", "s3://key:secret@bucket/a", "s3://bucket/a/../b", "gs://bucket", "https://host/bucket"]
        {
            assert!(text.parse::<Location>().is_err(), "{text}");
        }
    }
}
