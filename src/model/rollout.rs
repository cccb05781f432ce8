//! What the record says of the settings: which are in force, and how far a change of them has come.

use std::collections::BTreeSet;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::{Address, AgentId, ProcessId, RedisSettings};

/// The agents follow this, and not the document, so a mistake there reaches no node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SettingsRollout {
    /// `None` also after a leader of the release before has written the record. Each agent then keeps what it has.
    pub in_force: Option<Revision>,
    pub trial: Option<Trial>,
    pub originals: Vec<Originals>,
}

/// The settings of one write of the document.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    /// That write's `ModifyIndex`.
    pub number: u64,
    pub settings: RedisSettings,
}

/// A change that not every node has taken.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trial {
    pub revision: Revision,
    pub stage: TrialStage,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TrialStage {
    /// This agent alone tries it, once one is fit to.
    First(Option<AgentId>),
    All,
    /// It is taken back everywhere, and not tried again until the document is written again.
    Refused {
        node: Address,
        why: SettingRefusal,
    },
}

/// Why a node does not take a setting. Each follows the node's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "kebab-case", tag = "cause")]
pub enum SettingRefusal {
    #[error("refuses {name}: {reply}")]
    Value { name: String, reply: String },
    #[error("holds {}, which is more than the maxmemory of {} that it would get", ByteSize(*used), ByteSize(*limit))]
    Memory { used: u64, limit: u64 },
    #[error("has no setting {name}, and nor has any other node")]
    Unknown { name: String },
    #[error("does not let its agent's user run CONFIG GET and CONFIG SET")]
    Denied,
    #[error("refuses them, for a reason that a newer release added")]
    #[serde(other)]
    Other,
}

/// The values that some servers had from redis.conf. A server forgets them, so they are kept for an agent that restarts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Originals {
    pub processes: BTreeSet<ProcessId>,
    pub values: RedisSettings,
}

impl SettingsRollout {
    pub fn is_unused(&self) -> bool {
        *self == Self::default()
    }

    /// The change that this agent is to try now.
    pub fn trial_for(&self, agent: &AgentId) -> Option<&Revision> {
        let Trial { revision, stage } = self.trial.as_ref()?;
        (*stage == TrialStage::All || *stage == TrialStage::First(Some(agent.clone()))).then_some(revision)
    }

    /// The number of the revision that this agent's node is to have. `None` while the first of all is being tried
    /// elsewhere, since a new cluster is not to be ready without it.
    pub fn due_at(&self, agent: &AgentId) -> Option<Due> {
        match self.trial_for(agent).or(self.in_force.as_ref()) {
            Some(revision) => Some(Due::Revision(revision.number)),
            None => self.trial.is_none().then_some(Due::Any),
        }
    }

    pub fn originals_of(&self, process: &ProcessId) -> Option<&RedisSettings> {
        self.originals.iter().find(|group| group.processes.contains(process)).map(|group| &group.values)
    }
}

/// Which settings a node is to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    Any,
    Revision(u64),
}
