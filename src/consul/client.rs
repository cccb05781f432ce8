//! Sends requests to Consul.
//!
//! consulrs describes the requests and replies, and this client carries them. Its own client has no timeouts, cannot
//! do mutual TLS, drops the index of a 404, and rests on releases of h2 and rustls that have open advisories.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use reqwest::header::HeaderValue;
use reqwest::{Method, StatusCode, Url};
use rustify::Endpoint;
use serde::de::DeserializeOwned;

use super::Error;
use crate::credentials::{FixedHostResolver, Secret, Tls, TlsFiles, tls_cause, unused_tls};
use crate::model::Timestamp;

const TIMEOUT: Duration = Duration::from_secs(4);

/// Where Consul is, and how to be let in.
#[derive(Clone, Debug)]
pub struct Settings {
    /// An `http` or `https` URL with a host. Messages repeat it, so it must pass [`Self::is_public`].
    pub address: Url,
    pub datacenter: Option<String>,
    pub token: Option<Token>,
    /// Used if the address is `https`.
    pub tls: TlsFiles,
}

impl Settings {
    /// Whether an address has no part that could be a secret. A password with a `/` in it ends up in the path.
    pub fn is_public(address: &Url) -> bool {
        !address.as_str().contains(['@', '?', '#'])
    }
}

/// An ACL token.
#[derive(Clone, Debug)]
pub enum Token {
    Value(Secret),
    /// Read for each request.
    File(PathBuf),
}

/// A handle on Consul. Clones share their connections.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    settings: Settings,
    tls: Option<Tls>,
    pool: Mutex<Option<Pool>>,
}

/// Connections made with one TLS configuration.
struct Pool {
    tls: Option<Arc<rustls::ClientConfig>>,
    http: reqwest::Client,
}

/// A request, below `/v1/`.
pub(super) struct Request {
    pub method: Method,
    pub path: String,
    pub query: Vec<(String, String)>,
    pub body: Vec<u8>,
    /// How long Consul may hold it back.
    pub wait: Duration,
}

impl Request {
    pub fn new(method: Method, path: String) -> Self {
        Self { method, path, query: Vec::new(), body: Vec::new(), wait: Duration::ZERO }
    }

    pub fn with_json(method: Method, path: &str, body: &serde_json::Value) -> Self {
        Self { body: body.to_string().into_bytes(), ..Self::new(method, path.to_owned()) }
    }

    /// The request that a consulrs endpoint stands for.
    pub fn of<E: Endpoint>(endpoint: &E) -> Self {
        let method = match endpoint.method() {
            rustify::enums::RequestMethod::PUT => Method::PUT,
            rustify::enums::RequestMethod::DELETE => Method::DELETE,
            _ => Method::GET,
        };
        // Both serialise strings and numbers, which cannot fail.
        let (query, body) = (endpoint.query().ok().flatten(), endpoint.body().ok().flatten());
        let query = url::form_urlencoded::parse(query.unwrap_or_default().as_bytes()).into_owned().collect();
        Self { query, body: body.unwrap_or_default(), ..Self::new(method, endpoint.path()) }
    }
}

/// A reply that is a success, a 404 or a 409.
pub(super) struct Reply {
    pub status: StatusCode,
    /// `X-Consul-Index`.
    pub index: Option<u64>,
    /// ACLs have hidden some of the results. Consul says so from 1.11 on.
    filtered: bool,
    body: Vec<u8>,
    address: String,
    resource: String,
}

impl Reply {
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_slice(&self.body).map_err(|_| self.unexpected())
    }

    /// The reply, unless ACLs have hidden a part of it.
    pub fn complete(self) -> Result<Self, Error> {
        if !self.filtered {
            return Ok(self);
        }
        let cause = "the token may not read all of its results".to_owned();
        Err(Error::Denied { address: self.address, resource: self.resource, cause })
    }

    /// The error for a reply that the caller cannot use.
    pub fn unexpected(&self) -> Error {
        let cause = format!("{:.200}", String::from_utf8_lossy(&self.body).trim().replace('\n', " "));
        let (address, resource) = (self.address.clone(), self.resource.clone());
        match self.status.as_u16() {
            status if status == 403 || cause.contains("Permission denied") || cause.contains("ACL not found") => {
                Error::Denied { address, resource, cause }
            }
            400 if cause.contains("HTTP request to an HTTPS server") => Error::Tls { address, cause },
            status => Error::Unexpected { address, resource, status, cause },
        }
    }
}

impl Client {
    pub fn new(settings: Settings) -> Self {
        let tls = (settings.address.scheme() == "https").then(|| Tls::new(settings.tls.clone()));
        Self(Arc::new(Shared { settings, tls, pool: Mutex::default() }))
    }

    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// When the client certificate expires.
    pub fn certificate_expiry(&self) -> Option<Timestamp> {
        self.0.tls.as_ref()?.expiry()
    }

