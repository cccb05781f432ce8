//! The flags by which a command logs in to the nodes.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::exit::with_remedy;
use crate::consul::{Key, Store};
use crate::credentials::{Tls, TlsFiles};
use crate::deploy::{ClientLogin, ClientTls, Site, Variables};
use crate::redis::Settings;

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Redis")]
pub struct RedisFlags {
    /// The ACL user [default: default]
    #[arg(long, env = "ATTACHE_REDIS_USERNAME", value_name = "USER", requires = "redis_password_file")]
    redis_username: Option<String>,
    /// A file with the user's password
    #[arg(long, env = "ATTACHE_REDIS_PASSWORD_FILE", value_name = "FILE")]
    redis_password_file: Option<PathBuf>,
    /// The authority of the nodes' certificates; turns TLS on
    #[arg(long, env = "ATTACHE_REDIS_CA_FILE", value_name = "FILE")]
    redis_ca_file: Option<PathBuf>,
    /// The client certificate
    #[arg(long, env = "ATTACHE_REDIS_CERT_FILE", value_name = "FILE", requires_all = ["redis_key_file", "redis_ca_file"])]
    redis_cert_file: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, env = "ATTACHE_REDIS_KEY_FILE", value_name = "FILE", requires = "redis_cert_file")]
    redis_key_file: Option<PathBuf>,
    /// The name in every node's certificate, if not the host that is dialled
    #[arg(long, env = "ATTACHE_REDIS_TLS_SERVER_NAME", value_name = "NAME", requires = "redis_ca_file")]
    redis_tls_server_name: Option<String>,
}

/// Holds secrets for as long as a command runs. Only this user can enter it.
pub struct SecretFiles(TempDir);

impl SecretFiles {
    pub fn new() -> Result<Self> {
        let folder = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir();
        folder.map(Self).context("cannot make a temporary folder; set TMPDIR")
    }

    pub fn keep(&self, name: &str, contents: &str) -> Result<PathBuf> {
        let path = self.0.path().join(name);
        std::fs::write(&path, contents).with_context(|| format!("cannot write {}; set TMPDIR", path.display()))?;
        Ok(path)
    }
}

/// The cluster as `attache up` has made it, and how `user` gets in.
pub async fn look_up(store: Store, user: &str) -> Result<(Site, ClientLogin)> {
    let site = Site::read(store, None).await.map_err(with_remedy)?;
    let login = ClientLogin::for_user(&site, Some(user)).await.map_err(with_remedy)?;
    Ok((site, login))
}

impl RedisFlags {
    /// If no flag is given, logs in as `user` with the secrets that `attache up` has made.
    pub async fn complete(&mut self, store: &Store, user: &str) -> Result<Option<SecretFiles>> {
        if self.redis_password_file.is_some() || self.redis_ca_file.is_some() {
            return Ok(None);
        }
        // Whatever is wrong with Consul, the command itself meets it and waits for it.
        let stored = store.read::<Variables>(Key::Job, 0).await.unwrap_or_default();
        if !stored.get().is_some_and(|variables| variables.has_secret("redis_ca") || !variables.flag("insecure")) {
            return Ok(None);
        }
        let (_, login) =
            look_up(store.clone(), user).await.context("no --redis-password-file is given, so Nomad is asked")?;
        self.take(user, login).map(Some)
    }

    /// Sets the flags by which `user` gets in. They name files, which last as long as the result.
    pub fn take(&mut self, user: &str, login: ClientLogin) -> Result<SecretFiles> {
        let secret_files = SecretFiles::new()?;
        if let Some(password) = &login.password {
            self.redis_username = Some(user.to_owned());
            self.redis_password_file = Some(secret_files.keep("password", password.expose())?);
        }
        if let Some(ClientTls { ca, server_name, identity }) = login.tls {
            (self.redis_ca_file, self.redis_tls_server_name) = (Some(secret_files.keep("ca", &ca)?), server_name);
            if let Some((certificate, key)) = identity {
                self.redis_cert_file = Some(secret_files.keep("certificate", &certificate)?);
                self.redis_key_file = Some(secret_files.keep("key", key.expose())?);
            }
        }
        Ok(secret_files)
    }

    pub fn settings(self) -> Settings {
        let tls = self.redis_ca_file.map(|authority| {
            let identity = self.redis_cert_file.zip(self.redis_key_file);
            Tls::new(TlsFiles { authorities: vec![authority], identity, server_name: self.redis_tls_server_name })
        });
        Settings { username: self.redis_username, password_file: self.redis_password_file, tls }
    }
}
