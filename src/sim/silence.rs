//! Partitions between hosts, and the rules for what agents do about them under `host-timeout`.

use std::collections::BTreeSet;
use std::time::Duration;

use super::agent::Process;
use super::redis::{At, Cut, Life};
use super::rules::{Rule, Verdict, describe};
use super::sabotage::Sabotage;
use super::trace::Trace;
use super::world::World;
use crate::model::{Absence, Proof, Reason, Snapshot, Step};

/// A witness goes on saying so for this long after its own cut has ended.
const TESTIMONY_LASTS: Duration = Duration::from_secs(3);

impl World {
    /// A run under `host-timeout`, in which most events are partitions.
    pub(super) fn partitioned(seed: u64, sabotage: Option<Sabotage>, trace: Trace) -> Self {
        let mut world = Self::new(seed, sabotage, trace);
        world.wish.host_timeout = "2s".to_owned().try_into().ok();
        world.job.hosts += 2;
        world.expect_crashes();
        world
    }

    /// Cuts a server's host, or some hosts with it, from one or all of the others, in one direction or both.
    pub(super) fn partition(&mut self, at: At) {
        let (own, hosts, dice) = (self.net.hosts[at], self.job.hosts, &mut self.net.dice);
        let more = if dice.u8(..3) == 0 { dice.u32(1..=hosts / 2) } else { 0 };
        let near: BTreeSet<_> = (0..more).map(|_| dice.u32(..hosts)).chain([own]).collect();
        let mut far: BTreeSet<_> = (0..hosts).filter(|host| !near.contains(host)).collect();
        if dice.u8(..4) == 0 {
            far = dice.choice(far).into_iter().collect();
        } else if dice.bool() {
            self.without_consul.clone_from(&near);
        }
        let ways = [[true, true], [true, false], [false, true]][self.net.dice.usize(..3)];
        let most = [1_500, 5_000, 30_000][self.net.dice.usize(..3)];
        let (since, until) = (self.net.now, self.net.now + self.net.up_to(most));
        for ((from, to), _) in [(&near, &far), (&far, &near)].into_iter().zip(ways).filter(|(_, is_cut)| *is_cut) {
            self.net.note(format_args!("network: drops {from:?} to {to:?} until {until:?}"));
            self.net.cuts.push(Cut { from: from.clone(), to: to.clone(), since, until });
        }
    }

    pub(super) fn has_path_to_consul(&self, from: &Process) -> bool {
        let is_cut = !self.net.cuts.is_empty() && self.without_consul.contains(&self.net.hosts[from.at]);
        !is_cut && !from.state().is_unheard
    }

    pub(super) fn reaches_consul(&self, from: &Process) -> bool {
        self.consul.is_up() && self.has_path_to_consul(from)
    }

    /// A primary that has truly lost most others takes no writes once its replica may take over.
    pub(super) fn judge_holds(&mut self) -> Verdict {
        let Some(timeout) = self.wish.host_timeout else { return Ok(()) };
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

    pub(super) fn is_election_on_silence(&self, snapshot: &Snapshot, step: &Step) -> bool {
        matches!(step, Step::Promote { from, .. } if snapshot.absent.get(from).is_some_and(|one| one.why == Absence::Silent))
    }

    /// One broken link is not a lost host, and silence never justifies a takeover.
    pub(super) fn judge_election(&self, step: &Step, at: At) -> Verdict {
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
