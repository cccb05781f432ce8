//! The requests to one bucket. Every request is tried again, and none outlasts `--timeout`.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use hyper::body::Bytes;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey, Checksum};
use object_store::path::Path;
use object_store::{BackoffConfig, GetOptions, GetRange, ListResult, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::transport::{Transport, failure};

/// What the parts of all uploads may take together.
pub const MEMORY_MIB: usize = 60;
const SENT_AT_ONCE: usize = 4;

/// What is asked of the store.
pub type Outcome<T> = object_store::Result<T>;

/// How much a request is worth.
#[derive(Clone, Copy)]
pub enum Effort {
    /// A second or two of retries. A listing that fails costs little, and a wrong endpoint should be named soon.
    Brief,
    /// About ten seconds, since a transfer that fails takes the whole backup or restore with it.
    Stubborn,
}

/// One bucket. Clones share its connections and its memory for parts.
#[derive(Clone)]
pub struct Bucket {
    builder: Arc<AmazonS3Builder>,
    transport: Transport,
    clients: Arc<Mutex<Clients>>,
    /// In MiB.
    pub(super) memory: Arc<Semaphore>,
    pub(super) senders: Arc<Semaphore>,
    patience: Duration,
}

struct Clients {
    brief: AmazonS3,
    stubborn: AmazonS3,
    /// The region that the bucket has named, if it has had to.
    region: Option<String>,
}

impl Bucket {
    pub fn open(name: &str, patience: Duration) -> Result<Self> {
        let mut builder = AmazonS3Builder::new();
        // A bucket with Object Lock takes nothing without a checksum. Some other stores take nothing with one.
        if !variable("AWS_REQUEST_CHECKSUM_CALCULATION").is_some_and(|when| when.eq_ignore_ascii_case("when_required"))
        {
            builder = builder.with_checksum_algorithm(Checksum::SHA256);
        }
        for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            let key = name.to_ascii_lowercase().parse().ok().filter(|_| name.starts_with("AWS_"));
            let Some((key, value)) = key.zip(variable(&name)) else { continue };
            if matches!(key, AmazonS3ConfigKey::Endpoint | AmazonS3ConfigKey::S3Endpoint) {
                let is_url = url::Url::parse(&value).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
                ensure!(is_url, "{name} is no URL; expected one such as https://s3.example.com");
            }
            builder = builder.with_config(key, value);
        }
        let transport = Transport::new(variable("AWS_CA_BUNDLE").map(Into::into));
        let builder = builder.with_bucket_name(name).with_http_connector(transport.clone());
        let clients = Clients::new(builder.clone(), None).context("cannot use S3; check the AWS_* variables")?;
        let (builder, clients) = (Arc::new(builder), Arc::new(Mutex::new(clients)));
        let (memory, senders) = (Arc::new(Semaphore::new(MEMORY_MIB)), Arc::new(Semaphore::new(SENT_AT_ONCE)));
        Ok(Self { builder, transport, clients, memory, senders, patience })
    }

    pub async fn list(&self, prefix: &Path) -> Outcome<ListResult> {
        self.request(Effort::Brief, |client| async move { client.list_with_delimiter(Some(prefix)).await }).await
    }

    pub async fn exists(&self, path: &Path) -> Outcome<()> {
        self.request(Effort::Brief, |client| async move { client.head(path).await.map(drop) }).await
    }

    /// A small file, or `None` if it has more than `most` bytes.
    pub async fn read(&self, path: &Path, most: u64) -> Outcome<Option<Bytes>> {
        let read = |client: AmazonS3| async move {
            let found = client.get(path).await?;
            if found.meta.size > most { Ok(None) } else { found.bytes().await.map(Some) }
        };
        self.request(Effort::Brief, read).await
    }

    /// Hands a file to `take` piece by piece, each with the file's size, until that returns false. A download that
    /// breaks off goes on where it was, for as long as each try brings something.
    pub async fn download(&self, path: &Path, mut take: impl AsyncFnMut(Bytes, u64) -> bool) -> Outcome<()> {
        let (mut options, mut received) = (GetOptions::default(), 0);
        loop {
            let get = |client: AmazonS3| {
                let options = options.clone();
                async move { client.get_opts(path, options).await }
            };
            let found = self.request(Effort::Stubborn, get).await?;
            let (size, version, before) = (found.meta.size, found.meta.e_tag.clone(), received);
            let mut pieces = found.into_stream();
            let error = loop {
                match self.in_time(pieces.try_next()).await? {
                    Ok(None) => return Ok(()),
                    Ok(Some(piece)) => {
                        received += piece.len() as u64;
                        if !take(piece, size).await {
                            return Ok(());
                        }
                    }
                    Err(error) => break error,
                }
            };
            if received == before || received >= size || version.is_none() {
                return Err(error);
            }
            options = GetOptions { range: Some(GetRange::Offset(received)), if_match: version, ..options };
        }
    }

    pub async fn put(&self, path: &Path, bytes: &Bytes) -> Outcome<()> {
        let put = |client: AmazonS3| async move { client.put(path, bytes.clone().into()).await.map(drop) };
        self.request(Effort::Stubborn, put).await
    }

    pub async fn delete(&self, path: &Path) -> Outcome<()> {
        self.request(Effort::Brief, |client| async move { client.delete(path).await }).await
    }

    /// Sends a request, and once more if the bucket answers that it is in another region.
    pub(super) async fn request<T, F>(&self, effort: Effort, send: impl Fn(AmazonS3) -> F) -> Outcome<T>
    where
        F: Future<Output = Outcome<T>>,
    {
        let (client, tried) = self.client(effort)?;
        let outcome = self.in_time(send(client)).await?;
        if outcome.is_ok() || self.transport.named_region() == tried {
            return outcome;
        }
        let (client, _) = self.client(effort)?;
        self.in_time(send(client)).await?
    }

    /// A client for the region that the bucket has last named, and that region.
    fn client(&self, effort: Effort) -> Outcome<(AmazonS3, Option<String>)> {
        let mut clients = self.clients.lock().unwrap_or_else(PoisonError::into_inner);
        let named = self.transport.named_region();
        if named != clients.region {
            *clients = Clients::new((*self.builder).clone(), named)?;
        }
        let client = match effort {
            Effort::Brief => &clients.brief,
            Effort::Stubborn => &clients.stubborn,
        };
        Ok((client.clone(), clients.region.clone()))
    }

    async fn in_time<T>(&self, work: impl Future<Output = T>) -> Outcome<T> {
        let patience = humantime::format_duration(self.patience);
        timeout(self.patience, work).await.map_err(|_| failure(format!("timed out after the --timeout of {patience}")))
    }
}

impl Clients {
    fn new(mut builder: AmazonS3Builder, region: Option<String>) -> Outcome<Self> {
        if let Some(region) = &region {
            builder = builder.with_region(region);
        }
        // The limit in time counts from a request's start, so it would deny a slow transfer every retry.
        let retry = |max_retries, first| RetryConfig {
            max_retries,
            retry_timeout: Duration::MAX,
            backoff: BackoffConfig { init_backoff: first, max_backoff: 8 * first, base: 3.0 },
        };
        let brief = builder.clone().with_retry(retry(3, Duration::from_millis(150))).build()?;
        let builder = builder.with_credentials(brief.credentials().clone());
        Ok(Self { brief, stubborn: builder.with_retry(retry(6, Duration::from_millis(500))).build()?, region })
    }
}

/// An empty variable, as a job's template leaves it, is not set; and a line end is no part of a key.
fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}
