//! The set-up in example/: mutual TLS everywhere, Consul at default-deny, and exactly the shipped policies.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::consul::{Consul, ConsulConfig};
use crate::nomad::Job;
use crate::password::password;
use crate::pki::{Identity, Pki};
use crate::redis::{Access, Login, RedisConfig};
use crate::servers::{Server, checkout};
use crate::workspace::Workspace;

/// The cluster that the shipped policies name.
pub const CLUSTER: &str = "cache";

/// A running Consul, and the credentials for a cluster on it. All are made up on the spot.
pub struct Secure {
    pub pki: Pki,
    pub consul: Consul,
    pub passwords: Passwords,
    /// What agents present to Consul and to Redis. Its CA file is a copy, so a test may replace all three files.
    pub identity: Identity,
    /// The agents' token, under example/consul/agent.hcl.
    pub token: Token,
    /// The token of operator commands, under example/consul/operator.hcl.
    pub operator_token: Token,
    redis_identity: Identity,
}

/// The passwords of the users in example/redis/.
pub struct Passwords {
    pub agent: String,
    pub replication: String,
    pub app: String,
    pub admin: String,
}

/// A Consul ACL token.
#[derive(Clone, Deserialize)]
pub struct Token {
    #[serde(rename = "AccessorID")]
    pub accessor: String,
    #[serde(rename = "SecretID")]
    pub secret: String,
}

impl Secure {
    /// Starts Consul in this datacenter, and creates the policies and the tokens.
    pub async fn start(workspace: &Workspace, datacenter: &str) -> Result<Self> {
        let (pki, management) = (Pki::new(workspace)?, password()?);
        let mut settings: Value = serde_json::from_str(&example("consul/server.json")?)?;
        settings["datacenter"] = json!(datacenter);
        settings["acl"]["tokens"] = json!({ "master": management, "agent": management });
        let config = ConsulConfig { extra: Some(settings), tls: Some(pki.issue("consul")?), token: Some(management) };
        let consul = Consul::new(workspace, config)?;
        consul.start().await?;
        let mut identity = pki.issue("attache")?;
        identity.ca_file = workspace.write("attache-ca.pem", fs::read(&identity.ca_file)?)?;
        Ok(Self {
            passwords: Passwords { agent: password()?, replication: password()?, app: password()?, admin: password()? },
            token: create_token(&consul, &example("consul/agent.hcl")?).await?,
            operator_token: create_token(&consul, &example("consul/operator.hcl")?).await?,
            redis_identity: pki.issue("redis")?,
            identity,
            consul,
            pki,
        })
    }

    /// Creates a token with a policy of these rules.
    pub async fn create_token(&self, rules: &str) -> Result<Token> {
        create_token(&self.consul, rules).await
    }

    /// Deletes a token.
    pub async fn revoke(&self, token: &Token) -> Result<()> {
        self.consul
            .request(Method::DELETE, &format!("acl/token/{}", token.accessor))
            .send()
            .await?
            .error_for_status()?;
        Ok(())
    }

    /// Writes the file from which agents read their token.
    pub fn write_token(&self, token: &Token) -> Result<PathBuf> {
        self.consul.workspace().write("token", format!("{}\n", token.secret))
    }

    /// Writes the file from which agents read their password.
    pub fn write_password(&self, password: &str) -> Result<PathBuf> {
        self.consul.workspace().write("password", format!("{password}\n"))
    }

    /// The shipped users for this server, with their passwords, and the shipped hardening.
    pub fn redis_conf(&self, server: Server) -> Result<String> {
        let users = example(match server {
            Server::Redis62 => "redis/users.conf",
            Server::Redis72 => "redis/users-redis-7.conf",
            Server::Redis8 => "redis/users-redis-8.4.conf",
            Server::Valkey9 => "redis/users-valkey-9.conf",
        })?;
        self.with_passwords(users)
    }

    /// A file like those in example/redis/ with the passwords filled in, and the shipped hardening.
    pub fn with_passwords(&self, users: String) -> Result<String> {
        let Passwords { agent, replication, app, admin } = &self.passwords;
        let users = [("AGENT", agent), ("REPLICATION", replication), ("APP", app), ("ADMIN", admin)]
            .into_iter()
            .fold(users, |users, (user, password)| users.replace(&format!("{user}_PASSWORD"), password));
        Ok(users + &example("redis/hardening.conf")?)
    }

