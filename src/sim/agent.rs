//! A model of the agent around the real planner: its session, its term as leader, and its care for its own node.

use std::time::Duration;

use super::consul::{Session, TTL};
use super::handover::Watch;
use super::health::Health;
use super::mover::Move;
use super::observe::{self, Observer};
use super::redis::{At, Network, holds, require};
use super::rules::{Audit, Rule, Verdict, Violation, describe, given_up, is_operators_word};
use super::sabotage::Sabotage;
use super::scheduler::State;
use super::silence::Vigil;
use super::world::World;
use crate::model::{AgentId, HostTimeout, Member, Plan, RecordState, Recorded, SlotSet, Snapshot, SpecState, Step};
use crate::plan;

pub struct Agent {
    pub paused: bool,
    /// Its requests to Consul go unanswered, and it has not noticed.
    pub unheard: bool,
    pub session: Option<Session>,
    id: u32,
    lease_until: Duration,
    spec: SpecState,
    /// The index of the newest of the operator's wishes that it has read.
    told: u64,
    pub(super) record: RecordState,
    pub(super) watch: Watch,
    pub(super) vigil: Vigil,
    pub(super) health: Health,
    term: Option<Term>,
}

/// One spell as leader.
struct Term {
    number: u32,
    session: Session,
    observer: Observer,
    moves: Vec<Move>,
    /// Steps that have been planned, and have not reached their nodes yet.
    in_flight: Option<(Snapshot, Vec<Step>)>,
}

impl Agent {
    pub fn new(id: u32) -> Self {
        let (session, lease_until, spec, told, record, watch, vigil, health, term) = Default::default();
        Self { paused: false, unheard: false, session, id, lease_until, spec, told, record, watch, vigil, health, term }
    }

    pub fn id(&self) -> AgentId {
        AgentId(self.id.to_string())
    }

    pub fn host_timeout(&self) -> Option<HostTimeout> {
        self.spec.wanted(self.record.get())?.host_timeout
    }

    pub fn leads(&self) -> bool {
        self.term.is_some()
    }
}

impl World {
    pub(super) fn run_agent(&mut self, at: At, span: Duration) -> Verdict {
        let Some(mut agent) = self.allocations[at].agent.take_if(|agent| !agent.paused) else { return Ok(()) };
        let leaving = matches!(self.allocations[at].state, State::Stopping { .. });
        self.acting = Some(at);
        self.look_at_own_node(&mut agent.watch, at);
        self.keep_watch(&mut agent, at, span)?;
        // What it was doing when it was paused comes before it hears of anything.
        self.carry_on(&mut agent)?;
        if self.reaches_consul(at) && !agent.unheard {
            self.check_in(&mut agent, at, leaving);
        }
        if self.reaches_consul(at) {
            self.lead(&mut agent)?;
        }
        self.judge_health(&mut agent.health, at, agent.record.get())?;
        let done = self.tend_own_node(&mut agent, at, leaving)?;
        match agent.session.filter(|_| self.reaches_consul(at)) {
            Some(session) if done => {
                self.note_leaving(at);
                self.consul.end(session);
            }
            _ if done => {}
            _ => self.allocations[at].agent = Some(agent),
        }
        Ok(())
    }

    fn note_leaving(&mut self, at: At) {
        let Some(mut record) = self.consul.store.record().cloned() else { return };
        let is_here = |entry: &&mut Recorded| entry.address == Some(observe::address(self.net[at].port));
        if let Some(entry) =
            record.nodes.get_mut(&self.net[at].id.into()).filter(is_here).filter(|entry| !entry.leaving)
        {
            (entry.leaving, record.generation) = (true, record.generation + 1);
            self.consul.write_record(record);
        }
    }

    /// Renews the session, reads the keys, and takes the lock if it is free.
    fn check_in(&mut self, agent: &mut Agent, at: At, leaving: bool) {
        let (now, allocation) = (self.net.now, &self.allocations[at]);
        let member = Member {
            agent: agent.id(),
            address: observe::address(self.net[at].port),
            node: agent.watch.node.map(Into::into),
            host: allocation.host.to_string(),
            zone: allocation.host.checked_rem(self.job.zones).map(|zone| format!("zone {zone}")),
            index: Some(allocation.index),
            allocation: None,
            leaving,
            returns: false,
            problem: None,
            doubt: agent.spec.doubt(),
            certificate_expiry: None,
            disk_space: None,
            page: None,
            unwatched: Vec::new(),
        };
        let expires = now + TTL + self.net.up_to(TTL.as_millis() as u64);
        let session = self.consul.announce(agent.session, member, expires);
        (agent.session, agent.lease_until) = (Some(session), now + TTL);

        let store = &self.consul.store;
        let scaling = store.scaling.as_ref().map(|(index, text)| (*index, text.as_bytes()));
        if scaling.map_or(0, |(index, _)| index) != agent.spec.index || agent.spec == SpecState::default() {
            agent.spec.read("scaling", scaling);
        }
        if self.wishes.contains_key(&agent.spec.index) {
            agent.told = agent.told.max(agent.spec.index);
        }
        self.read_record(&mut agent.record);

        agent.term.take_if(|term| leaving || self.consul.lock != Some(term.session));
        self.consul.lock.take_if(|holder| *holder == session && agent.term.is_none());
        if self.consul.lock.is_none() && !leaving {
            self.net.note(format_args!("consul: the agent of {:?} leads", self.net[at].id));
            (self.terms, self.elected_at) = (self.terms + 1, now);
            self.consul.lock = Some(session);
            let (observer, moves, in_flight) = Default::default();
            agent.term = Some(Term { number: self.terms, session, observer, moves, in_flight });
        }
    }

