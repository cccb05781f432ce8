//! Finds a moment at which every slot has one primary and none is moving. The status says where to look, and the nodes
//! themselves must bear it out.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use futures::future::{join_all, try_join_all};
use indicatif::ProgressBar;
use tokio::time::{sleep, timeout};

use crate::clock;
use crate::consul::Store;
use crate::model::{NodeStatus, SLOT_COUNT, ShardState, SlotSet, Standing, Status};
use crate::redis::{self, Connection, Connector, Fault, Nodes, Vitals};
use crate::report::{self, Layout, Report};

const POLL: Duration = Duration::from_millis(1);
const LOOK_EVERY: Duration = Duration::from_millis(200);

/// How a command reaches a cluster, and tells of its work.
pub struct Access {
    pub store: Store,
    pub connector: Connector,
    /// The longest that any one wait may last.
    pub patience: Duration,
    pub bar: ProgressBar,
    /// Tells the operator one sentence.
    pub say: Box<dyn Fn(&str)>,
}

/// A node that was read just now.
pub struct Seen {
    pub connection: Connection,
    pub vitals: Vitals,
    pub nodes: Nodes,
}

impl Seen {
    /// Returns once this replica has all that its primary had at `ahead`, with what it then says of itself.
    pub async fn catch_up(&self, ahead: &Vitals) -> Result<Vitals, redis::Error> {
        let mut pause = POLL;
        loop {
            match self.connection.vitals().await {
                Ok(now) if now.replication.has_reached(&ahead.replication) => return Ok(now),
                Ok(_) | Err(redis::Error { fault: Fault::Loading, .. }) => sleep(pause).await,
                Err(error) => return Err(error),
            }
            pause = LOOK_EVERY.min(pause + pause / 8);
        }
    }
}

pub struct Shard {
    pub name: String,
    pub primary: Seen,
    /// Those that are in sync and staying, the least behind first.
    pub replicas: Vec<Seen>,
}

impl Shard {
    pub fn slots(&self) -> &SlotSet {
        &self.primary.nodes.own.slots
    }

    /// Fails unless its primary is the same process, with the same slots and none of them open.
    pub async fn ensure_unchanged(&self) -> Result<()> {
        let (now, before) = (self.primary.connection.nodes().await?, &self.primary.nodes);
        let is_same =
            now.own.follows.is_none() && now.own.slots == before.own.slots && now.own.epoch == before.own.epoch;
        let change = Changed(format!("shard {} has failed over, or its slots have begun to move", self.name));
        ensure!(is_same && is_closed(&now), change);
        Ok(())
    }
}

/// The cluster is no longer as it was read, and another look may find it well.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Changed(pub String);

#[derive(Debug, thiserror::Error)]
#[error("gave up after {} of waiting (--timeout): {}", report::duration(*.0), .1)]
struct GaveUp(Duration, String);

fn is_closed(nodes: &Nodes) -> bool {
    nodes.migrating.is_empty() && nodes.importing.is_empty()
}

/// The error will not pass by waiting or by trying again.
pub fn is_lasting(error: &anyhow::Error) -> bool {
    use Fault::{Auth, PasswordFile, Permission, Protected, Tls, TlsFile};
    let fault = error.downcast_ref::<redis::Error>().map(|error| &error.fault);
    error.is::<GaveUp>()
        || matches!(fault, Some(Auth(_) | PasswordFile(_) | Permission(_) | Protected | Tls(_) | TlsFile(_)))
}

/// What one look finds.
pub(super) enum Look<T> {
    Ready(T),
    /// For this reason.
    NotYet(String),
}

impl Access {
    /// Looks again and again, for as long as the command's patience lasts, and says what it waits for.
    pub(super) async fn wait<T>(&self, mut look: impl AsyncFnMut() -> Result<Look<T>>) -> Result<T> {
        let mut said = None;
        let looks = async {
            loop {
                match look().await? {
                    Look::Ready(found) => return Ok(found),
                    Look::NotYet(why) if said.as_ref() == Some(&why) => {}
                    Look::NotYet(why) => (self.say)(&format!("Waiting: {}.", said.insert(why))),
                }
                sleep(LOOK_EVERY).await;
            }
        };
        let outcome = timeout(self.patience, looks).await;
        outcome.unwrap_or_else(|_| Err(self.gave_up(said.as_deref().unwrap_or("Consul or a node does not answer"))))
    }

