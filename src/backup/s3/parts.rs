//! Sends one file to S3 in parts. The files of a backup share the memory for them, so it does not grow with the shards.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Bytes;
use object_store::MultipartId;
use object_store::aws::AmazonS3;
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::bucket::{Bucket, Effort, MEMORY_MIB, Outcome};
use super::transport::failure;

const MIB: usize = 1 << 20;
/// S3 takes at most 10,000 parts, of at least 5 MiB. Some stores want them all of one size.
const LEAST_PART: usize = 5 * MIB;
const PLANNED_PARTS: u64 = 5_000;
/// A node gives up on a reader that is stuck for a minute. So a part that has no memory by then goes to a disk.
const ROOM_WITHIN: Duration = Duration::from_secs(15);

/// Where a part is kept until it is sent.
enum Part {
    Memory { bytes: Vec<u8>, _room: OwnedSemaphorePermit },
    Disk { file: Arc<File>, start: u64, length: usize },
}

/// An upload. Its file does not exist until it is finished.
pub struct Parts {
    bucket: Bucket,
    path: Path,
    id: MultipartId,
    part_size: usize,
    filling: Option<Part>,
    sending: JoinSet<Outcome<(usize, PartId)>>,
    sent: BTreeMap<usize, PartId>,
    /// A file without a name, and how much of it is taken.
    overflow: Option<(Arc<File>, u64)>,
}

impl Parts {
    /// Starts a file that will be given about so many bytes.
    pub async fn begin(bucket: &Bucket, path: Path, expected: u64) -> Outcome<Self> {
        let create = |client: AmazonS3| {
            let path = &path;
            async move { client.create_multipart(path).await }
        };
        let id = bucket.request(Effort::Stubborn, create).await?;
        let part_size = LEAST_PART.max((expected / PLANNED_PARTS) as usize);
        let (filling, sending, sent, overflow) = Default::default();
        Ok(Self { bucket: bucket.clone(), path, id, part_size, filling, sending, sent, overflow })
    }

    pub async fn write(&mut self, mut bytes: &[u8]) -> Outcome<()> {
        while !bytes.is_empty() {
            while let Some(sent) = self.sending.try_join_next() {
                self.sent.extend([sent.map_err(failure)??]);
            }
            let mut part = match self.filling.take() {
                Some(part) => part,
                None => self.new_part().await?,
            };
            let (taken, rest) = bytes.split_at(bytes.len().min(self.part_size - part.length()));
            part.add(taken)?;
            bytes = rest;
            if part.length() < self.part_size { self.filling = Some(part) } else { self.send(part) }
        }
        Ok(())
    }

    pub async fn finish(&mut self) -> Outcome<()> {
        if let Some(part) = self.filling.take() {
            self.send(part);
        }
        while let Some(sent) = self.sending.join_next().await {
            self.sent.extend([sent.map_err(failure)??]);
        }
        let Self { path, id, sent, .. } = &*self;
        let complete = |client: AmazonS3| async move {
            client.complete_multipart(path, id, sent.values().cloned().collect()).await.map(drop)
        };
        match self.bucket.request(Effort::Stubborn, complete).await {
            // The answer to an earlier try was lost.
            Err(_) if self.bucket.exists(path).await.is_ok() => Ok(()),
            outcome => outcome,
        }
    }

    /// Has the store drop the parts, which S3 would otherwise keep and charge for.
    pub async fn abort(&mut self) {
        self.sending.shutdown().await;
        let Self { path, id, .. } = &*self;
        self.bucket.request(Effort::Brief, |client| async move { client.abort_multipart(path, id).await }).await.ok();
    }

    async fn new_part(&mut self) -> Outcome<Part> {
        let share = self.part_size.div_ceil(MIB).min(MEMORY_MIB / 2) as u32;
        let mut room = std::pin::pin!(self.bucket.memory.clone().acquire_many_owned(share));
        let room = match timeout(ROOM_WITHIN, &mut room).await {
            Ok(room) => room,
            Err(_) => match self.part_on_disk() {
                Some(part) => return Ok(part),
                // A container may have no temporary folder, and the node may yet wait long enough.
                None => room.await,
            },
        };
        Ok(Part::Memory { bytes: Vec::with_capacity(self.part_size), _room: room.map_err(failure)? })
    }

    fn part_on_disk(&mut self) -> Option<Part> {
        let (file, start) = self.overflow.take().or_else(|| Some((Arc::new(tempfile::tempfile().ok()?), 0)))?;
        self.overflow = Some((file.clone(), start + self.part_size as u64));
        Some(Part::Disk { file, start, length: 0 })
    }

    fn send(&mut self, part: Part) {
        let (bucket, path, id) = (self.bucket.clone(), self.path.clone(), self.id.clone());
        let number = self.sent.len() + self.sending.len();
        self.sending.spawn(async move {
            let _turn = bucket.senders.acquire().await.map_err(failure)?;
            let (bytes, _room) = part.into_bytes()?;
            let (path, id, bytes) = (&path, &id, &bytes);
            let put = |client: AmazonS3| async move { client.put_part(path, id, number, bytes.clone().into()).await };
            Ok((number, bucket.request(Effort::Stubborn, put).await?))
        });
    }
}

impl Part {
    fn length(&self) -> usize {
        match self {
            Self::Memory { bytes, .. } => bytes.len(),
            Self::Disk { length, .. } => *length,
        }
    }

    fn add(&mut self, more: &[u8]) -> Outcome<()> {
        match self {
            Self::Memory { bytes, .. } => bytes.extend_from_slice(more),
            Self::Disk { file, start, length } => {
                file.write_all_at(more, *start + *length as u64).map_err(overflowed)?;
                *length += more.len();
            }
        }
        Ok(())
    }

    fn into_bytes(self) -> Outcome<(Bytes, Option<OwnedSemaphorePermit>)> {
        match self {
            Self::Memory { bytes, _room } => Ok((bytes.into(), Some(_room))),
            Self::Disk { file, start, length } => {
                let mut bytes = vec![0; length];
                file.read_exact_at(&mut bytes, start).map_err(overflowed)?;
                Ok((bytes.into(), None))
            }
        }
    }
}

fn overflowed(error: std::io::Error) -> object_store::Error {
    failure(format!("the link is so slow that parts must wait in TMPDIR, and that failed: {error}"))
}