    /// What it takes to connect to Redis as one of the users.
    pub fn access(&self, user: &str, password: &str) -> Access {
        let login = Login { user: user.into(), password: password.into() };
        Access { tls: Some(self.redis_identity.clone()), login: Some(login) }
    }

    /// A cluster with no spec and no nodes yet, whose agents and operator commands each have their own rights.
    pub fn cluster(&self, server: Server, attache: impl AsRef<Path>) -> Result<Cluster> {
        let mut cluster = self.operator(Cluster::on(self.consul.clone(), CLUSTER, attache))?;
        let (access, users) = (self.access("admin", &self.passwords.admin), Some(self.redis_conf(server)?));
        cluster.defaults.redis = RedisConfig { server, access, users, ..RedisConfig::default() };
        let flags = &mut cluster.defaults.flags;
        flags.set("--consul-token-file", self.write_token(&self.token)?).set("--redis-username", "attache");
        flags.set("--redis-password-file", self.write_password(&self.passwords.agent)?);
        flags.identity("consul", &self.identity).identity("redis", &self.identity);
        Ok(cluster)
    }

    /// Starts Nomad, and stores the secrets for the shipped job in a Nomad variable. The job is not yet submitted.
    pub async fn job(&self, attache: &Path) -> Result<Job> {
        self.equip(Job::on(self.consul.clone(), CLUSTER, attache).await?).await
    }

    /// Like [`job`](Self::job), for a job that the caller has made on this Consul.
    pub async fn equip(&self, mut job: Job) -> Result<Job> {
        job.operator = self.operator(job.operator)?;
        job.access = self.access("admin", &self.passwords.admin);
        let mut items = vec![
            (
                "redis_conf".to_owned(),
                self.consul.workspace().write("users.conf", self.redis_conf(Server::default())?)?,
            ),
            ("redis_password".to_owned(), self.write_password(&self.passwords.agent)?),
            ("consul_token".to_owned(), self.write_token(&self.token)?),
        ];
        for (server, identity) in [("redis", &self.redis_identity), ("consul", &self.identity)] {
            let files = [("ca", &identity.ca_file), ("cert", &identity.cert_file), ("key", &identity.key_file)];
            items.extend(files.map(|(item, file)| (format!("{server}_{item}"), file.clone())));
        }
        let mut put = vec!["var".to_owned(), "put".into(), "-out=none".into(), format!("nomad/jobs/{CLUSTER}")];
        put.extend(items.iter().map(|(item, file)| format!("{item}=@{}", file.display())));
        job.nomad.cli(&put).await?.success()?;
        job.variables.remove("insecure");
        job.variables.insert("secrets", json!(items.iter().map(|(item, _)| item).collect::<Vec<_>>()).to_string());
        Ok(job)
    }

    /// The file from which operator commands read their token.
    pub fn operator_token_file(&self) -> Result<PathBuf> {
        self.consul.workspace().write("operator-token", &self.operator_token.secret)
    }

    fn operator(&self, mut cluster: Cluster) -> Result<Cluster> {
        cluster.consul_flags.set("--consul-token-file", self.operator_token_file()?);
        Ok(cluster)
    }
}

/// A file under example/.
pub fn example(path: &str) -> Result<String> {
    fs::read_to_string(checkout().join("example").join(path)).with_context(|| format!("reading example/{path}"))
}

async fn create_token(consul: &Consul, rules: &str) -> Result<Token> {
    let create = async |path, body: Value| {
        let response = consul.request(Method::PUT, path).json(&body).send().await?;
        ensure!(response.status().is_success(), "Consul refused {path}: {}", response.text().await?);
        Ok(response)
    };
    let name = consul.workspace().next_name("policy");
    create("acl/policy", json!({ "Name": name, "Rules": rules })).await?;
    Ok(create("acl/token", json!({ "Policies": [{ "Name": name }] })).await?.json().await?)
}
