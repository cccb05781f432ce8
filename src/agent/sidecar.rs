//! Wires an agent's tasks together, and shuts them down.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use humantime::format_duration;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::config::Config;
use super::failover::{silence, stop};
use super::health::Health;
use super::live;
use super::lock::campaign;
use super::node::presence::Presence;
use super::node::{disk, monitor, volume};
use super::state::{AfterStop, Agent, ConsulTask};
use super::store::{follow, record, session};
use crate::consul::Key;
use crate::http;
use crate::model::AgentStatus;

/// How long the last requests to Consul may take. Without them the session merely expires.
const GOODBYE: Duration = Duration::from_secs(1);

/// Runs the agent until it is told to stop, or until a bound that it was given is reached.
pub async fn run(config: Config) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let sidecar = Sidecar::new(config);
    let agent = &sidecar.agent;
    volume::link(&agent.config).await?;
    let presence = agent.config.presence_file.as_deref().map(Presence::announce).transpose()?;
    if let Some(address) = &agent.config.listen {
        let listener = TcpListener::bind((address.host.as_str(), address.port)).await;
        let listener = listener.with_context(|| format!("cannot listen on {address}; choose another --listen"))?;
        let (led, metrics) = (agent.led.subscribe(), agent.metrics.clone());
        let overviews = http::OverviewCache::new(agent.config.store.clone());
        tokio::spawn(http::serve(listener, http::State { agent: sidecar.status(), led, metrics, overviews }));
    }
    let signalled = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        presence.iter().for_each(Presence::ask_for_time);
    };
    sidecar.run(signalled).await
}

/// An agent without its process's signals, files and port.
pub struct Sidecar {
    agent: Agent,
    health: Health,
    status: watch::Sender<AgentStatus>,
}

impl Sidecar {
    pub fn new(config: Config) -> Self {
        let (agent, mut health) = (Agent::new(config), Health::default());
        Self { status: watch::Sender::new(health.assess(&agent)), agent, health }
    }

    /// What it says of itself.
    pub fn status(&self) -> watch::Receiver<AgentStatus> {
        self.status.subscribe()
    }

    /// Runs its tasks, and hands over once it is `told_to_stop`.
    pub async fn run(self, told_to_stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let Self { agent, health, status } = self;
        info!(
            version = env!("CARGO_PKG_VERSION"),
            "the agent of {} in {} has started",
            agent.config.address(),
            agent.config.store.cluster
        );

        // Unlike `join!`, this polls only the task that was woken.
        let tasks = FuturesUnordered::from_iter([
            monitor::run(&agent).boxed_local(),
            disk::run(&agent).boxed_local(),
            live::run(&agent).boxed_local(),
            follow::spec(&agent).boxed_local(),
            follow::record(&agent).boxed_local(),
            record::undo_restores(&agent).boxed_local(),
            silence::run(&agent).boxed_local(),
            session::run(&agent).boxed_local(),
            campaign::run(&agent).boxed_local(),
            health.run(&agent, &status).boxed_local(),
        ]);
        let outcome = tokio::select! {
            () = tasks.collect::<()>() => Ok(()),
            outcome = told_to_stop.then(|()| leave(&agent)) => outcome,
            error = give_up(&agent) => Err(error),
        };
        let _ = timeout(GOODBYE, say_goodbye(&agent)).await;
        outcome
    }
}

async fn leave(agent: &Agent) -> anyhow::Result<()> {
    info!("told to stop");
    let may_return = volume::may_return(agent);
    agent.after_stop.send_replace(if may_return { AfterStop::Undecided } else { AfterStop::Departs });
    agent.leaving.send_replace(true);
    let mut waiting = String::new();
    let (address, limit) = (agent.config.address(), agent.config.stop_timeout);
    let relieved = async {
        let outcome = tokio::select! {
            outcome = stop::before_stop(agent, &mut waiting) => outcome,
            () = volume::decide_after_stop(agent), if may_return => Ok(()),
        };
        // Its moves close their slots first, if it leads.
        let _ = agent.led.subscribe().wait_for(Option::is_none).await;
        outcome
    };
    let Ok(outcome) = timeout(limit, relieved).await else {
        let why = if waiting.is_empty() { "the leader did not get to it" } else { &waiting };
        bail!(
            "{address} still had its slots after {}: {why}. Raise --stop-timeout and the job's kill_timeout, or keep a replica in sync",
            format_duration(limit)
        );
    };
    outcome.with_context(|| {
        format!("the handover of {address} has failed; `attache status` shows what the leader does about it")
    })?;
    info!("no longer holding up the stop");
    Ok(())
}

/// Returns when the agent has waited as long as it was told to. It then exits without a handover, to be restarted.
async fn give_up(agent: &Agent) -> anyhow::Error {
    let no_consul = async {
        let condition = agent.given_up.subscribe().wait_for(Option::is_some).await.ok()?.clone()?;
        Some(anyhow!("giving up, at the bound of --retry-attempts or --retry-timeout: {condition}"))
    };
    let no_spec = async {
        let limit = agent.config.spec_timeout?;
        sleep(limit).await;
        let spec = agent.spec.borrow().clone();
        let cause = agent.troubles.borrow().get(&ConsulTask::Spec).cloned().or(spec.problem);
        let cause = cause.map_or("Consul has not answered".to_owned(), |cause| cause.to_string());
        let path = agent.config.store.path(Key::Scaling);
        spec.good.is_none().then(|| anyhow!("no spec in {path} after {}: {cause}", format_duration(limit)))
    };
    let error = tokio::select! {
        Some(error) = no_consul => Some(error),
        Some(error) = no_spec => Some(error),
        else => None,
    };
    // A handover that has begun needs no Consul, and has a limit of its own.
    match error.filter(|_| !agent.is_leaving()) {
        Some(error) => error,
        None => std::future::pending().await,
    }
}

/// Frees the lock without its delay, and leaves the roster.
async fn say_goodbye(agent: &Agent) -> Option<()> {
    let store = &agent.config.store;
    let session = agent.session.borrow().clone()?.session;
    if agent.is_leaving() {
        let _ = timeout(GOODBYE / 2, record::note_leaving(agent)).await;
    }
    store.client.release(&store.path(Key::Leader), &session).await.ok();
    store.client.destroy_session(&session).await.ok()
}
