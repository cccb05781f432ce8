//! S3, as the standard `AWS_*` variables describe it, through the HTTP client that attache has anyway.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use http_body_util::BodyExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
};
use object_store::{ClientConfigKey, ClientOptions, RetryConfig};

use crate::credentials::{Tls, TlsFiles};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub fn open(bucket: &str) -> Result<AmazonS3> {
    let authorities = std::env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty()).map(PathBuf::from);
    let tls = Tls::new(TlsFiles { authorities: authorities.into_iter().collect(), ..TlsFiles::default() });
    // The node that a snapshot comes from gives up on a reader that is stuck for a minute.
    let retry = RetryConfig { max_retries: 4, retry_timeout: Duration::from_secs(30), ..RetryConfig::default() };
    let builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry);
    builder.with_http_connector(Transport(tls)).build().context("cannot use S3; check the AWS_* variables")
}

struct Transport(Tls);

impl std::fmt::Debug for Transport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Transport")
    }
}

impl HttpConnector for Transport {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let build = || {
            let time = |key| humantime::parse_duration(&options.get_config_value(&key)?).ok();
            let builder = reqwest::Client::builder().use_preconfigured_tls((*self.0.config()?).clone());
            // It bounds each silence and not the whole request, so that a large file can take its time.
            let builder = builder.read_timeout(time(ClientConfigKey::Timeout).unwrap_or(Duration::from_secs(30)));
            let builder = builder.connect_timeout(time(ClientConfigKey::ConnectTimeout).unwrap_or(CONNECT_TIMEOUT));
            anyhow::Ok(HttpClient::new(Sender(builder.redirect(reqwest::redirect::Policy::none()).build()?)))
        };
        build().map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })
    }
}

#[derive(Debug)]
struct Sender(reqwest::Client);

#[async_trait::async_trait]
impl HttpService for Sender {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let request = reqwest::Request::try_from(request.map(reqwest::Body::wrap)).map_err(failure)?;
        let response = hyper::Response::from(self.0.execute(request).await.map_err(failure)?);
        Ok(response.map(|body| HttpResponseBody::new(body.map_err(failure))))
    }
}

fn failure(error: reqwest::Error) -> HttpError {
    let kind = match () {
        () if error.is_timeout() => HttpErrorKind::Timeout,
        () if error.is_connect() => HttpErrorKind::Connect,
        () if error.is_builder() => HttpErrorKind::InvalidRequest,
        () => HttpErrorKind::Interrupted,
    };
    // A URL that fetches credentials has a token in its query.
    HttpError::new_boxed(kind, format!("{:#}", anyhow::Error::from(error.without_url())).into())
}
