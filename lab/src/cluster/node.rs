//! One allocation: a Redis, its agent, and where the scheduler has placed them.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::agent::{Agent, Flags};
use crate::redis::{Redis, RedisConfig};
use crate::workspace::Workspace;

/// What a node is made with.
#[derive(Clone, Debug)]
pub struct NodeConfig {
    pub redis: RedisConfig,
    /// The allocation index. By default, the lowest that no running node has.
    pub index: Option<usize>,
    /// By default, a host of its own.
    pub host: Option<String>,
    pub zone: Option<String>,
    /// Flags for the agent, which win over the lab's. By default, a short `--grace`.
    pub flags: Flags,
    /// The agent's binary, if it is not the cluster's.
    pub attache: Option<PathBuf>,
}

impl Default for NodeConfig {
    fn default() -> Self {
        let mut flags = Flags::default();
        flags.set("--grace", "2s");
        Self { redis: RedisConfig::default(), index: None, host: None, zone: None, flags, attache: None }
    }
}

/// A node. Changes to its placement and flags take effect when its agent is next started.
#[derive(Debug)]
pub struct Node {
    /// The latest agent, running or not.
    pub agent: Option<Agent>,
    pub redis: Redis,
    pub index: usize,
    pub host: String,
    pub zone: Option<String>,
    pub flags: Flags,
    pub attache: Option<PathBuf>,
}

impl Node {
    /// The latest agent.
    ///
    /// # Panics
    /// If the node never had one.
    pub fn agent(&self) -> &Agent {
        self.agent.as_ref().expect("the node has no agent")
    }

    /// Stops the node as Nomad does: the agent first, which must exit with 0, and then Redis.
    pub async fn stop(&self) -> Result<()> {
        let status = self.agent().stop().await?;
        ensure!(status.success(), "told to stop, the agent ended with {status}");
        self.redis.stop().await.map(drop)
    }

    /// Kills the agent and Redis, as the loss of their host would.
    pub fn kill(&self) {
        if let Some(agent) = &self.agent {
            agent.kill();
        }
        self.redis.kill();
    }

    pub(super) fn agent_flags(&self, workspace: &Workspace) -> Result<Flags> {
        let mut flags = Flags::default();
        flags.set("--redis-addr", self.redis.addr().to_string());
        flags.set("--index", self.index.to_string()).set("--host", &self.host);
        if self.redis.announced() != self.redis.addr() {
            flags.set("--advertise-addr", self.redis.announced().to_string());
        }
        if let Some(zone) = &self.zone {
            flags.set("--zone", zone);
        }
        let access = &self.redis.config.access;
        if let Some(identity) = &access.tls {
            flags.identity("redis", identity);
        }
        if let Some(login) = &access.login {
            let file = workspace.write(&workspace.next_name("password"), &login.password)?;
            flags.set("--redis-username", &login.user).set("--redis-password-file", file);
        }
        flags.extend(&self.flags);
        Ok(flags)
    }
}
