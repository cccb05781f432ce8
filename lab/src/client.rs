//! A cluster-aware client that hides nothing: it follows redirects, and reports every other failure by kind.
//!
//! Like a real client, it keeps its slot map until a node redirects it or fails, so it writes to any node that accepts.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::join_all;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue, Pipeline, Value};
use tokio::time::{Instant, timeout};

use crate::addr::Addr;
use crate::redis::{Access, SLOTS, View, slot_of};
use crate::wait::eventually;

const MAX_REDIRECTS: usize = 8;
const MAP_LIFETIME: Duration = Duration::from_secs(1);

/// The addresses at which clients look for the cluster, as service discovery would give them. Clones share one list.
#[derive(Clone, Debug, Default)]
pub struct Seeds(Arc<Mutex<Vec<Addr>>>);

impl Seeds {
    /// Replaces the list.
    pub fn set(&self, addrs: impl IntoIterator<Item = Addr>) {
        *self.0.lock().unwrap() = addrs.into_iter().collect();
    }

    fn shuffled(&self) -> Vec<Addr> {
        let mut addrs = self.0.lock().unwrap().clone();
        fastrand::shuffle(&mut addrs);
        addrs
    }
}

/// Why a command got no answer from the owner of its key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    /// No node could be reached, so the command was not sent.
    Unreachable,
    /// The redirects went round in a circle.
    Redirects,
    /// The server refused the command with this code, such as `CLUSTERDOWN`.
    Refused(String),
    /// The connection closed after the command was sent.
    Disconnected,
    /// The reply did not come in time.
    TimedOut,
}

impl Failure {
    /// Whether the command may have taken effect all the same.
    pub fn leaves_doubt(&self) -> bool {
        matches!(self, Self::Disconnected | Self::TimedOut)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unreachable => "unreachable",
            Self::Redirects => "too many redirects",
            Self::Refused(code) => code,
            Self::Disconnected => "disconnected",
            Self::TimedOut => "timed out",
        })
    }
}

impl std::error::Error for Failure {}

/// A client with one connection to each node that it has used.
pub struct Client {
    seeds: Seeds,
    access: Access,
    owners: Vec<Option<Arc<Addr>>>,
    mapped_at: Option<Instant>,
    connections: HashMap<Arc<Addr>, MultiplexedConnection>,
    last_used: Option<Arc<Addr>>,
    /// How long one exchange with a node may take.
    pub timeout: Duration,
    /// How many `MOVED` and `ASK` replies the client has followed.
    pub redirects: u64,
}

impl Client {
    /// A client that connects when it is first used.
    pub fn new(seeds: Seeds, access: Access) -> Self {
        let (owners, connections, timeout) = (vec![None; SLOTS], HashMap::new(), Duration::from_secs(10));
        Self { seeds, access, owners, mapped_at: None, connections, last_used: None, timeout, redirects: 0 }
    }

    /// Another client of the same cluster, with connections of its own.
    pub fn another(&self) -> Self {
        Self::new(self.seeds.clone(), self.access.clone())
    }

    /// Sends a command whose second word is its key, and tries again until it succeeds.
    pub async fn call<T: FromRedisValue>(&mut self, words: &[&str]) -> Result<T> {
        let key = words.get(1).context("the command has no key")?;
        Ok(T::from_redis_value(self.insist(key.as_bytes(), Cmd::new().arg(words)).await?)?)
    }

    /// Sends a command to the owner of `key`, and tries again until it succeeds.
    pub async fn insist(&mut self, key: &[u8], command: &Cmd) -> Result<Value> {
        let what = format!("an answer about the key {}", key.escape_ascii());
        eventually(&what, async || Ok(self.attempt(key, command).await?)).await
    }

    /// Sends a command to the owner of `key` once, following redirects.
    pub async fn attempt(&mut self, key: &[u8], command: &Cmd) -> Result<Value, Failure> {
        let slot = usize::from(slot_of(key));
        let outcome = self.follow(slot, command).await;
        if outcome.is_err() {
            self.owners[slot] = None;
        }
        outcome
    }

