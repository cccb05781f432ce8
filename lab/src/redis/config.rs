//! The settings of a server, and the redis.conf that they make.

use std::time::Duration;

use super::connection::Access;
use crate::servers::Server;

/// Which name of loopback a server goes by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Host {
    #[default]
    Ipv4,
    Ipv6,
    /// `localhost`. The server listens on IPv4.
    Name,
}

impl Host {
    pub(super) fn name(self) -> &'static str {
        if self == Self::Name { "localhost" } else { self.ip() }
    }

    pub(super) fn ip(self) -> &'static str {
        if self == Self::Ipv6 { "::1" } else { "127.0.0.1" }
    }
}

/// How a server is set up. The default is Redis 7.2 on IPv4, with a node timeout of 5 s and no persistence.
#[derive(Clone, Debug)]
pub struct RedisConfig {
    pub server: Server,
    pub host: Host,
    pub node_timeout: Duration,
    /// Keep an append-only file, so that keys survive a restart.
    pub persistent: bool,
    /// What the server demands of its clients and its peers, and so what the lab connects with.
    pub access: Access,
    /// The lines that define the users, in place of one user for `access` that may do everything.
    pub users: Option<String>,
    /// Unless it is zero, the server announces a proxy that delays every byte by so much, each way. Other agents,
    /// replicas, `MIGRATE` and clients go through that; the node's own agent, the lab and the cluster bus do not.
    pub delay: Duration,
    /// Lines added at the end of redis.conf, where they override the lab's.
    pub extra: Vec<String>,
}

impl Default for RedisConfig {
    fn default() -> Self {
        Self {
            server: Server::default(),
            host: Host::default(),
            node_timeout: Duration::from_secs(5),
            persistent: false,
            access: Access::default(),
            users: None,
            delay: Duration::ZERO,
            extra: Vec::new(),
        }
    }
}

impl RedisConfig {
    pub(super) fn render(&self, port: u16, bus_port: u16) -> String {
        let mut lines = vec![
            format!("bind {}", self.host.ip()),
            "save \"\"".into(),
            format!("appendonly {}", if self.persistent { "yes" } else { "no" }),
            // Otherwise Redis puts off writing the file while a sync is pending, and a kill loses acknowledged writes.
            "appendfsync always".into(),
            "repl-diskless-sync-delay 0".into(),
            "cluster-enabled yes".into(),
            format!("cluster-announce-ip {}", self.host.ip()),
            format!("cluster-node-timeout {}", self.node_timeout.as_millis()),
            "cluster-allow-replica-migration no".into(),
        ];
        if self.server.has_free_bus_port() {
            lines.push(format!("cluster-port {bus_port}"));
        }
        match &self.access.tls {
            None => lines.push(format!("port {port}")),
            Some(identity) => lines.extend([
                "port 0\ntls-cluster yes\ntls-replication yes".into(),
                format!("tls-port {port}"),
                format!("tls-ca-cert-file {:?}", identity.ca_file),
                format!("tls-cert-file {:?}", identity.cert_file),
                format!("tls-key-file {:?}", identity.key_file),
            ]),
        }
        if let Some(users) = &self.users {
            lines.push(users.clone());
        } else if let Some(login) = &self.access.login {
            if login.user != "default" {
                lines.push("user default off".into());
            }
            lines.extend([
                format!("user {} on >{} ~* &* +@all", login.user, login.password),
                format!("masteruser {}", login.user),
                format!("masterauth {}", login.password),
            ]);
        }
        lines.extend(self.extra.iter().cloned());
        lines.join("\n") + "\n"
    }
}
