//! A running `attache agent`, seen from outside: its flags, its HTTP routes and its log.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::ops::Deref;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::addr::Addr;
use crate::pki::{Identity, http_client};
use crate::ports;
use crate::process::{self, Process};
use crate::status::{Condition, Status};
use crate::wait::eventually;
use crate::workspace::Workspace;

/// The flags and environment variables of a command. Setting one again replaces it.
#[derive(Clone, Debug, Default)]
pub struct Flags {
    flags: BTreeMap<String, Option<OsString>>,
    env: BTreeMap<String, OsString>,
}

impl Flags {
    /// Sets a flag, named with its dashes.
    pub fn set(&mut self, flag: &str, value: impl AsRef<OsStr>) -> &mut Self {
        self.flags.insert(flag.into(), Some(value.as_ref().into()));
        self
    }

    /// Leaves out a flag that the lab would otherwise give.
    pub fn unset(&mut self, flag: &str) -> &mut Self {
        self.flags.insert(flag.into(), None);
        self
    }

    /// Sets an environment variable.
    pub fn env(&mut self, name: &str, value: impl AsRef<OsStr>) -> &mut Self {
        self.env.insert(name.into(), value.as_ref().into());
        self
    }

    /// Sets the three flags that give the identity for `consul` or for `redis`.
    pub fn identity(&mut self, server: &str, identity: &Identity) -> &mut Self {
        self.set(&format!("--{server}-ca-file"), &identity.ca_file);
        self.set(&format!("--{server}-cert-file"), &identity.cert_file);
        self.set(&format!("--{server}-key-file"), &identity.key_file)
    }

    /// Takes over all that `other` sets or unsets.
    pub fn extend(&mut self, other: &Self) -> &mut Self {
        self.flags.extend(other.flags.clone());
        self.env.extend(other.env.clone());
        self
    }

    /// Adds the flags and variables to a command.
    pub fn apply(&self, command: &mut Command) {
        for (flag, value) in &self.flags {
            if let Some(value) = value {
                command.arg(flag).arg(value);
            }
        }
        command.envs(&self.env);
    }
}

/// An agent. It dereferences to its [`Process`], for signals and the log.
#[derive(Debug)]
pub struct Agent {
    process: Process,
    addr: Addr,
    http: reqwest::Client,
}

impl Agent {
    /// Starts `attache agent` with these flags, listening on a port of its own. It does not wait for anything.
    pub fn spawn(workspace: &Workspace, name: &str, attache: &Path, flags: &Flags) -> Result<Self> {
        let addr = Addr::loopback(ports::one()?);
        let mut command = process::command(attache);
        command.args(["agent", "--listen", &addr.to_string()]);
        flags.apply(&mut command);
        Self::of(Process::spawn(workspace, name, command)?, addr)
    }

    /// Treats a process that was started some other way, and serves HTTP on `addr`, as an agent.
    pub fn of(process: Process, addr: Addr) -> Result<Self> {
        Ok(Self { process, addr, http: http_client(None)? })
    }

    /// Where the agent serves HTTP.
    pub fn addr(&self) -> &Addr {
        &self.addr
    }

    /// The status code and the body of a route, such as `/ready`.
    pub async fn get(&self, route: &str) -> Result<(u16, String)> {
        self.ensure_alive()?;
        let response = self.http.get(format!("http://{}{route}", self.addr)).send().await?;
        Ok((response.status().as_u16(), response.text().await?))
    }

    /// The body of a route that answers 200; its refusal as an error otherwise.
    pub async fn ok(&self, route: &str) -> Result<String> {
        let (code, body) = self.get(route).await?;
        ensure!(code == 200, "{route} answers {code}: {body}");
        Ok(body)
    }

    /// Waits until `/ready` answers 200.
    pub async fn ready(&self) -> Result<()> {
        eventually("the agent to be ready", async || self.ok("/ready").await).await.map(drop)
    }

    /// The document at `/status`.
    pub async fn status(&self) -> Result<Status> {
        Ok(Status(serde_json::from_str(&self.ok("/status").await?)?))
    }

    /// Waits until `/status` has a condition with this reason.
    pub async fn condition(&self, reason: &str) -> Result<Condition> {
        eventually(&format!("the agent's condition {reason}"), async || {
            let status = self.status().await?;
            status.condition(reason).with_context(|| format!("it has {:?}", status.conditions()))
        })
        .await
    }

    /// The sum of the samples in `/metrics` with this name whose labels contain `labels`; `None` if there are none.
    pub async fn metric(&self, name: &str, labels: &str) -> Result<Option<f64>> {
        let mut sum = None;
        for (series, value) in self.ok("/metrics").await?.lines().filter_map(|line| line.rsplit_once(' ')) {
            let (own_name, own_labels) = series.split_once('{').unwrap_or((series, ""));
            if own_name == name && own_labels.contains(labels) {
                *sum.get_or_insert(0.0) += value.parse::<f64>()?;
            }
        }
        Ok(sum)
    }
}

impl Deref for Agent {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
