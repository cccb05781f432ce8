//! The rules for what agents do about partitions under `host-timeout`.

use std::time::Duration;

use super::rules::{Rule, Verdict, describe};
use crate::model::{Absence, Proof, Reason, Snapshot, Step};
use crate::sim::redis::{At, Life};
use crate::sim::world::World;

/// A witness goes on saying so for this long after its own cut has ended.
const TESTIMONY_LASTS: Duration = Duration::from_secs(3);

impl World {
    /// A primary that has truly lost most others takes no writes once its replica may take over.
    pub fn judge_holds(&mut self) -> Verdict {
        let Some(timeout) = self.spec.host_timeout else { return Ok(()) };
        for at in self.ours() {
            let (server, now) = (&self.net[at], self.net.now);
            let voters = || server.rows.values().filter(|row| !row.slots.is_empty());
            let ports: Vec<_> = voters().filter_map(|row| row.port).filter(|port| *port != server.port).collect();
            let silent = ports.iter().filter(|port| !self.has_path(at, **port)).count();
            let is_outvoted = !server.slots().is_empty() && voters().count() >= 3 && 2 * silent >= voters().count();
            let is_replaceable = server.rows.values().any(|row| row.follows == Some(server.id));

            let allocation = &mut self.allocations[at];
            let agent = allocation.agent.as_ref();
            // An agent cannot judge a host that has never answered it.
            let is_watching = agent.is_some_and(|agent| {
                let state = agent.process.state();
                ports.iter().all(|port| state.probed.contains(port)) && allocation.touched_at + timeout.whole() < now
            });
            let is_held =
                agent.is_some_and(|one| one.status.borrow().conditions.iter().any(|one| one.reason == Reason::CutOff));
            allocation.outvoted_at = if is_outvoted { Some(now) } else { allocation.outvoted_at };
            let is_due = is_outvoted && is_replaceable && is_watching;
            allocation.unheld_since = allocation.unheld_since.or(Some(now)).filter(|_| is_due);
            if allocation.unheld_since.is_some_and(|since| now - since >= timeout.whole()) && self.net.takes_writes(at)
            {
                return Rule::Promise
                    .broken(format!("{:?} has lost most primaries, and still takes writes", server.id));
            }
            self.tally.holds += u64::from(is_held && !server.is_held);
            self.net.note_hold(at, is_held);
        }
        Ok(())
    }

    pub fn is_election_on_silence(&self, snapshot: &Snapshot, step: &Step) -> bool {
        matches!(step, Step::Promote { from, .. } if snapshot.absent.get(from).is_some_and(|one| one.why == Absence::Silent))
    }

    /// One broken link is not a lost host, and silence never justifies a takeover.
    pub fn judge_election(&self, step: &Step, at: At) -> Verdict {
        let Step::Promote { from, proof: Proof::Election, .. } = step else {
            return Rule::NoWorseThanRedis.broken(format!("{}, on silence alone", describe(step)));
        };
        let Some(old) = self.net.find((*from).into()) else { return Ok(()) };
        let is_lost = self.allocations[old].outvoted_at.is_some_and(|then| self.net.now - then < TESTIMONY_LASTS);
        let is_located = self.net[at].rows.get(&(*from).into()).is_some_and(|row| row.port == Some(self.net[old].port));
        if is_located && !is_lost && self.net[old].life != Life::Down {
            return Rule::NoWorseThanRedis.broken(format!("{}, though most primaries reach its host", describe(step)));
        }
        Ok(())
    }
}
