//! Partitions between hosts, a model of what agents do about them under `host-timeout`, and the rules for that.

use std::collections::BTreeSet;
use std::time::Duration;

use super::agent::Agent;
use super::observe::{address, port};
use super::redis::{At, Cut, Id, Life, NODE_TIMEOUT, Port};
use super::rules::{Rule, Verdict, describe};
use super::sabotage::Sabotage;
use super::scheduler::State;
use super::trace::Trace;
use super::world::{Weather, World};
use crate::model::{FailoverMode, HostTimeout, NodeId, Silence, Silences, Step, Testimony};
use crate::plan::local::Decision;
use crate::plan::silence::{self, Outlook};

/// The time between two knocks.
pub const TICK: Duration = Duration::from_millis(250);
const HOLD: Duration = Duration::from_secs(3);
const EFFORT: Duration = Duration::from_secs(5);

/// What one agent knows of silent hosts.
#[derive(Default)]
pub struct Vigil {
    /// For each watched primary whose host has ever answered, how long it has not, and when it last did.
    knocks: std::collections::BTreeMap<NodeId, (Duration, Duration)>,
    silences: Silences,
    /// What it is saying to which replica, and when it last said so.
    told: (Duration, Vec<(Port, Testimony)>),
    /// While it holds writes: since when its node has been confirmed as their owner, if it has.
    holding: Option<Option<Duration>>,
    /// For how long it has been running while its node truly lacked a majority.
    outvoted_for: Duration,
}

