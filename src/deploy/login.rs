//! What a client needs to get in, from the job's secret.

use anyhow::{Context, Result};

use super::secret_store::SecretStore;
use super::site::Site;
use super::users;
use crate::credentials::Secret;

pub struct ClientLogin {
    /// `None` for a cluster without users.
    pub password: Option<Secret>,
    pub tls: Option<ClientTls>,
}

pub struct ClientTls {
    pub ca: String,
    /// What the certificate is for, if not for every node's address.
    pub server_name: Option<String>,
    /// A certificate and its key, if the nodes ask for one.
    pub identity: Option<(String, Secret)>,
}

impl ClientLogin {
    /// With no `user`, it has just what TLS takes.
    pub async fn for_user(site: &Site, user: Option<&str>) -> Result<Self> {
        site.ensure_known()?;
        let variables = &site.variables;
        let user = user.filter(|_| variables.has_secret("redis_conf"));
        if user.is_none() && !variables.has_secret("redis_ca") {
            return Ok(Self { password: None, tls: None });
        }
        let store = SecretStore::of_cluster(site, variables)?;
        let (path, items) = (&store.path, store.read().await?);
        let item = |name| items.get(name).with_context(|| format!("{path} has no item {name}"));
        let password = |user: &str| {
            let file = users::file_in(&items).with_context(|| format!("in {path}"))?;
            users::password_of(&file, user).with_context(|| {
                let mut names: Vec<_> =
                    file.users.iter().filter(|(name, _)| users::password_of(&file, name).is_some()).collect();
                names.sort_by_key(|(_, line)| line.number);
                let names: Vec<_> = names.into_iter().map(|(name, _)| name.as_str()).collect();
                format!("{path} has no password for the user {user:.40?}; give --user one of: {}", names.join(", "))
            })
        };
        let tls = || {
            let identity = (item("redis_cert")?.to_owned(), Secret::new(item("redis_key")?));
            anyhow::Ok(ClientTls {
                ca: item("redis_ca")?.to_owned(),
                server_name: Some(variables.text("tls_server_name").to_owned()).filter(|name| !name.is_empty()),
                identity: (variables.text("tls_auth_clients") == "yes").then_some(identity),
            })
        };
        Ok(Self {
            password: user.map(password).transpose()?,
            tls: variables.has_secret("redis_ca").then(tls).transpose()?,
        })
    }
}
