//! Writes one shard's file, compressed and summed.

use anyhow::Result;
use ring::digest::{self, SHA256};
use tokio::io::AsyncWriteExt;

use super::archive::{Archive, Store, object, within};
use super::s3::Parts;

const COMPRESSION: i32 = 1;
/// So much is compressed at a time, as a frame of its own. A stream's state would take megabytes for each shard.
const FRAME: usize = 256 << 10;

/// A file on its way.
pub struct Upload {
    archive: Archive,
    sink: Sink,
    plain: Vec<u8>,
    sum: digest::Context,
    bytes: u64,
}

enum Sink {
    Disk(tokio::fs::File),
    S3(Box<Parts>),
}

impl Upload {
    /// Starts a file of the backup `id` that will be given about so many bytes.
    pub async fn begin(archive: &Archive, id: &str, file: &str, expected: u64) -> Result<Self> {
        let path = within(id, file);
        let sink = match &archive.store {
            Store::Disk(root) => {
                Sink::Disk(archive.on_disk("write to", tokio::fs::File::create(root.join(path))).await?)
            }
            Store::S3(bucket, prefix) => {
                let parts = Parts::begin(bucket, object(prefix, &path)?, expected).await;
                Sink::S3(parts.map_err(|error| archive.failure("write to", error))?.into())
            }
        };
        Ok(Self { archive: archive.clone(), sink, plain: Vec::new(), sum: digest::Context::new(&SHA256), bytes: 0 })
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.plain.extend_from_slice(bytes);
        if self.plain.len() < FRAME { Ok(()) } else { self.write_frame().await }
    }

    /// Gives the file's size and its sum.
    pub async fn finish(&mut self) -> Result<(u64, String)> {
        self.write_frame().await?;
        match &mut self.sink {
            Sink::Disk(file) => {
                self.archive.on_disk("write to", file.flush()).await?;
                self.archive.on_disk("write to", file.sync_all()).await?;
            }
            Sink::S3(parts) => parts.finish().await.map_err(|error| self.archive.failure("write to", error))?,
        }
        Ok((self.bytes, hex::encode(self.sum.clone().finish())))
    }

    /// Has S3 drop what it was sent.
    pub async fn abort(&mut self) {
        if let Sink::S3(parts) = &mut self.sink {
            parts.abort().await;
        }
    }

    async fn write_frame(&mut self) -> Result<()> {
        let frame = zstd::bulk::compress(&self.plain, COMPRESSION)?;
        self.plain.clear();
        self.sum.update(&frame);
        self.bytes += frame.len() as u64;
        match &mut self.sink {
            Sink::Disk(file) => self.archive.on_disk("write to", file.write_all(&frame)).await,
            Sink::S3(parts) => parts.write(&frame).await.map_err(|error| self.archive.failure("write to", error)),
        }
    }
}
