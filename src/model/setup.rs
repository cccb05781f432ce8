//! What a node was given besides its keys, and what clients notice if one node has it and another does not.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::text::display_as_serialized;

/// Stands for a text that may be long or secret. It can be compared within one process, and is never shown or stored.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest(pub u64);

impl std::fmt::Debug for Digest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("…")
    }
}

/// A node's users, modules, libraries, indexes and settings. `None` is what was not read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Setup {
    /// A user's details are missing where the agent may list only names.
    pub users: Option<BTreeMap<String, Option<User>>>,
    /// Each with its version.
    pub modules: Option<BTreeMap<String, String>>,
    /// Each function library with its code.
    pub libraries: Option<BTreeMap<String, Digest>>,
    /// Known without any right.
    pub library_count: u64,
    pub indexes: Option<BTreeSet<String>>,
    pub settings: BTreeMap<Setting, String>,
    /// `min-replicas-to-write` is above 0. Known without any right.
    pub needs_replicas: bool,
    /// It takes commands from a client that has not logged in.
    pub is_open: bool,
    /// What the agent's user was refused.
    pub denied: BTreeSet<Right>,
}

impl Setup {
    pub fn number(&self, setting: Setting) -> Option<u64> {
        self.settings.get(&setting)?.parse().ok()
    }
}

/// One ACL user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct User {
    pub rules: Digest,
    pub passwords: Digest,
}

/// A setting that attache reads. None holds a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Setting {
    MaxmemoryPolicy,
    NotifyKeyspaceEvents,
    ProtoMaxBulkLen,
    ClientQueryBufferLimit,
    Timeout,
    LuaTimeLimit,
    ClusterDatabases,
    ClusterRequireFullCoverage,
    ClusterAllowReadsWhenDown,
    ClusterPreferredEndpointType,
    MinReplicasToWrite,
    ReplicaServeStaleData,
    Save,
    StopWritesOnBgsaveError,
    ClientOutputBufferLimit,
    ReplTimeout,
    ReplPingReplicaPeriod,
}

impl Setting {
    /// Those that change what clients see. The others explain or foretell trouble.
    pub const COMPARED: [Self; 12] = [
        Self::MaxmemoryPolicy,
        Self::NotifyKeyspaceEvents,
        Self::ProtoMaxBulkLen,
        Self::ClientQueryBufferLimit,
        Self::Timeout,
        Self::LuaTimeLimit,
        Self::ClusterDatabases,
        Self::ClusterRequireFullCoverage,
        Self::ClusterAllowReadsWhenDown,
        Self::ClusterPreferredEndpointType,
        Self::MinReplicasToWrite,
        Self::ReplicaServeStaleData,
    ];
}

display_as_serialized!(Setting);

/// A right that the agent can do without. Each is written as an ACL rule names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Right {
    #[serde(rename = "acl|users")]
    AclUsers,
    #[serde(rename = "acl|list")]
    AclList,
    #[serde(rename = "config|get")]
    ConfigGet,
    #[serde(rename = "function|list")]
    FunctionList,
    #[serde(rename = "function|dump")]
    FunctionDump,
    #[serde(rename = "ft._list")]
    IndexList,
    #[serde(rename = "bgsave")]
    Bgsave,
    #[serde(rename = "bgrewriteaof")]
    Bgrewriteaof,
    #[serde(rename = "flushall")]
    Flushall,
    #[serde(rename = "config|set")]
    ConfigSet,
    #[serde(rename = "acl|setuser")]
    AclSetuser,
    /// A right that a newer release added.
    #[serde(other)]
    Unknown,
}

impl Right {
    /// What is not done without it.
    pub fn purpose(self) -> &'static str {
        match self {
            Self::AclUsers => "checking that all nodes have the same users",
            Self::AclList => "comparing the users' rules and passwords",
            Self::ConfigGet => "comparing and checking the servers' settings",
            Self::FunctionList => "comparing function libraries by name and code",
            Self::FunctionDump => "copying function libraries to new primaries, which takes +function|restore too",
            Self::IndexList => "comparing search indexes",
            Self::Bgsave => "emptying the dump of a node that it resets",
            Self::Bgrewriteaof => "emptying the append-only file of a node that it resets",
            Self::Flushall => "emptying a former node that returns as a primary with old keys",
            Self::ConfigSet => "changing settings, and loading renewed certificates, while the nodes run",
            Self::AclSetuser => "changing users and passwords while the nodes run",
            Self::Unknown => "a check of a newer release",
        }
    }
}

display_as_serialized!(Right);
