//! Stands for the lock, and leads for as long as it is certainly held.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use super::consul_retry::ConsulRetry;
use super::pulse::{Heart, LEASE, Start};
use super::state::{Agent, ConsulTask, Tenure, update};
use super::succession::{self, Rival};
use super::{follow, leader, legacy};
use crate::consul::{Key, Session, Stored};
use crate::lease::Lease;
use crate::model::Leader;
use crate::redis::Term;

/// During the lock delay the lock looks free and cannot be taken.
const TRY_EVERY: Duration = Duration::from_millis(250);
/// An agent that cannot use its own node can hardly use the others, so it lets healthier ones go first.
const HANDICAP: Duration = Duration::from_secs(1);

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
    let rival = watch::Sender::new(None);
    let watch = follow::key(agent, ConsulTask::Lock, Key::Leader, |entry| {
        update(&agent.lock_index, entry.map_or(0, |entry| entry.modify_index));
        let holder = Stored::<Leader>::of(entry.filter(|entry| entry.session.is_some()));
        update(&agent.lock_problem, holder.error().map(|error| error.condition()));
        update(&lock, entry.and_then(|entry| entry.session.clone()).map_or(Lock::Free, Lock::Held));
        let held = holder.get().cloned().zip(entry.and_then(|entry| entry.session.clone()));
        update(&rival, held.map(|(leader, session)| Rival { leader, session, term: Term(holder.index) }));
    });
    tokio::join!(watch, stand(agent, &lock), succession::run(agent, rival.subscribe()));
}

async fn stand(agent: &Agent, lock: &watch::Sender<Lock>) {
    let store = &agent.config.store;
    let (mut retry, mut heart) = (ConsulRetry::new(agent, ConsulTask::Candidacy), Heart::default());
    let (mut lock_changes, mut session_changes, mut leaving) =
        (lock.subscribe(), agent.session.subscribe(), agent.leaving.subscribe());
    loop {
        let holder = lock_changes.borrow_and_update().clone();
        let tenure = session_changes.borrow_and_update().clone().filter(|tenure| tenure.until > Instant::now());
        match (holder, tenure) {
            (Lock::Held(holder), Some(tenure)) if holder == tenure.session => {
                // The request that took the lock may have seemed to fail.
                retry.check(Ok(())).await;
                let resigned = agent.is_leaving() || term(agent, tenure, lock, &mut heart).await;
                legacy::unlock(agent, &holder).await;
                if resigned
                    && retry.check(store.client.release(&store.path(Key::Leader), &holder).await).await.is_some()
                {
                    let _ = lock_changes.wait_for(|now| *now != Lock::Held(holder.clone())).await;
                }
                continue;
            }
            (Lock::Free, Some(tenure)) if !agent.is_leaving() => {
                if agent.is_unfit() {
                    sleep(HANDICAP).await;
                }
                retry.check(store.lock(&tenure.session, &agent.as_leader()).await).await;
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
async fn term(agent: &Agent, tenure: Tenure, lock: &watch::Sender<Lock>, heart: &mut Heart) -> bool {
    let (store, term) = (&agent.config.store, Term(*agent.lock_index.borrow()));
    // What it last heard of the lock may be outdated, as when it has just given way to a later leader.
    let pulses = match heart.start(agent, &tenure.session, term).await {
        Start::Lead(pulses) => pulses,
        other => {
            sleep(TRY_EVERY).await;
            return matches!(other, Start::Resign);
        }
    };
    info!("now the leader of {}", agent.config.store.cluster);
    let mut pulsed = pulses.last.subscribe();
    let end = |tenure: &Tenure| pulses.last.borrow().map_or(tenure.until, |last| tenure.until.min(last + LEASE));
    let deadline = watch::Sender::new(end(&tenure));
    let (lease, mut doubts) = Lease::new(deadline.subscribe());
    // A restore of Consul lowers the index, so a higher one on a node is a reason to ask, and no proof.
    let confirm = async {
        while let Some(doubt) = doubts.recv().await
            && matches!(timeout(CONFIRM_WITHIN, store.holds_lock(&tenure.session)).await, Ok(Ok(true)))
        {
            let _ = doubt.send(());
        }
    };
    let (mut lock, mut renewals) = (lock.subscribe(), agent.session.subscribe());
    let extend = async {
        loop {
            let renewed = renewals.borrow_and_update().clone();
            let Some(renewed) = renewed.filter(|now| now.session == tenure.session) else { break };
            deadline.send_replace(end(&renewed));
            tokio::select! {
                _ = renewals.changed() => {}
                _ = pulsed.changed() => {}
            }
        }
    };
    let ours = Lock::Held(tenure.session.clone());
    let why = tokio::select! {
        biased;
        () = lease.ended() => Some("its lease could not be renewed in time"),
        () = pulses.keep_up() => None,
        () = extend => Some("its session has ended"),
        _ = lock.wait_for(|holder| *holder != ours) => Some("the lock was taken from it"),
        () = confirm => Some("a later leader is connected to the nodes"),
        () = leader::lead(agent, &tenure.session, &lease, agent.connector.for_leader(term, lease.clone())) => None,
    };
    agent.led.send_replace(None);
    info!("no longer the leader: {}", why.unwrap_or("it gives the lock up"));
    why.is_none()
}
