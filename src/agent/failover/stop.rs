//! Holds up this agent's exit until its node is no longer needed, and hands over by itself if the leader has not.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::local::{LocalFailover, Outcome, POLL};
use crate::agent::state::{AfterStop, Agent, ConsulTask};
use crate::agent::store::{follow, session};
use crate::consul::Contents;
use crate::execute::StepError;
use crate::model::{Member, Purpose, Snapshot};
use crate::observe::Reading;
use crate::plan::promotion::local;
use crate::plan::promotion::shutdown::ShutdownWait;
use crate::timing::{CLIENTS_GONE, LEADERS_TURN, LINGER, LONGEST_REDIRECTING};

/// Between two looks at the whole cluster that find nothing to do.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Between two failovers that fail, each of which may have held writes.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// So much of `--stop-timeout` is not spent on clients.
const TIME_TO_EXIT: Duration = Duration::from_secs(2);

/// Returns when the node may be stopped. Until then, `waiting` says why not. It fails if the role has gone
/// to a replica that is not as it should be.
pub async fn before_stop(agent: &Agent, waiting: &mut String) -> Result<(), StepError> {
    let (roster, mut outcome) = (watch::Sender::new(None), Ok(()));
    tokio::select! {
        () = follow::contents(agent, ConsulTask::Shutdown, &roster) => {}
        () = wait_for_relief(agent, &roster, waiting, &mut outcome) => {}
    }
    outcome
}

async fn wait_for_relief(
    agent: &Agent,
    roster: &watch::Sender<Option<Arc<Contents>>>,
    waiting: &mut String,
    outcome: &mut Result<(), StepError>,
) {
    let began = Instant::now();
    let (mut failover, mut wait) = (LocalFailover::new(agent, Purpose::Handover), ShutdownWait::new(agent.id.clone()));
    let (mut needed_at, mut next_look, mut setbacks) = (began, began, BTreeMap::new());
    let mut redirects =
        Redirects::until(began + agent.config.stop_timeout.saturating_sub(TIME_TO_EXIT).min(LONGEST_REDIRECTING));
    loop {
        sleep(POLL).await;
        let (local, contents, record) =
            (agent.local.borrow().clone(), roster.borrow().clone(), agent.record.borrow().clone());
        if local.is_awaited() {
            *waiting = "it has not answered since this agent started, and may be a primary".to_owned();
            needed_at = Instant::now();
            continue;
        }
        let is_dead = local.silence.as_ref().is_some_and(|(error, _)| error.absence().is_dead());
        let Some(own) = local.last.filter(|_| !is_dead || local.handing_over) else { return };
        // Asked of a replica too: it may yet be promoted, and must know by then who has left.
        let members = contents.as_ref().map(|contents| contents.members.as_slice());
        let has_company = wait.has_company(members, record.get(), own.nodes.id, &own.nodes.view);
        if local.handing_over {
            continue;
        }
        if !is_needed(agent, &own) {
            // A primary that is stopping too may be waiting for this node to return.
            let is_in_the_way = !has_company || own.nodes.own.follows.is_some_and(|id| wait.leavers.contains(&id));
            let has_clients = redirects.go_on(&own) && !is_in_the_way;
            if own.nodes.view.peers.len() == 1 || (needed_at.elapsed() >= LINGER && !has_clients) {
                return;
            }
            continue;
        }
        needed_at = Instant::now();
        // `nomad job restart` takes the next node before the last is back.
        let after_stop = *agent.after_stop.borrow();
        if !has_company && matches!(after_stop, AfterStop::Departs | AfterStop::Returns) {
            return info!("nobody to hand over to: no node that could take over is staying");
        }
        if began.elapsed() < LEADERS_TURN.min(agent.config.stop_timeout / 2) || Instant::now() < next_look {
            continue;
        }
        // The roster may be behind on this agent, or out of reach.
        let me = Member {
            returns: matches!(after_stop, AfterStop::Returns | AfterStop::Restarts),
            ..session::member(agent)
        };
        let others = members.unwrap_or_default().iter().filter(|member| member.address != me.address).cloned();
        let members = others.chain([me.clone()]).collect();
        let snapshot = Snapshot { members, setbacks: setbacks.clone(), ..Snapshot::default() };
        let observation = failover.observe(snapshot, &own).await;
        let snapshot = &observation.snapshot;
        if local::is_copy_of_another(snapshot, own.nodes.id, agent.config.address()) {
            return info!("nothing to hand over: the cluster knows this node ID at another address");
        }
        next_look = Instant::now() + LOOK_EVERY;
        match failover.act(local::stopping(snapshot, own.nodes.id, &wait.leavers), &observation).await {
            Outcome::Settled => {}
            Outcome::Waiting(why) => *waiting = why,
            Outcome::GivenUp(why) => return info!("nothing to hand over: {why}"),
            Outcome::Failed(_, StepError::Outdated) => next_look = Instant::now(),
            Outcome::Failed(_, error @ StepError::NotAsPlanned(_)) => *outcome = Err(error),
            Outcome::Failed(step, error) => {
                step.changes().into_iter().for_each(|node| *setbacks.entry(node).or_default() += 1);
                (*waiting, next_look) = (error.to_string(), Instant::now() + RETRY_AFTER);
            }
        }
        failover.write_history().await;
    }
}

/// Watches a node without slots for clients that still take it for a primary. Its exit would fail their commands.
struct Redirects {
    deadline: Instant,
    count: Option<u64>,
    rose_at: Option<Instant>,
}

impl Redirects {
    fn until(deadline: Instant) -> Self {
        Self { deadline, count: None, rose_at: None }
    }

    fn go_on(&mut self, own: &Reading) -> bool {
        let count = own.vitals.signs.counters.redirects;
        if self.count.replace(count).is_some_and(|before| before < count) && self.rose_at.replace(own.at).is_none() {
            info!("the node has no slots, and stays for as long as it sends clients on with MOVED");
        }
        self.rose_at.is_some_and(|at| at.elapsed() < CLIENTS_GONE) && Instant::now() < self.deadline
    }
}

/// It has slots, or some may be on their way to it.
fn is_needed(agent: &Agent, own: &Reading) -> bool {
    let nodes = &own.nodes;
    let is_target =
        agent.record.borrow().get().is_some_and(|record| record.transfers().any(|transfer| transfer.to == nodes.id));
    nodes.own.follows.is_none() && (!nodes.own.slots.is_empty() || !nodes.importing.is_empty() || is_target)
}
