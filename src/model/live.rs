//! What an agent reports of its node's settings, users and certificate. It holds no password, and nothing made from one.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::rollout::Due;
use super::text::display_as_serialized;
use super::{AgentId, ProcessId, RedisSettings, Right, SettingRefusal, SettingsRollout};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LiveState {
    #[serde(skip_serializing_if = "is_default")]
    pub holds_for: HoldsFor,
    #[serde(skip_serializing_if = "is_default")]
    pub settings: SettingsState,
    /// `None` if the agent has no users file.
    #[serde(skip_serializing_if = "is_default")]
    pub users: Option<UsersState>,
    /// `None` without TLS.
    #[serde(skip_serializing_if = "is_default")]
    pub certificate: Option<CertificateState>,
    /// Which of the rights for these changes the agent lacks. `None` if it has had no reason to try them.
    #[serde(skip_serializing_if = "is_default")]
    pub denied: Option<BTreeSet<Right>>,
    /// Its node does not take what the agent's password file holds now.
    #[serde(skip_serializing_if = "is_default")]
    pub is_password_refused: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A server loses its settings when it restarts, so a report is about one process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HoldsFor {
    /// There are neither settings nor users to keep.
    #[default]
    AnyProcess,
    Process(ProcessId),
    NoneYet,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SettingsState {
    /// The number of the revision that the node has taken, or refused.
    pub revision: u64,
    pub refusal: Option<SettingRefusal>,
    /// Those that its release does not have.
    pub unknown: BTreeSet<String>,
    pub originals: RedisSettings,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct UsersState {
    /// The index or version of the secret whose users the node has, if the file names that.
    pub revision: Option<u64>,
    /// The earlier logins of the agents and the replicas still work there, since not every node has the new ones.
    pub keeps_old_logins: bool,
    /// Why the file as it is now has changed nothing.
    pub refusal: Option<UsersRefusal>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsersRefusal {
    pub revision: Option<u64>,
    pub why: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CertificateState {
    /// Of the certificate that the node presents.
    pub fingerprint: String,
    /// Why it does not have its files as they are now.
    pub problem: Option<String>,
}

/// What a node can be behind in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LiveChange {
    Settings,
    Users,
    Certificate,
    /// One that a newer release added.
    #[serde(other)]
    Unknown,
}

display_as_serialized!(LiveChange);

impl LiveChange {
    pub const ALL: [Self; 3] = [Self::Settings, Self::Users, Self::Certificate];
}

impl LiveState {
    /// Whether the agent has dealt with this revision on this process, for better or worse.
    pub fn has_tried(&self, revision: u64, process: &ProcessId) -> bool {
        self.is_about(process) && self.settings.revision == revision
    }

    /// Whether this process of the agent's node has the present settings and users.
    pub fn is_current(&self, agent: &AgentId, process: &ProcessId, rollout: &SettingsRollout) -> bool {
        match rollout.due_at(agent) {
            Some(Due::Revision(number)) => self.has_tried(number, process) && self.settings.refusal.is_none(),
            Some(Due::Any) => self.is_about(process),
            None => false,
        }
    }

    pub fn lacks(&self, right: Right) -> bool {
        self.denied.as_ref().is_some_and(|denied| denied.contains(&right))
    }

    fn is_about(&self, process: &ProcessId) -> bool {
        match &self.holds_for {
            HoldsFor::AnyProcess => true,
            HoldsFor::Process(own) => own == process,
            HoldsFor::NoneYet => false,
        }
    }
}
