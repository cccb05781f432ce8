//! What can go wrong with Consul, told apart well enough to name the remedy.

use crate::credentials::FileError;
use crate::model::{Condition, Reason};

/// A request that failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("Consul at {address} cannot be reached: {cause}")]
    Unreachable { address: String, cause: String },
    #[error("TLS to Consul at {address} failed: {cause}")]
    Tls { address: String, cause: String },
    #[error("the token for Consul cannot be read: {0}")]
    TokenFile(FileError),
    #[error("the token for Consul has a character that no token has")]
    BadToken,
    #[error("Consul at {address} denied access to {resource}: {cause}")]
    Denied { address: String, resource: String, cause: String },
    #[error("Consul at {address} has no path to the datacenter {datacenter:?}")]
    Datacenter { address: String, datacenter: String },
    #[error("Consul at {address} answered {status} for {resource}: {cause}")]
    Unexpected { address: String, resource: String, status: u16, cause: String },
    #[error(
        "Consul at {address} gives no session with the TTL of 10 s that an agent needs, because its session_ttl_min \
         is higher: {cause}"
    )]
    SessionTtl { address: String, cause: String },
    #[error("{key} cannot be read: {cause}")]
    Unreadable { key: String, cause: String },
}

impl Error {
    /// The failure with its remedy.
    pub fn condition(&self) -> Condition {
        let (reason, remedy) = match self {
            Self::Unexpected { status, cause, .. } if *status == 429 || cause.contains("rate limit") => (
                Reason::ConsulUnreachable,
                "Raise Consul's limits.http_max_conns_per_client or limits.request_limits, or give each host its own \
                 Consul agent",
            ),
            Self::Unexpected { status: 413, .. } => (
                Reason::ConsulUnreachable,
                "The value is too large for it. Set Consul's limits.kv_max_value_size and limits.txn_max_req_len to their default \
                 of 512 KiB or more; beyond 1 MiB, shorten --host and --zone instead",
            ),
            Self::SessionTtl { .. } => (
                Reason::ConsulUnreachable,
                "Set session_ttl_min to 10s, which is its default, on every Consul server, and restart them in turn",
            ),
            Self::Unexpected { cause, .. } if cause.contains("Missing node registration") => (
                Reason::ConsulDatacenter,
                "Point --consul-addr at a Consul agent that has joined the cluster's own datacenter; a session needs one",
            ),
            Self::Unexpected { status, cause, .. } if *status < 500 || cause.contains("invalid key name") => (
                Reason::ConsulUnreachable,
                "Check that --consul-addr is Consul's HTTP API, and that the cluster's name is one that it allows in a key",
            ),
            // Consul closes a connection that is over its limit without a word.
            Self::Unreachable { cause, .. }
                if ["reset", "closed", "Broken pipe"].iter().any(|word| cause.contains(word)) =>
            {
                (
                    Reason::ConsulUnreachable,
                    "Check that Consul runs. If many agents share it, raise its limits.http_max_conns_per_client: each \
                 agent holds about three connections",
                )
            }
            Self::Unreachable { .. } | Self::Unexpected { .. } => {
                (Reason::ConsulUnreachable, "Check --consul-addr, and that Consul runs and has a leader")
            }
            Self::Tls { .. } => (
                Reason::ConsulTls,
                "Check the scheme of --consul-addr, that the CA file signed Consul's certificate, that the \
                 certificate names this host, and that Consul trusts ours",
            ),
            Self::TokenFile(_) | Self::BadToken | Self::Denied { .. } => {
                (Reason::ConsulDenied, "Give a token whose policy allows it, by --consul-token-file")
            }
            Self::Datacenter { .. } => {
                (Reason::ConsulDatacenter, "Correct --consul-datacenter, or leave it out to use the Consul agent's own")
            }
            Self::Unreadable { .. } => (
                Reason::UnreadableValue,
                "It is left as it is. Run the release of attache that wrote it, or delete the key",
            ),
        };
        reason.blocks(self.to_string(), remedy)
    }
}