    /// Sends many commands, each paired with its key, pipelined to all nodes at once. Those that fail or are
    /// redirected are repeated one by one. The replies are in the order of the commands.
    pub async fn pipeline<K: AsRef<[u8]>>(&mut self, commands: &[(K, Cmd)]) -> Result<Vec<Value>> {
        if self.map_is_old() {
            self.remap().await;
        }
        let mut batches: HashMap<Arc<Addr>, (Vec<usize>, Pipeline)> = HashMap::new();
        for (position, (key, command)) in commands.iter().enumerate() {
            if let Some(owner) = &self.owners[usize::from(slot_of(key.as_ref()))] {
                let (positions, pipeline) = batches.entry(owner.clone()).or_default();
                positions.push(position);
                pipeline.add_command(command.clone());
            }
        }
        let mut exchanges = Vec::new();
        for (owner, (positions, pipeline)) in batches {
            let Ok(mut connection) = self.connection(&owner).await else { continue };
            let limit = self.timeout;
            exchanges.push(async move {
                let replies = timeout(limit, connection.send_packed_commands(&pipeline, 0, positions.len())).await;
                positions.into_iter().zip(replies.ok().and_then(Result::ok).unwrap_or_default())
            });
        }
        let mut answered: HashMap<_, _> = join_all(exchanges).await.into_iter().flatten().collect();
        let mut replies = Vec::with_capacity(commands.len());
        for (position, (key, command)) in commands.iter().enumerate() {
            replies.push(match answered.remove(&position) {
                None | Some(Value::ServerError(_)) => self.insist(key.as_ref(), command).await?,
                Some(reply) => reply,
            });
        }
        Ok(replies)
    }

    /// Whether `replicas` replicas confirm, within `limit`, the write that this client made last.
    pub async fn confirm(&mut self, replicas: usize, limit: Duration) -> bool {
        let Some(addr) = self.last_used.clone() else { return false };
        let mut wait = redis::pipe();
        wait.cmd("WAIT").arg(replicas).arg(limit.as_millis().max(1));
        matches!(self.exchange(&addr, &wait).await, Ok(Value::Int(count)) if count >= replicas as i64)
    }

    /// The node that was last sent a command.
    pub fn last_used(&self) -> Option<&Addr> {
        self.last_used.as_deref()
    }

    async fn follow(&mut self, slot: usize, command: &Cmd) -> Result<Value, Failure> {
        if self.owners[slot].is_none() {
            self.remap().await;
        }
        let mut addr = self.owners[slot].clone().ok_or(Failure::Unreachable)?;
        let mut asking = false;
        for _ in 0..MAX_REDIRECTS {
            let mut pipeline = redis::pipe();
            if asking {
                pipeline.cmd("ASKING");
            }
            let error = match self.exchange(&addr, pipeline.add_command(command.clone())).await? {
                Value::ServerError(error) => error,
                reply => return Ok(reply),
            };
            let target = error.details().and_then(|details| details.split(' ').nth(1)?.parse().ok());
            let (Some(target), "MOVED" | "ASK") = (target, error.code()) else {
                return Err(Failure::Refused(error.code().into()));
            };
            self.redirects += 1;
            (addr, asking) = (Arc::new(target), error.code() == "ASK");
            if !asking {
                if self.map_is_old() {
                    self.map_from(&addr).await;
                }
                self.owners[slot] = Some(addr.clone());
            }
        }
        Err(Failure::Redirects)
    }

    /// Sends a pipeline to one node, and returns the last reply.
    async fn exchange(&mut self, addr: &Arc<Addr>, pipeline: &Pipeline) -> Result<Value, Failure> {
        let mut connection = self.connection(addr).await?;
        self.last_used = Some(addr.clone());
        let failure = match timeout(self.timeout, connection.send_packed_commands(pipeline, 0, pipeline.len())).await {
            Ok(Ok(mut replies)) => return replies.pop().ok_or(Failure::Disconnected),
            Ok(Err(_)) => Failure::Disconnected,
            Err(_) => Failure::TimedOut,
        };
        self.connections.remove(addr);
        Err(failure)
    }

    async fn connection(&mut self, addr: &Arc<Addr>) -> Result<MultiplexedConnection, Failure> {
        if let Some(connection) = self.connections.get(addr) {
            return Ok(connection.clone());
        }
        let Ok(Ok(connection)) = timeout(self.timeout, self.access.connect(addr)).await else {
            return Err(Failure::Unreachable);
        };
        self.connections.insert(addr.clone(), connection.clone());
        Ok(connection)
    }

    fn map_is_old(&self) -> bool {
        self.mapped_at.is_none_or(|at| at.elapsed() > MAP_LIFETIME)
    }

    async fn remap(&mut self) {
        for seed in self.seeds.shuffled() {
            if self.map_from(&Arc::new(seed)).await {
                return;
            }
        }
    }

    /// Learns the slots' owners from one node, and says whether it knew of any: a spare or a newcomer does not.
    async fn map_from(&mut self, addr: &Arc<Addr>) -> bool {
        let reply = self.exchange(addr, redis::pipe().cmd("CLUSTER").arg("NODES")).await;
        let view = reply.ok().and_then(|reply| String::from_redis_value(reply).ok()?.parse::<View>().ok());
        let mut learned = false;
        for row in view.iter().flat_map(|view| &view.rows).filter(|row| !row.addr.host.is_empty()) {
            let owner = Some(Arc::new(row.addr.clone()));
            for range in &row.slots {
                self.owners[usize::from(*range.start())..=usize::from(*range.end())].fill(owner.clone());
                learned = true;
            }
        }
        self.mapped_at = Some(Instant::now());
        learned
    }
}
