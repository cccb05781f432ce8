//! Carries S3's requests through the HTTP client that attache has anyway. It bounds silences and not whole requests, so
//! that a slow link can take its time.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anyhow::Context as _;
use futures::StreamExt;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body, Bytes, Frame, SizeHint};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody, HttpResponse, HttpResponseBody,
    HttpService,
};
use object_store::path::Path;
use object_store::{ClientConfigKey, ClientOptions};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::credentials::{Tls, TlsFiles};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(30);
/// An upload shows that it moves each time that the socket has taken so much.
const PIECE: usize = 32 << 10;
/// In bytes a second. No link is thought to drain its buffers more slowly.
const SLOWEST_LINK: u64 = 20_000;

#[derive(Clone)]
pub struct Transport {
    tls: Tls,
    region: watch::Sender<Option<String>>,
}

impl Transport {
    pub fn new(authorities: Option<PathBuf>) -> Self {
        let tls = Tls::new(TlsFiles { authorities: authorities.into_iter().collect(), ..TlsFiles::default() });
        Self { tls, region: watch::Sender::new(None) }
    }

    /// The region that the bucket has said it is in, when it turned a request away.
    pub fn named_region(&self) -> Option<String> {
        self.region.borrow().clone()
    }
}

impl std::fmt::Debug for Transport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Transport")
    }
}

impl HttpConnector for Transport {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let build = || {
            let time = |key, variable: &str| {
                let time = options.get_config_value(&key).map(|text| humantime::parse_duration(&text));
                time.transpose().with_context(|| format!("{variable} is no time such as 30s"))
            };
            let connect = time(ClientConfigKey::ConnectTimeout, "AWS_CONNECT_TIMEOUT")?.unwrap_or(CONNECT_TIMEOUT);
            let builder = reqwest::Client::builder().use_preconfigured_tls((*self.tls.config()?).clone());
            anyhow::Ok(HttpClient::new(Sender {
                client: builder.connect_timeout(connect).redirect(reqwest::redirect::Policy::none()).build()?,
                silence: time(ClientConfigKey::Timeout, "AWS_TIMEOUT")?.unwrap_or(SILENCE),
                silent_uploads: Arc::default(),
                region: self.region.clone(),
            }))
        };
        build().map_err(|error| failure(format!("{error:#}")))
    }
}

#[derive(Debug)]
struct Sender {
    client: reqwest::Client,
    silence: Duration,
    /// How many uploads have timed out.
    silent_uploads: Arc<AtomicU32>,
    region: watch::Sender<Option<String>>,
}

#[async_trait::async_trait]
impl HttpService for Sender {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_listing = request.uri().query().is_some_and(|query| query.contains("list-type="));
        let (head, body) = hyper::Response::from(self.send(request).await?).into_parts();
        if let Some(region) = head.headers.get("x-amz-bucket-region").filter(|_| !head.status.is_success()) {
            // It becomes part of a host name.
            let is_name = |name: &&str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
            self.region.send_replace(region.to_str().ok().filter(is_name).map(str::to_owned));
        }
        let silence = self.silence;
        let frames = futures::stream::try_unfold(body, move |mut body| async move {
            let frame = timeout(silence, body.frame()).await.map_err(|_| silent(silence))?;
            Ok(frame.transpose().map_err(http_error)?.map(|frame| (frame, body)))
        });
        let body = HttpResponseBody::new(StreamBody::new(frames.fuse()));
        if !(is_listing && head.status.is_success()) {
            return Ok(HttpResponse::from_parts(head, body));
        }
        let listing = without_odd_names(&String::from_utf8_lossy(&body.bytes().await?));
        Ok(HttpResponse::from_parts(head, listing.into()))
    }
}

