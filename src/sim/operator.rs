//! The operator: scales in Terraform's order and, once the trouble is over, does what the conditions advise.

use std::time::Duration;

use super::agent::CLUSTER;
use super::consul::{PAUSED, REQUEST, SCALING};
use super::faults::event::EventMix;
use super::nomad::State;
use super::redis::{EPOCH, Life, address};
use super::world::{GRACE, World};
use crate::model::{Action, NodeStatus, OnDataLoss, Plan, Reason, Request, Spec, Standing, Timestamp};

/// The default `--timeout` of `attache failover` and `attache recover`.
const PATIENCE: Duration = Duration::from_secs(60);

impl World {
    /// Writes new counts. The job's count follows when the leader reports that it has drained.
    pub fn scale(&mut self) {
        let primaries = self.net.dice.usize(if self.spec.host_timeout.is_some() { 3..=5 } else { 1..=4 });
        let primaries = if self.mix == EventMix::Failovers { 3 } else { primaries };
        let replicas = match self.net.dice.u8(..4) {
            0 if self.mix != EventMix::Failovers => self.net.dice.usize(0..=5),
            _ => primaries,
        };
        (self.spec.primaries, self.spec.replicas) = (primaries, replicas);
        self.write_spec();
    }

    pub fn write_spec(&mut self) {
        let Spec { primaries, replicas, on_data_loss, .. } = self.spec;
        let policy = if on_data_loss == OnDataLoss::Recreate { "recreate" } else { "wait" };
        self.net.note(format_args!("operator: asks for {primaries}+{replicas}, on loss {policy}"));
        self.backup = self.consul.store.clone();
        self.consul.write_spec(CLUSTER, &self.spec.document().unwrap());
        (self.spec_index, self.disturbed_at) = (self.consul.store.index(SCALING), self.net.now);
        self.specs.insert(self.spec_index, self.spec);
        self.job.count = self.job.count.max(self.wanted_count());
    }

    /// The fewest primaries, and the fewest replicas, that the spec with this index or a later one asks for.
    pub fn least_spec_since(&self, index: u64) -> Option<Spec> {
        let least = |least: Spec, (_, spec): (_, &Spec)| Spec {
            primaries: least.primaries.min(spec.primaries),
            replicas: least.replicas.min(spec.replicas),
            ..least
        };
        Some(self.specs.range(index..).fold(*self.specs.get(&index)?, least))
    }

    pub fn wanted_count(&self) -> u32 {
        (self.spec.primaries + self.spec.replicas) as u32 + self.spares
    }

    pub fn request(&mut self, action: Action) {
        let (made_at, store) = (self.clock(), &self.consul.store);
        let pending = store.read::<Request>(REQUEST).is_some_and(|request| request.answer.is_none());
        if let Some(identity) = store.record().map(|record| record.identity).filter(|_| !pending) {
            self.net.note(format_args!("operator: requests {action:?}"));
            self.consul.write(REQUEST, &Request { identity, made_at, action, answer: None });
        }
    }

    /// The commands withdraw a request that gets no answer.
    pub fn withdraw_old_request(&mut self) {
        let request = self.consul.store.read::<Request>(REQUEST);
        if request.is_some_and(|one| one.answer.is_none() && self.clock().since(one.made_at) > PATIENCE) {
            self.consul.remove(REQUEST);
        }
    }

    fn clock(&self) -> Timestamp {
        Timestamp((EPOCH + self.net.now).as_millis() as u64)
    }

    /// Reads a status that was computed for the spec with this index.
    pub fn read_status(&mut self, plan: &Plan, spec_index: u64) {
        if plan.drained && spec_index == self.spec_index && self.job.count != self.wanted_count() {
            self.job.count = self.wanted_count();
            self.net.note(format_args!("operator: sets the job's count to {}", self.job.count));
        }
        // The operator takes seconds to read a status and act on it.
        if self.events_left > 0 || self.net.now < self.advised_at + Duration::from_secs(2) {
            return;
        }
        self.advised_at = self.net.now;
        // A recovery is the last resort.
        let (losses, others): (Vec<_>, Vec<_>) =
            plan.conditions.iter().partition(|one| one.reason == Reason::SlotsLost);
        for condition in others.into_iter().chain(losses) {
            match condition.reason {
                Reason::SlotsLost => self.request(Action::Recover { slots: plan.lost.clone(), restores: false }),
                Reason::NoQuorum | Reason::PrimaryDown => self.take_over(&condition.remedy),
                Reason::StalePrimary => self.choose_history(plan, &condition.remedy),
                Reason::NodeRefused => self.replace_refused(plan, &condition.message),
                Reason::VersionOrder => self.finish_upgrade(&condition.message),
                _ => {}
            }
        }
    }

