//! What an agent knows of its own node.

use tokio::time::Instant;

use crate::model::{Condition, Start};
use crate::observe::Reading;
use crate::redis::{Error, Fault};

/// What is known of the agent's own node.
#[derive(Clone, Default)]
pub struct OwnNode {
    /// Its last answer, however old.
    pub last: Option<Reading>,
    pub start: Option<Start>,
    /// Why it has not answered since, and since when.
    pub silence: Option<(Error, Instant)>,
    /// Why its process has ended, in its own words.
    pub last_words: Option<String>,
    /// Commands that the agent may not run.
    pub denied: Option<Error>,
    /// It has died, and its role is being handed over.
    pub handing_over: bool,
    /// When it was last seen to ask for votes. An election from before the agent looked counts as just held.
    pub election_called_at: Option<Instant>,
}

impl OwnNode {
    /// Its answer, if it answers.
    pub fn now(&self) -> Option<&Reading> {
        self.last.as_ref().filter(|_| self.silence.is_none())
    }

    /// It has not answered yet, but runs, or may.
    pub fn is_awaited(&self) -> bool {
        self.last.is_none()
            && self
                .error()
                .is_none_or(|error| matches!(error.fault, Fault::TimedOut | Fault::Busy(_) | Fault::ClientLimit))
    }

    /// What keeps the agent from using it.
    pub fn error(&self) -> Option<&Error> {
        self.silence.as_ref().map(|(error, _)| error).or(self.denied.as_ref())
    }

    /// The same, with its remedy.
    pub fn problem(&self) -> Option<Condition> {
        let problem = self.error()?.condition();
        Some(match &self.last_words {
            Some(words) => Condition {
                message: format!("{}; it ended with: {words}", problem.message),
                remedy: "Mend what Redis says. If that is a line of its configuration, correct the job's redis_config"
                    .into(),
                ..problem
            },
            None => problem,
        })
    }
}