    /// Sends one request, once. `resource` is what an error calls the thing asked for.
    pub(super) async fn send(&self, resource: &str, request: Request) -> Result<Reply, Error> {
        // Consul adds up to a sixteenth to a wait.
        let patience = TIMEOUT + request.wait + request.wait / 16;
        let reply = self.exchange(resource, request, patience).await?;
        if reply.status.is_success() || matches!(reply.status, StatusCode::NOT_FOUND | StatusCode::CONFLICT) {
            return Ok(reply);
        }
        Err(match (reply.unexpected(), self.0.settings.datacenter.clone()) {
            (Error::Unexpected { address, cause, .. }, Some(datacenter)) if cause.contains("No path to datacenter") => {
                Error::Datacenter { address, datacenter }
            }
            (error, _) => error,
        })
    }

    async fn exchange(&self, resource: &str, request: Request, patience: Duration) -> Result<Reply, Error> {
        let (address, resource) = (self.address(), resource.to_owned());
        #[cfg(test)]
        if let Some(process) = crate::environment::simulated::process() {
            let Request { method, path, query, body, .. } = request;
            let request = crate::environment::simulated::Request { is_read: method == Method::GET, path, query, body };
            let Ok(response) = tokio::time::timeout(patience, process.ask_consul(request)).await else {
                return Err(Error::Unreachable { address, cause: "no answer in time".into() });
            };
            let (status, index) = (StatusCode::from_u16(response.status).unwrap(), Some(response.index));
            return Ok(Reply { status, index, filtered: false, body: response.body, address, resource });
        }
        let settings = &self.0.settings;
        let mut url = settings.address.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().push("v1").extend(request.path.split('/'));
        }
        if let Some(name) = self.server_name() {
            url.set_host(Some(name)).map_err(|error| self.tls_error(format!("the server name {name:?}: {error}")))?;
        }
        let mut call = self.http()?.request(request.method, url).query(&request.query).body(request.body);
        call = call.timeout(patience);
        if let Some(datacenter) = &settings.datacenter {
            call = call.query(&[("dc", datacenter)]);
        }
        if let Some(token) = self.token()? {
            call = call.header("X-Consul-Token", token);
        }
        let response = call.send().await.map_err(|error| self.failure(&error))?;
        let status = response.status();
        let index = response.headers().get("X-Consul-Index").and_then(|index| index.to_str().ok()?.parse().ok());
        let filtered = response.headers().get("X-Consul-Results-Filtered-By-ACLs").is_some_and(|value| value == "true");
        let body = response.bytes().await.map_err(|error| self.failure(&error))?.into();
        Ok(Reply { status, index, filtered, body, address, resource })
    }

    fn address(&self) -> String {
        self.0.settings.address.as_str().trim_end_matches('/').to_owned()
    }

    fn server_name(&self) -> Option<&str> {
        self.0.tls.as_ref()?.server_name()
    }

    fn token(&self) -> Result<Option<HeaderValue>, Error> {
        let token = match &self.0.settings.token {
            None => return Ok(None),
            Some(Token::Value(token)) => token.clone(),
            Some(Token::File(path)) => Secret::read(path).map_err(Error::TokenFile)?,
        };
        let mut header = HeaderValue::from_str(token.expose().trim()).map_err(|_| Error::BadToken)?;
        header.set_sensitive(true);
        Ok(Some(header))
    }

    /// The HTTP client, made anew when a certificate has been rotated.
    fn http(&self) -> Result<reqwest::Client, Error> {
        let tls = self.0.tls.as_ref().map(Tls::config).transpose().map_err(|error| self.tls_error(error))?;
        let mut pool = self.0.pool.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pool) =
            pool.as_ref().filter(|pool| pool.tls.as_ref().map(Arc::as_ptr) == tls.as_ref().map(Arc::as_ptr))
        {
            return Ok(pool.http.clone());
        }
        let mut builder = reqwest::Client::builder()
            .use_preconfigured_tls(tls.as_deref().cloned().unwrap_or_else(unused_tls))
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
            .connect_timeout(TIMEOUT)
            // Consul takes only so many connections from one address. A watch reuses its own at once.
            .pool_idle_timeout(Duration::from_millis(500))
            .pool_max_idle_per_host(2);
        if self.server_name().is_some() {
            builder = builder.dns_resolver(FixedHostResolver::host_of(&self.0.settings.address));
        }
        let http = builder.build().map_err(|error| self.failure(&error))?;
        *pool = Some(Pool { tls, http: http.clone() });
        Ok(http)
    }

    fn tls_error(&self, cause: impl ToString) -> Error {
        Error::Tls { address: self.address(), cause: cause.to_string() }
    }

    fn failure(&self, error: &reqwest::Error) -> Error {
        if let Some(cause) = tls_cause(error) {
            return self.tls_error(cause);
        }
        // The innermost cause: the outer ones repeat the URL, which can hold a session's ID.
        let root = std::iter::successors(std::error::Error::source(error), |cause| cause.source()).last();
        let cause = root.filter(|_| !error.is_timeout()).map_or("no answer in time".to_owned(), ToString::to_string);
        Error::Unreachable { address: self.address(), cause }
    }
}

#[cfg(test)]
mod tests;