    /// The error of a wait that has lasted for `--timeout`.
    pub(super) fn gave_up(&self, why: impl Display) -> anyhow::Error {
        GaveUp(self.patience, why.to_string()).into()
    }

    /// Waits until the shards stand still and pass `is_ready`. `connector` opens the connections to them.
    pub(super) async fn still_shards(
        &self,
        connector: &Connector,
        is_ready: impl Fn(&[Shard]) -> Result<()>,
    ) -> Result<(Vec<Shard>, Status)> {
        self.wait(async || match self.shards(connector).await.and_then(|found| is_ready(&found.0).map(|()| found)) {
            Ok(found) => Ok(Look::Ready(found)),
            Err(error) if is_lasting(&error) => Err(error),
            Err(error) => Ok(Look::NotYet(format!("{error:#}"))),
        })
        .await
    }

    async fn shards(&self, connector: &Connector) -> Result<(Vec<Shard>, Status)> {
        let report = Report::stored(&self.store.contents(0).await?, clock::now());
        let report = report.ok_or_else(|| anyhow!("no leader has published a status"))?;
        report.stale.map_or(Ok(()), |stale| Err(anyhow!("the status is stale: {stale}")))?;
        let status = &*report.status;
        // A backup's files are named by their shards, and would overwrite each other.
        ensure!(status.generation.is_some(), "the leader is too old to name its shards; update the agents");
        ensure!(status.progress.is_none(), "a move has yet to reach a slot boundary");
        if let Some(shard) = status.shards.iter().find(|shard| shard.state != ShardState::Serving) {
            return Err(anyhow!("shard {} is {}; see `attache status`", shard.name, shard.state));
        }
        let layout = Layout::of(status);
        let shards = layout.shards.iter().filter(|shard| !shard.slots.is_empty()).map(|shard| read(connector, shard));
        let shards = try_join_all(shards).await?;
        let owned: usize = shards.iter().map(|shard| shard.slots().len()).sum();
        let is_whole = shards.iter().map(Shard::slots).collect::<SlotSet>() == SlotSet::all() && owned == SLOT_COUNT;
        ensure!(is_whole, "not every slot has exactly one primary; see `attache status`");
        Ok((shards, status.clone()))
    }
}

async fn read(connector: &Connector, shard: &report::Shard<'_>) -> Result<Shard> {
    let name = shard.label.clone();
    let head = shard.nodes.iter().find(|node| node.role == Standing::Primary && !node.slots.is_empty());
    let primary = see(connector, head.ok_or_else(|| anyhow!("shard {name} has no primary that answers"))?).await?;
    ensure!(primary.nodes.own.follows.is_none(), "shard {name} is failing over");
    ensure!(primary.vitals.state_ok, "the cluster_state of shard {name} is not ok");
    ensure!(is_closed(&primary.nodes), "shard {name} has slots that are half moved");
    let staying = shard.nodes.iter().filter(|node| node.role == Standing::Replica && node.in_sync && !node.leaving);
    let mut replicas: Vec<_> = join_all(staying.map(|node| see(connector, node))).await.into_iter().flatten().collect();
    replicas.retain(|replica| {
        replica.vitals.replication.link_up && replica.vitals.replication.id == primary.vitals.replication.id
    });
    replicas.sort_by_key(|replica| std::cmp::Reverse(replica.vitals.replication.offset));
    Ok(Shard { name, primary, replicas })
}

async fn see(connector: &Connector, node: &NodeStatus) -> Result<Seen> {
    let address = node.address.as_ref().ok_or_else(|| anyhow!("a node has no address"))?;
    let connection = connector.connect(address).await?;
    let (vitals, nodes) = connection.probe().await?;
    ensure!(Some(nodes.id) == node.id, "another node than the status names answers at {address}");
    Ok(Seen { connection, vitals, nodes })
}