impl World {
    /// A run under `host-timeout`, in which most events are partitions.
    pub(super) fn partitioned(seed: u64, sabotage: Option<Sabotage>, trace: Trace) -> Self {
        let mut world = Self::new(seed, sabotage, trace);
        world.wish.host_timeout = "2s".to_owned().try_into().ok();
        world.job.hosts += 2;
        (world.weather, world.heavy_key) = (Weather::Crashes, None);
        world.ledger.relent();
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

    pub(super) fn reaches_consul(&self, at: At) -> bool {
        self.consul.is_up() && (self.net.cuts.is_empty() || !self.without_consul.contains(&self.net.hosts[at]))
    }

    /// Time must pass in ticks.
    pub(super) fn is_any_host_silent(&self) -> bool {
        let is_just_lost =
            |at: At| self.allocations[at].state == State::Lost && self.net.now - self.net[at].stopped_at < EFFORT;
        let mut agents = self.allocations.iter().filter_map(|allocation| allocation.agent.as_ref());
        self.wish.host_timeout.is_some()
            && (!self.net.cuts.is_empty()
                || (0..self.allocations.len()).any(is_just_lost)
                || agents.any(|agent| agent.vigil.holding.is_some()))
    }

    /// Whether the host of one server gets an answer from that of another.
    fn answers(&self, from: At, to: At) -> bool {
        self.allocations[to].state != State::Lost && self.net.parted_since(from, to).is_none()
    }

    pub(super) fn keep_watch(&mut self, agent: &mut Agent, at: At, span: Duration) -> Verdict {
        let Some((timeout, me)) = agent.host_timeout().zip(agent.watch.node) else { return Ok(()) };
        let (now, view) = (self.net.now, agent.watch.last.1.clone());
        let (outlook, vigil) = (Outlook { me: me.into(), view: &view }, &mut agent.vigil);
        let knock = |(id, address)| {
            let host = (0..self.allocations.len()).rfind(|&other| self.net[other].port == port(address));
            match host.is_none_or(|host| self.answers(at, host)) {
                true => Some((id, (Duration::ZERO, now))),
                false => vigil.knocks.get(&id).map(|(missed, last)| (id, (*missed + span.min(TICK), *last))),
            }
        };
        vigil.knocks = outlook.watched().filter_map(knock).collect();
        let silent = vigil.knocks.iter().filter(|(_, (missed, _))| *missed >= timeout.half());
        vigil.silences =
            silent.map(|(id, (missed, last))| (*id, Silence { at_least: *missed, at_most: now - *last })).collect();
        let say =
            |(about, to)| (port(&to), Testimony { by: me.into(), about, silent_for: vigil.silences[&about].at_least });
        vigil.told = (now, outlook.to_tell(&vigil.silences).into_iter().map(say).collect());
        self.hold(agent, at, outlook);
        self.judge_hold(agent, at, timeout, span)?;
        self.stand(agent, at, outlook, timeout)
    }

    fn hold(&mut self, agent: &mut Agent, at: At, outlook: Outlook) {
        if outlook.is_cut_off(&agent.vigil.silences) && self.sabotage != Some(Sabotage::NeverHold) {
            if agent.vigil.holding.replace(None).is_none() {
                self.net.note(format_args!("agent: holds the writes of {:?}", self.net[at].id));
                self.tally.holds += 1;
            }
        } else if let Some(since) = agent.vigil.holding {
            let (snapshot, now) = (agent.watch.look(self, Vec::new(), agent.record.stored()), self.net.now);
            agent.vigil.holding = match silence::may_let_go(&snapshot, outlook) {
                Some(patience) if now - since.unwrap_or(now) >= patience => None,
                patience => Some(patience.map(|_| since.unwrap_or(now))),
            };
        }
        if agent.vigil.holding.is_some() && self.reach(self.net[at].port).is_ok() {
            self.net.hold(at, HOLD);
            self.net[at].failovers += 1;
        } else if agent.vigil.holding.is_none() && std::mem::take(&mut self.net[at].is_held) {
            self.net[at].holds_writes_until = self.net.now;
        }
    }

    /// How many of the primaries that a server knows get an answer from `host`, and how many it knows.
    fn in_touch_with(&self, host: At, viewer: At) -> (usize, usize) {
        let voters = self.net[viewer].rows.iter().filter(|(_, row)| !row.slots.is_empty());
        let servers =
            voters.map(|(_, row)| (0..self.allocations.len()).rfind(|&at| Some(self.net[at].port) == row.port));
        servers.fold((0, 0), |(some, all), voter| {
            (
                some + usize::from(voter.is_none_or(|voter| self.answers(host, voter) && self.answers(voter, host))),
                all + 1,
            )
        })
    }

    /// A primary that has truly lost most others takes no writes once its replica may take over.
    fn judge_hold(&mut self, agent: &mut Agent, at: At, timeout: HostTimeout, span: Duration) -> Verdict {
        let (server, vigil) = (&self.net[at], &mut agent.vigil);
        let (reached, all) = self.in_touch_with(at, at);
        let is_replaceable =
            !server.slots().is_empty() && server.rows.values().any(|row| row.follows == Some(server.id));
        // An agent cannot judge a host that has never answered it.
        let is_outvoted = is_replaceable && all >= 3 && 2 * reached <= all && vigil.knocks.len() + 1 == all;
        vigil.outvoted_for = if is_outvoted { vigil.outvoted_for + span.min(TICK) } else { Duration::ZERO };
        if vigil.outvoted_for >= timeout.whole() && self.reach(server.port).is_ok() && self.net.takes_writes(at) {
            return Rule::Promise.broken(format!("{:?} has lost most primaries, and still takes writes", server.id));
        }
        Ok(())
    }

    fn stand(&mut self, agent: &mut Agent, at: At, outlook: Outlook, timeout: HostTimeout) -> Verdict {
        let followed = outlook.primary().and_then(|id| self.net.find(id.into()));
        if let Some(primary) = followed.filter(|&primary| self.reach(self.net[primary].port) == Ok(primary)) {
            agent.watch.observer.see(&self.net, primary);
        }
        let Some((primary, own)) = outlook.primary().and_then(|id| Some((id, *agent.vigil.silences.get(&id)?))) else {
            return Ok(());
        };
        let (now, here) = (self.net.now, self.net[at].port);
        let witnesses = (0..self.allocations.len()).filter(|&other| self.answers(other, at));
        let told = witnesses.filter_map(|other| Some(&self.allocations[other].agent.as_ref()?.vigil.told));
        let told = told.filter(|(said, _)| now - *said < Duration::from_secs(2)).flat_map(|(_, told)| told);
        let heard: Vec<_> = told.filter(|(to, _)| *to == here).map(|(_, testimony)| *testimony).collect();
        let is_lost = match self.sabotage {
            Some(Sabotage::TrustOneLink) => own.at_least >= timeout.whole(),
            _ => outlook.has_lost_its_primary(timeout, &agent.vigil.silences, &heard),
        };
        let is_rested = self.net[at].candidacy.stood_at.is_none_or(|then| now - then > NODE_TIMEOUT * 4);
        if !is_lost || !is_rested || own.at_least > timeout.whole() + EFFORT || self.reach(here).is_err() {
            return Ok(());
        }
        let snapshot = agent.watch.look(self, Vec::new(), agent.record.stored());
        let Decision::Take(step) = silence::election(&snapshot, outlook.me, primary) else { return Ok(()) };
        self.net.note(format_args!("agent: {}, for its host is silent", describe(&step)));
        self.judge_election(&step, at, &heard)?;
        self.tally.elections += 1;
        for voter in silence::electors(&snapshot, outlook.me)
            .filter_map(|node| self.net.listener(port(&node.address)))
            .collect::<Vec<_>>()
        {
            self.net[voter].failovers += 1;
        }
        self.update_ledger();
        if let Err(why) = self.execute(&step, &snapshot, &mut Vec::new()) {
            self.net.note(format_args!("agent: cannot: {why}"));
        }
        Ok(())
    }

    /// One broken link is not a lost host, and silence never justifies a takeover.
    fn judge_election(&self, step: &Step, at: At, heard: &[Testimony]) -> Verdict {
        let Step::FailOver { from, mode: FailoverMode::Force, .. } = step else {
            return Rule::NoWorseThanRedis.broken(format!("{}, on silence alone", describe(step)));
        };
        let known_at = self.net[at].rows[&Id::from(*from)].port.map(address);
        let Some(old) = (0..self.allocations.len()).rfind(|&old| Some(address(self.net[old].port)) == known_at) else {
            return Ok(());
        };
        let (reached, all) = self.in_touch_with(old, at);
        // A witness goes on saying so for a moment after its own cut has ended.
        let is_late = |one: &&Testimony| self.net.find(one.by.into()).is_some_and(|voter| self.answers(voter, old));
        let is_lost = 2 * (reached - heard.iter().filter(is_late).count().min(reached)) < all;
        let is_dead = self.net[old].life == Life::Down;
        if !(is_lost || is_dead) || self.net[at].no_failover {
            return Rule::NoWorseThanRedis.broken(format!("{}, though most primaries reach its host", describe(step)));
        }
        Ok(())
    }
}
