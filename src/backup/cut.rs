//! Has every shard start a snapshot of one and the same instant, under a short hold of all writes.
//!
//! The hold is not the proof, since anybody can end it. Each primary is read once all are held, and each node says at
//! which offset its snapshot stands. The proof is that the snapshot reaches the primary's offset, and that the primary
//! took no write from its reading until all had been read, nor any that is in the snapshot.

use std::time::Duration;

use anyhow::Result;
use futures::future::{join_all, select_ok, try_join, try_join_all};
use tokio::time::{Instant, sleep, timeout};

use super::topology::{Access, Seen, Shard};
use crate::clock;
use crate::model::{NodeId, Timestamp, Version};
use crate::redis::WriteHold;
use crate::redis::{self, Position, Route, SnapshotFeed, Vitals};
use futures::future::OptionFuture;

/// A server notices the end of a hold at its next tick, up to 100 ms later. So writers wait under 250 ms, even if this
/// process is killed.
const HOLD: Duration = Duration::from_millis(140);
/// For a replica to come near its primary, while writes still flow.
const APPROACH: Duration = Duration::from_secs(2);
const CHILD_POLL: Duration = Duration::from_millis(20);
/// A snapshot that begins this long after it was asked for was kept waiting by a setting, not by a slow network.
const DELAYED: Duration = Duration::from_millis(500);
/// Once can be chance.
const TWICE: usize = 2;

/// The snapshots, all begun.
pub struct Cut {
    pub at: Timestamp,
    /// One for each shard.
    pub snapshots: Vec<Snapshot>,
    pub flaw: Option<Flaw>,
    pub held_for: Duration,
}

pub struct Snapshot {
    pub feed: SnapshotFeed,
    /// The node that sends it.
    pub node: NodeId,
    pub server: Version,
    pub offset: u64,
    /// The shard's primary, as it was under the hold.
    pub primary: Vitals,
}

/// Why the snapshots may not be of one instant.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error(
        "the node of shard {0} waited before it began its snapshot; set repl-diskless-sync-delay to 0 on every node"
    )]
    Delayed(String),
    #[error(
        "shard {0} took writes before all snapshots had begun; run the backup on a machine that is nearer to the nodes \
         or less busy"
    )]
    Written(String),
    #[error("shard {0} took writes, and they cannot be held while the cluster has the condition writes-paused")]
    Unheld(String),
}

/// A snapshot that lacks writes from before the backup began. No flag accepts that.
#[derive(Debug, thiserror::Error)]
#[error("the snapshot of shard {0} does not reach the offset of its primary")]
struct Behind(String);

/// Whether a cut may hold writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Writes {
    Hold,
    /// Somebody else may be holding them, and the end of our hold would be the end of theirs.
    Leave,
}

/// What earlier attempts have shown.
#[derive(Default)]
pub struct PastAttempts {
    /// A node, for each time that it has let the backup down.
    failed_nodes: Vec<NodeId>,
    delays: usize,
}

impl PastAttempts {
    /// Has later attempts do without this node, if it is a replica.
    pub fn avoid(&mut self, node: NodeId) {
        self.failed_nodes.extend([node; TWICE]);
    }

    /// Whether another attempt may be free of the flaw.
    pub fn may_avoid(&self, flaw: &Flaw) -> bool {
        !matches!(flaw, Flaw::Delayed(_)) || self.delays < TWICE
    }

    fn trusts(&self, node: &Seen) -> bool {
        self.failed_nodes.iter().filter(|id| **id == node.nodes.id).count() < TWICE
    }

    /// A replica's dump is replaced by every full sync anyway. A primary may be meant to have none, and would come back
    /// from a restart with old keys.
    fn route(&self, source: &Seen) -> Route {
        if self.delays > 0 && !source.vitals.replication.is_primary { Route::OverDisk } else { Route::AsConfigured }
    }
}

/// How one shard's snapshot began.
struct Start {
    /// Its primary under the hold, and again once all primaries had been read.
    before: Vitals,
    still: Vitals,
    caught_up_in: Duration,
    begun_in: Duration,
    position: Position,
}

