//! Looks at the documents and the node in turn, and reports how they stand.

use std::time::Duration;

use futures::future::OptionFuture;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::admin::Admin;
use super::certificate::LiveCertificate;
use super::password::OwnPassword;
use super::settings::LiveSettings;
use super::users::LiveUsers;
use crate::agent::state::{Agent, update};
use crate::agent::store::history;
use crate::clock;
use crate::credentials::Chain;
use crate::model::{Event, EventOutcome, HoldsFor, Right, StepKind};
use crate::redis::{Error, Fault};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A node that starts is to have its settings before it has loaded its data.
const WHILE_AWAY: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Live {
    admin: Option<Admin>,
    settings: LiveSettings,
    users: LiveUsers,
    certificate: LiveCertificate,
    password: OwnPassword,
    /// Events that Consul was too slow to add to the history.
    unwritten: Vec<Event>,
}

/// Keeps [`Agent::live`] and [`Agent::served_expiry`] up to date. An agent with nothing to keep opens no connection.
pub async fn run(agent: &Agent) {
    let (mut live, mut record, mut failure) = (Live::default(), agent.record.subscribe(), None);
    let has_files = agent.config.redis.password_file.is_some();
    loop {
        let error = live.look(agent).await.err();
        let is_away = error.as_ref().is_some_and(|error| matches!(error.fault, Fault::Refused));
        // Whatever keeps all of the agent from its node is the monitor's to name.
        let error = error.filter(|_| !is_away && agent.local.borrow().error().is_none()).map(|error| error.to_string());
        if let Some(error) = error.as_ref().filter(|error| failure.as_ref() != Some(*error)) {
            warn!("the node's settings, users and certificate are not being kept: {error}");
        }
        let is_busy = has_files || is_away || error.is_some() || live.admin.is_some() || live.is_awaited(agent);
        failure = error;
        live.unwritten = history::append_briefly(agent, None, std::mem::take(&mut live.unwritten)).await;
        let closed = OptionFuture::from(live.admin.as_ref().map(|admin| admin.connection.closed()));
        tokio::select! { biased;
            _ = record.changed() => {}
            Some(()) = closed => sleep(WHILE_AWAY).await,
            () = sleep(WHILE_AWAY), if is_away => {}
            () = agent.timers.sleep(LOOK_EVERY), if is_busy => {}
        }
    }
}

impl Live {
    /// It has something to keep, and has not reached the node.
    fn is_awaited(&self, agent: &Agent) -> bool {
        agent.live.borrow().holds_for != HoldsFor::AnyProcess || agent.config.redis.tls.is_some()
    }

    async fn look(&mut self, agent: &Agent) -> Result<(), Error> {
        let config = &agent.config;
        let recorded = agent.record.borrow().get().map(|record| (record.settings.clone(), record.users_everywhere));
        let (rollout, users_everywhere) = recorded.unwrap_or_default();
        let mut has_news = self.settings.follow(&rollout, &agent.id);
        if let Some(path) = &config.users_file {
            has_news |= self.users.read(path).await;
        }
        self.password.read(agent, self.users.passwords_of(agent.connector.username()));

        let needs_node = !self.settings.is_idle(&rollout) || config.users_file.is_some();
        if !needs_node {
            self.settings.rest();
        }
        let mut state = agent.live.borrow().clone();
        state.holds_for = match state.holds_for {
            _ if !needs_node => HoldsFor::AnyProcess,
            HoldsFor::AnyProcess => HoldsFor::NoneYet,
            last => last,
        };
        let outcome = async {
            let admin = self.admin.take().filter(|admin| !admin.is_spent(has_news));
            if !needs_node && config.redis.tls.is_none() {
                return Ok(());
            }
            let passwords = config.config_user.iter().flat_map(|user| self.users.passwords_of(user));
            let admin = self.admin.insert(match admin {
                Some(admin) => admin,
                None => Admin::connect(agent, &passwords.collect::<Vec<_>>()).await?,
            });
            let began = Instant::now();
            let mut put_back = if needs_node { self.settings.keep(admin, &rollout).await? } else { Vec::new() };
            if config.users_file.is_some() && admin.may(Right::AclSetuser) {
                put_back.extend(self.users.keep(agent, admin, self.password.present(), users_everywhere).await?);
            }
            self.unwritten.extend(put_back.into_iter().map(|what| event(agent, what, began)));
            state.denied = Some(admin.denied.clone());
            if needs_node {
                state.holds_for = HoldsFor::Process(admin.process.clone());
            }
            OptionFuture::from(config.redis.tls.as_ref().map(|tls| self.certificate.keep(agent, admin, tls)))
                .await
                .unwrap_or(Ok(()))
        };
        let outcome: Result<(), Error> = outcome.await;
        // Its user has lost a right. Another connection finds out which.
        if matches!(&outcome, Err(Error { fault: Fault::Permission(_) | Fault::Auth(_), .. })) {
            self.admin = None;
        }
        state.is_password_refused = self.password.is_refused(agent).await;
        state.settings = self.settings.state.clone();
        state.users = config.users_file.as_ref().map(|_| self.users.state.clone());
        state.certificate = self.certificate.state();
        update(&agent.served_expiry, self.certificate.chain().and_then(Chain::expiry));
        update(&agent.live, state);
        outcome
    }
}

fn event(agent: &Agent, what: String, began: Instant) -> Event {
    let (kind, outcome, why) = (StepKind::Configure, EventOutcome::Done, "it was changed by hand".to_owned());
    info!("{what}, because {why}");
    agent.metrics.step(kind, outcome, began.elapsed());
    let (started_at, duration_ms) = (clock::now(), began.elapsed().as_millis() as u64);
    let by = agent.config.address().clone();
    Event { started_at, duration_ms, by, kind, shards: Vec::new(), what, why, outcome, error: None }
}