    /// Replaces refused nodes whose data nobody can vouch for. Any other is the planner's to bring back.
    fn replace_refused(&mut self, plan: &Plan, message: &str) {
        let serves = |id| plan.nodes.iter().any(|node| node.id == id && !node.slots.is_empty());
        let has_strays = |node: &NodeStatus| match node.role {
            Standing::Primary => !serves(node.id) && node.keys > 0,
            Standing::Replica => {
                !serves(node.primary)
                    && node.keys > 0
                    && node.address.as_ref().is_some_and(|at| message.contains(&at.to_string()))
            }
            _ => false,
        };
        let refused = plan.nodes.iter().filter(|node| node.role == Standing::Refused || has_strays(node));
        let refused: Vec<_> = refused.filter_map(|node| self.net.find(node.id?.into())).collect();
        let accepted: Vec<_> = self.ours().into_iter().filter(|at| !refused.contains(at)).collect();
        let others: Vec<_> = accepted.iter().map(|&at| self.net[at].id).collect();
        for at in refused {
            let server = &self.net[at];
            // A copy of another stream than its primary's may have what that one has lost, and is left to the operator.
            let is_copy_of =
                |id| self.net.find(id).is_some_and(|at| self.net[at].replication.continues(&server.replication));
            let is_empty = server.key_count() == 0 && server.slots().is_empty();
            let old_copy = server.follows().map_or(is_empty, |id| others.contains(&id) && (is_empty || is_copy_of(id)));
            let is_whole = plan.conditions.iter().all(|condition| condition.reason != Reason::SlotsUnavailable);
            let is_related = others.iter().any(|id| server.rows.contains_key(id));
            let tied = old_copy && is_whole && is_related;
            if !tied && self.allocations[at].state == State::Running && self.is_stalled() {
                // The message lays the choice out: its keys, or those of the nodes that the record names.
                let slots = server.slots().clone();
                if !is_related && (self.is_disowned(at) || self.is_crowded_out(at, &accepted)) {
                    self.ledger.given_up(&self.net, &slots, None);
                }
                self.stop(at, false);
            }
        }
    }

    /// Goes on by hand with a deployment that waits for a node that cannot become ready.
    fn finish_upgrade(&mut self, message: &str) {
        let is_named = |at: usize| message.contains(&address(self.net[at].port).to_string());
        let outdated = self.running().into_iter().filter(|&at| self.net[at].version != self.job.version);
        if let Some(at) =
            outdated.min_by_key(|&at| (!is_named(at), self.net[at].key_count())).filter(|_| self.is_stalled())
        {
            (self.progress_at, self.upgraded_at) = (self.net.now, self.net.now);
            self.worked_at = self.net.now;
            self.stop(at, true);
        }
    }

    fn is_stalled(&self) -> bool {
        self.net.now - self.progress_at > GRACE * 6
    }

    /// Promotes the replica that a remedy names, if its primary has been away for long.
    fn take_over(&mut self, remedy: &str) {
        let orphans = self.ours().into_iter().filter_map(|at| {
            let (server, primary) = (&self.net[at], self.net[at].follows()?);
            let away = |old: usize| {
                let allocation = &self.allocations[old];
                allocation.state == State::Ended || allocation.away_since.is_some_and(|at| at + GRACE < self.net.now)
            };
            let is_gone = |id| self.net.find(id).is_none_or(away);
            let successor = self.net.find(primary).and_then(|old| self.net[old].follows());
            let orphaned = is_gone(primary) || successor.is_some_and(is_gone);
            let named = || remedy.contains(&address(server.port).to_string());
            (server.life == Life::Running && orphaned && named()).then_some((primary, server.id))
        });
        if let Some((from, to)) = orphans.max() {
            self.request(Action::FailOver { from: from.into(), to: to.into() });
        }
    }

    /// Runs one of the commands that the remedy for a stale primary gives, once the latest primary has been away for long.
    fn choose_history(&mut self, plan: &Plan, remedy: &str) {
        let is_named =
            |node: &&NodeStatus| node.address.as_ref().is_some_and(|at| remedy.contains(&format!("failover {at}`")));
        let choice = |node: &NodeStatus| {
            let shard = plan.shards.iter().find(|shard| Some(shard.name) == node.shard)?;
            Some(Action::FailOver { from: node.primary.unwrap_or(shard.primary), to: node.id? })
        };
        let choices: Vec<_> = plan.nodes.iter().filter(is_named).filter_map(choice).collect();
        if self.net.now - self.progress_at > GRACE
            && let Some(action) = self.net.dice.choice(choices)
        {
            self.request(action);
        }
    }

    /// Undoes what only the operator can undo.
    pub fn tidy_up(&mut self) {
        self.net.note(format_args!("the trouble stops"));
        self.armed_faults.clear();
        self.consul.remove(PAUSED);
        if self.consul.store.index(SCALING) != self.spec_index {
            self.write_spec();
        }
    }
}