impl Sender {
    async fn send(&self, request: HttpRequest) -> Result<reqwest::Response, HttpError> {
        let (bytes, (moved, mut moves)) = (request.body().content_length() as u64, watch::channel(()));
        let request =
            request.map(|body| reqwest::Body::wrap(Watched { body, rest: Bytes::new(), moved: moved.clone() }));
        let mut response = std::pin::pin!(self.client.execute(request.try_into().map_err(http_error)?));
        // Buffers on the way can swallow megabytes, and draining them looks like silence. So uploads that have timed out
        // earn later ones more time.
        let earned = self.silence.saturating_mul((1 << self.silent_uploads.load(Ordering::Relaxed).min(16)) - 1);
        let silence = self.silence.saturating_add(earned.min(Duration::from_secs(bytes / SLOWEST_LINK)));
        loop {
            tokio::select! {
                response = &mut response => return response.map_err(http_error),
                moved = timeout(silence, moves.changed()) => if moved.is_err() {
                    self.silent_uploads.fetch_add(u32::from(bytes >= SLOWEST_LINK), Ordering::Relaxed);
                    return Err(silent(silence));
                },
            }
        }
    }
}

/// A request's body that tells whenever a piece of it is taken.
struct Watched {
    body: HttpRequestBody,
    rest: Bytes,
    moved: watch::Sender<()>,
}

impl Body for Watched {
    type Data = Bytes;
    type Error = HttpError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, HttpError>>> {
        while self.rest.is_empty() {
            let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(context)?) else { return Poll::Ready(None) };
            self.rest = frame.into_data().unwrap_or_default();
        }
        self.moved.send_replace(());
        let length = self.rest.len().min(PIECE);
        Poll::Ready(Some(Ok(Frame::data(self.rest.split_to(length)))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.rest.len() as u64 + self.body.size_hint().lower())
    }
}

/// Drops the entries whose names the library cannot hold, such as `a//b`. For any one of them it would refuse the
/// whole listing.
fn without_odd_names(listing: &str) -> String {
    let is_usable = |name: &str| quick_xml::escape::unescape(name).is_ok_and(|name| Path::parse(name).is_ok());
    [("Contents", "Key"), ("CommonPrefixes", "Prefix")].into_iter().fold(
        listing.to_owned(),
        |listing, (entry, name)| {
            let [start, end, name_start, name_end] =
                [format!("<{entry}>"), format!("</{entry}>"), format!("<{name}>"), format!("</{name}>")];
            let keep = |piece: &str| match piece.split_once(&start) {
                Some((before, fields)) => {
                    let name = fields.split_once(&name_start).and_then(|(_, rest)| rest.split_once(&name_end));
                    if name.is_none_or(|(name, _)| is_usable(name)) { piece } else { before }.to_owned()
                }
                None => piece.to_owned(),
            };
            listing.split_inclusive(&end).map(keep).collect()
        },
    )
}

/// Its kind has the library try again, whatever the request.
fn silent(silence: Duration) -> HttpError {
    let words = format!("timed out after a silence of {}", humantime::format_duration(silence));
    HttpError::new_boxed(HttpErrorKind::Request, words.into())
}

fn http_error(error: reqwest::Error) -> HttpError {
    let kind = match () {
        () if error.is_timeout() => HttpErrorKind::Timeout,
        () if error.is_connect() => HttpErrorKind::Connect,
        () if error.is_builder() => HttpErrorKind::InvalidRequest,
        // Each of our requests can be repeated, though the library does not know that of a small upload.
        () => HttpErrorKind::Request,
    };
    // A URL that fetches credentials has a token in its query.
    HttpError::new_boxed(kind, format!("{:#}", anyhow::Error::from(error.without_url())).into())
}

pub fn failure(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> object_store::Error {
    object_store::Error::Generic { store: "S3", source: cause.into() }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_listing_loses_only_the_names_that_cannot_be_held() {
        let file = |name: &str| format!("<Contents><Key>{name}</Key><Size>1</Size></Contents>");
        let folder = |name: &str| format!("<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>");
        let listing = |entries: &[String]| format!("<List><Prefix>p/</Prefix>{}</List>", entries.concat());
        let all = [file("p/a&#x9;b"), file("p/it&#39;s"), folder("p//"), folder("p/../"), folder("p/cache/")];
        assert_eq!(super::without_odd_names(&listing(&all)), listing(&[file("p/it&#39;s"), folder("p/cache/")]));
    }
}
