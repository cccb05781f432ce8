//! A model of what an agent does for its own node when that dies or is to stop.

use std::time::Duration;

use super::agent::Agent;
use super::observe::{Observer, view};
use super::redis::{At, Id, Life, Port};
use super::rules::{Audit, Violation, describe};
use super::scheduler::STOP_TIMEOUT;
use super::world::World;
use crate::model::{AgentId, Plan, Snapshot, SpecState, Step, StoredRecord, View};
use crate::plan::farewell::{Company, Farewell, LINGER};
use crate::plan::local;

/// After this, a crash is left to the leader and to Redis.
const CRASH_EFFORT: Duration = Duration::from_secs(5);

/// What an agent remembers of its node.
#[derive(Default)]
pub struct Watch {
    /// As it last answered.
    pub node: Option<Id>,
    /// The nodes that it knew then, itself included.
    peers: Vec<(Id, Port)>,
    /// Its view then, and the revision of that.
    last: (u64, View),
    dead_since: Option<Duration>,
    /// When it was told to stop, and what it has seen since.
    leaving: Option<(Duration, Farewell)>,
    /// The agent has asked for a failover since.
    has_asked: bool,
}

impl Watch {
    /// When the agent noticed that it was told to stop.
    pub(super) fn leaving_since(&self) -> Option<Duration> {
        self.leaving.as_ref().map(|(since, _)| *since)
    }
}

impl World {
    pub(super) fn look_at_own_node(&self, watch: &mut Watch, at: At) {
        let server = &self.net[at];
        if self.reach(server.port).is_ok() {
            if (watch.node, watch.last.0) != (Some(server.id), server.revision) {
                (watch.node, watch.last) = (Some(server.id), (server.revision, view(server)));
                watch.peers = server.rows.iter().filter_map(|(id, row)| Some((*id, row.port?))).collect();
            }
            watch.has_asked &= watch.dead_since.take().is_none();
        }
    }

    /// Has its node succeeded if it has died or is to stop. Tells whether the agent exits.
    pub(super) fn tend_own_node(&mut self, agent: &mut Agent, at: At, leaving: bool) -> Result<bool, Violation> {
        let Some(node) = agent.watch.node else { return Ok(leaving) };
        if self.net[at].life == Life::Down {
            Ok(self.after_crash(&mut agent.watch, node)? && leaving)
        } else if leaving {
            let (id, record) = (agent.id(), agent.stored_record(self));
            self.before_stop(id, &mut agent.watch, at, record)
        } else {
            Ok(false)
        }
    }

    fn after_crash(&mut self, watch: &mut Watch, dead: Id) -> Result<bool, Violation> {
        if self.net.now - *watch.dead_since.get_or_insert(self.net.now) > CRASH_EFFORT {
            return Ok(true);
        }
        let snapshot =
            Observer::default().look(self, Vec::new(), StoredRecord::None, SpecState::default(), &watch.peers, |_| ());
        let decide = if watch.has_asked { local::crashed_and_unelected } else { local::crashed };
        let (dead, last) = (dead.into(), &watch.last.1);
        if !local::may_be_needed(&snapshot, dead, last) || !local::may_have_heir(&snapshot, dead, last) {
            return Ok(true);
        }
        if let Ok(step) = decide(&snapshot, dead, last) {
            watch.has_asked |= self.act_alone(&step, &snapshot)?;
        }
        Ok(false)
    }

    fn before_stop(&mut self, id: AgentId, watch: &mut Watch, at: At, record: StoredRecord) -> Result<bool, Violation> {
        let (server, connected) = (&self.net[at], self.consul.is_up());
        let me = server.id.into();
        let is_target = record.get().is_some_and(|record| record.moves.iter().any(|transfer| transfer.to == me));
        let needed = server.is_primary() && (!server.slots().is_empty() || !server.importing.is_empty() || is_target);
        let followed = server.rows.values().any(|row| row.follows == Some(server.id) && row.connected);
        let (since, farewell) = watch.leaving.get_or_insert_with(|| (self.net.now, Farewell::new(id, STOP_TIMEOUT)));
        let (waited, roster) = (self.net.now - *since, connected.then(|| self.roster()));
        let company = farewell.company(roster.as_deref(), record.get(), (me, &view(server)), waited);
        if !needed || matches!(company, Company::Nobody | Company::Overdue) || (!connected && !followed) {
            return Ok(waited >= LINGER);
        }
        if !watch.has_asked && (!connected || waited >= farewell.leaders_turn(true)) {
            let record = if company == Company::Staying { record } else { StoredRecord::None };
            let members = farewell.with_leavers(&roster.unwrap_or_default());
            let snapshot = Observer::default().look(self, members, record, SpecState::default(), &watch.peers, |_| ());
            if let Ok(step) = local::stopping(&snapshot, me) {
                watch.has_asked = self.act_alone(&step, &snapshot)?;
            }
        }
        Ok(false)
    }

    /// Tells whether the step reached its node.
    fn act_alone(&mut self, step: &Step, snapshot: &Snapshot) -> Result<bool, Violation> {
        self.net.note(format_args!("agent: {}", describe(step)));
        Audit { world: self, snapshot, plan: &Plan::default(), told: None }.step(step)?;
        Ok(self.execute(step, snapshot, &mut Vec::new()).is_ok())
    }
}
