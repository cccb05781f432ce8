//! The two ends of a job and the target's replicas, on connections that were checked once and are never reopened.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::{try_join, try_join_all};
use tokio::time::{Instant, sleep, timeout};

use super::error::Cause;
use super::job::Job;
use super::throttle::Throttle;
use super::turns::{Queue, RightOfWay, Turns, Way};
use crate::model::{Node, SlotSet};
use crate::redis::{Connection, Connector, Nodes};

/// How long a node may be silent. A large key blocks one for seconds; this is Redis's default node timeout.
pub(super) const PATIENCE: Duration = Duration::from_secs(15);

/// The servers end an atomic migration without a thought for the target's replicas, so it is called off beyond these.
const LONGEST_STANDSTILL: Duration = Duration::from_millis(250);
const MOST_LAG: Duration = Duration::from_secs(2);

/// What the jobs of one leader's term share.
pub(super) struct Shared {
    pub connector: Connector,
    pub throttle: Throttle,
    pub turns: Turns,
    /// A target that can evict need not have room.
    pub may_evict: AtomicBool,
    pub is_draining: AtomicBool,
    /// An atomic migration has stalled in this term, so the servers get another only if `MIGRATE` cannot do it.
    pub has_stalled: AtomicBool,
}

#[derive(Clone)]
pub(super) struct Pair<'a> {
    pub shared: &'a Shared,
    pub job: &'a Job,
    pub source: Connection,
    pub target: Connection,
    pub database: u32,
    pub source_queue: Arc<Queue>,
    pub target_queue: Arc<Queue>,
    replicas: Vec<Connection>,
}

impl<'a> Pair<'a> {
    pub async fn connect(shared: &'a Shared, job: &'a Job) -> Result<Self, Cause> {
        let (source_queue, target_queue) = (shared.turns.queue(job.source.id), shared.turns.queue(job.target.id));
        let (source, target) = try_join(connect(shared, &job.source), connect(shared, &job.target)).await?;
        let replicas = try_join_all(job.target_replicas.iter().map(|replica| connect(shared, replica))).await?;
        Ok(Self { shared, job, source, target, database: 0, source_queue, target_queue, replicas })
    }

    /// The same two ends, on further connections that have selected another database.
    pub async fn in_database(&self, database: u32) -> Result<Self, Cause> {
        let beside = async |first: &Connection| {
            let more = self.shared.connector.with_timeout(PATIENCE).connect_one_beside(first).await?;
            more.select(database).await.map(|()| more)
        };
        let (source, target) = try_join(beside(&self.source), beside(&self.target)).await?;
        Ok(Self { source, target, database, ..self.clone() })
    }

    /// Waits until no other job moves slots in the other way on either end.
    pub async fn right_of(&self, way: Way) -> [RightOfWay<'_>; 2] {
        [self.source_queue.right_of(way).await, self.target_queue.right_of(way).await]
    }

    /// What the source and the target say now.
    pub async fn views(&self) -> Result<(Nodes, Nodes), Cause> {
        Ok(try_join(self.source.nodes(), self.target.nodes()).await?)
    }

    /// Fails if so many more bytes would take the target past its `maxmemory`, where it refuses keys or evicts others.
    pub async fn ensure_room(&self, bytes: u64) -> Result<(), Cause> {
        let memory = self.target.vitals().await?.memory;
        match memory.max {
            _ if memory.evicts && self.shared.may_evict.load(Ordering::Relaxed) => Ok(()),
            Some(max) if bytes > max.saturating_sub(memory.used) => Err(Cause::NoRoom(max)),
            _ => Ok(()),
        }
    }

    /// Waits until the target's replicas have all that it has now. `WAIT` would cover only our own writes.
    pub async fn replicas_caught_up(&self) -> Result<(), Cause> {
        self.replicas_advance_every(PATIENCE).await
    }

    /// Returns when one of the target's replicas has stood still for a moment, or is seconds behind.
    pub async fn a_replica_lags(&self) {
        while matches!(timeout(MOST_LAG, self.replicas_advance_every(LONGEST_STANDSTILL)).await, Ok(Ok(()))) {
            sleep(LONGEST_STANDSTILL / 10).await;
        }
    }

    async fn replicas_advance_every(&self, patience: Duration) -> Result<(), Cause> {
        if self.replicas.is_empty() {
            return Ok(());
        }
        let goal = self.target.vitals().await?.replication;
        for replica in &self.replicas {
            let (mut reached, mut since) = (0, Instant::now());
            loop {
                let own = replica.with_timeout(patience).vitals().await?.replication;
                // One that has been given to another primary would advance for ever.
                if !own.link_up || own.id != goal.id || since.elapsed() > patience {
                    return Err(Cause::ReplicaBehind(replica.address().clone()));
                } else if own.has_reached(&goal) {
                    break;
                } else if own.offset > reached {
                    (reached, since) = (own.offset, Instant::now());
                }
                pause_between_polls(since).await;
            }
        }
        Ok(())
    }

    /// Waits until the rate limit allows so many keys, or the job is told to halt.
    pub async fn admit(&self, keys: u64) {
        self.job.halt.run_until_cancelled(self.shared.throttle.admit(keys)).await;
    }

    pub fn tally_keys(&self, keys: u64) {
        self.job.keys_moved.fetch_add(keys, Ordering::Relaxed);
    }

    /// Strikes slots that the target now owns off those that are `left`.
    pub fn tally_slots(&self, moved: &SlotSet, left: &mut SlotSet) {
        self.job.slots_moved.fetch_add(moved.len() as u64, Ordering::Relaxed);
        *left = left.minus(moved);
    }
}

/// Connects to `node`, and checks that it is that node, in the same role.
async fn connect(shared: &Shared, node: &Node) -> Result<Connection, Cause> {
    let connection = shared.connector.with_timeout(PATIENCE).connect(&node.address).await?;
    let Nodes { id, own, .. } = connection.nodes().await?;
    if (id, own.follows) == (node.id, node.follows()) {
        Ok(connection)
    } else {
        Err(Cause::Changed(node.address.clone()))
    }
}

/// Sleeps for a small part of the time waited so far.
pub(super) async fn pause_between_polls(since: Instant) {
    sleep((since.elapsed() / 32).clamp(Duration::from_millis(2), Duration::from_millis(100))).await;
}
