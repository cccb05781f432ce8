//! What the commands that back up and restore leave in Consul for the leader.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::text::display_as_serialized;
use super::{Census, Fall, NodeId, SlotSet, Timestamp};

/// The latest backup that was finished.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastBackup {
    pub id: String,
    /// As `--from` takes it.
    pub location: String,
    pub taken_at: Timestamp,
    pub one_instant: bool,
    #[serde(default)]
    pub keys: Census,
    /// Present if this backup was taken after a steep fall in keys.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fuller: Option<Fuller>,
}

/// An earlier backup in the same place, from before a steep fall in keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fuller {
    pub id: String,
    pub keys: Census,
}

impl LastBackup {
    /// The backup since which the keys have fallen steeply to what they are `now`, if they have.
    pub fn fall_to(&self, now: &Census) -> Option<(&str, Fall)> {
        let fuller = self.fuller.iter().map(|fuller| (&fuller.id, &fuller.keys));
        fuller.chain([(&self.id, &self.keys)]).find_map(|(id, keys)| Some((id.as_str(), keys.fall_to(now)?)))
    }
}

/// While a command's session holds this, no move and no planned failover starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub work: Work,
    /// The machine that the command runs on.
    pub host: String,
}

/// What a command holds the cluster still for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Work {
    Backup,
    Restore,
    /// Work that a newer release added.
    #[serde(other)]
    Command,
}

display_as_serialized!(Work);

/// A restore that has begun and not ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restore {
    /// As `--from` takes it.
    pub location: String,
    /// The backup's ID; `None` for a single file.
    pub id: Option<String>,
    pub scope: Scope,
    /// The files whose keys have all reached their owners' replicas.
    pub files_done: Vec<String>,
    /// The primaries that took those keys, each as the run of its process and its epoch.
    #[serde(default)]
    pub written_by: Vec<(String, u64)>,
    /// The nodes that lost slots were lost with. If one is back with them, no key is missing.
    #[serde(default)]
    pub lost_with: Vec<NodeId>,
}

/// Which keys a restore writes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    /// All, into a cluster that was empty.
    Fill,
    /// All, in place of those of the same names.
    Replace,
    /// Those that do not exist.
    Missing,
    /// Those of these slots that do not exist.
    Lost(SlotSet),
}

impl Restore {
    /// The command that goes on with it.
    pub fn command(&self) -> String {
        let (from, id) = (quoted(&self.location), self.id.as_deref().map(|id| format!(" --id {}", quoted(id))));
        let id = id.unwrap_or_default();
        match self.scope {
            Scope::Fill => format!("attache restore --from {from}{id}"),
            Scope::Replace => format!("attache restore --from {from}{id} --replace"),
            Scope::Missing => format!("attache restore --from {from}{id} --missing"),
            Scope::Lost(_) => format!("attache recover --accept-data-loss --from {from}{id}"),
        }
    }
}

impl Scope {
    /// The slots whose keys are written.
    pub fn slots(&self) -> SlotSet {
        match self {
            Self::Lost(slots) => slots.clone(),
            Self::Fill | Self::Replace | Self::Missing => SlotSet::all(),
        }
    }
}

/// The word as a shell must be given it.
pub fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into_owned()
}

/// What the planner knows of backups.
#[derive(Clone, Debug, Default)]
pub struct Backups {
    /// With its age.
    pub last: Option<(LastBackup, Duration)>,
    pub hold: Option<Hold>,
    pub restore: Option<Restore>,
}
