//! The leader's loop: observe, plan, execute, report.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use super::go_tool::{self, GoLock};
use super::publisher::Publisher;
use super::steering::NomadSteering;
use crate::agent::state::{Agent, ConsulTask};
use crate::agent::store::record::RecordStore;
use crate::agent::store::{follow, history};
use crate::consul::{Contents, Session};
use crate::diagnose::plan_and_explain;
use crate::execute::Runner;
use crate::execute::mover::Mover;
use crate::lease::Lease;
use crate::model::{Address, Backlog, Condition, Event, Plan, Snapshot, Step, StoredRecord};
use crate::observe::{Depth, Observation, Observer, Sizer};
use crate::redis::Connector;
use crate::timing::ROUND_AT_REST;

/// From just after a change, when the next is likely soon, to a second later.
const AT_WORK: [Duration; 2] = [Duration::from_millis(30), Duration::from_millis(150)];
const WHILE_MOVING: Duration = Duration::from_millis(250);
const WHILE_BLOCKED: Duration = Duration::from_secs(1);
/// How long after a change the next is watched for closely. Redis's longest fixed wait is 5 s.
const RESTLESS: Duration = Duration::from_secs(7);
/// A leader that resigns gives its moves this long to close their slots. Its successor repairs the rest.
const WINDING_DOWN: Duration = Duration::from_secs(2);

type Keys = Option<Arc<Contents>>;

/// One spell of leading.
struct Term<'a> {
    agent: &'a Agent,
    session: &'a Session,
    lease: &'a Lease,
    observer: Observer,
    sizer: Sizer,
    runner: Runner,
    records: RecordStore<'a>,
    publisher: Publisher<'a>,
    go_lock: GoLock<'a>,
    steering: &'a NomadSteering<'a>,
    /// Those of the last plan.
    conditions: Vec<Condition>,
    /// Events that Consul was too slow to add to the history.
    unwritten: Vec<Event>,
    /// When they or anything else last changed.
    changed_at: Instant,
}

/// Leads until this agent had better not.
pub async fn lead(agent: &Agent, session: &Session, lease: &Lease, connector: Connector) {
    let mover = Mover::new(agent.config.migration, connector.clone());
    let steering = NomadSteering::new(agent);
    let mut term = Term {
        agent,
        session,
        lease,
        observer: Observer::new(connector),
        sizer: Sizer::default(),
        runner: Runner::new(agent.config.address().clone(), mover, agent.metrics.clone()),
        records: RecordStore::new(agent, session),
        publisher: Publisher::new(agent, session),
        go_lock: GoLock::new(agent, session),
        steering: &steering,
        conditions: Vec::new(),
        unwritten: Vec::new(),
        changed_at: Instant::now(),
    };
    let (keys, seeds) = (watch::Sender::new(None), watch::Sender::new(None));
    tokio::select! {
        () = follow::contents(agent, ConsulTask::Roster, &keys) => {}
        () = go_tool::follow_services(agent, &seeds) => {}
        () = steering.follow() => {}
        () = term.run(keys.subscribe(), seeds.subscribe()) => {}
    }
    term.runner.halt_all();
    let halted = async {
        // Its own node's handover, or another's, must not wait for a slot.
        if agent.is_leaving() {
            term.runner.suspend_all().await;
        }
        while !term.runner.moving().is_empty() {
            term.runner.moves.any_ended().await;
        }
    };
    let _ = timeout(WINDING_DOWN, halted).await;
    let Term { mut runner, unwritten, .. } = term;
    let events = [unwritten, runner.take_events()].concat();
    drop(runner);
    history::append_briefly(agent, Some(session), events).await;
}

