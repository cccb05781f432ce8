//! Watches this agent's own node, and acts at once when its process dies.

use std::time::Duration;

use tokio::time::Instant;

use super::own_node::OwnNode;
use crate::agent::failover::crash;
use crate::agent::state::{Agent, update};
use crate::model::{NodeId, Peer, ProcessId, Start};
use crate::nomad;
use crate::observe::{self, Reading};
use crate::redis::{self, Error, Fault};

const AT_REST: Duration = Duration::from_secs(1);
const WHILE_CHANGING: Duration = Duration::from_millis(100);
const WHILE_LEAVING: Duration = Duration::from_millis(20);
/// How long after a change another is expected.
const RESTLESS: Duration = Duration::from_secs(3);
const CHECK_PERMISSIONS_EVERY: Duration = Duration::from_secs(300);

/// Keeps [`Agent::local`] up to date.
pub async fn run(agent: &Agent) {
    let (mut record, mut leaving) = (agent.record.subscribe(), agent.leaving.subscribe());
    let (mut local, mut changed_at, mut checked_at) = (OwnNode::default(), Instant::now(), None::<Instant>);
    // It has answered since its last death was dealt with.
    let mut armed = false;
    // Its view must be read again, whatever its vitals say.
    let mut stale = true;
    // The spare whose clients have been sent away.
    let mut emptied = None;
    loop {
        let moving = agent.record.borrow().get().is_some_and(|record| !record.moves.is_empty());
        // No vital sign tells that a link has come up again.
        let misses_a_peer = local.now().is_some_and(|own| !own.nodes.view.peers.values().all(Peer::is_heard));
        let reuse = !(stale || moving || misses_a_peer || agent.is_leaving());
        let result = observe::read(&agent.connector, &agent.config.redis_address, local.now().cloned(), reuse).await;
        let died = match (&result, &local.last) {
            (Ok(now), Some(last)) => now.vitals.run_id != last.vitals.run_id,
            (Err(error), _) => matches!(error.fault, Fault::Refused),
            _ => false,
        };
        let before = local.last.clone().filter(|_| died && armed);
        let is_gone = result.as_ref().is_err_and(|error| matches!(error.fault, Fault::Refused));
        // After a crash the handover comes first.
        let last_words = (is_gone && before.is_none()).then(nomad::redis_output).flatten();
        let last_words = last_words.and_then(|[stdout, stderr]| redis::last_words(&stdout, &stderr));
        let changed = match &result {
            Ok(now) => {
                local.now().is_none_or(|last| last.vitals.outline != now.vitals.outline || last.nodes != now.nodes)
            }
            Err(error) => local.error().map(Error::condition) != Some(error.condition()),
        };
        local.last_words = last_words;
        let was_denied = local.denied.as_ref().map(ToString::to_string);
        match result {
            Ok(reading) => {
                let (process, vitals) = (ProcessId::new(&reading.vitals.run_id), &reading.vitals);
                let keys = vitals.signs.most_keys_at_start(vitals.keys);
                local.start = local.start.filter(|start| start.process == process).or(Some(Start { process, keys }));
                if local.last.is_none() || died {
                    warn_without_del(&reading).await;
                }
                let is_due = checked_at.is_none_or(|at| {
                    at.elapsed() >= if was_denied.is_some() { AT_REST } else { CHECK_PERMISSIONS_EVERY }
                });
                if is_due || died || local.silence.is_some() {
                    (local.denied, checked_at) = match reading.connection.check_permissions().await {
                        // Without an answer the last verdict stands, and the check is made again at the next look.
                        Err(error) if !matches!(error.fault, Fault::Permission(_)) => (local.denied, None),
                        verdict => (verdict.err(), Some(Instant::now())),
                    };
                }
                send_clients_away(agent, &reading, &mut emptied).await;
                let asked = reading.vitals.votes_asked;
                if died || local.last.as_ref().is_none_or(|last| last.vitals.votes_asked != asked) {
                    local.election_called_at = (asked > 0).then(Instant::now);
                }
                (local.last, local.silence, armed) = (Some(reading), None, true);
            }
            Err(error) => {
                armed &= !died;
                local.silence = Some((error, local.silence.map_or_else(Instant::now, |(_, since)| since)));
            }
        }
        // A move changes every node's view all the time, and makes no other change likelier.
        if changed && !(moving && local.silence.is_none()) {
            changed_at = Instant::now();
        }
        if let Some(dead) = before {
            agent.local.send_replace(OwnNode { handing_over: true, ..local.clone() });
            crash::after_crash(agent, &dead).await;
            agent.local.send_replace(local.clone());
        }
        let notable =
            changed || local.silence.is_some() || was_denied != local.denied.as_ref().map(ToString::to_string);
        agent.local.send_if_modified(|shared| {
            *shared = local.clone();
            notable
        });
        update(&agent.clients, local.now().map(|own| own.vitals.signs.clients));
        stale = tokio::select! {
            () = agent.timers.sleep(interval(agent, &local, armed, changed_at)) => false,
            () = closed(&local) => true,
            _ = record.changed() => true,
            _ = leaving.changed() => true,
        };
    }
}

/// A spare serves no key, and its subscribers would wait in silence. Those that come back are closed again.
async fn send_clients_away(agent: &Agent, own: &Reading, emptied: &mut Option<NodeId>) {
    let id = own.nodes.id;
    let is_spare = agent.record.borrow().get().is_some_and(|record| record.spares.contains(&id));
    if !is_spare || own.nodes.view.peers.len() > 1 {
        return;
    }
    if *emptied != Some(id) {
        *emptied = own.connection.close_clients().await.ok().map(|()| id);
    } else if own.vitals.signs.has_subscribers {
        own.connection.close_subscribers().await.ok();
    }
}

async fn warn_without_del(Reading { connection, .. }: &Reading) {
    if connection.lacks_del().await {
        tracing::warn!(
            "Redis at {} has DEL renamed away, so its replicas keep keys that have moved or expired, and a failover \
             can bring those back. Deny DEL by ACL instead.",
            connection.address()
        );
    }
}

fn interval(agent: &Agent, local: &OwnNode, armed: bool, changed_at: Instant) -> Duration {
    let restless = changed_at.elapsed() < RESTLESS;
    match (&local.silence, local.now()) {
        // A dying process can still accept a connection and then drop it.
        (Some((Error { fault: Fault::Broken(_), .. }, _)), _) if armed && restless => WHILE_LEAVING,
        _ if agent.is_leaving() => WHILE_LEAVING,
        (_, Some(now))
            if !(now.vitals.state_ok && now.nodes.view.has_every_slot()) && now.nodes.view.peers.len() > 1 =>
        {
            WHILE_CHANGING
        }
        _ if restless => WHILE_CHANGING,
        _ => AT_REST,
    }
}

async fn closed(local: &OwnNode) {
    match local.now() {
        Some(reading) => reading.connection.closed().await,
        None => std::future::pending().await,
    }
}
