//! The operator: scales in Terraform's order and, once the trouble is over, does what the conditions advise.

use super::redis::Life;
use super::scheduler::State;
use super::world::{GRACE, World};
use crate::model::{Action, NodeStatus, OnDataLoss, Plan, Reason, Request, Spec, Standing, Timestamp};

impl World {
    /// Writes new counts. The job's count follows when the leader reports that it has drained.
    pub(super) fn scale(&mut self) {
        let primaries = self.net.dice.usize(1..=4);
        let replicas = match self.net.dice.u8(..4) {
            0 => self.net.dice.usize(0..=5),
            _ => primaries,
        };
        (self.wish.primaries, self.wish.replicas) = (primaries, replicas);
        self.write_spec();
    }

    pub(super) fn write_spec(&mut self) {
        let Spec { primaries, replicas, on_data_loss, .. } = self.wish;
        let policy = if on_data_loss == OnDataLoss::Recreate { "recreate" } else { "wait" };
        self.net.note(format_args!("operator: asks for {primaries}+{replicas}, on loss {policy}"));
        self.backup = self.consul.store.clone();
        self.consul
            .write_spec(format!("primary-count: {primaries}\nreplica-count: {replicas}\non-data-loss: {policy}"));
        self.wish_index = self.consul.store.scaling.as_ref().map_or(0, |(index, _)| *index);
        self.job.count = self.job.count.max(self.wished_count());
    }

    pub(super) fn wished_count(&self) -> u32 {
        (self.wish.primaries + self.wish.replicas) as u32 + self.spares
    }

    pub(super) fn request(&mut self, action: Action) {
        let store = &mut self.consul.store;
        let pending = store.request.as_ref().is_some_and(|request| request.answer.is_none());
        if let Some(record) = store.record.as_ref().filter(|_| !pending) {
            self.net.note(format_args!("operator: requests {action:?}"));
            store.request = Some(Request { identity: record.identity, made_at: Timestamp(0), action, answer: None });
        }
    }

    /// Reads a status that was computed for the spec with this index.
    pub(super) fn read_status(&mut self, plan: &Plan, spec_index: u64) {
        if plan.drained && spec_index == self.wish_index && self.job.count != self.wished_count() {
            self.job.count = self.wished_count();
            self.net.note(format_args!("operator: sets the job's count to {}", self.job.count));
        }
        if self.events_left > 0 {
            return;
        }
        for condition in &plan.conditions {
            match condition.reason {
                Reason::SlotsLost => self.request(Action::Recover { slots: plan.lost.clone() }),
                Reason::NoQuorum | Reason::PrimaryDown => self.take_over(),
                Reason::NodeRefused => self.replace_refused(plan),
                _ => {}
            }
        }
    }

    /// Replaces refused nodes whose data nobody can vouch for. Any other is the planner's to bring back.
    fn replace_refused(&mut self, plan: &Plan) {
        let has_strays = |node: &NodeStatus| node.role == Standing::Primary && node.slots.is_empty() && node.keys > 0;
        let refused = plan.nodes.iter().filter(|node| node.role == Standing::Refused || has_strays(node));
        let refused: Vec<_> = refused.filter_map(|node| self.net.find(node.id?.into())).collect();
        let others: Vec<_> =
            self.ours().into_iter().filter(|at| !refused.contains(at)).map(|at| self.net[at].id).collect();
        for at in refused {
            let server = &self.net[at];
            let old_copy = server
                .follows()
                .map_or(server.key_count() == 0 && server.slots().is_empty(), |id| others.contains(&id));
            let tied = old_copy && others.iter().any(|id| server.rows.contains_key(id));
            if !tied && self.allocations[at].state == State::Running && self.net.now - self.worked_at > GRACE * 4 {
                self.stop(at, false);
            }
        }
    }

    /// Names the best replica of a primary that has been away for long.
    fn take_over(&mut self) {
        let orphans = self.ours().into_iter().filter_map(|at| {
            let (server, primary) = (&self.net[at], self.net[at].follows()?);
            let away = |old: usize| {
                let allocation = &self.allocations[old];
                allocation.state == State::Ended || allocation.away_since.is_some_and(|at| at + GRACE < self.net.now)
            };
            let orphaned = !server.rows[&primary].slots.is_empty() && self.net.find(primary).is_none_or(away);
            (server.life == Life::Running && orphaned).then_some((server.replication.offset, primary, server.id))
        });
        if let Some((_, from, to)) = orphans.max() {
            self.request(Action::FailOver { from: from.into(), to: to.into() });
        }
    }

    /// Undoes what only the operator can undo.
    pub(super) fn tidy_up(&mut self) {
        self.consul.store.pause = None;
        if self.consul.store.scaling.as_ref().is_none_or(|(index, _)| *index != self.wish_index) {
            self.write_spec();
        }
    }
}