    /// Goes on with the steps and moves that are under way.
    fn carry_on(&mut self, agent: &mut Agent) -> Verdict {
        agent.term.take_if(|_| agent.lease_until <= self.net.now);
        let Some(term) = &mut agent.term else { return Ok(()) };
        if let Some((snapshot, steps)) = term.in_flight.take() {
            steps.iter().try_for_each(|step| self.take_step(term, step, &snapshot))?;
        }
        let heavy = self.heavy_key.filter(|_| !self.is_evacuating());
        for _ in 0..self.net.dice.usize(1..self.move_speed) {
            let Some(position) = self.net.dice.choice(0..term.moves.len()) else { break };
            (self.worked_at, self.progress_at) = (self.net.now, self.net.now);
            let is_open = self.may_send(term.number, &term.moves[position].ends())?;
            match self.goes_on(0.005).and(require(is_open, "its connection was closed")) {
                Ok(()) => term.moves[position].advance(&mut self.net, heavy),
                broken => term.moves[position].outcome = Some(broken),
            }
            self.update_ledger();
        }
        for ended in term.moves.extract_if(.., |one| one.outcome.is_some()) {
            self.net.note(format_args!("mover: {} ends, {:?}", describe(&Step::Move(ended.transfer)), ended.outcome));
        }
        Ok(())
    }

    fn take_step(&mut self, term: &mut Term, step: &Step, snapshot: &Snapshot) -> Verdict {
        let servers: Vec<_> = step.changes().into_iter().filter_map(|id| self.net.find(id.into())).collect();
        let reply = match self.may_send(term.number, &servers)? {
            true => self.execute(step, snapshot, &mut term.moves),
            false => Err("its connection was closed"),
        };
        if let Err(why) = reply {
            self.net.note(format_args!("leader: cannot {}: {why}", describe(step)));
        }
        Ok(())
    }

    /// Whether a leader's connections to these servers are open. Sending on them must not cross a later leader.
    fn may_send(&self, term: u32, servers: &[At]) -> Result<bool, Violation> {
        if !servers.iter().all(|&at| self.allocations[at].leaders.contains(&term)) {
            return Ok(false);
        }
        match servers.iter().find_map(|&at| self.later_leader(at, term)) {
            Some(later) => Rule::OneActor.broken(format!("leader {term} acts beside leader {later}")).map(|()| false),
            None => Ok(true),
        }
    }

    fn later_leader(&self, at: At, term: u32) -> Option<u32> {
        let terms = self.allocations.iter().filter_map(|allocation| allocation.agent.as_ref()?.term.as_ref());
        terms.map(|other| other.number).find(|other| *other > term && self.allocations[at].leaders.contains(other))
    }

    /// Connects a leader to the nodes that it has read. Tells whether it found no later leader there.
    fn connect_leader(&mut self, term: u32, snapshot: &Snapshot) -> bool {
        for at in snapshot.nodes.values().filter_map(|node| self.net.listener(observe::port(&node.address))) {
            if self.later_leader(at, term).is_some() && self.sabotage != Some(Sabotage::IgnoreLaterLeader) {
                return false;
            }
            self.allocations[at].leaders.retain(|other| *other > term);
            self.allocations[at].leaders.insert(term);
        }
        true
    }

    /// Reads the record, and writes the newest back if Consul has an older one.
    fn read_record(&mut self, state: &mut RecordState) {
        state.read(self.consul.store.record.as_ref().map(|(index, record)| (*index, record)));
        if let Some((record, _)) = state.rewound() {
            self.consul.write_record(record.clone());
            self.read_record(state);
        }
    }

