//! A model of Nomad with the shipped job.

mod scheduler;

use std::time::Duration;

use super::agent::Agent;
use super::faults::event::Event;
use super::redis::Disk;
use crate::model::{Flavor, Version};

/// The least time that a crashed Redis stays down.
pub const RESTART_DELAY: Duration = Duration::from_secs(5);

pub const OLD: Version = Version { flavor: Flavor::Redis, major: 7, minor: 2, patch: 0 };
pub const NEW: Version = Version { flavor: Flavor::Redis, major: 8, minor: 4, patch: 0 };

/// What the scheduler has been asked to run, and where it can.
pub struct Job {
    pub count: u32,
    pub version: Version,
    pub hosts: u32,
    pub zones: u32,
    /// The scheduler places nothing before this.
    pub busy_until: Duration,
}

/// One Redis and its agent. It has the same place in the world as its server has in the network.
pub struct Allocation {
    pub index: u32,
    pub host: u32,
    pub state: State,
    pub agent: Option<Agent>,
    /// The server belongs to someone else.
    pub stranger: bool,
    /// What will happen to it unprompted, and when.
    pub timers: Vec<(Duration, Timer)>,
    /// Its server answers that it is loading.
    pub loading: bool,
    /// Agents cannot talk to its server, though other servers can.
    pub barred: bool,
    /// Since when its server has not run.
    pub away_since: Option<Duration>,
    /// When its server or its agent was last kept from working.
    pub touched_at: Duration,
    /// When its primary last lacked a way to most others, and since when its agent has had to hold its writes.
    pub outvoted_at: Option<Duration>,
    pub unheld_since: Option<Duration>,
    pub is_ready: bool,
    ready_since: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    /// Its agent has been told to stop. If `sticky`, its successor gets its disk.
    Stopping {
        deadline: Duration,
        sticky: bool,
    },
    /// Its host does not answer.
    Lost,
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timer {
    StartRedis(Disk),
    Loaded,
    StartAgent,
    ResumeRedis,
    ResumeAgent,
    Reconnect,
    Unbar,
    AllowFailover,
    MakeRoom,
    Strike(Event),
    /// The operator writes new counts.
    Scale,
    /// A lost host is back, and runs what it ran.
    Return,
    /// The scheduler notices that the allocation is one too many.
    Evict,
}
