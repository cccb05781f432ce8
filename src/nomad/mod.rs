//! The only code that knows Nomad: its variables, the leader's steering of its job, and what `attache up` asks of it.

mod access;
mod api;
mod client;
mod hosts;
mod jobs;
mod listed;
mod output;
mod schedule;
mod secrets;

pub use access::{Authority, Policy};
pub use api::{Api, Endpoint, Error};
pub use client::{Client, Fate, carry_out};
pub use hosts::{Fleet, ListedVolume, Node};
pub use jobs::{Definition, Effect, Submission};
pub use listed::ListedAllocation;
pub use output::redis_output;
pub use schedule::read_schedule;
pub use secrets::Items;

use crate::model::{AllocationId, JobName};

/// The names that the shipped job gives its group and its tasks.
pub const GROUP: &str = "node";
pub const REDIS_TASK: &str = "redis";
pub const AGENT_TASK: &str = "attache";

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The namespace that the operator's environment names.
pub fn named_namespace() -> Option<String> {
    variable("NOMAD_NAMESPACE").filter(|namespace| namespace != "*")
}

/// The task group that this process runs in, if Nomad started it.
pub fn own_job() -> Option<JobName> {
    let (id, group) = (variable("NOMAD_JOB_ID")?, variable("NOMAD_GROUP_NAME")?);
    Some(JobName { namespace: variable("NOMAD_NAMESPACE")?, id, group })
}

pub fn own_allocation() -> Option<AllocationId> {
    variable("NOMAD_ALLOC_ID").map(|id| AllocationId::new(&id))
}

pub fn own_index() -> Option<u32> {
    variable("NOMAD_ALLOC_INDEX")?.parse().ok()
}
