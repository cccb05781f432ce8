//! The steps that are a command or two. Each looks at its node once more just before it changes it.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use super::recheck::{StepError, ensure, look_ends, reach, recheck};
use super::{discard, libraries, promotion, wipe};
use crate::model::{Flavor, NodeId, Peer, SlotSet, Step, View};
use crate::observe::{Observation, READ_AT_ONCE};
use crate::redis::{Mark, Nodes, Vitals};

/// A large replica takes its time to drop its data.
const RESET_TIMEOUT: Duration = Duration::from_secs(10);

fn is_empty(vitals: &Vitals, now: &Nodes) -> bool {
    vitals.keys == 0 && now.own.slots.is_empty() && now.importing.is_empty()
}

/// Takes one step to its end. Moves and halts are the runner's.
pub async fn perform(step: &Step, observation: &Observation) -> Result<(), StepError> {
    match step {
        Step::Found { node, slots, epoch } => {
            let (connection, vitals, now) = recheck(observation, *node).await?;
            ensure(is_empty(&vitals, &now) && now.view.peers.len() == 1)?;
            if now.own.epoch == 0 {
                connection.set_epoch(*epoch).await?;
            }
            connection.claim(slots, &SlotSet::default()).await?;
        }
        Step::Assign { node, slots } => {
            if reach(observation, *node)?.0.is_empty() {
                libraries::after_loss(observation, *node).await;
            }
            let (connection, _, now) = recheck(observation, *node).await?;
            let slots = &slots.minus(&now.own.slots);
            let owners = || now.view.peers.iter().filter(|(_, peer)| peer.slots.overlaps(slots));
            // An owner that has come back since would drop its keys on hearing of this claim.
            let is_back = |id: &NodeId| observation.snapshot.absent.contains_key(id) && now.view.peers[id].is_heard();
            ensure(!owners().any(|(id, _)| is_back(id)))?;
            connection.bump_epoch().await?;
            // A mover was cut off while it took keys back, so each end has some and names the other as the owner.
            for (other, marked) in &now.importing {
                let mutual = observation.snapshot.nodes.get(other).and_then(|other| other.view.peers.get(node));
                let mutual = mutual.map(|row| row.slots.intersect(marked).intersect(slots)).unwrap_or_default();
                if !mutual.is_empty() && reach(observation, *node)?.0.version.flavor == Flavor::Redis {
                    return Ok(connection.reown(&mutual, *other).await?);
                }
            }
            connection
                .claim(slots, &owners().map(|(_, peer)| &peer.slots).collect::<SlotSet>().intersect(slots))
                .await?;
        }
        Step::Meet { from, to } => {
            let (peer, link) = reach(observation, *to)?;
            ensure(!link.is_closed())?;
            if peer.is_alone() && peer.is_empty() {
                let (_, vitals, now) = recheck(observation, *to).await?;
                ensure(is_empty(&vitals, &now) && now.view.peers.len() == 1)?;
            }
            reach(observation, *from)?.1.meet(peer.endpoint, peer.bus_port).await?;
        }
        Step::Replicate { node, primary } => {
            let deadline = look_ends();
            let (connection, vitals, now) = recheck(observation, *node).await?;
            ensure(now.own.follows.is_some() || is_empty(&vitals, &now))?;
            // A replica that it follows may have been promoted since.
            let followed = now.own.follows.and_then(|id| observation.snapshot.nodes.get(&id));
            if let Some(replica) = followed.filter(|followed| !followed.is_primary()) {
                recheck(observation, replica.id).await?;
            }
            // A copy is dropped only for the data of the very process that the plan has compared it with.
            if vitals.keys > 0 {
                ensure(
                    recheck(observation, *primary).await?.1.run_id == reach(observation, *primary)?.0.health.run_id,
                )?;
            }
            connection.until(deadline).replicate(*primary).await?;
        }
        Step::Wake { node, beside } => wake(observation, *node, *beside).await?,
        Step::Mark { from, to, slots } => {
            recheck(observation, *from).await?.0.mark(slots, Mark::Migrating(*to)).await?
        }
        Step::Clear { node, slots } => recheck(observation, *node).await?.0.mark(slots, Mark::Stable).await?,
        Step::Discard { node, owner, slots } => discard::perform(observation, *node, *owner, slots).await?,
        Step::Promote { from, to, slots, proof } => promotion::perform(observation, *from, *to, slots, *proof).await?,
        Step::Forget { node, on } => {
            let forget = async |viewer: &NodeId| {
                let (connection, _, now) = recheck(observation, *viewer).await?;
                let slots_in_view =
                    |view: &View| view.peers.get(node).map(|peer| peer.slots.clone()).unwrap_or_default();
                let is_heard = |view: &View| view.peers.get(node).is_some_and(Peer::is_heard);
                let planned_on = &reach(observation, *viewer)?.0.view;
                ensure(
                    now.own.follows != Some(*node)
                        && slots_in_view(&now.view).minus(&slots_in_view(planned_on)).is_empty(),
                )?;
                ensure(is_heard(planned_on) || !is_heard(&now.view))?;
                Ok::<_, StepError>(connection.forget(*node).await?)
            };
            stream::iter(on.iter().map(forget).collect::<Vec<_>>())
                .buffer_unordered(READ_AT_ONCE)
                .try_collect::<()>()
                .await?;
        }
        Step::Reset { node } => {
            let deadline = look_ends();
            let (connection, vitals, now) = recheck(observation, *node).await?;
            match now.own.follows {
                // Its primary may have died since, leaving it the only copy.
                Some(primary) if observation.snapshot.nodes.contains_key(&primary) => {
                    let now = recheck(observation, primary).await?.1;
                    ensure(now.run_id == reach(observation, primary)?.0.health.run_id)?;
                    let (own, ahead) = (vitals.replication, now.replication);
                    // One that has finished its sync since may be a copy that its shard needs.
                    ensure(reach(observation, *node)?.0.in_sync() || !(own.link_up && own.id == ahead.id))?;
                }
                Some(_) => {}
                None => ensure(is_empty(&vitals, &now))?,
            }
            connection.until(deadline).with_timeout(RESET_TIMEOUT).reset().await?;
            connection.close_subscribers().await?;
        }
        Step::Flush { node } => wipe::memory(observation, *node).await?,
        Step::Wipe { node } => wipe::disk(observation, *node).await?,
        Step::Move(_) | Step::Halt { .. } => return Err(StepError::Outdated),
    }
    Ok(())
}

/// Redis's two seconds are there for a primary that had slots, and a replica is spared them. So `node` follows `beside` for
/// an instant. They then have one shard ID, and must not be left as two primaries.
async fn wake(observation: &Observation, node: NodeId, beside: NodeId) -> Result<(), StepError> {
    let (deadline, (replica, vitals, now)) = (look_ends(), recheck(observation, beside).await?);
    ensure(is_empty(&vitals, &now))?;
    let (primary, vitals, now) = recheck(observation, node).await?;
    let has_nothing_to_take = now.view.peers.get(&beside).is_some_and(|row| row.slots.is_empty());
    ensure(is_empty(&vitals, &now) && has_nothing_to_take)?;
    primary.until(deadline).pass_through_replica(beside).await?;
    // Valkey takes `node` for a replica until it hears of the takeover, and then follows it unasked.
    while replica.nodes().await?.own.follows != Some(node) {
        match replica.replicate(node).await {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(5)).await,
            outcome => return Ok(outcome?),
        }
    }
    Ok(())
}
