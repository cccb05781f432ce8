//! Has every shard start a snapshot of one and the same instant, under a short hold of all writes.
//!
//! The hold is not the proof, since anybody can end it. The proof is that each primary, read before any snapshot began
//! and again after all had, took no write in between.

use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::future::{join_all, try_join_all};
use tokio::time::{Instant, timeout};

use super::topology::{Seen, Shard};
use crate::clock;
use crate::model::Timestamp;
use crate::redis::{self, Connector, SnapshotFeed, Vitals};

/// A server notices the end of a hold at its next tick, up to 100 ms later. So writers wait under 250 ms, even if this
/// process is killed.
const HOLD: Duration = Duration::from_millis(140);
/// For a replica to come near its primary, while writes still flow.
const APPROACH: Duration = Duration::from_secs(2);
/// A snapshot that begins this long after it was asked for was kept waiting by a setting, not by a slow network.
const DELAYED: Duration = Duration::from_millis(500);
/// `repl-diskless-sync-delay` and one child process of the server's can come first.
const BEGINS_WITHIN: Duration = Duration::from_secs(600);

/// The snapshots, all begun.
pub struct Cut {
    pub at: Timestamp,
    /// For each shard its feed, and its primary as it was then.
    pub feeds: Vec<(SnapshotFeed, Vitals)>,
    pub flaw: Option<Flaw>,
    pub held_for: Duration,
}

/// Why the snapshots may not be of one instant.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error(
        "the node of shard {0} waited before it began its snapshot; set repl-diskless-sync-delay to 0 on every node"
    )]
    Delayed(String),
    #[error("the replica of shard {0} did not catch up while writes were held")]
    Lagging(String),
    #[error("shard {0} took writes before all snapshots had begun")]
    Written(String),
}

impl Flaw {
    pub fn may_pass(&self) -> bool {
        !matches!(self, Self::Delayed(_))
    }
}

/// Whether a cut may hold writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Writes {
    Hold,
    /// Somebody else may be holding them, and the end of our hold would be the end of theirs.
    Leave,
}

/// The node whose snapshot stands for a shard: a replica in sync, and one that can fork at once if there is a choice.
pub fn source(shard: &Shard) -> &Seen {
    shard.replicas.iter().min_by_key(|replica| replica.vitals.signs.has_child).unwrap_or(&shard.primary)
}

pub async fn take(connector: &Connector, shards: &[Shard], writes: Writes) -> Result<Cut> {
    let feeds =
        shards.iter().map(source).map(|node| connector.snapshot_feed(node.connection.address(), node.vitals.version));
    let mut feeds = try_join_all(feeds).await?;
    let approaches = shards.iter().map(async |shard| catch_up(shard, &shard.primary.connection.vitals().await?).await);
    timeout(APPROACH, try_join_all(approaches)).await.ok().transpose()?;

    // One shard's snapshot is of one instant by itself.
    let primaries = || shards.iter().map(|shard| &shard.primary.connection);
    let is_held = writes == Writes::Hold && shards.len() > 1;
    let (start, at) = (Instant::now(), clock::now());
    let release = async || {
        // These connections are never opened again: an agent closes them before it holds writes itself.
        join_all(primaries().filter(|_| is_held).map(|primary| primary.release_writes())).await;
        start.elapsed()
    };
    let (held_for, begun) = {
        let mut beginning = std::pin::pin!(begin(shards, &mut feeds, is_held));
        let in_time = timeout(HOLD, &mut beginning).await;
        let held_for = release().await;
        match in_time {
            Ok(begun) => (held_for, begun),
            Err(_) => (
                held_for,
                timeout(BEGINS_WITHIN, beginning).await.map_err(|_| anyhow!("a node did not begin its snapshot"))?,
            ),
        }
    };
    let (before, flaw) = begun?;
    try_join_all(shards.iter().map(Shard::ensure_unchanged)).await?;
    let held_for = if is_held { held_for } else { Duration::ZERO };
    Ok(Cut { at, feeds: feeds.into_iter().zip(before).collect(), flaw: flaw.filter(|_| shards.len() > 1), held_for })
}

/// Returns when all snapshots have begun, with each primary as it was before any had.
async fn begin(shards: &[Shard], feeds: &mut [SnapshotFeed], is_held: bool) -> Result<(Vec<Vitals>, Option<Flaw>)> {
    let primaries = || shards.iter().map(|shard| &shard.primary.connection);
    let look = async |primary: &redis::Connection| {
        if is_held { primary.hold_and_look(HOLD).await } else { primary.vitals().await }
    };
    // All are waited for, so that no hold begins after the release.
    let before = join_all(primaries().map(look)).await.into_iter().collect::<Result<Vec<_>, _>>()?;
    let starts = shards.iter().zip(feeds).zip(&before).map(async |((shard, feed), ahead)| {
        let has_all = timeout(APPROACH, catch_up(shard, ahead)).await.ok().transpose()?.is_some();
        let asked = Instant::now();
        feed.ask().await?;
        feed.begun().await?;
        Ok::<_, redis::Error>((has_all, asked.elapsed()))
    });
    let starts = try_join_all(starts).await?;
    let after = try_join_all(primaries().map(|primary| primary.vitals())).await?;

    let named = |position: Option<usize>| position.map(|position| shards[position].name.clone());
    let has_written = |(before, after): (&Vitals, &Vitals)| {
        // A finished snapshot resets the count of changes, and a ping moves the offset. A write does both.
        let has_same_offset = before.replication.has_backlog && before.replication.offset == after.replication.offset;
        before.signs.changes != after.signs.changes && !has_same_offset
    };
    let lagging = named(starts.iter().position(|(has_all, _)| !has_all)).map(Flaw::Lagging);
    let written = named(before.iter().zip(&after).position(has_written)).map(|shard| {
        named(starts.iter().position(|(_, waited)| *waited > DELAYED)).map_or(Flaw::Written(shard), Flaw::Delayed)
    });
    Ok((before, lagging.or(written)))
}

/// Returns once the shard's source has all that its primary had at `ahead`.
async fn catch_up(shard: &Shard, ahead: &Vitals) -> Result<(), redis::Error> {
    if shard.replicas.is_empty() { Ok(()) } else { source(shard).catch_up(ahead).await }
}
