//! Sends requests to Nomad, each once.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Method, RequestBuilder, StatusCode, Url};
use serde::de::DeserializeOwned;

use super::variable;
use crate::credentials::{FixedHostResolver, Tls, TlsFiles, tls_cause, unused_tls};

/// How much of an answer that is not a success a message repeats.
const QUOTED: usize = 600;

/// Where Nomad's API is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Endpoint {
    /// The Task API.
    Socket(PathBuf),
    Http(Url),
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let is_plain = |url: &Url| ["http", "https"].contains(&url.scheme()) && !url.as_str().contains(['@', '?', '#']);
        match text.strip_prefix("unix://") {
            Some(path) if path.starts_with('/') => Ok(Self::Socket(path.into())),
            _ => text.parse().ok().filter(is_plain).map(Self::Http).ok_or(
                "expected http[s]://HOST:PORT, or in a task unix://${NOMAD_SECRETS_DIR}/api.sock; the token goes in \
                 NOMAD_TOKEN",
            ),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(path) => write!(f, "unix://{}", path.display()),
            Self::Http(url) => f.write_str(url.as_str().trim_end_matches('/')),
        }
    }
}

/// A request that has failed. `what` continues "asked to".
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("Nomad at {endpoint} cannot be used: {cause}")]
    Unreachable { endpoint: String, cause: String },
    #[error("Nomad at {endpoint} does not let the token {what}")]
    Denied { endpoint: String, what: String },
    #[error("Nomad at {endpoint} answered {}, asked to {what}: {cause}", status.as_u16())]
    Refused { endpoint: String, what: String, status: StatusCode, cause: String },
}

impl Error {
    pub fn is_denied(&self) -> bool {
        matches!(self, Self::Denied { .. })
    }

    /// Nomad has understood the request and refused it, in these words among others.
    pub fn says(&self, words: &str) -> bool {
        matches!(self, Self::Refused { cause, .. } if cause.contains(words))
    }

    pub(super) fn has_status(&self, expected: StatusCode) -> bool {
        matches!(self, Self::Refused { status, .. } if *status == expected)
    }
}

/// A handle on one namespace. Clones share their connections.
#[derive(Clone)]
pub struct Api {
    endpoint: Endpoint,
    base: Url,
    namespace: String,
    region: Option<String>,
    http: reqwest::Client,
}

impl Api {
    /// Sends nothing yet. The token, the region and the certificates come from Nomad's own variables.
    pub fn new(endpoint: Endpoint, namespace: &str, timeout: Duration) -> Result<Self> {
        let mut headers = HeaderMap::new();
        if let Some(token) = variable("NOMAD_TOKEN") {
            let mut token = HeaderValue::from_str(&token).context("NOMAD_TOKEN has a character that no token has")?;
            token.set_sensitive(true);
            headers.insert("X-Nomad-Token", token);
        }
        let builder = reqwest::Client::builder().use_preconfigured_tls(unused_tls()).default_headers(headers);
        let builder = builder.redirect(reqwest::redirect::Policy::none()).no_proxy().timeout(timeout);
        let (builder, base) = match &endpoint {
            Endpoint::Socket(path) => (builder.unix_socket(path.as_path()), "http://localhost".parse()?),
            Endpoint::Http(url) if url.scheme() == "http" => (builder, url.clone()),
            Endpoint::Http(url) => with_tls(builder, url)?,
        };
        let (namespace, region) = (namespace.to_owned(), variable("NOMAD_REGION"));
        Ok(Self { endpoint, base, namespace, region, http: builder.build()? })
    }

    /// The Nomad that the operator's `NOMAD_*` variables name.
    pub fn of_operator() -> Result<Self> {
        let address = variable("NOMAD_ADDR").unwrap_or_else(|| "http://127.0.0.1:4646".to_owned());
        let endpoint = address.parse().map_err(|cause| anyhow::anyhow!("NOMAD_ADDR: {cause}"))?;
        Self::new(endpoint, &super::named_namespace().unwrap_or_else(|| "default".into()), Duration::from_secs(15))
    }

    pub fn within(&self, namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..self.clone() }
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T, Error> {
        self.json(self.request(Method::GET, path), &format!("read /v1/{}", path.join("/"))).await
    }

    pub(super) fn post(&self, path: &[&str], body: &serde_json::Value) -> RequestBuilder {
        self.request(Method::POST, path).json(body)
    }

    pub(super) fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().push("v1").extend(path);
        }
        self.http.request(method, url).query(&[("namespace", Some(&self.namespace)), ("region", self.region.as_ref())])
    }

    pub(super) async fn json<T: DeserializeOwned>(&self, request: RequestBuilder, what: &str) -> Result<T, Error> {
        let body = self.send(request, what).await?;
        serde_json::from_str(&body).map_err(|_| self.unreachable(format!("its answer is not Nomad's, asked to {what}")))
    }

    pub(super) async fn send(&self, request: RequestBuilder, what: &str) -> Result<String, Error> {
        let failure = |error: reqwest::Error| {
            let root = std::iter::successors(std::error::Error::source(&error), |cause| cause.source()).last();
            let cause = root.filter(|_| !error.is_timeout()).map_or("no answer in time".into(), |e| e.to_string());
            self.unreachable(tls_cause(&error).unwrap_or(cause))
        };
        let response = request.send().await.map_err(failure)?;
        let (endpoint, what) = (self.endpoint.to_string(), what.to_owned());
        match (response.status(), response.text().await.map_err(failure)?) {
            (status, body) if status.is_success() => Ok(body),
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => Err(Error::Denied { endpoint, what }),
            (status, body) => {
                let cause = body.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(QUOTED).collect();
                Err(Error::Refused { endpoint, what, status, cause })
            }
        }
    }

    pub(super) fn unreachable(&self, cause: String) -> Error {
        Error::Unreachable { endpoint: self.endpoint.to_string(), cause }
    }
}

fn with_tls(builder: reqwest::ClientBuilder, url: &Url) -> Result<(reqwest::ClientBuilder, Url)> {
    let file = |name| variable(name).map(PathBuf::from);
    let identity = match (file("NOMAD_CLIENT_CERT"), file("NOMAD_CLIENT_KEY")) {
        (Some(_), None) | (None, Some(_)) => bail!("set both NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY, or neither"),
        (certificate, key) => certificate.zip(key),
    };
    let authorities = ["NOMAD_CACERT", "NOMAD_CAPATH"].into_iter().filter_map(file).collect();
    let config = Tls::new(TlsFiles { authorities, identity, server_name: None }).config()?;
    let (builder, mut base) = (builder.use_preconfigured_tls((*config).clone()), url.clone());
    let Some(name) = variable("NOMAD_TLS_SERVER_NAME") else { return Ok((builder, base)) };
    base.set_host(Some(&name)).context("NOMAD_TLS_SERVER_NAME is no host name")?;
    Ok((builder.dns_resolver(FixedHostResolver::host_of(url)), base))
}

/// `None` for a thing that does not exist.
pub(super) fn found<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.has_status(StatusCode::NOT_FOUND) => Ok(None),
        result => result.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_socket_or_a_url_without_a_secret() {
        for text in ["unix:///secrets/api.sock", "http://127.0.0.1:4646", "https://nomad"] {
            assert_eq!(format!(" {text}\n").parse::<Endpoint>().unwrap().to_string(), text);
        }
        for text in ["", "unix://api.sock", "127.0.0.1:4646", "ftp://nomad", "http://u:p@nomad", "http://n?token=t"] {
            assert!(text.parse::<Endpoint>().is_err(), "{text}");
        }
    }
}
