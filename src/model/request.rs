//! What the operator commands ask of the leader.

use serde::{Deserialize, Serialize};

use super::{NodeId, SlotSet, Timestamp};

/// While this is stored, the leader changes nothing but to hand over on a stop or a crash, or to answer a request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pause {
    pub reason: String,
    pub since: Timestamp,
}

/// One order. The leader answers in place, and an answered request has no further effect.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// The record that it was made for.
    pub identity: NodeId,
    pub made_at: Timestamp,
    pub action: Action,
    pub answer: Option<Answer>,
}

/// What is asked. Each names the state that it was meant for, so that it cannot apply to a later one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    /// Promote the replica `to` in place of `from`; by a takeover if `from` does not answer.
    FailOver { from: NodeId, to: NodeId },
    /// Give these lost slots a new, empty owner.
    Recover {
        slots: SlotSet,
        /// The command goes on to fill them from files.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        restores: bool,
    },
}

/// How a request ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    Done,
    Refused(String),
}
