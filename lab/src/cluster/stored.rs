//! What attache keeps in Consul besides its status: the history, the record and the agents' sessions.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use super::scheduler::Cluster;

/// One step in the history.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Event {
    /// In milliseconds since 1970.
    pub started_at: u64,
    pub duration_ms: u64,
    pub kind: String,
    pub what: String,
    pub why: String,
    /// `done`, `halted` or `failed`.
    pub outcome: String,
    pub error: Option<String>,
}

impl Cluster {
    /// The steps that have ended, the oldest first.
    pub async fn history(&self) -> Result<Vec<Event>> {
        let Some(text) = self.consul.get(&self.key("attache/history")).await? else { return Ok(Vec::new()) };
        Ok(Vec::deserialize(&serde_json::from_str::<Value>(&text)?["events"])?)
    }

    /// The failovers in the history.
    pub async fn failovers(&self) -> Result<Vec<Event>> {
        Ok(self.history().await?.into_iter().filter(|event| event.kind == "failover").collect())
    }

    /// The leader's record of the cluster.
    pub async fn record(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.consul.get(&self.key("attache/record")).await?.context("there is no record")?)?)
    }

    /// Destroys the session of a node's agent, which would otherwise outlive the agent by up to twenty seconds.
    pub async fn end_session(&self, node: usize) -> Result<()> {
        let members = self.consul.json(&format!("kv/{}?recurse", self.key("attache/members/"))).await?;
        for entry in members.as_array().into_iter().flatten() {
            let value = BASE64_STANDARD.decode(entry["Value"].as_str().unwrap_or_default())?;
            if serde_json::from_slice::<Value>(&value)?["address"] == self[node].redis.addr().to_string()
                && let Some(session) = entry["Session"].as_str()
            {
                let destroy = self.consul.request(Method::PUT, &format!("session/destroy/{session}"));
                destroy.send().await?.error_for_status()?;
            }
        }
        Ok(())
    }

    /// The same for several nodes.
    pub async fn end_sessions(&self, nodes: impl IntoIterator<Item = usize>) -> Result<()> {
        for node in nodes {
            self.end_session(node).await?;
        }
        Ok(())
    }
}
