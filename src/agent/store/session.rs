//! Keeps a session alive, and this agent's entry in the roster true.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::retry::ConsulRetry;
use crate::agent::state::{AfterStop, Agent, ConsulTask, LiveSession, update};
use crate::consul::{Error, Session};
use crate::model::Member;
use crate::timing::{LEASE, RENEW_EVERY};

/// The entry is written again this often in case somebody deleted it, and to show a rotated certificate.
const ANNOUNCE_EVERY: Duration = Duration::from_secs(60);

struct Held {
    session: Session,
    /// When the last renewal was sent, which is no later than when Consul got it.
    renewed: Instant,
    announced: Option<(Member, Instant)>,
}

impl Held {
    /// When it is to be renewed.
    fn due(&self, agent: &Agent) -> Instant {
        agent.timers.after(self.renewed, RENEW_EVERY)
    }
}

pub async fn run(agent: &Agent) {
    let mut retry = ConsulRetry::new(agent, ConsulTask::Session);
    let (mut local, mut spec) = (agent.local.subscribe(), agent.spec.subscribe());
    let (mut leaving, mut lock) = (agent.leaving.subscribe(), agent.lock_index.subscribe());
    let (mut unwatched, mut after_stop, mut held) = (agent.unwatched.subscribe(), agent.after_stop.subscribe(), None);
    let (mut reported, mut served) = (agent.live.subscribe(), agent.served_expiry.subscribe());
    loop {
        let result = keep(agent, &mut held).await;
        let live = |held: &Held| LiveSession { session: held.session.clone(), until: held.renewed + LEASE };
        let failed = result.is_err();
        update(&agent.session, held.as_ref().filter(|held| failed || held.announced.is_some()).map(live));
        if retry.check(result).await.is_none() {
            held.iter_mut().for_each(|held| held.announced = None);
            continue;
        }
        let due = held.as_ref().map_or_else(|| Instant::now() + agent.config.retry.initial, |held| held.due(agent));
        tokio::select! {
            () = sleep_until(due) => {}
            _ = local.changed() => {}
            _ = spec.changed() => {}
            _ = leaving.changed() => {}
            _ = after_stop.changed() => {}
            _ = unwatched.changed() => {}
            _ = reported.changed() => {}
            _ = served.changed() => held.iter_mut().for_each(|held| held.announced = None),
            _ = lock.changed() => held.iter_mut().for_each(|held| held.announced = None),
        }
    }
}

/// Does what is due. Leaves `slot` empty if Consul no longer has the session.
async fn keep(agent: &Agent, slot: &mut Option<Held>) -> Result<(), Error> {
    let store = &agent.config.store;
    let now = Instant::now();
    let is_due =
        slot.as_ref().and_then(|held| held.announced.as_ref()).is_none_or(|(_, at)| now >= *at + ANNOUNCE_EVERY);
    // Before the first request, which an expired certificate would fail.
    if is_due {
        let expiries =
            [agent.connector.certificate_expiry(), store.client.certificate_expiry(), *agent.served_expiry.borrow()];
        update(&agent.certificate_expiry, expiries.into_iter().flatten().min());
    }
    if let Some(held) = slot.as_mut().filter(|held| now >= held.due(agent)) {
        if store.client.renew_session(&held.session).await? {
            held.renewed = now;
        } else {
            *slot = None;
        }
    }
    let held = match slot {
        Some(held) => held,
        None => {
            let name = format!("attache {} {}", store.cluster, agent.config.address());
            slot.insert(Held { session: store.client.create_session(&name).await?, renewed: now, announced: None })
        }
    };
    let member = member(agent);
    if is_due || held.announced.as_ref().is_none_or(|(announced, _)| *announced != member) {
        if store.announce(&held.session, &member).await? {
            held.announced = Some((member, now));
        } else {
            // Either the session is gone, or a restore of Consul left our key with an earlier one.
            store.client.destroy_session(&held.session).await?;
            *slot = None;
        }
    }
    Ok(())
}

/// This agent's entry in the roster.
pub fn member(agent: &Agent) -> Member {
    let local = agent.local.borrow();
    Member {
        agent: agent.id.clone(),
        address: agent.config.address().clone(),
        node: local.last.as_ref().map(|reading| reading.nodes.id),
        host: agent.config.host.clone(),
        zone: agent.config.zone.clone(),
        index: agent.config.index,
        allocation: agent.config.allocation.clone(),
        leaving: agent.is_leaving(),
        returns: *agent.after_stop.borrow() != AfterStop::Departs,
        start: local.start.clone(),
        problem: local.problem(),
        doubt: agent.spec.borrow().doubt(),
        certificate_expiry: *agent.certificate_expiry.borrow(),
        disk_space: *agent.disk_space.borrow(),
        page: agent.page(),
        unwatched: agent.unwatched.borrow().clone(),
        live: Some(agent.live.borrow().clone().into()),
    }
}
