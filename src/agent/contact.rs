//! One task's dealings with Consul: shows its failure from the first attempt, backs off, and gives up if told to.

use super::state::Agent;
use crate::consul::{Error, Retry};

/// What a task wants of Consul.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Errand {
    Spec,
    Session,
    Lock,
    Candidacy,
    Record,
    Roster,
    Services,
    /// The roster, as a leaving agent watches it.
    Farewell,
}

pub struct Contact<'a> {
    agent: &'a Agent,
    errand: Errand,
    retry: Retry,
}

impl<'a> Contact<'a> {
    pub fn new(agent: &'a Agent, errand: Errand) -> Self {
        Self { agent, errand, retry: Retry::new(agent.config.retry) }
    }

    /// Gives the result of a request that succeeded. After one that failed, it waits until the next is due.
    pub async fn check<T>(&mut self, result: Result<T, Error>) -> Option<T> {
        let error = match result {
            Ok(value) => {
                self.retry.succeeded();
                self.clear();
                return Some(value);
            }
            Err(error) => error,
        };
        let condition = error.condition();
        self.agent
            .troubles
            .send_if_modified(|troubles| troubles.insert(self.errand, condition.clone()).as_ref() != Some(&condition));
        match self.retry.failed() {
            Some(wait) => tokio::time::sleep(wait).await,
            None => {
                self.agent.given_up.send_replace(Some(condition));
                tokio::time::sleep(self.agent.config.retry.max).await;
            }
        }
        None
    }

    fn clear(&self) {
        self.agent.troubles.send_if_modified(|troubles| troubles.remove(&self.errand).is_some());
    }
}

impl Drop for Contact<'_> {
    fn drop(&mut self) {
        self.clear();
    }
}
