//! A model of what an agent does for its own node when that dies or is to stop.

use std::collections::BTreeSet;
use std::time::Duration;

use super::agent::Agent;
use super::consul::TTL;
use super::observe::Observer;
use super::redis::{At, Id, Life, Port, Row};
use super::rules::{Audit, Violation, describe};
use super::world::World;
use crate::model::{Plan, Record, Snapshot, SpecState, Step, StoredRecord};
use crate::plan::local;

/// After this, a crash is left to the leader and to Redis.
const CRASH_EFFORT: Duration = Duration::from_secs(5);
/// A stopping agent that sees no handover in this time acts without the leader.
const LEADERS_TURN: Duration = Duration::from_secs(3);
/// Time for the leader to hear that a node is leaving, and for the steps that it had planned to arrive.
const LINGER: Duration = Duration::from_millis(600);

/// What an agent remembers of its node.
#[derive(Default)]
pub struct Watch {
    /// As it last answered.
    pub node: Option<Id>,
    /// The nodes that it knew then, itself included.
    peers: Vec<(Id, Port)>,
    dead_since: Option<Duration>,
    leaving_since: Option<Duration>,
    seen_leaving: BTreeSet<Id>,
    /// The agent has asked for a failover since.
    has_asked: bool,
}

impl World {
    pub(super) fn look_at_own_node(&self, watch: &mut Watch, at: At) {
        let server = &self.net[at];
        if self.reach(server.port).is_ok() {
            watch.node = Some(server.id);
            watch.peers = server.rows.iter().filter_map(|(id, row)| Some((*id, row.port?))).collect();
            watch.has_asked &= watch.dead_since.take().is_none();
        }
    }

    /// Has its node succeeded if it has died or is to stop. Tells whether the agent exits.
    pub(super) fn tend_own_node(&mut self, agent: &mut Agent, at: At, leaving: bool) -> Result<bool, Violation> {
        let Some(node) = agent.watch.node else { return Ok(leaving) };
        if self.net[at].life == Life::Down {
            Ok(self.after_crash(&mut agent.watch, node)? && leaving)
        } else if leaving {
            let record = agent.stored_record(self);
            self.before_stop(&mut agent.watch, at, record)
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
        if !local::is_needed(&snapshot, dead.into()) || !local::has_heir(&snapshot, dead.into()) {
            return Ok(true);
        }
        if let Ok(step) = decide(&snapshot, dead.into()) {
            watch.has_asked |= self.act_alone(&step, &snapshot)?;
        }
        Ok(false)
    }

    fn before_stop(&mut self, watch: &mut Watch, at: At, record: StoredRecord) -> Result<bool, Violation> {
        let (server, connected) = (&self.net[at], self.consul.is_up());
        let me = server.id.into();
        let is_target = record.get().is_some_and(|record| record.moves.iter().any(|transfer| transfer.to == me));
        let needed = server.is_primary() && (!server.slots().is_empty() || !server.importing.is_empty() || is_target);
        let ours = record.get().is_none_or(|record: &Record| record.nodes.contains_key(&me));
        let anybody_stays = ours && self.consul.members().any(|member| !member.leaving);
        let followed = server.rows.values().any(|row| row.follows == Some(server.id) && row.connected);
        let waited = self.net.now - *watch.leaving_since.get_or_insert(self.net.now);
        let leavers = self.consul.members().filter(|member| connected && member.leaving);
        watch.seen_leaving.extend(leavers.filter_map(|member| member.node).map(Id::from));
        let may_stay = |(id, row): (&Id, &Row)| *id != server.id && row.connected && !watch.seen_leaving.contains(id);
        let is_unsure = ours && !anybody_stays && waited < TTL && server.rows.iter().any(may_stay);
        if !needed || (connected && !anybody_stays && !is_unsure) || (!connected && !followed) {
            return Ok(waited >= LINGER);
        }
        if !watch.has_asked && (!connected || waited >= LEADERS_TURN) {
            let record = if is_unsure { StoredRecord::None } else { record };
            let (members, record) = if connected { (self.roster(), record) } else { Default::default() };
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
