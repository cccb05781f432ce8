//! What can go wrong with a node, told apart well enough to name the remedy.

use crate::credentials::FileError;
use crate::model::{Absence, Address, Condition, Reason};

/// A failure at one node.
#[derive(Clone, Debug, thiserror::Error)]
#[error("Redis at {address}: {fault}")]
pub struct Error {
    pub address: Address,
    pub fault: Fault,
}

/// The kind of failure.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    #[error("the connection was refused")]
    Refused,
    #[error("no answer in time")]
    TimedOut,
    #[error("the connection failed: {0}")]
    Broken(String),
    #[error("TLS failed: {0}")]
    Tls(String),
    #[error("{0}")]
    TlsFile(FileError),
    #[error("{0}")]
    PasswordFile(FileError),
    #[error("the login was refused: {0}")]
    Auth(String),
    #[error("a permission is missing: {0}")]
    Permission(String),
    #[error("cluster mode is off")]
    ClusterModeOff,
    #[error("it is loading its data")]
    Loading,
    #[error("a script or a module keeps it busy: {0}")]
    Busy(String),
    #[error("it takes no more clients")]
    ClientLimit,
    #[error("it is in protected mode, and turns away clients from other hosts")]
    Protected,
    /// Any other error reply, such as `BUSYKEY` or `ERR`.
    #[error("{code} {detail}")]
    Reply { code: String, detail: String },
    #[error("its reply cannot be read: {0}")]
    Unreadable(String),
    #[error("the command was not sent, because this agent's lease has ended")]
    LeaseEnded,
    #[error("the command was not sent, because this agent has stalled since it last read the node")]
    TooLate,
    #[error("another agent is failing it over")]
    FailingOver,
    #[error("slots are moving there")]
    Moving,
}

impl From<redis::RedisError> for Fault {
    fn from(error: redis::RedisError) -> Self {
        let detail = error.detail().unwrap_or_default().to_owned();
        match error.code() {
            Some("NOAUTH" | "WRONGPASS") => Self::Auth(detail),
            Some("NOPERM") => Self::Permission(detail),
            Some("LOADING") => Self::Loading,
            Some("BUSY") => Self::Busy(detail.split('.').next().unwrap_or_default().to_owned()),
            Some("DENIED") => Self::Protected,
            Some(_) if detail.starts_with("max number of clients") => Self::ClientLimit,
            Some(_) if detail.contains("cluster support disabled") => Self::ClusterModeOff,
            // It was renamed away. The reply goes on with its arguments, and those of AUTH and MIGRATE hold the password.
            Some(_) if detail.starts_with("unknown command") => {
                Self::Permission(detail.split(", with args beginning").next().unwrap_or_default().to_owned())
            }
            Some(code) => Self::Reply { code: code.to_owned(), detail },
            None if error.is_timeout() => Self::TimedOut,
            None if error.is_io_error() => Self::Broken(error.to_string()),
            None => Self::Unreadable(error.to_string()),
        }
    }
}

impl Error {
    /// What this says about a node that was expected at the address.
    pub fn absence(&self) -> Absence {
        match self.fault {
            Fault::Refused => Absence::Refused,
            Fault::Loading => Absence::Loading,
            Fault::TimedOut | Fault::Broken(_) | Fault::LeaseEnded => Absence::Silent,
            _ => Absence::Barred,
        }
    }

    /// The failure with its remedy.
    pub fn condition(&self) -> Condition {
        let (reason, remedy) = match self.fault {
            Fault::Tls(_) | Fault::TlsFile(_) => (
                Reason::RedisTls,
                "Check that the CA file signed the server's certificate, that the certificate names this host, \
                 and that the server trusts ours",
            ),
            Fault::Auth(_) | Fault::PasswordFile(_) => {
                (Reason::RedisAuth, "Check --redis-username and --redis-password-file against the server's ACL")
            }
            Fault::Permission(_) => (
                Reason::RedisPermission,
                "Grant it to the agent's user in the server's ACL, and do not rename the command",
            ),
            Fault::ClusterModeOff => {
                (Reason::ClusterModeOff, "The node is left untouched. Start it with `cluster-enabled yes`")
            }
            Fault::Loading => {
                (Reason::NodeLoading, "Wait for it to finish; `INFO persistence` there shows how far it is")
            }
            Fault::Busy(_) => (
                Reason::NodeBusy,
                "Wait, or end a script that has written nothing with `SCRIPT KILL` or `FUNCTION KILL`. A restart would \
                 lose what the node has not saved",
            ),
            Fault::ClientLimit => {
                (Reason::ClientsRefused, "Close clients that are idle or leaked, or raise maxclients there")
            }
            Fault::Protected => (Reason::ClientsRefused, "Give it passwords, or set `protected-mode no`"),
            Fault::TimedOut => (
                Reason::RedisUnreachable,
                "Check that the server is not stalled; if it takes no TLS, leave out --redis-ca-file",
            ),
            Fault::Broken(_) => (
                Reason::RedisUnreachable,
                "Check that the server runs there; if it takes only TLS, give --redis-ca-file",
            ),
            _ => (Reason::RedisUnreachable, "Check that the server runs there, and read its log"),
        };
        reason.blocks(self.to_string().trim_end_matches('.'), remedy)
    }
}