    /// One turn of the leader's loop: observe, plan, store the record, take the steps.
    fn lead(&mut self, agent: &mut Agent) -> Verdict {
        let Some(term) = &mut agent.term else { return Ok(()) };
        let record = agent.record.stored();
        let members = self.roster();
        let mut spec = agent.spec.clone();
        let doubts = members.iter().filter_map(|member| member.doubt);
        doubts.chain(record.get().and_then(|record| record.doubt)).for_each(|doubt| spec.share("scaling", doubt));
        let torn = self.net.chance(0.2) && term.number == self.terms;
        let heavy = self.heavy_key.filter(|_| !self.is_evacuating());
        let meanwhile = |net: &mut Network| {
            if torn && net.chance(0.3) {
                term.moves.iter_mut().for_each(|one| one.advance(net, heavy));
                net.advance(Duration::from_millis(1));
            }
        };
        let mut snapshot = term.observer.look(self, members, record, spec, &[], meanwhile);
        self.update_ledger();
        if !self.connect_leader(term.number, &snapshot) {
            self.net.note(format_args!("leader: meets a later one, and resigns"));
            agent.term = None;
            return Ok(());
        }
        snapshot.moving = term.moves.iter().map(|one| one.transfer.clone()).collect();
        (snapshot.pause, snapshot.request) = (self.consul.store.pause.clone(), self.consul.store.request.clone());

        let plan = match self.sabotage {
            None => plan::plan(&snapshot),
            Some(sabotage) => sabotage.plan(&snapshot),
        };
        self.tally.plans += 1;
        self.tally.steps += plan.steps.len() as u64;
        self.narrate(&plan);
        if agent.unheard {
            // Its reads of Consul hang, and so would a write. Steps that need none go ahead.
            let steps = plan.steps.iter().filter(|one| plan.record.is_none() && !is_operators_word(&snapshot, one));
            return steps.into_iter().try_for_each(|planned| self.take_step(term, &planned.step, &snapshot));
        }
        // A doubted document may bring back the counts that were kept when it was doubted before.
        let later = snapshot.spec.doubt().and_then(|doubt| self.wishes.range(doubt.index + 1..).next());
        let told = self.least_wish_since(later.map_or(agent.told, |(index, _)| agent.told.min(*index)));
        Audit { world: self, snapshot: &snapshot, plan: &plan, told }.check()?;
        self.accept_losses(&snapshot, &plan);
        self.read_status(&plan, snapshot.spec.index);
        self.reported_converged = plan.converged;
        if !plan.steps.is_empty() || plan.record.is_some() {
            self.worked_at = self.net.now;
        }
        if plan.steps.iter().any(|planned| !matches!(planned.step, Step::Meet { .. })) || plan.record.is_some() {
            self.progress_at = self.net.now;
        }

        if let Some(record) = plan.record {
            self.consul.write_record(record);
            self.read_record(&mut agent.record);
            snapshot.record = agent.record.stored();
        }
        let store = &mut self.consul.store;
        if let Some(request) = store.request.as_mut().filter(|_| plan.answer.is_some() && snapshot.request.is_some()) {
            request.answer = plan.answer;
        }
        let mut steps: Vec<_> = plan.steps.into_iter().map(|planned| planned.step).collect();
        self.net.dice.shuffle(&mut steps);
        let on_time = if self.net.chance(0.15) { self.net.dice.usize(0..=steps.len()) } else { steps.len() };
        let late = steps.split_off(on_time);
        steps.iter().try_for_each(|step| self.take_step(term, step, &snapshot))?;
        term.in_flight = (!late.is_empty()).then_some((snapshot, late));
        Ok(())
    }

    /// The operator's word releases the clients' promises.
    fn accept_losses(&mut self, snapshot: &Snapshot, plan: &Plan) {
        if !plan.lost.is_empty() {
            self.ledger.given_up(&self.net, &given_up(snapshot, plan), None);
        }
        for planned in &plan.steps {
            let step = &planned.step;
            if let Step::Found { node, slots, .. } = step
                && holds(slots, 0)
            {
                self.founders.insert(*node);
            }
            match step {
                Step::FailOver { to, .. } if is_operators_word(snapshot, planned) => {
                    self.ledger.chosen = Some((*to).into())
                }
                Step::Assign { node, slots } if is_operators_word(snapshot, planned) => {
                    self.ledger.given_up(&self.net, slots, self.net.find((*node).into()));
                }
                // The first cluster left no trace: Consul lost its keys while all the agents were away.
                Step::Found { slots, .. } if snapshot.record.get().is_none() && self.is_second(slots) => {
                    self.expect_crashes();
                    self.ledger.given_up(&self.net, slots, None);
                }
                Step::Forget { node, .. } => self.ledger.forgotten((*node).into()),
                _ => {}
            }
        }
    }

    /// Whether a cluster has had these slots before, and no agent in the roster could tell of it.
    fn is_second(&self, slots: &SlotSet) -> bool {
        let owners: Vec<_> = self.ours().into_iter().filter(|&at| self.net[at].slots().overlaps(slots)).collect();
        let is_telling = |&at: &At| self.member(at).is_some() && self.net[at].key_count() > 0;
        (self.ledger.writes() > 0 || !owners.is_empty()) && !owners.iter().any(is_telling)
    }

    fn narrate(&mut self, plan: &Plan) {
        if !self.net.trace.is_kept() {
            return;
        }
        let reasons: Vec<_> = plan.conditions.iter().filter(|one| one.is_blocking()).map(|one| one.reason).collect();
        self.net.trace.note_change(self.net.now, "leader", format!("waits on {reasons:?}"));
        for planned in &plan.steps {
            self.net.note(format_args!("leader: {} ({:?})", describe(&planned.step), planned.purpose));
        }
        if let Some(answer) = &plan.answer {
            self.net.note(format_args!("leader: answers {answer:?}"));
        }
        self.conditions.clone_from(&plan.conditions);
    }
}
