//! The only code that knows Nomad: its variables, and the few requests by which the leader steers the job.

mod client;
mod schedule;

pub use client::{Client, Endpoint};

use crate::model::{AllocationId, JobName};

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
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
