//! All that an agent is told at its start.

use std::path::PathBuf;
use std::time::Duration;

use crate::consul::{RetryPolicy, Store};
use crate::execute::mover::Method;
use crate::model::{Address, AllocationId, Disk, JobName};
use crate::{nomad, redis};

pub struct Config {
    pub store: Store,
    pub redis: redis::Settings,
    /// The users that its node is to have, and the one as which it changes that node.
    pub users_file: Option<PathBuf>,
    pub config_user: Option<String>,
    pub redis_address: Address,
    /// Where others reach the node, if not at `redis_address`.
    pub advertise: Option<Address>,
    pub listen: Option<Address>,
    pub index: Option<u32>,
    pub allocation: Option<AllocationId>,
    pub job: Option<JobName>,
    pub disk: Option<Disk>,
    pub data_dir: Option<PathBuf>,
    /// `data_dir` is to be made a link to the allocation's host volume.
    pub links_volume: bool,
    /// It exists while the agent runs.
    pub presence_file: Option<PathBuf>,
    /// With it, the leader steers the job.
    pub nomad: Option<nomad::Client>,
    pub host: String,
    pub zone: Option<String>,
    pub stop_timeout: Duration,
    pub grace: Duration,
    pub min_healthy_time: Duration,
    pub migration: Method,
    pub spec_timeout: Option<Duration>,
    pub retry: RetryPolicy,
    pub go_tool: Option<GoTool>,
}

/// How to get along with members that the Go tool runs.
pub struct GoTool {
    /// Its lock, which is held while acting.
    pub lock: String,
    /// The Consul services in which its nodes are found.
    pub services: Vec<String>,
}

impl Config {
    /// The defaults.
    pub fn new(store: Store, redis: redis::Settings, redis_address: Address) -> Self {
        Self {
            store,
            redis,
            redis_address,
            advertise: None,
            users_file: None,
            config_user: None,
            listen: None,
            index: nomad::own_index(),
            allocation: nomad::own_allocation(),
            job: nomad::own_job(),
            disk: None,
            data_dir: None,
            links_volume: false,
            presence_file: None,
            nomad: None,
            host: gethostname::gethostname().to_string_lossy().into_owned(),
            zone: None,
            stop_timeout: Duration::from_secs(25),
            grace: Duration::from_secs(30),
            min_healthy_time: Duration::ZERO,
            migration: Method::Auto,
            spec_timeout: None,
            retry: RetryPolicy::default(),
            go_tool: None,
        }
    }

    /// The address by which the cluster knows this agent's node.
    pub fn address(&self) -> &Address {
        self.advertise.as_ref().unwrap_or(&self.redis_address)
    }
}
