//! Holds up this agent's exit until its node is no longer needed, and hands over by itself if no leader does.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{POLL, attempt};
use crate::agent::contact::Errand;
use crate::agent::state::Agent;
use crate::agent::{follow, journal};
use crate::clock;
use crate::consul::{Contents, Session};
use crate::model::{FailoverMode, NodeId, Purpose, Snapshot, Status, Step, StoredRecord};
use crate::observe::{Depth, Observer, Reading};
use crate::plan::local;

/// The lock may be held by a leader that is dead, so a leaving agent waits no longer than this for it.
const LEADERS_TURN: Duration = Duration::from_secs(3);
/// Time for the leader to hear that this node is leaving, for a promotion already under way to show, and for clients
/// to be redirected.
const LINGER: Duration = Duration::from_millis(600);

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
    let mut seen_leaving = BTreeSet::new();
    let patience = Session::TTL.min(agent.config.stop_timeout.saturating_sub(LINGER));
    loop {
        sleep(POLL).await;
        let local = agent.local.borrow().clone();
        let contents = roster.borrow().clone();
        let members = contents.iter().flat_map(|contents| &contents.members);
        seen_leaving.extend(members.filter(|member| member.leaving).filter_map(|member| member.node));
        let is_dead = local.silence.as_ref().is_some_and(|(error, _)| error.absence().is_dead());
        let Some(own) = local.last.filter(|_| !is_dead || local.handing_over) else { return };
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
        let company = contents.as_deref().map(|contents| company(agent, contents, &own, &seen_leaving));
        if company == Some(Company::Nobody) || (company == Some(Company::Unsure) && began.elapsed() >= patience) {
            return info!("no other node is staying, so there is nobody to hand over to");
        }
        let cut_off = contents.is_none() && (agent.is_cut_off() || began.elapsed() >= LEADERS_TURN);
        if !may_ask || Instant::now() < next_look || !(cut_off || began.elapsed() >= LEADERS_TURN) {
            continue;
        }
        observer.recall(&own);
        let mut snapshot = contents.as_deref().map(snapshot_of).unwrap_or_default();
        snapshot.grace = agent.config.grace;
        if company == Some(Company::Unsure) {
            // By the record, a replica whose agent is away is not to be relied on. It is still better than none.
            snapshot.record = StoredRecord::None;
        }
        let observation = observer.observe(snapshot, &[], Depth::Full).await;
        match local::stopping(&observation.snapshot, own.nodes.id) {
            // Redis guards a plain failover itself. Two that hold writes by hand could release each other's hold.
            Ok(Step::FailOver { mode: FailoverMode::Held, .. }) if contents.as_deref().is_some_and(is_led) => {}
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

/// Whether any other node is staying.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Company {
    Staying,
    /// Nodes run whose agents are not in the roster and have not said that they leave. Consul may have lost them.
    Unsure,
    Nobody,
}

fn company(agent: &Agent, contents: &Contents, own: &Reading, seen_leaving: &BTreeSet<NodeId>) -> Company {
    let record = contents.record.get();
    // A node that was refused has no claim on this cluster's nodes.
    if record.is_some_and(|record| !record.nodes.contains_key(&own.nodes.id)) {
        return Company::Nobody;
    }
    let is_run_by_others =
        |id| record.and_then(|record| record.nodes.get(id)).is_none_or(|recorded| recorded.host.is_none());
    let peers = || own.nodes.view.peers.iter().filter(|(id, peer)| **id != own.nodes.id && peer.connected);
    if contents.members.iter().any(|member| !member.leaving && member.agent != agent.id)
        || peers().any(|(id, peer)| peer.follows == Some(own.nodes.id) && is_run_by_others(id))
    {
        Company::Staying
    } else if peers().any(|(id, _)| !seen_leaving.contains(id)) {
        Company::Unsure
    } else {
        Company::Nobody
    }
}
