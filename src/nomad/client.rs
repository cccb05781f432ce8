//! An agent's dealings with its own job.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use reqwest::Method;
use serde_json::json;

use super::api::{Api, Endpoint, Error};
use super::hosts::{Fleet, Node};
use super::jobs::Definition;
use super::listed::ListedAllocation;
use super::schedule::read_schedule;
use crate::model::{Condition, JobName, Order, Reason, Schedule};

/// What Nomad is doing to an allocation whose tasks it has signalled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Its tasks start again, on the same disk.
    Restarted,
    /// It ends, and its host can take its successor.
    Stopped,
    /// It ends, and its host is drained or ineligible.
    Moved,
}

/// A handle on the task group that this process runs in.
pub struct Client {
    api: Api,
    job: JobName,
    fleet: Fleet,
}

impl Client {
    /// No request takes longer.
    pub const TIMEOUT: Duration = Duration::from_secs(3);

    /// Sends nothing yet.
    pub fn new(endpoint: Endpoint) -> anyhow::Result<Self> {
        let job = super::own_job().context(
            "--nomad-addr needs NOMAD_NAMESPACE, NOMAD_JOB_ID and NOMAD_GROUP_NAME; run the agent as a task of the job",
        )?;
        Ok(Self { api: Api::new(endpoint, &job.namespace, Self::TIMEOUT)?, job, fleet: Fleet::default() })
    }

    pub async fn schedule(&self) -> Result<Schedule, Condition> {
        // The job comes first, so that its index is older than all that an order rests on.
        let job: Definition = self.api.get(&["job", &self.job.id]).await.map_err(condition)?;
        read_schedule(&self.api, &job, &self.job.group, &self.fleet, false).await.map_err(condition)
    }

    pub async fn carry_out(&self, order: &Order) -> Result<(), Condition> {
        carry_out(&self.api, &self.job, &self.fleet, order).await.map_err(condition)
    }

    /// Where this allocation's volume lies on its host.
    pub async fn own_volume(&self) -> Result<PathBuf, Error> {
        let (allocation, node) = self.own_place().await?;
        let job: Definition = self.api.get(&["job", &self.job.id]).await?;
        let name = job.group(&self.job.group).and_then(|group| group.volume()).zip(allocation.index());
        let path = name.and_then(|(name, index)| node.path_of(&format!("{name}[{index}]")));
        path.ok_or_else(|| self.api.unreachable("it lists no host volume for this allocation".into()))
    }

    /// For an agent that has been told to stop.
    pub async fn own_fate(&self) -> Result<Fate, Error> {
        Ok(match self.own_place().await? {
            (allocation, _) if allocation.is_wanted() => Fate::Restarted,
            (_, node) if node.is_eligible() => Fate::Stopped,
            _ => Fate::Moved,
        })
    }

    async fn own_place(&self) -> Result<(ListedAllocation, Node), Error> {
        let id = super::variable("NOMAD_ALLOC_ID").unwrap_or_default();
        let allocation: ListedAllocation = self.api.get(&["allocation", &id]).await?;
        let node = self.api.get(&["node", &allocation.node_id]).await?;
        Ok((allocation, node))
    }
}

/// Sends one order.
pub async fn carry_out(api: &Api, job: &JobName, fleet: &Fleet, order: &Order) -> Result<(), Error> {
    let (what, why) = order.describe();
    let (request, host) = match order {
        Order::Scale { count, index } => {
            let message = format!("attache: {why}");
            let body = json!({ "Count": count, "Target": { "Group": job.group }, "JobModifyIndex": index, "Message": message });
            (api.post(&["job", &job.id, "scale"], &body), None)
        }
        Order::Relocate(allocation) => (api.request(Method::POST, &["allocation", &allocation.id, "stop"]), None),
        Order::CreateVolume { name, host } => {
            let volume = json!({
                "Namespace": api.namespace(),
                "Name": name.volume,
                "NodeID": host.0,
                "PluginID": super::hosts::PLUGIN,
                "RequestedCapabilities": [{ "AccessMode": "single-node-writer", "AttachmentMode": "file-system" }],
            });
            (api.request(Method::PUT, &["volume", "host", "create"]).json(&json!({ "Volume": volume })), Some(host))
        }
        Order::DeleteVolume { volume, .. } => {
            (api.request(Method::DELETE, &["volume", "host", &volume.id]), Some(&volume.host))
        }
    };
    let sent = api.send(request, &what).await.map(drop);
    if let Some(host) = host.filter(|_| sent.as_ref().is_err_and(|error| !error.is_denied())) {
        fleet.blame(host);
    }
    sent
}

fn condition(error: Error) -> Condition {
    match error.is_denied() {
        true => Reason::NomadDenied.warns(
            error.to_string(),
            "Run `attache up` with a management token, or give the agents' task the policy in example/nomad/steer.hcl. \
             Until then, change the job's count by hand",
        ),
        false => Reason::NomadUnreachable.warns(
            error.to_string(),
            "Check --nomad-addr, and that Nomad has a leader. Until then, change the job's count by hand",
        ),
    }
}