pub async fn take(access: &Access, shards: &[Shard], writes: Writes, past_attempts: &mut PastAttempts) -> Result<Cut> {
    let sources = try_join_all(shards.iter().map(|shard| source(shard, past_attempts))).await?;
    let feeds = sources.iter().map(|node| {
        access.connector.snapshot_feed(node.connection.address(), node.vitals.version, past_attempts.route(node))
    });
    let mut feeds = try_join_all(feeds).await?;

    // One shard's snapshot is of one instant by itself.
    let is_held = writes == Writes::Hold && shards.len() > 1;
    let holds: Vec<_> =
        shards.iter().filter(|_| is_held).map(|shard| WriteHold::on(&shard.primary.connection)).collect();
    let (start, at) = (Instant::now(), clock::now());
    let (held_for, begun) = {
        let mut beginning = std::pin::pin!(begin(shards, &sources, &mut feeds, &holds));
        let in_time = timeout(HOLD, &mut beginning).await;
        // These connections are never opened again: an agent closes them before it holds writes itself.
        let release = async {
            join_all(holds.iter().map(WriteHold::release)).await;
            if is_held { start.elapsed() } else { Duration::ZERO }
        };
        let rest =
            async { if let Ok(begun) = in_time { Ok(begun) } else { timeout(access.patience, beginning).await } };
        futures::join!(release, rest)
    };
    let (starts, after) = begun.map_err(|_| access.gave_up("a node has not begun its snapshot"))??;
    try_join_all(shards.iter().map(Shard::ensure_unchanged)).await?;

    let (mut flaws, mut behind) = (Vec::new(), None);
    for (((shard, source), start), after) in shards.iter().zip(&sources).zip(&starts).zip(&after) {
        let name = shard.name.clone();
        if !start.reaches_the_hold() {
            past_attempts.avoid(source.nodes.id);
            behind = Some(Behind(name));
        } else if shards.len() > 1 && !start.is_of_the_hold(after) {
            past_attempts.failed_nodes.extend((start.caught_up_in > HOLD / 2).then_some(source.nodes.id));
            flaws.push(match is_held {
                false => Flaw::Unheld(name),
                true if start.begun_in > DELAYED => Flaw::Delayed(name),
                true => Flaw::Written(name),
            });
        }
    }
    behind.map_or(Ok(()), Err)?;
    let delay = flaws.iter().find(|flaw| matches!(flaw, Flaw::Delayed(_)));
    past_attempts.delays += usize::from(delay.is_some());
    let snapshot = |((feed, source), start): ((_, &Seen), Start)| Snapshot {
        feed,
        node: source.nodes.id,
        server: source.vitals.version,
        offset: start.position.offset,
        primary: start.before,
    };
    let snapshots = feeds.into_iter().zip(sources).zip(starts).map(snapshot).collect();
    Ok(Cut { at, snapshots, flaw: delay.or(flaws.first()).cloned(), held_for })
}

/// The node whose snapshot stands for a shard: the first replica that keeps up and can fork, or else the primary.
async fn source<'a>(shard: &'a Shard, past_attempts: &PastAttempts) -> Result<&'a Seen, redis::Error> {
    let ahead = shard.primary.connection.vitals().await?;
    let ready = async |replica: &'a Seen| {
        while replica.catch_up(&ahead).await?.signs.has_child {
            sleep(CHILD_POLL).await;
        }
        Ok::<_, redis::Error>(replica)
    };
    let replicas: Vec<_> =
        shard.replicas.iter().filter(|one| past_attempts.trusts(one)).map(ready).map(Box::pin).collect();
    if replicas.is_empty() {
        return Ok(&shard.primary);
    }
    Ok(timeout(APPROACH, select_ok(replicas))
        .await
        .ok()
        .and_then(Result::ok)
        .map_or(&shard.primary, |(first, _)| first))
}

/// Returns when all snapshots have begun, with each primary as it is then.
async fn begin(
    shards: &[Shard],
    sources: &[&Seen],
    feeds: &mut [SnapshotFeed],
    holds: &[WriteHold],
) -> Result<(Vec<Start>, Vec<Vitals>), redis::Error> {
    let primaries = || shards.iter().map(|shard| &shard.primary.connection);
    let look = async |(position, primary): (usize, &redis::Connection)| {
        let hold = OptionFuture::from(holds.get(position).map(|hold| hold.renew(HOLD)));
        // Both go in one write.
        let (held, vitals) = futures::join!(hold, primary.vitals());
        held.transpose().and(vitals)
    };
    // All are waited for, so that no hold begins after the release.
    let before = join_all(primaries().enumerate().map(look)).await.into_iter().collect::<Result<Vec<_>, _>>()?;
    let starts = primaries().zip(sources).zip(feeds).zip(before).map(async |(((primary, source), feed), before)| {
        let catch_up = async {
            let start = Instant::now();
            if !source.vitals.replication.is_primary {
                // One that stays behind is found out by its snapshot's offset.
                timeout(APPROACH, source.catch_up(&before)).await.ok().transpose()?;
            }
            Ok(start.elapsed())
        };
        let (still, caught_up_in) = try_join(primary.vitals(), catch_up).await?;
        let asked = Instant::now();
        feed.ask().await?;
        let position = feed.begun().await?;
        Ok::<_, redis::Error>(Start { before, still, caught_up_in, begun_in: asked.elapsed(), position })
    });
    let starts = try_join_all(starts).await?;
    // A large primary is deaf for as long as it forks.
    let after = primaries().map(async |primary| primary.with_timeout(5 * APPROACH).vitals().await);
    Ok((starts, try_join_all(after).await?))
}

impl Start {
    /// The snapshot has all that the primary had under the hold.
    fn reaches_the_hold(&self) -> bool {
        let held = &self.before.replication;
        // A primary that has never had a replica renames its stream for this one.
        (self.position.stream == held.id || !held.has_backlog) && self.position.offset >= held.offset
    }

    /// It has no more. The offset shows that even if the hold ended while a large node forked.
    fn is_of_the_hold(&self, after: &Vitals) -> bool {
        let held = &self.before.replication;
        let is_exact = held.has_backlog && self.position.offset == held.offset;
        !has_written(&self.before, after) || (is_exact && !has_written(&self.before, &self.still))
    }
}

fn has_written(before: &Vitals, after: &Vitals) -> bool {
    // A finished snapshot resets the count of changes, and a ping moves the offset. A write does both.
    let has_same_offset = before.replication.has_backlog && before.replication.offset == after.replication.offset;
    before.signs.changes != after.signs.changes && !has_same_offset
}
