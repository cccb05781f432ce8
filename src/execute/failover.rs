//! Promotes a replica, and confirms it by its epoch and by its peers' views.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::step::{StepError, ensure, reach, recheck};
use crate::model::{FailoverMode, Link, NodeId, Role, View};
use crate::observe::Observation;
use crate::redis::Connection;

const POLL: Duration = Duration::from_millis(5);
/// Redis gives a manual failover this long.
const ELECTION: Duration = Duration::from_secs(5);
/// A forced election starts at the next tick of 100 ms, and takes one round trip.
const FORCED_ELECTION: Duration = Duration::from_millis(400);
const CATCH_UP: Duration = Duration::from_secs(2);
/// Far longer than the catching up, so that the hold cannot run out before the primary hears of the takeover.
const HOLD: Duration = Duration::from_secs(10);

pub async fn perform(observation: &Observation, from: NodeId, to: NodeId, mode: FailoverMode) -> Result<(), StepError> {
    let (replica, vitals, before) = recheck(observation, to).await?;
    let old_epoch = before.view.peers.get(&from).map_or(0, |peer| peer.epoch);
    let primary = match mode {
        FailoverMode::Force | FailoverMode::Takeover => {
            // A primary that has come back from its disk since it was observed is taking writes again.
            let observed = reach(observation, to)?.0;
            let is_linked = |view: &View| view.peers.get(&from).is_some_and(|peer| peer.connected);
            let resynced =
                vitals.replication.link_up && matches!(observed.role, Role::Replica { link: Link::Broken, .. });
            ensure(!resynced && (is_linked(&observed.view) || !is_linked(&before.view)))?;
            None
        }
        FailoverMode::Plain | FailoverMode::Held => {
            let (primary, _, now) = recheck(observation, from).await?;
            let known = before.view.peers.get(&from).is_some_and(|peer| peer.slots == now.own.slots);
            ensure(known && now.own.epoch == old_epoch && now.migrating.is_empty() && now.importing.is_empty())?;
            Some(primary)
        }
    };
    let held = primary.filter(|_| mode == FailoverMode::Held);
    if let Some(primary) = held {
        let deadline = Instant::now() + CATCH_UP;
        if let Err(error) = catch_up(primary, replica, deadline).await {
            primary.release_writes().await?;
            return Err(error);
        }
    }
    replica.fail_over(mode).await?;

    let deadline = Instant::now() + if mode == FailoverMode::Force { FORCED_ELECTION } else { ELECTION };
    // A replica in its cool-down calls itself a primary on the votes of its last election, with that one's epoch.
    while !replica.nodes().await.map(|now| now.own.follows.is_none() && now.own.epoch > old_epoch)? {
        pause(deadline).await?;
    }
    let deadline = Instant::now() + ELECTION;
    if let Some(primary) = primary {
        while !is_promoted_for(primary, to).await {
            pause(deadline).await?;
        }
    }
    // After an error above the hold is left to run out, since the old primary may not know that it is deposed.
    if let Some(primary) = held {
        primary.release_writes().await?;
    }
    let voters =
        observation.snapshot.nodes.values().filter(|node| !node.slots.is_empty() && node.view.peers.contains_key(&to));
    let voters: Vec<_> = voters.filter_map(|node| Some(reach(observation, node.id).ok()?.1)).collect();
    loop {
        let voters: Vec<_> =
            voters.iter().filter(|voter| !voter.is_closed()).map(|voter| is_promoted_for(voter, to)).collect();
        let views = join_all(voters).await;
        if 2 * views.iter().filter(|promoted| **promoted).count() >= views.len() {
            return Ok(());
        }
        pause(deadline).await?;
    }
}

/// Holds the primary's writes, and returns, before `deadline`, once the replica has all that were acknowledged.
async fn catch_up(primary: &Connection, replica: &Connection, deadline: Instant) -> Result<(), StepError> {
    loop {
        // Anybody's CLIENT UNPAUSE ends the hold, so each look begins with a new one.
        primary.hold_writes(HOLD).await?;
        let ahead = primary.vitals().await?.replication;
        ensure(ahead.is_primary)?;
        let behind = replica.vitals().await?.replication;
        if Instant::now() >= deadline {
            return Err(StepError::Lagging);
        }
        if behind.link_up && behind.id == ahead.id && behind.offset >= ahead.offset {
            return Ok(());
        }
        sleep(POLL).await;
    }
}

async fn is_promoted_for(viewer: &Connection, node: NodeId) -> bool {
    viewer.nodes().await.is_ok_and(|now| now.view.peers.get(&node).is_some_and(|peer| peer.follows.is_none()))
}

async fn pause(deadline: Instant) -> Result<(), StepError> {
    sleep(POLL).await;
    if Instant::now() < deadline { Ok(()) } else { Err(StepError::Unconfirmed) }
}
