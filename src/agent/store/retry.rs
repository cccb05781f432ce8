//! One task's dealings with Consul: shows its failure from the first attempt, backs off, and gives up if told to.

use crate::agent::state::{Agent, ConsulTask};
use crate::consul::{Error, Retry};

pub struct ConsulRetry<'a> {
    agent: &'a Agent,
    task: ConsulTask,
    retry: Retry,
}

impl<'a> ConsulRetry<'a> {
    pub fn new(agent: &'a Agent, task: ConsulTask) -> Self {
        Self { agent, task, retry: Retry::new(agent.config.retry) }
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
            .send_if_modified(|troubles| troubles.insert(self.task, condition.clone()).as_ref() != Some(&condition));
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
        self.agent.troubles.send_if_modified(|troubles| troubles.remove(&self.task).is_some());
    }
}

impl Drop for ConsulRetry<'_> {
    fn drop(&mut self) {
        self.clear();
    }
}
