//! Frees the lock of a leader that is dead or silent, so that another need not wait for its session to run out.
//!
//! The proof of death has three parts. The leader's HTTP port took a connection from this agent earlier in its term, so no
//! firewall stands between them. It now refuses one. And the leader's connection to this agent's node is gone. A leader
//! that is frozen or cut off meets neither of the last two, and keeps the lock until its pulse shows that its lease has ended.

use std::io::ErrorKind;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::info;

use crate::agent::state::{Agent, update};
use crate::agent::store::follow;
use crate::consul::{Error, Key, Session, Stored};
use crate::environment;
use crate::model::{Address, Leader, Pulse};
use crate::redis::Term;
use crate::timing::SESSION_TTL;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const ANSWER_WITHIN: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_millis(500);
/// A port that has never answered is out of this agent's reach.
const FIRST_PROBES: usize = 3;

/// The holder of the lock.
#[derive(Clone, PartialEq)]
pub struct LockHolder {
    pub leader: Leader,
    pub session: Session,
    pub term: Term,
}

/// Watches each holder of the lock in turn, for ever.
pub async fn run(agent: &Agent, mut holders: watch::Receiver<Option<LockHolder>>) {
    loop {
        let holder = holders.borrow_and_update().clone();
        tokio::select! {
            biased;
            _ = holders.changed() => {}
            () = watch_holder(agent, holder.as_ref()) => {}
        }
    }
}

async fn watch_holder(agent: &Agent, holder: Option<&LockHolder>) {
    if let Some(LockHolder { leader, session, term }) = holder.filter(|holder| holder.leader.agent != agent.id) {
        tokio::join!(end_when_dead(agent, leader, session), depose_when_silent(agent, session, *term));
    }
    std::future::pending().await
}

/// Frees the lock once its holder's pulse has stood for a session's TTL. A leader that sends none is left alone.
async fn depose_when_silent(agent: &Agent, session: &Session, term: Term) {
    let (latest, mut pulses) = watch::channel(None);
    let listen = follow::key(agent, None, Key::Pulse, |entry| {
        let pulse = Stored::<Pulse>::of(entry);
        update(&latest, pulse.get().filter(|last| last.term == term.0).map(|_| pulse.index));
    });
    let depose = async |index| {
        let (store, session) = (agent.config.store.clone(), session.clone());
        let news = "the leader is silent and its lease has ended, so the lock is freed".to_owned();
        free_lock(async move { store.depose(&session, index).await }, news).await
    };
    let judge = async {
        loop {
            let pulse = *pulses.borrow_and_update();
            let is_unchanged = timeout(SESSION_TTL, pulses.changed()).await.is_err();
            while let Some(index) = pulse.filter(|_| is_unchanged && pulse == *pulses.borrow())
                && !depose(index).await
            {
                sleep(RETRY_AFTER).await;
            }
        }
    };
    tokio::join!(listen, judge);
}

/// Sends a request that may free the lock, logs the `news` if it did, and tells whether Consul answered.
///
/// It runs as a task of its own, since word of the free lock can end the caller before that answer has come.
async fn free_lock(request: impl Future<Output = Result<bool, Error>> + Send + 'static, news: String) -> bool {
    let logged = async move { request.await.map(|is_freed| is_freed.then(|| info!("{news}"))) };
    matches!(environment::spawn(logged).await, Ok(Ok(_)))
}

async fn end_when_dead(agent: &Agent, leader: &Leader, session: &Session) {
    if let Some(page) = &leader.page {
        // This agent could not have bound that port while its predecessor ran, unless each has a network of its own.
        let is_own_host = |listen: &&Address| listen.host == agent.config.address().host;
        let is_predecessor = leader.address == *agent.config.address() && leader.host == agent.config.host;
        if is_predecessor && agent.config.listen.as_ref().filter(is_own_host) == Some(page) {
            end_once(agent, leader, session, async || true).await;
        } else if is_reachable(agent, page).await {
            end_once(agent, leader, session, async || probe(page).await == Err(ErrorKind::ConnectionRefused)).await;
        }
    }
}

async fn is_reachable(agent: &Agent, page: &Address) -> bool {
    for _ in 0..FIRST_PROBES {
        if probe(page).await.is_ok() {
            return true;
        }
        agent.timers.sleep(LOOK_EVERY).await;
    }
    false
}

/// Ends the session once `has_left_its_port` and the leader has left this agent's node.
async fn end_once(agent: &Agent, leader: &Leader, session: &Session, has_left_its_port: impl AsyncFn() -> bool) {
    let mut clients = agent.clients.subscribe();
    loop {
        let own = agent.local.borrow().now().map(|own| own.connection.clone());
        if let Some(connection) = own
            && has_left_its_port().await
            && connection.clients().await.is_ok_and(|all| all.ours.iter().all(|one| one.caller.term().is_none()))
        {
            let (store, session) = (agent.config.store.clone(), session.clone());
            let news = format!("the process of the leader at {} has died, so its session is ended", leader.address);
            if free_lock(async move { store.client.destroy_session(&session).await.map(|()| true) }, news).await {
                return;
            }
        }
        // At rest nobody probes. A leader's death changes the number of this node's clients.
        let _ = clients.changed().await;
    }
}

async fn probe(address: &Address) -> Result<(), ErrorKind> {
    let dialled = timeout(ANSWER_WITHIN, environment::dial(address)).await.or(Err(ErrorKind::TimedOut))?;
    dialled.map(drop).map_err(|error| error.kind())
}
