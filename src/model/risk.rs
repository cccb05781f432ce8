//! Trouble to come, which only the leader can see and only `doctor` shows.

use serde::{Deserialize, Serialize};

use super::text::display_as_serialized;

/// One finding of `doctor` that the leader has worked out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Risk {
    pub name: RiskName,
    /// Without a full stop, like the remedy.
    pub message: String,
    pub remedy: String,
}

/// The names are public.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RiskName {
    /// A setting will turn a planned change into an outage.
    RiskySetting,
    Disk,
    Connections,
    /// A risk that a newer release added.
    #[serde(other)]
    Unknown,
}

impl RiskName {
    pub const ALL: [Self; 3] = [Self::RiskySetting, Self::Disk, Self::Connections];

    pub fn because(self, message: impl Into<String>, remedy: impl Into<String>) -> Risk {
        Risk { name: self, message: message.into(), remedy: remedy.into() }
    }
}

display_as_serialized!(RiskName);
