//! What an agent's tasks share. Each channel but `troubles` and `given_up` has one task that writes it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use tokio::sync::watch::Sender;
use tokio::time::Instant;

use super::config::Config;
use super::node::own_node::OwnNode;
use super::timer_grid::TimerGrid;
use crate::consul::Session;
use crate::metrics::Metrics;
use crate::model::{
    Address, AgentId, Condition, DiskSpace, HoldsFor, Leader, LiveState, Reason, RecordState, SpecState, Status,
    Timestamp, UsersState,
};
use crate::redis::{Caller, Connector, Fault};

pub struct Agent {
    pub id: AgentId,
    pub config: Config,
    /// For its own node. The connection tells all who look there that the node is this agent's.
    pub connector: Connector,
    pub metrics: Metrics,
    pub timers: TimerGrid,
    /// Its own node.
    pub local: Sender<OwnNode>,
    /// How many clients that node has.
    pub clients: Sender<Option<u64>>,
    pub spec: Sender<SpecState>,
    /// The newest record that it has seen, even if Consul has lost it since.
    pub record: Sender<RecordState>,
    pub session: Sender<Option<LiveSession>>,
    /// How its node stands with the settings, the users and the certificate.
    pub live: Sender<LiveState>,
    /// When the certificate that its node presents expires.
    pub served_expiry: Sender<Option<Timestamp>>,
    /// The earliest of that and its client certificates', as of its last announcement or attempt at one.
    pub certificate_expiry: Sender<Option<Timestamp>>,
    pub disk_space: Sender<Option<DiskSpace>>,
    /// The `ModifyIndex` of the lock, which changes with the leader and when Consul loses its keys.
    pub lock_index: Sender<u64>,
    /// Why the value of the lock's holder cannot be read. The session, not the value, is the lock, so it still counts.
    pub lock_problem: Sender<Option<Condition>>,
    /// The cluster's status, while this agent leads.
    pub led: Sender<Option<Arc<Status>>>,
    /// The tasks whose last request to Consul failed. Each writes its own entry.
    pub troubles: Sender<BTreeMap<ConsulTask, Condition>>,
    /// Set when Consul has failed for longer than the agent was told to wait.
    pub given_up: Sender<Option<Condition>>,
    pub leaving: Sender<bool>,
    pub after_stop: Sender<AfterStop>,
    /// Why it holds its node's writes, under `host-timeout`.
    pub holding: Sender<Option<Condition>>,
    /// The hosts whose silence it cannot judge.
    pub unwatched: Sender<Vec<String>>,
}

/// What a task wants of Consul.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ConsulTask {
    Spec,
    Session,
    Lock,
    Candidacy,
    Record,
    Roster,
    Services,
    /// The roster, as a leaving agent watches it.
    Shutdown,
}

/// What becomes of the node's data once the agent has stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AfterStop {
    /// It may be gone, or out of reach for long.
    #[default]
    Departs,
    /// Nomad is being asked.
    Undecided,
    /// It is on a volume, from which the node's successor starts.
    Returns,
    /// The node starts from it again at once. So do any others that are stopping now.
    Restarts,
}

/// A session in the roster, and until when Consul is sure to keep it.
#[derive(Clone, Debug, PartialEq)]
pub struct LiveSession {
    pub session: Session,
    pub until: Instant,
}

impl Agent {
    pub fn new(config: Config) -> Self {
        let id = AgentId(format!("{:016x}", fastrand::u64(..)));
        let users = config.users_file.as_ref().map(|_| UsersState::default());
        let holds_for = if config.users_file.is_some() { HoldsFor::NoneYet } else { HoldsFor::AnyProcess };
        Self {
            connector: Connector::new(config.redis.clone(), Caller::Agent(config.store.cluster.clone(), id.clone())),
            id,
            metrics: Metrics::new(),
            timers: TimerGrid::new(),
            local: Sender::default(),
            clients: Sender::default(),
            spec: Sender::default(),
            record: Sender::default(),
            session: Sender::default(),
            live: Sender::new(LiveState { holds_for, users, ..LiveState::default() }),
            served_expiry: Sender::default(),
            certificate_expiry: Sender::default(),
            disk_space: Sender::default(),
            lock_index: Sender::default(),
            lock_problem: Sender::default(),
            led: Sender::default(),
            troubles: Sender::default(),
            given_up: Sender::default(),
            leaving: Sender::default(),
            after_stop: Sender::default(),
            holding: Sender::default(),
            unwatched: Sender::default(),
            config,
        }
    }

    /// This agent, as the lock and the status name it.
    pub fn as_leader(&self) -> Leader {
        let config = &self.config;
        Leader {
            agent: self.id.clone(),
            address: config.address().clone(),
            host: config.host.clone(),
            index: config.index,
            page: self.page(),
        }
    }

    /// Where others find its HTTP routes, if they can.
    pub fn page(&self) -> Option<Address> {
        let listen = self.config.listen.clone()?;
        let own = &self.config.address().host;
        let is_local = |host: &str| host == "localhost" || host.parse::<IpAddr>().is_ok_and(|host| host.is_loopback());
        match listen.host.parse::<IpAddr>() {
            Ok(host) if host.is_unspecified() => Some(Address { host: own.clone(), ..listen }),
            _ => (!is_local(&listen.host) || is_local(own)).then_some(listen),
        }
    }

    /// Its credentials for Redis do not work, or it speaks TLS and its node does not, or the other way round.
    pub fn is_unfit(&self) -> bool {
        let local = self.local.borrow();
        let is_at_odds = local.last.is_none()
            && local.error().is_some_and(|error| matches!(error.fault, Fault::Broken(_) | Fault::TimedOut));
        let reason = local.problem().map(|problem| problem.reason);
        is_at_odds || matches!(reason, Some(Reason::RedisTls | Reason::RedisAuth | Reason::RedisPermission))
    }

    pub fn is_leaving(&self) -> bool {
        *self.leaving.borrow()
    }

    /// The roster and the lock cannot be relied on just now. A spec that cannot be read is a lesser matter.
    pub fn is_cut_off(&self) -> bool {
        self.troubles.borrow().keys().any(|task| !matches!(task, ConsulTask::Spec))
    }
}

/// Sends a value unless it is the one that the channel holds, so that nobody wakes for nothing.
pub fn update<T: PartialEq>(channel: &Sender<T>, value: T) {
    channel.send_if_modified(|held| {
        let changed = *held != value;
        *held = value;
        changed
    });
}
