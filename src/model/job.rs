//! The job that runs the agents, as the scheduler describes it, and what the leader may ask of the scheduler.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::text::display_as_serialized;
use super::{Condition, HostId, Storage, Volume, VolumeName};

/// The first eight characters of an allocation's ID, as Nomad prints and takes them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AllocationId(String);

impl AllocationId {
    pub fn new(id: &str) -> Self {
        Self(id.chars().take(8).collect())
    }
}

display_as_serialized!(AllocationId);

/// The task group that an agent runs in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobName {
    pub namespace: String,
    pub id: String,
    pub group: String,
}

impl JobName {
    /// A `nomad` command in the job's namespace, to be pasted into a shell.
    pub fn command(&self, verb: &str, arguments: &[&str]) -> String {
        let flag = (self.namespace != "default").then_some(["-namespace", self.namespace.as_str()]);
        let words = flag.iter().flatten().chain(arguments).map(|word| shlex::try_quote(word).unwrap_or_default());
        format!("`nomad {verb} {}`", words.collect::<Vec<_>>().join(" "))
    }

    pub fn scale_command(&self, count: usize) -> String {
        self.command("job scale", &[&self.id, &self.group, &count.to_string()])
    }

    pub fn status_command(&self) -> String {
        self.command("job status", &[&self.id])
    }
}

/// Where a node keeps its data, as far as the job tells its agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Disk {
    Ephemeral,
    Sticky,
    Volume,
    /// A kind that a newer release added.
    #[serde(other)]
    #[value(skip)]
    Unknown,
}

/// What the leader knows of its job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub name: JobName,
    pub disk: Option<Disk>,
    pub steering: Steering,
}

/// The same in the status.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobStatus {
    #[serde(flatten)]
    pub name: JobName,
    pub disk: Option<Disk>,
    /// The leader reaches Nomad, and keeps the job's count at the spec's total.
    pub steered: bool,
}

/// Whether the leader can give Nomad orders.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Steering {
    Off,
    /// Nomad has not answered yet, or not since the last order.
    Reading,
    Failing(Condition),
    On(Schedule),
}

/// What Nomad says of the task group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    pub count: usize,
    /// The job's `JobModifyIndex`, for a check-and-set.
    pub index: u64,
    pub is_stopped: bool,
    /// The deployment that is under way. Nomad changes no count until it ends.
    pub deployment: Option<String>,
    /// A sticky disk, or a volume that the operator provides, would bring a stopped allocation back to its host.
    pub is_pinned: bool,
    /// The job's volumes, if they are attache's to make.
    pub storage: Option<Storage>,
    /// An allocation has failed, and waits to be replaced. If the count fell now, Nomad would stop others at random
    /// (github.com/hashicorp/nomad/issues/27906).
    pub has_failed: bool,
    /// Those that are pending or running.
    pub allocations: Vec<Allocation>,
    /// Why there are fewer of them than `count`.
    pub unplaced: Option<String>,
    /// The hosts that take new allocations of the job.
    pub hosts: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// In full, as the API wants it.
    pub id: String,
    pub index: u32,
    pub host: String,
    pub state: AllocationState,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AllocationState {
    /// With what its tasks last did.
    Pending(String),
    Running,
    /// It is stopping, or its host is being drained.
    Going,
}

impl Schedule {
    /// Nomad has all its allocations running, and is about to stop none.
    pub fn is_at_rest(&self) -> bool {
        let all_run = self.allocations.iter().all(|allocation| allocation.state == AllocationState::Running);
        all_run && self.allocations.len() == self.count && self.deployment.is_none() && !self.is_stopped
    }

    /// How many allocations each host has, the empty ones among them.
    pub fn load(&self) -> BTreeMap<&str, usize> {
        let mut load: BTreeMap<_, _> = self.hosts.iter().map(|host| (host.as_str(), 0)).collect();
        self.allocations.iter().for_each(|allocation| *load.entry(&allocation.host).or_default() += 1);
        load
    }
}

/// One change to the job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Order {
    /// Set the count, if the job still has this index.
    Scale {
        count: usize,
        index: u64,
    },
    /// Stop a replica's allocation, so that Nomad places it anew.
    Relocate(Allocation),
    CreateVolume {
        name: VolumeName,
        host: HostId,
    },
    /// Delete a volume with its files.
    DeleteVolume {
        name: VolumeName,
        volume: Volume,
    },
}

impl Order {
    /// What is done, and why.
    pub fn describe(&self) -> (String, &'static str) {
        match self {
            Self::Scale { count, .. } => (format!("set the job's count to {count}"), "the spec needs that many nodes"),
            Self::Relocate(Allocation { id, host, .. }) => (
                format!("stop the allocation {} on {host}", AllocationId::new(id)),
                "another host has at least two allocations fewer",
            ),
            Self::CreateVolume { name, .. } => (format!("create {name}"), "its allocation is to run there"),
            Self::DeleteVolume { name, .. } => (format!("delete {name}"), "its allocation runs on another host"),
        }
    }
}

/// The last allocation that was stopped to even the hosts out. Another follows only if that helped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Relocation {
    pub allocation: AllocationId,
    /// The sum of the squares of the hosts' loads, before.
    pub crowding: usize,
    pub hosts: usize,
    pub count: usize,
}
