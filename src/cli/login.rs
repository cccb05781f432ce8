//! The flags by which a command logs in to the nodes.

use std::path::PathBuf;

use crate::credentials::{Tls, TlsFiles};
use crate::redis::Settings;

#[derive(clap::Args)]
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

impl RedisFlags {
    pub fn settings(self) -> Settings {
        let tls = self.redis_ca_file.map(|authority| {
            let identity = self.redis_cert_file.zip(self.redis_key_file);
            Tls::new(TlsFiles { authorities: vec![authority], identity, server_name: self.redis_tls_server_name })
        });
        Settings { username: self.redis_username, password_file: self.redis_password_file, tls }
    }
}