impl Term<'_> {
    async fn run(&mut self, mut keys: watch::Receiver<Keys>, mut seeds: watch::Receiver<Option<Vec<Address>>>) {
        let agent = self.agent;
        let (mut spec, mut troubles, mut leaving) =
            (agent.spec.subscribe(), agent.troubles.subscribe(), agent.leaving.subscribe());
        let mut steering = self.steering.state.subscribe();
        let mut depth = Depth::Full;
        while !agent.is_leaving() {
            let contents = keys.borrow_and_update().clone();
            let addresses = seeds.borrow_and_update().clone();
            let spec_is_read =
                *spec.borrow_and_update() != Default::default() || troubles.borrow().contains_key(&ConsulTask::Spec);
            let mut wait = WHILE_BLOCKED;
            match contents.as_deref().zip(addresses).filter(|_| spec_is_read && !agent.is_cut_off()) {
                Some((contents, _)) if self.should_yield(contents) => return,
                Some((contents, addresses)) => (wait, depth) = self.round(contents, &addresses, depth).await,
                // Without Consul no shape changes, and the moves close their slots while the lease lasts.
                None => {
                    self.runner.halt_all();
                    self.runner.moving();
                }
            }
            // The other waits keep their length, since they bound the load on a large cluster.
            let due = if (wait, depth) == (ROUND_AT_REST, Depth::Glance) {
                agent.timers.after(Instant::now(), wait)
            } else {
                Instant::now() + wait
            };
            let woken = tokio::select! {
                () = sleep_until(due) => false,
                () = news(&mut keys, contents.as_deref()) => true,
                () = self.observer.any_closed(), if contents.is_some() && !agent.is_cut_off() => true,
                () = self.runner.moves.any_ended() => true,
                _ = spec.changed() => true,
                _ = seeds.changed() => true,
                _ = steering.changed() => true,
                _ = troubles.changed() => true,
                _ = leaving.changed() => true,
            };
            if woken {
                (depth, self.changed_at) = (Depth::Full, Instant::now());
                tokio::task::yield_now().await;
            }
        }
    }

    /// Another agent would make a better leader.
    fn should_yield(&self, contents: &Contents) -> bool {
        self.agent.is_unfit()
            && contents.members.iter().any(|member| {
                member.agent != self.agent.id && !member.leaving && member.node.is_some() && member.problem.is_none()
            })
    }

    /// One turn of the loop. Gives the time to the next, and how closely that should look.
    async fn round(&mut self, contents: &Contents, seeds: &[Address], depth: Depth) -> (Duration, Depth) {
        const AGAIN: (Duration, Depth) = (Duration::ZERO, Depth::Full);
        let began = Instant::now();
        // The moves are listed before the nodes are read, so that no mark of theirs passes for a stray one.
        let (moving, setbacks) = (self.runner.moving(), self.runner.setbacks());
        let mut snapshot = Snapshot {
            moving,
            setbacks,
            rooms: self.runner.rooms.clone(),
            job: self.steering.job(),
            ..self.records.snapshot(contents)
        };
        if snapshot.record.get().is_some_and(|record| record.old_disks.is_none()) {
            snapshot.past_resets = contents.history.get().map(|history| history.resets()).unwrap_or_default();
        }
        let mut observation = self.observer.observe(snapshot, seeds, depth).await;
        self.sizer.fill(&mut observation);
        let calm_for = &mut observation.snapshot.calm_for;
        *calm_for = calm_for.saturating_sub(self.agent.config.min_healthy_time);
        #[cfg(test)]
        if let Some(process) = crate::environment::simulated::process() {
            process.has_seen(&mut observation.snapshot);
        }
        let mut plan = plan_and_explain(&observation.snapshot);
        let effort = began.elapsed();
        let changed = plan.conditions != self.conditions;
        let has_work = !plan.steps.is_empty() || plan.record.is_some() || plan.answer.is_some() || plan.order.is_some();
        if depth == Depth::Glance && (changed || has_work) {
            return AGAIN;
        }
        if changed {
            (self.conditions, self.changed_at) = (plan.conditions.clone(), Instant::now());
        }
        #[cfg(test)]
        if let Some(process) = crate::environment::simulated::process() {
            process.has_planned(&observation.snapshot, &mut plan);
        }
        match self.act(contents, &mut observation, &plan).await {
            Ok(Acted::LookAgain) => return AGAIN,
            Ok(Acted::Steps) => self.changed_at = Instant::now(),
            Ok(Acted::Nothing) => {}
            Err(obstacle) => {
                (plan.drained, plan.converged) = (false, false);
                plan.conditions.extend(obstacle);
            }
        }
        plan.conditions.extend(self.runner.failures().filter(|_| !plan.converged));
        let progress = self.runner.moves.progress(unstarted(&plan, &observation.snapshot, &self.runner));
        let events = [std::mem::take(&mut self.unwritten), self.runner.take_events()].concat();
        self.unwritten = history::append_briefly(self.agent, Some(self.session), events).await;
        let converged = plan.converged;
        let status = self.publisher.status(&observation.snapshot, plan, progress, self.runner.moves.are_running());
        self.publisher.publish(contents, status).await;
        // A large cluster is not read more than a third of the time.
        match (converged, self.runner.moves.are_running(), self.changed_at.elapsed() < RESTLESS) {
            (true, ..) if self.sizer.is_measuring() => (WHILE_MOVING, Depth::Glance),
            (true, ..) => (ROUND_AT_REST, Depth::Glance),
            (_, true, _) => (WHILE_MOVING.max(effort * 2).min(ROUND_AT_REST), Depth::Full),
            (_, _, true) => (
                (self.changed_at.elapsed() / 6).clamp(AT_WORK[0], AT_WORK[1]).max(effort * 2).min(WHILE_BLOCKED),
                Depth::Full,
            ),
            _ => (WHILE_BLOCKED, Depth::Glance),
        }
    }

    /// Stores the record and takes the steps. An error gives the obstacle, unless the next round will not meet it.
    async fn act(
        &mut self,
        contents: &Contents,
        observation: &mut Observation,
        plan: &Plan,
    ) -> Result<Acted, Option<Condition>> {
        if self.runner.fence(plan, observation).await {
            return Ok(Acted::LookAgain);
        }
        if plan.steps.is_empty() && !self.runner.moves.are_running() {
            self.go_lock.release().await;
        } else if self.go_lock.take().await.map_err(Some)? {
            return Ok(Acted::LookAgain);
        }
        if !self.records.store(contents, plan).await.map_err(|error| error.condition())? {
            return Err(None);
        }
        if let Some(record) = &plan.record {
            observation.snapshot.record = StoredRecord::Present(record.clone());
        }
        if let Some(order) = &plan.order {
            self.unwritten.extend(self.steering.order(order, self.lease).await);
        }
        self.runner.moves.mover.set_limits(plan.limits);
        Ok(if self.runner.run(&plan.steps, observation).await { Acted::Steps } else { Acted::Nothing })
    }
}

