//! The items of a job's Nomad variable. `up` makes each once, and replaces none but a certificate of its own.

use anyhow::{Context, Result, bail, ensure};

use super::site::{Site, backup_id, default_secrets_path};
use super::variables::Variables;
use super::{certificate, users};
use crate::consul::Grant;
use crate::credentials::Secret;
use crate::nomad::Items;

pub const USERS_ITEMS: [&str; 2] = ["redis_conf", "redis_password"];
pub const TLS_ITEMS: [&str; 3] = ["redis_ca", "redis_cert", "redis_key"];
pub const CONSUL_ITEMS: [&str; 4] = ["consul_token", "consul_ca", "consul_cert", "consul_key"];
/// Only beside a token that `up` has made. No task reads it.
const OUR_TOKEN: &str = "consul_token_accessor";

const AGENT_RULES: &str = include_str!("../../example/consul/agent.hcl");
const BACKUP_RULES: &str = include_str!("../../example/consul/backup.hcl");
/// How many times a variable is written while others keep changing it.
pub const ATTEMPTS: usize = 5;

/// That of the cluster's job.
pub fn path(site: &Site, variables: &Variables) -> String {
    let own = Some(variables.text("secrets_path")).filter(|path| !path.is_empty());
    own.map_or_else(|| default_secrets_path(&site.name.id), str::to_owned)
}

/// One job's variable, and what the job reads from it.
pub struct JobSecrets {
    pub path: String,
    /// Of its Consul policy.
    name: String,
    rules: String,
    items: Vec<String>,
    /// The Redis user that its redis_password is for.
    user: &'static str,
    /// The names and addresses for a new certificate.
    pub hosts: Vec<String>,
}

impl JobSecrets {
    pub fn of_cluster(site: &Site, variables: &Variables) -> Self {
        let is_ours = variables.text("secrets_from") == "nomad";
        let items = variables.list("secrets").into_iter().filter(|_| is_ours).map(str::to_owned).collect();
        let (name, rules) = (format!("attache-{}", site.store.cluster), rules(site, AGENT_RULES));
        Self { path: path(site, variables), name, rules, items, user: "attache", hosts: Vec::new() }
    }

    /// The backup job has a variable of its own, so that it can read no password but its user's.
    pub fn of_backup(site: &Site, variables: &Variables) -> Self {
        let (job, is_on) = (backup_id(&site.name.id), !variables.text("backup_to").is_empty());
        let items = variables.list("backup_secrets").into_iter().filter(|_| is_on).map(str::to_owned).collect();
        let (name, rules) = (format!("attache-{job}"), rules(site, BACKUP_RULES));
        Self { path: default_secrets_path(&job), name, rules, items, user: "backup", hosts: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn lacking(&self, stored: &Items) -> Vec<&str> {
        self.items.iter().map(String::as_str).filter(|item| !stored.has(item)).collect()
    }

    /// `stored` with all that it lacks. A backup job's are filled from those of its `cluster`.
    pub fn filled(&self, site: &Site, stored: &Items, cluster: Option<&Items>) -> Result<Items> {
        let (mut items, path) = (stored.clone(), &self.path);
        for item in self.lacking(stored) {
            let shared = cluster.filter(|_| item != "consul_token" && item != "redis_password");
            let value = match (item, shared.and_then(|cluster| cluster.get(item))) {
                _ if items.has(item) => continue,
                (_, Some(shared)) => shared.to_owned(),
                ("redis_conf", _) => users::shipped(items.get("redis_password"))?,
                ("redis_password", _) => {
                    let file = users::file_in(cluster.unwrap_or(&items)).ok();
                    let password = file.and_then(|file| users::password_of(&file, self.user));
                    password.map(|password| password.expose().to_owned()).with_context(|| {
                        format!("redis_conf has no password for the user {}; put that in {path} as {item}", self.user)
                    })?
                }
                ("consul_token", _) => {
                    items.set(OUR_TOKEN, uuid()?);
                    uuid()?
                }
                ("redis_ca", _) if cluster.is_none() && !TLS_ITEMS.iter().any(|item| stored.has(item)) => {
                    certificate::issue(&site.name.id, &self.hosts, &mut items)?;
                    continue;
                }
                _ => bail!("the Nomad variable {path} has no item {item}; add it with `nomad var put`"),
            };
            items.set(item, value);
        }
        Ok(items)
    }

    /// Fills the variable by check-and-set, and makes the Consul token that it names. Gives what it then holds.
    pub async fn provide(&self, site: &Site, cluster: Option<&Items>) -> Result<Items> {
        for _ in (0..ATTEMPTS).filter(|_| !self.is_empty()) {
            let stored = site.api.items(&self.path).await?;
            let items = self.filled(site, &stored, cluster)?;
            if items == stored || site.api.put_items(&self.path, &items).await? {
                if self.lacks_its_token(site, &items).await? {
                    self.with_grant(&items, async |grant| site.store.client.grant(grant).await).await?;
                }
                return Ok(items);
            }
        }
        ensure!(self.is_empty(), "the Nomad variable {} kept changing; find its other writer", self.path);
        Ok(Items::default())
    }

    /// Whether the items name a token of ours that Consul does not have yet.
    pub async fn lacks_its_token(&self, site: &Site, items: &Items) -> Result<bool> {
        let is_ours = items.has(OUR_TOKEN) && self.items.iter().any(|item| item == "consul_token");
        let Some(token) = items.get("consul_token").filter(|_| is_ours) else { return Ok(false) };
        Ok(!site.store.client.knows(&Secret::new(token)).await?)
    }

    /// Deletes the variable, and the Consul token if that is ours.
    pub async fn delete(&self, site: &Site) -> Result<()> {
        let items = site.api.items(&self.path).await?;
        self.with_grant(&items, async |grant| site.store.client.revoke(grant).await).await?;
        Ok(site.api.delete_items(&self.path).await?)
    }

    async fn with_grant(
        &self,
        items: &Items,
        act: impl AsyncFn(&Grant) -> Result<(), crate::consul::Error>,
    ) -> Result<()> {
        let Some((accessor, token)) = items.get(OUR_TOKEN).zip(items.get("consul_token")) else { return Ok(()) };
        Ok(act(&Grant { name: &self.name, rules: &self.rules, accessor, secret: &Secret::new(token) }).await?)
    }
}

/// A shipped policy, which is written for a cluster named "cache".
fn rules(site: &Site, example: &str) -> String {
    let lines = example.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n");
    lines.replace("service/cache/", &format!("service/{}/", site.store.cluster))
}

fn uuid() -> Result<String> {
    let hex = users::random()?.expose().to_owned();
    Ok([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
}
