//! A model of what an agent does for its own node when that dies or is to stop.

use std::time::Duration;

use super::agent::Agent;
use super::observe::{Observer, address, view};
use super::redis::{At, Id, Life, Port};
use super::rules::{Audit, Violation, describe};
use super::world::World;
use crate::model::{Member, Plan, Snapshot, SpecState, Step, StoredRecord, View};
use crate::plan::local::{self, Decision};
use crate::plan::shutdown::{LEADERS_TURN, LINGER, ShutdownWait};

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
    pub last: (u64, View),
    pub observer: Observer,
    dead_since: Option<Duration>,
    /// The agent has done what it can about that death.
    is_settled: bool,
    /// When it was told to stop, and what it has seen since.
    leaving: Option<(Duration, ShutdownWait)>,
}

impl Watch {
    /// When the agent noticed that it was told to stop.
    pub(super) fn leaving_since(&self) -> Option<Duration> {
        self.leaving.as_ref().map(|(since, _)| *since)
    }

    pub(super) fn look(&self, world: &mut World, members: Vec<Member>, record: StoredRecord) -> Snapshot {
        let mut snapshot =
            self.observer.clone().look(world, members, record, SpecState::default(), &self.peers, |_| ());
        world.sabotage.into_iter().for_each(|sabotage| sabotage.mislead(&mut snapshot));
        snapshot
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
            watch.observer.see(&self.net, at);
            (watch.dead_since, watch.is_settled) = (None, false);
        }
    }

    /// Has its node succeeded if it has died or is to stop. Tells whether the agent exits.
    pub(super) fn tend_own_node(&mut self, agent: &mut Agent, at: At, leaving: bool) -> Result<bool, Violation> {
        let Some(node) = agent.watch.node else { return Ok(leaving) };
        if self.net[at].life == Life::Down {
            agent.watch.is_settled = agent.watch.is_settled || self.after_crash(agent, node)?;
            Ok(agent.watch.is_settled && leaving)
        } else if leaving {
            self.before_stop(agent, at)
        } else {
            Ok(false)
        }
    }

    fn after_crash(&mut self, agent: &mut Agent, dead: Id) -> Result<bool, Violation> {
        if self.net.now - *agent.watch.dead_since.get_or_insert(self.net.now) > CRASH_EFFORT {
            return Ok(true);
        }
        let snapshot = agent.watch.look(self, Vec::new(), agent.record.stored());
        match local::crashed(&snapshot, dead.into(), &agent.watch.last.1) {
            Decision::Take(step) => self.act_alone(&step, &snapshot).map(|()| false),
            Decision::Wait(_) => Ok(false),
            Decision::GiveUp(_) | Decision::Done => Ok(true),
        }
    }

    fn before_stop(&mut self, agent: &mut Agent, at: At) -> Result<bool, Violation> {
        let (server, record, id) = (&self.net[at], agent.record.stored(), agent.id());
        let me = server.id.into();
        let is_target = record.get().is_some_and(|record| record.moves.iter().any(|transfer| transfer.to == me));
        let needed = server.is_primary() && (!server.slots().is_empty() || !server.importing.is_empty() || is_target);
        let (since, wait) = agent.watch.leaving.get_or_insert_with(|| (self.net.now, ShutdownWait::new(id)));
        let (waited, roster) =
            (self.net.now - *since, (self.reaches_consul(at) && !agent.unheard).then(|| self.roster()));
        if !wait.has_company(roster.as_deref(), record.get(), me, &view(server)) || !needed {
            return Ok(waited >= LINGER);
        }
        if waited < LEADERS_TURN {
            return Ok(false);
        }
        let leavers = wait.leavers.clone();
        let snapshot = agent.watch.look(self, roster.unwrap_or_default(), record);
        match local::stopping(&snapshot, me, &leavers) {
            _ if local::is_copy_of_another(&snapshot, me, &address(self.net[at].port)) => Ok(true),
            Decision::Take(step) => self.act_alone(&step, &snapshot).map(|()| false),
            Decision::GiveUp(_) => Ok(true),
            Decision::Wait(condition) => {
                self.net.trace.note_change(self.net.now, "stopping agent", condition.message);
                Ok(false)
            }
            Decision::Done => Ok(false),
        }
    }

    fn act_alone(&mut self, step: &Step, snapshot: &Snapshot) -> Result<(), Violation> {
        self.net.note(format_args!("agent: {}", describe(step)));
        self.update_ledger();
        Audit { world: self, snapshot, plan: &Plan::default(), told: None }.step(step)?;
        if let Err(why) = self.execute(step, snapshot, &mut Vec::new()) {
            self.net.note(format_args!("agent: cannot: {why}"));
        }
        Ok(())
    }
}
