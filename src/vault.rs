//! The only code that knows Vault: reads and writes a secret of a KV version 2 engine, as the operator.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use reqwest::header::HeaderValue;
use reqwest::{Method, StatusCode, Url};
use serde_json::{Map, Value, json};

use crate::credentials::{self, FixedHostResolver, Tls, TlsFiles, tls_cause, unused_tls};

const TIMEOUT: Duration = Duration::from_secs(15);
const NOT_KV2: &str = "Check that it is of the form MOUNT/data/NAME, in a KV version 2 engine";

/// It never quotes an answer, which could hold an item.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("Vault cannot be used: {0:#}")]
    Settings(anyhow::Error),
    #[error(
        "Vault at {address} cannot be used: {cause}. Check VAULT_ADDR, VAULT_CACERT and the other VAULT_ variables"
    )]
    Unreachable { address: String, cause: String },
    #[error("Vault at {address} answered {status} for {path}. {remedy}")]
    Refused { address: String, path: String, status: StatusCode, remedy: &'static str },
}

/// One version of a secret. It has no `Debug`, so that it cannot be printed by accident.
#[derive(Clone, Default, PartialEq)]
pub struct Secret {
    /// 0 if the secret does not exist.
    pub version: u64,
    pub items: Map<String, Value>,
}

/// A handle on one namespace. Clones share their connections.
#[derive(Clone)]
pub struct Vault {
    address: String,
    base: Url,
    token: HeaderValue,
    namespace: Option<String>,
    http: reqwest::Client,
}

impl Vault {
    /// The Vault that the operator's `VAULT_*` variables name. Sends nothing yet.
    pub fn of_operator() -> Result<Self, Error> {
        let vault = || {
            let is_plain =
                |url: &Url| ["http", "https"].contains(&url.scheme()) && !url.as_str().contains(['@', '?', '#']);
            let url = variable("VAULT_ADDR").and_then(|text| text.parse().ok()).filter(is_plain);
            let url = url.context("VAULT_ADDR has no plain address. Set it to http[s]://HOST:PORT")?;
            let (address, (http, base)) = (url.as_str().trim_end_matches('/').to_owned(), client(url)?);
            Ok(Self { address, base, token: token()?, namespace: variable("VAULT_NAMESPACE"), http })
        };
        vault().map_err(Error::Settings)
    }

    /// In this namespace of Vault Enterprise. An empty name, the job's default, keeps the operator's.
    pub fn within(&self, namespace: &str) -> Self {
        let named = (!namespace.is_empty()).then(|| namespace.to_owned());
        Self { namespace: named.or_else(|| self.namespace.clone()), ..self.clone() }
    }

    /// The latest version at a path such as `secret/data/cache`. One that was deleted has its number and no items.
    pub async fn read(&self, path: &str) -> Result<Secret, Error> {
        let (status, mut answer) = self.send(Method::GET, path, None).await?;
        let items = answer.pointer_mut("/data/data").map(Value::take);
        match (status, answer["data"]["metadata"]["version"].as_u64(), items) {
            (StatusCode::OK, Some(version), Some(Value::Object(items))) => Ok(Secret { version, items }),
            (StatusCode::NOT_FOUND, Some(version), _) => Ok(Secret { version, items: Map::new() }),
            // For a path that no engine serves, there is an error or a warning.
            (StatusCode::NOT_FOUND, ..) if answer["errors"] == json!([]) => Ok(Secret::default()),
            _ => Err(self.refusal(path, status)),
        }
    }

    /// Writes the secret if its latest version is still `secret.version`. Tells whether it did.
    pub async fn write(&self, path: &str, secret: &Secret) -> Result<bool, Error> {
        let body = json!({ "options": { "cas": secret.version }, "data": secret.items });
        match self.send(Method::POST, path, Some(body)).await? {
            (StatusCode::OK, answer) if answer["data"]["version"].is_u64() => Ok(true),
            (StatusCode::BAD_REQUEST, answer) if answer["errors"].to_string().contains("did not match") => Ok(false),
            (status, _) => Err(self.refusal(path, status)),
        }
    }

    /// The answer is null if it is not JSON.
    async fn send(&self, method: Method, path: &str, body: Option<Value>) -> Result<(StatusCode, Value), Error> {
        let failure = |error: reqwest::Error| {
            let root = std::iter::successors(std::error::Error::source(&error), |cause| cause.source()).last();
            let cause = root.filter(|_| !error.is_timeout()).map_or("no answer in time".into(), ToString::to_string);
            Error::Unreachable { address: self.address.clone(), cause: tls_cause(&error).unwrap_or(cause) }
        };
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().push("v1").extend(path.trim_matches('/').split('/'));
        }
        let request = self.http.request(method, url).header("X-Vault-Token", &self.token);
        let request = self.namespace.iter().fold(request, |request, name| request.header("X-Vault-Namespace", name));
        let response = body.iter().fold(request, |request, body| request.json(body)).send().await.map_err(failure)?;
        Ok((response.status(), serde_json::from_slice(&response.bytes().await.map_err(failure)?).unwrap_or_default()))
    }

    fn refusal(&self, path: &str, status: StatusCode) -> Error {
        let remedy = match status.as_u16() {
            200..=299 | 404 | 405 => NOT_KV2,
            300..=399 => "Set VAULT_ADDR to the active server",
            401 | 403 => "Log in with a token that may read, create and update that path",
            503 => "Check that it is unsealed, and has an active server",
            _ => "Check the scheme in VAULT_ADDR, and see Vault's log",
        };
        Error::Refused { address: self.address.clone(), path: path.to_owned(), status, remedy }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn token() -> anyhow::Result<HeaderValue> {
    let stored = || credentials::Secret::read(&std::env::home_dir()?.join(".vault-token")).ok();
    let token = variable("VAULT_TOKEN").or_else(|| Some(stored()?.expose().trim().to_owned()));
    let token = token.and_then(|token| HeaderValue::from_str(&token).ok()).filter(|token| !token.is_empty());
    let mut token = token.context("found no token in VAULT_TOKEN or ~/.vault-token. Set it, or run `vault login`")?;
    token.set_sensitive(true);
    Ok(token)
}

/// With the address to ask, whose host is the name that the server's certificate must have.
fn client(mut url: Url) -> anyhow::Result<(reqwest::Client, Url)> {
    // A redirect would take the token to a host that the operator has not named.
    let mut builder =
        reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).no_proxy().timeout(TIMEOUT);
    if url.scheme() == "http" {
        return Ok((builder.use_preconfigured_tls(unused_tls()).build()?, url));
    }
    let file = |name| variable(name).map(PathBuf::from);
    let identity = match (file("VAULT_CLIENT_CERT"), file("VAULT_CLIENT_KEY")) {
        (Some(_), None) | (None, Some(_)) => bail!("set both VAULT_CLIENT_CERT and VAULT_CLIENT_KEY, or neither"),
        (certificate, key) => certificate.zip(key),
    };
    let authorities = ["VAULT_CACERT", "VAULT_CAPATH"].into_iter().filter_map(file).collect();
    let config = Tls::new(TlsFiles { authorities, identity, server_name: None }).config();
    let config = config.map_err(|error| anyhow!("{error}. Correct the VAULT_ variable that names this file"))?;
    if let Some(name) = variable("VAULT_TLS_SERVER_NAME") {
        builder = builder.dns_resolver(FixedHostResolver::host_of(&url));
        url.set_host(Some(&name)).context("set VAULT_TLS_SERVER_NAME to a host name")?;
    }
    Ok((builder.use_preconfigured_tls((*config).clone()).build()?, url))
}
