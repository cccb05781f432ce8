//! Makes a schedule of Nomad's answers. Only the fields that it needs are read.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::model::{Allocation, AllocationId, AllocationState, Schedule};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Job {
    job_modify_index: u64,
    stop: bool,
    datacenters: Vec<String>,
    node_pool: Option<String>,
    task_groups: Vec<Group>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Group {
    name: String,
    count: usize,
    volumes: Option<BTreeMap<String, IgnoredAny>>,
    ephemeral_disk: Option<EphemeralDisk>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct EphemeralDisk {
    sticky: bool,
    migrate: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ListedAllocation {
    #[serde(rename = "ID")]
    id: String,
    task_group: String,
    #[serde(rename = "NodeID")]
    node_id: String,
    node_name: String,
    desired_status: String,
    client_status: String,
    task_states: Option<BTreeMap<String, TaskState>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TaskState {
    events: Option<Vec<TaskEvent>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TaskEvent {
    time: i64,
    display_message: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Deployment {
    #[serde(rename = "ID")]
    id: String,
    status: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Node {
    #[serde(rename = "ID")]
    id: String,
    name: String,
    datacenter: String,
    node_pool: Option<String>,
    status: String,
    scheduling_eligibility: String,
    drain: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Evaluation {
    modify_index: u64,
    status: String,
    #[serde(rename = "FailedTGAllocs")]
    failures: Option<BTreeMap<String, Failure>>,
}

/// Why no client took an allocation.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Failure {
    constraint_filtered: Option<BTreeMap<String, u64>>,
    dimension_exhausted: Option<BTreeMap<String, u64>>,
}

/// `None` if the job has no such group.
pub fn of(
    group: &str,
    job: &Job,
    allocations: &[ListedAllocation],
    deployment: Option<Deployment>,
    nodes: &[Node],
) -> Option<Schedule> {
    let group = job.task_groups.iter().find(|one| one.name == group)?;
    let allocation = |listed: &ListedAllocation| {
        let is_drained = nodes.iter().any(|node| node.drain && node.id == listed.node_id);
        let state = match (listed.client_status.as_str(), listed.desired_status == "run" && !is_drained) {
            ("running", true) => AllocationState::Running,
            ("pending", true) => AllocationState::Pending(listed.last_event()),
            ("running" | "pending", false) => AllocationState::Going,
            // Nomad replaces those of a silent host at once, and lists them as unknown for hours.
            _ => return None,
        };
        Some(Allocation { id: listed.id.clone(), host: listed.node_name.clone(), state })
    };
    let is_active = |one: &Deployment| !matches!(one.status.as_str(), "successful" | "failed" | "cancelled");
    Some(Schedule {
        count: group.count,
        index: job.job_modify_index,
        is_stopped: job.stop,
        deployment: deployment.filter(is_active).map(|deployment| deployment.id.chars().take(8).collect()),
        is_pinned: group.volumes.as_ref().is_some_and(|volumes| !volumes.is_empty())
            || group.ephemeral_disk.as_ref().is_some_and(|disk| disk.sticky || disk.migrate),
        allocations: allocations.iter().filter(|one| one.task_group == group.name).filter_map(allocation).collect(),
        unplaced: None,
        hosts: nodes.iter().filter(|node| job.may_run_on(node)).map(|node| node.name.clone()).collect(),
    })
}

impl Job {
    fn may_run_on(&self, node: &Node) -> bool {
        let is_in_pool = self.node_pool == node.node_pool || self.node_pool.as_deref() == Some("all");
        let is_ready = node.status == "ready" && node.scheduling_eligibility == "eligible";
        let names = |pattern: &String| wildmatch::WildMatch::new(pattern).matches(&node.datacenter);
        is_ready && is_in_pool && self.datacenters.iter().any(names)
    }
}

impl ListedAllocation {
    fn last_event(&self) -> String {
        let tasks = self.task_states.iter().flatten();
        let events = tasks.flat_map(|(task, state)| state.events.iter().flatten().map(move |event| (task, event)));
        events.max_by_key(|(_, event)| event.time).map_or_else(
            || "no task has begun; it may wait for the allocation that it replaces, or for that one's disk".to_owned(),
            |(task, event)| format!("{task}: {}", event.display_message),
        )
    }
}

pub fn lacks_allocations(schedule: &Schedule) -> bool {
    let staying = schedule.allocations.iter().filter(|allocation| allocation.state != AllocationState::Going);
    staying.count() < schedule.count && !schedule.is_stopped
}

/// `None` if Nomad is only a moment from placing them.
pub fn why_unplaced(group: &str, evaluations: &[Evaluation], allocations: &[ListedAllocation]) -> Option<String> {
    let has_failed = |one: &&ListedAllocation| {
        one.task_group == group && one.client_status == "failed" && one.desired_status == "run"
    };
    let is_blocked = evaluations.iter().any(|evaluation| evaluation.status == "blocked");
    let failures = evaluations.iter().filter_map(|one| Some((one.modify_index, one.failures.as_ref()?.get(group)?)));
    let Some((_, failure)) = failures.max_by_key(|(index, _)| *index).filter(|_| is_blocked) else {
        let failed = allocations.iter().find(has_failed)?;
        let (id, event) = (AllocationId::new(&failed.id), failed.last_event());
        return Some(format!("{id} has failed ({event}), and is replaced after its reschedule delay"));
    };
    let filtered = failure.constraint_filtered.iter().flatten().map(|(why, _)| format!("{why:?} rules clients out"));
    let exhausted = failure.dimension_exhausted.iter().flatten().map(|(what, _)| format!("clients lack {what}"));
    let causes = filtered.chain(exhausted).reduce(|first, second| format!("{first}, {second}"));
    Some(causes.unwrap_or_else(|| "no client is ready and eligible in the job's datacenters".to_owned()))
}
