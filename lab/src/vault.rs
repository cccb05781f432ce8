//! A real Vault in dev mode, with a KV version 2 engine at `secret/`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use reqwest::Method;
use serde_json::{Value, json};

use crate::addr::Addr;
use crate::password::password;
use crate::pki::http_client;
use crate::ports;
use crate::process::{self, Process};
use crate::servers::Tool;
use crate::wait::eventually;
use crate::workspace::Workspace;

/// What Nomad's workload identities must be addressed to.
pub(crate) const AUDIENCE: &str = "vault.io";

/// Where a Nomad client logs in by default.
const AUTH_METHOD: &str = "jwt-nomad";
/// Names both the role of Nomad's tasks and its policy.
const WORKLOADS: &str = "nomad-workloads";

/// The server, on loopback. It keeps its secrets in memory, so an outage that spares them is a pause of its process.
#[derive(Debug)]
pub struct Vault {
    pub process: Process,
    url: String,
    token: String,
    http: reqwest::Client,
}

impl Vault {
    /// Starts the server, and waits until it can store a secret.
    pub async fn start(workspace: &Workspace) -> Result<Self> {
        // It also listens one port above its own.
        let addr = Addr::loopback(ports::block()?.start);
        let (name, token) = (workspace.next_name("vault"), password()?);
        let mut command = process::command(Tool::Vault.path()?);
        command.args(["server", "-dev", "-dev-no-store-token", &format!("-dev-listen-address={addr}")]);
        command.env("VAULT_DEV_ROOT_TOKEN_ID", &token).env("HOME", workspace.path()).env("TMPDIR", workspace.path());
        let process = Process::spawn(workspace, &name, command)?;
        let vault = Self { process, url: format!("http://{addr}"), token, http: http_client(None)? };
        eventually("Vault to have its engine", async || {
            vault.process.ensure_alive()?;
            vault.send(Method::GET, "secret/config", None).await.map(drop)
        })
        .await?;
        Ok(vault)
    }

    /// Lets each task of this Nomad log in and read its own job's secrets, as `nomad setup vault` would.
    pub(crate) async fn trust(&self, nomad_url: &str) -> Result<()> {
        self.post(&format!("sys/auth/{AUTH_METHOD}"), json!({ "type": "jwt" })).await?;
        let methods = self.send(Method::GET, "sys/auth", None).await?;
        let accessor = methods["data"][format!("{AUTH_METHOD}/")]["accessor"].as_str().context("no auth method")?;
        let claim = |name| format!("{{{{identity.entity.aliases.{accessor}.metadata.{name}}}}}");
        let own = format!("secret/data/{}/{}", claim("nomad_namespace"), claim("nomad_job_id"));
        let rules = ["", "/*"].map(|below| format!("path \"{own}{below}\" {{ capabilities = [\"read\"] }}"));
        self.post(&format!("sys/policies/acl/{WORKLOADS}"), json!({ "policy": rules.join("\n") })).await?;
        let role = json!({
            "role_type": "jwt",
            "bound_audiences": [AUDIENCE],
            "user_claim": "nomad_job_id",
            "claim_mappings": { "nomad_namespace": "nomad_namespace", "nomad_job_id": "nomad_job_id" },
            "token_policies": [WORKLOADS],
            "token_period": "30m",
        });
        self.post(&format!("auth/{AUTH_METHOD}/role/{WORKLOADS}"), role).await?;
        let keys = json!({ "jwks_url": format!("{nomad_url}/.well-known/jwks.json"), "default_role": WORKLOADS });
        self.post(&format!("auth/{AUTH_METHOD}/config"), keys).await
    }

    /// The API's address, as `VAULT_ADDR` takes it.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The root token, as `VAULT_TOKEN` takes it.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// The items of the secret at a path such as `secret/data/default/cache`. Fails if there is none.
    pub async fn items(&self, path: &str) -> Result<BTreeMap<String, String>> {
        Ok(serde_json::from_value(self.send(Method::GET, path, None).await?["data"]["data"].take())?)
    }

    /// Writes a new version of that secret, which has these items and no others.
    pub async fn put_items(&self, path: &str, items: &BTreeMap<String, String>) -> Result<()> {
        self.post(path, json!({ "data": items })).await
    }

    async fn post(&self, path: &str, body: Value) -> Result<()> {
        self.send(Method::POST, path, Some(body)).await.map(drop)
    }

    /// The answer of `/v1/<path>` to the root token, which is null if it has no body.
    pub async fn send(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value> {
        let request = self.http.request(method, format!("{}/v1/{path}", self.url)).header("X-Vault-Token", &self.token);
        let response = body.iter().fold(request, |request, body| request.json(body)).send().await?;
        let (status, text) = (response.status(), response.text().await?);
        ensure!(status.is_success(), "Vault answers {status} for {path}: {text}");
        Ok(if text.is_empty() { Value::Null } else { serde_json::from_str(&text)? })
    }
}
