//! The status documents that attache publishes, read as an outside program would read them.

use std::fmt;

use serde::Deserialize;
use serde_json::Value;

/// The leader's status, or an agent's. Index it for any field: `status["summary"]`.
#[derive(Clone, Debug)]
pub struct Status(pub Value);

/// A named reason why the cluster is not as wished.
#[derive(Clone, Debug, Deserialize)]
pub struct Condition {
    /// `blocking` or `warning`.
    pub severity: String,
    pub reason: String,
    pub message: String,
    pub remedy: String,
}

impl Status {
    /// Whether the leader calls the cluster converged.
    pub fn is_converged(&self) -> bool {
        self["converged"] == true
    }

    /// The primaries and replicas of the last good spec.
    pub fn desired(&self) -> Option<(usize, usize)> {
        let count = |name| usize::deserialize(&self["spec"][name]).ok();
        count("primaries").zip(count("replicas"))
    }

    /// All conditions, the gravest first.
    pub fn conditions(&self) -> Vec<Condition> {
        Vec::deserialize(&self["conditions"]).unwrap_or_default()
    }

    /// The first condition with this reason.
    pub fn condition(&self, reason: &str) -> Option<Condition> {
        self.conditions().into_iter().find(|condition| condition.reason == reason)
    }
}

impl std::ops::Index<&str> for Status {
    type Output = Value;

    fn index(&self, field: &str) -> &Value {
        &self.0[field]
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} at {}, led by {}", self["summary"], self["updated_at"], self["leader"])?;
        self.conditions().iter().try_for_each(|condition| writeln!(f, "{condition}"))
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {}. {}.", self.severity, self.reason, self.message, self.remedy)
    }
}
