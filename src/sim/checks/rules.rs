//! The safety rules, by name.

use std::fmt;

use crate::model::Step;
use crate::sim::redis::Id;

/// What a run can break.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    OneCluster,
    OnlyCopy,
    MakeBeforeBreak,
    OneActor,
    AbsenceIsNotDeath,
    NoSpecNoChange,
    HealthLasts,
    PlanOnAgreement,
    NoWorseThanRedis,
    /// `drained` and `converged` are true when they are reported.
    TrueStatus,
    /// No acknowledged write is lost, but for what a crash explains.
    Promise,
    /// Once the trouble stops, the cluster converges and the leader comes to rest.
    Convergence,
}

#[derive(Debug)]
pub struct Violation {
    pub rule: Rule,
    pub what: String,
}

pub type Verdict = Result<(), Violation>;

impl Rule {
    pub fn broken(self, what: impl Into<String>) -> Verdict {
        Err(Violation { rule: self, what: what.into() })
    }

    pub fn unless(self, holds: bool, step: &Step, otherwise: &str) -> Verdict {
        if holds { Ok(()) } else { self.broken(format!("{}, though {otherwise}", describe(step))) }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.rule, self.what)
    }
}

pub fn describe(step: &Step) -> String {
    step.describe(|node| format!("{:?}", Id::from(node)))
}
