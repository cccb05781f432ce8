//! Holds up this agent's exit until its node is no longer needed, and hands over by itself if no leader does.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{POLL, attempt};
use crate::agent::contact::Errand;
use crate::agent::state::Agent;
use crate::agent::{follow, journal};
use crate::clock;
use crate::consul::Contents;
use crate::model::{FailoverMode, Purpose, Snapshot, Status, Step, StoredRecord};
use crate::observe::{Depth, Observer, Reading};
use crate::plan::farewell::{Company, Farewell, LINGER};
use crate::plan::local;

/// Returns when the node may be stopped. Until then, `waiting` says why not.
pub async fn before_stop(agent: &Agent, waiting: &mut String) {
    let roster = watch::Sender::new(None);
    tokio::select! {
        () = follow::contents(agent, Errand::Farewell, &roster) => {}
        () = wait_for_relief(agent, &roster, waiting) => {}
    }
}

async fn wait_for_relief(agent: &Agent, roster: &watch::Sender<Option<Arc<Contents>>>, waiting: &mut String) {
    let began = Instant::now();
    let mut observer = Observer::new(agent.connector.clone());
    let (mut needed_at, mut may_ask, mut next_look) = (began, true, began);
    let mut farewell = Farewell::new(agent.id.clone(), agent.config.stop_timeout);
    loop {
        sleep(POLL).await;
        let local = agent.local.borrow().clone();
        let contents = roster.borrow().clone();
        let is_dead = local.silence.as_ref().is_some_and(|(error, _)| error.absence().is_dead());
        let Some(own) = local.last.filter(|_| !is_dead || local.handing_over) else { return };
        // Asked of a replica too: it may yet be promoted, and must know by then who has left.
        let members = contents.as_ref().map(|contents| contents.members.as_slice());
        let record = contents.as_ref().and_then(|contents| contents.record.get());
        let company = farewell.company(members, record, (own.nodes.id, &own.nodes.view), began.elapsed());
        if local.handing_over {
            continue;
        }
        if !is_needed(agent, &own) {
            if own.nodes.view.peers.len() == 1 || needed_at.elapsed() >= LINGER {
                return;
            }
            continue;
        }
        needed_at = Instant::now();
        match company {
            Company::Nobody => return info!("nobody to hand over to: no node that could take over is staying"),
            Company::Overdue => {
                let why = if waiting.is_empty() { "no replica has taken over" } else { waiting };
                return warn!("stopping without a handover: {why}");
            }
            Company::Unknown | Company::Staying | Company::Unsure => {}
        }
        let is_led = contents.as_deref().is_some_and(is_led);
        let has_turn = began.elapsed() >= farewell.leaders_turn(is_led);
        let cut_off = company == Company::Unknown && (agent.is_cut_off() || has_turn);
        if !may_ask || Instant::now() < next_look || !(cut_off || has_turn) {
            continue;
        }
        observer.recall(&own);
        let mut snapshot = contents.as_deref().map(snapshot_of).unwrap_or_default();
        snapshot.grace = agent.config.grace;
        snapshot.members = farewell.with_leavers(&snapshot.members);
        if company == Company::Unsure {
            // By the record, a replica whose agent is away is not to be relied on. It is still better than none.
            snapshot.record = StoredRecord::None;
        }
        let observation = observer.observe(snapshot, &[], Depth::Full).await;
        match local::stopping(&observation.snapshot, own.nodes.id) {
            // Redis guards a plain failover itself. Two that hold writes by hand could release each other's hold.
            Ok(Step::FailOver { mode: FailoverMode::Held, .. }) if is_led => {}
            Ok(step) => {
                let event = attempt(agent, step, Purpose::Handover, &observation).await;
                may_ask = event.is_none();
                *waiting = event.as_ref().and_then(|event| event.error.clone()).unwrap_or_default();
                journal::append_briefly(agent, None, Vec::from_iter(event)).await;
            }
            Err(why) if cut_off && !has_replica(&own) => {
                return warn!("stopping without a handover: {why}, and slots cannot be moved without Consul");
            }
            Err(why) => *waiting = why,
        }
        next_look = Instant::now() + LINGER;
    }
}

/// A snapshot with the roster and the record, and no nodes yet.
fn snapshot_of(contents: &Contents) -> Snapshot {
    let record = contents.record.get();
    Snapshot {
        members: contents.members.clone(),
        moving: record.map(|record| record.moves.clone()).unwrap_or_default(),
        record: record.cloned().map_or(StoredRecord::None, StoredRecord::Present),
        ..Snapshot::default()
    }
}

fn has_replica(own: &Reading) -> bool {
    own.nodes.view.peers.values().any(|peer| peer.follows == Some(own.nodes.id) && peer.connected)
}

/// The lock is held, and its holder has been heard from lately.
fn is_led(contents: &Contents) -> bool {
    let age = |status: &Status| clock::now().since(status.updated_at);
    contents.lock.is_some() && contents.status.get().is_some_and(|status| age(status) < Status::STALE_AFTER)
}

/// It has slots, or some may be on their way to it.
fn is_needed(agent: &Agent, own: &Reading) -> bool {
    let nodes = &own.nodes;
    let is_target =
        agent.record.borrow().get().is_some_and(|record| record.moves.iter().any(|transfer| transfer.to == nodes.id));
    nodes.own.follows.is_none() && (!nodes.own.slots.is_empty() || !nodes.importing.is_empty() || is_target)
}
