//! Allocations and deployments, as Nomad lists them. Only the fields that attache needs are read.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ListedAllocation {
    #[serde(rename = "ID")]
    pub id: String,
    name: String,
    pub task_group: String,
    #[serde(rename = "NodeID")]
    pub node_id: String,
    pub node_name: String,
    desired_status: String,
    pub(super) client_status: ClientStatus,
    #[serde(default)]
    pub job_version: u64,
    #[serde(default)]
    next_allocation: String,
    task_states: Option<BTreeMap<String, TaskState>>,
    deployment_status: Option<DeploymentStatus>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DeploymentStatus {
    healthy: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ClientStatus {
    Pending,
    Running,
    /// Its host is silent. Nomad replaces it at once, and lists it so for hours.
    Unknown,
    Failed,
    #[serde(other)]
    Ended,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TaskState {
    state: String,
    events: Option<Vec<TaskEvent>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TaskEvent {
    #[serde(rename = "Type")]
    kind: String,
    /// In nanoseconds of its host's clock.
    time: i64,
    display_message: String,
}

/// A task that does not run, and has ended or not begun for a reason of its own.
pub struct TaskFailure {
    pub task: String,
    /// In Nomad's words.
    pub event: String,
    /// It ran, and so may have said more itself.
    pub has_output: bool,
}

impl ListedAllocation {
    /// The N of `job.group[N]`.
    pub fn index(&self) -> Option<u32> {
        self.name.rsplit_once('[')?.1.strip_suffix(']')?.parse().ok()
    }

    pub fn is_wanted(&self) -> bool {
        self.desired_status == "run"
    }

    /// It is pending or running.
    pub fn is_live(&self) -> bool {
        matches!(self.client_status, ClientStatus::Pending | ClientStatus::Running)
    }

    /// It has passed `/ready` in its latest deployment.
    pub fn has_been_ready(&self) -> bool {
        self.deployment_status.as_ref().is_some_and(|verdict| verdict.healthy == Some(true))
    }

    /// It has failed, and has no successor yet.
    pub fn awaits_replacement(&self) -> bool {
        self.client_status == ClientStatus::Failed && self.is_wanted() && self.next_allocation.is_empty()
    }

    pub fn last_event(&self) -> String {
        let tasks = self.task_states.iter().flatten();
        let events = tasks.flat_map(|(task, state)| state.events.iter().flatten().map(move |event| (task, event)));
        events.max_by_key(|(_, event)| event.time).map_or_else(
            || "no task has begun; it may wait for the allocation that it replaces, or for that one's disk".to_owned(),
            |(task, event)| format!("{task}: {}", event.display_message),
        )
    }

    pub fn failure(&self) -> Option<TaskFailure> {
        const FAILURES: [&str; 5] =
            ["Terminated", "Driver Failure", "Setup Failure", "Failed Validation", "Failed Artifact Download"];
        let asks_to_stop = |event: &TaskEvent| ["Killing", "Restart Signaled"].contains(&&*event.kind);
        let stopped = self.task_states.iter().flatten().filter(|(_, task)| task.state != "running" && self.is_wanted());
        let failures = stopped.filter_map(|(task, state)| {
            let latest_first = || state.events.iter().flatten().rev();
            let mut own = latest_first().take_while(|event| event.kind != "Started" && !asks_to_stop(event));
            let event = own.find(|event| FAILURES.contains(&&*event.kind))?;
            let was_asked = latest_first().find(|before| before.time < event.time).is_some_and(asks_to_stop);
            (!was_asked).then_some((task.clone(), event))
        });
        let (task, event) = failures.min_by_key(|(_, event)| event.time)?;
        Some(TaskFailure { task, event: event.display_message.clone(), has_output: event.kind == "Terminated" })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Deployment {
    #[serde(rename = "ID")]
    pub id: String,
    pub job_version: u64,
    pub job_create_index: u64,
    status: String,
    pub status_description: String,
    task_groups: BTreeMap<String, Tally>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Tally {
    desired_total: usize,
    healthy_allocs: usize,
}

impl Deployment {
    pub fn is_active(&self) -> bool {
        !matches!(self.status.as_str(), "successful" | "failed" | "cancelled")
    }

    pub fn has_failed(&self) -> bool {
        self.status == "failed"
    }

    /// How many allocations are healthy, and how many are to be.
    pub fn progress(&self) -> (usize, usize) {
        let tallies = || self.task_groups.values();
        (tallies().map(|one| one.healthy_allocs).sum(), tallies().map(|one| one.desired_total).sum())
    }
}
