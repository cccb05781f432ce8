//! Campaigns for the lock, and leads for as long as it is certainly held.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use super::pulse::{PulseState, Start};
use super::succession::{self, LockHolder};
use crate::agent::leader::{go_tool, rounds};
use crate::agent::state::{Agent, ConsulTask, LiveSession, update};
use crate::agent::store::follow;
use crate::agent::store::retry::ConsulRetry;
use crate::consul::{Key, Session, Stored};
use crate::lease::Lease;
use crate::model::Leader;
use crate::redis::Term;
use crate::timing::LEASE;

/// During the lock delay the lock looks free and cannot be taken.
const TRY_EVERY: Duration = Duration::from_millis(250);
/// An agent that cannot use its own node can hardly use the others, so it lets healthier ones go first.
const UNFIT_DELAY: Duration = Duration::from_secs(1);

/// A leader that has met a later one, and gets no word from Consul within this time, takes the lock for lost.
const CONFIRM_WITHIN: Duration = Duration::from_secs(1);

/// Who holds the lock.
#[derive(Clone, PartialEq)]
enum Lock {
    Unread,
    Free,
    Held(Session),
}

pub async fn run(agent: &Agent) {
    let lock = watch::Sender::new(Lock::Unread);
    let lock_holder = watch::Sender::new(None);
    let watch = follow::key(agent, Some(ConsulTask::Lock), Key::Leader, |entry| {
        update(&agent.lock_index, entry.map_or(0, |entry| entry.modify_index));
        let holder = Stored::<Leader>::of(entry.filter(|entry| entry.session.is_some()));
        update(&agent.lock_problem, holder.error().map(|error| error.condition()));
        update(&lock, entry.and_then(|entry| entry.session.clone()).map_or(Lock::Free, Lock::Held));
        let held = holder.get().cloned().zip(entry.and_then(|entry| entry.session.clone()));
        update(&lock_holder, held.map(|(leader, session)| LockHolder { leader, session, term: Term(holder.index) }));
    });
    tokio::join!(watch, campaign(agent, &lock), succession::run(agent, lock_holder.subscribe()));
}

async fn campaign(agent: &Agent, lock: &watch::Sender<Lock>) {
    let store = &agent.config.store;
    let (mut retry, mut pulse_state) = (ConsulRetry::new(agent, ConsulTask::Candidacy), PulseState::default());
    let (mut lock_changes, mut session_changes, mut leaving) =
        (lock.subscribe(), agent.session.subscribe(), agent.leaving.subscribe());
    loop {
        let holder = lock_changes.borrow_and_update().clone();
        let live = session_changes.borrow_and_update().clone().filter(|live| live.until > Instant::now());
        match (holder, live) {
            (Lock::Held(holder), Some(live)) if holder == live.session => {
                // The request that took the lock may have seemed to fail.
                retry.check(Ok(())).await;
                let resigned = agent.is_leaving() || term(agent, live, lock, &mut pulse_state).await;
                go_tool::unlock(agent, &holder).await;
                if resigned
                    && retry.check(store.client.release(&store.path(Key::Leader), &holder).await).await.is_some()
                {
                    let _ = lock_changes.wait_for(|now| *now != Lock::Held(holder.clone())).await;
                }
                continue;
            }
            (Lock::Free, Some(live)) if !agent.is_leaving() => {
                if agent.is_unfit() {
                    sleep(UNFIT_DELAY).await;
                }
                retry.check(store.lock(&live.session, &agent.as_leader()).await).await;
                let _ = timeout(TRY_EVERY, lock_changes.changed()).await;
                continue;
            }
            _ => drop(retry.check(Ok(())).await),
        }
        tokio::select! {
            _ = lock_changes.changed() => {}
            _ = session_changes.changed() => {}
            _ = leaving.changed() => {}
        }
    }
}

/// Leads until the lease or the lock is lost. Tells whether the agent rather gave up of its own accord.
async fn term(agent: &Agent, live: LiveSession, lock: &watch::Sender<Lock>, pulse_state: &mut PulseState) -> bool {
    let (store, term) = (&agent.config.store, Term(*agent.lock_index.borrow()));
    // What it last heard of the lock may be outdated, as when it has just given way to a later leader.
    let pulses = match pulse_state.start(agent, &live.session, term).await {
        Start::Lead(pulses) => pulses,
        other => {
            sleep(TRY_EVERY).await;
            return matches!(other, Start::Resign);
        }
    };
    info!("now the leader of {}", agent.config.store.cluster);
    let mut pulsed = pulses.last.subscribe();
    let end = |live: &LiveSession| pulses.last.borrow().map_or(live.until, |last| live.until.min(last + LEASE));
    let deadline = watch::Sender::new(end(&live));
    let (lease, mut lock_checks) = Lease::new(deadline.subscribe());
    // A restore of Consul lowers the index, so a higher one on a node is a reason to ask, and no proof.
    let confirm = async {
        while let Some(check) = lock_checks.recv().await
            && matches!(timeout(CONFIRM_WITHIN, store.holds_lock(&live.session)).await, Ok(Ok(true)))
        {
            let _ = check.send(());
        }
    };
    let (mut lock, mut renewals) = (lock.subscribe(), agent.session.subscribe());
    let extend = async {
        loop {
            let renewed = renewals.borrow_and_update().clone();
            let Some(renewed) = renewed.filter(|now| now.session == live.session) else { break };
            deadline.send_replace(end(&renewed));
            tokio::select! {
                _ = renewals.changed() => {}
                _ = pulsed.changed() => {}
            }
        }
    };
    let ours = Lock::Held(live.session.clone());
    let why = tokio::select! {
        biased;
        () = lease.ended() => Some("its lease could not be renewed in time"),
        () = pulses.keep_up() => None,
        () = extend => Some("its session has ended"),
        _ = lock.wait_for(|holder| *holder != ours) => Some("the lock was taken from it"),
        () = confirm => Some("a later leader is connected to the nodes"),
        () = rounds::lead(agent, &live.session, &lease, agent.connector.for_leader(term, lease.clone())) => None,
    };
    agent.led.send_replace(None);
    info!("no longer the leader: {}", why.unwrap_or("it gives the lock up"));
    why.is_none()
}