enum Acted {
    Nothing,
    Steps,
    /// Somebody else may have changed the nodes until just now.
    LookAgain,
}

/// The plan's backlog without the moves that this round has started.
fn unstarted(plan: &Plan, snapshot: &Snapshot, runner: &Runner) -> Backlog {
    let mut backlog = plan.backlog;
    for planned in &plan.steps {
        if let Step::Move(transfer) = &planned.step
            && runner.moves.transfers().contains(transfer)
        {
            backlog.slots = backlog.slots.saturating_sub(transfer.slots.len() as u64);
            let weight = snapshot.nodes.get(&transfer.from).map(|source| snapshot.sizes.on(source, &transfer.slots));
            backlog.keys = backlog.keys.saturating_sub(weight.unwrap_or_default().keys);
        }
    }
    backlog
}

/// Returns when the keys differ from `known` in a way that matters to a plan. The leader's own reports do not.
async fn news(keys: &mut watch::Receiver<Keys>, known: Option<&Contents>) {
    let gist = |contents: &Contents| {
        let unreadable = contents.unreadable().count();
        let backups = (contents.hold.index, contents.last_backup.index, contents.restore.index);
        (
            contents.members.clone(),
            contents.settings.as_ref().map(|entry| entry.modify_index),
            contents.record.index,
            contents.paused.index,
            contents.request.index,
            backups,
            unreadable,
        )
    };
    let known = known.map(gist);
    let _ = keys.wait_for(|now| now.as_deref().map(gist) != known).await;
}
