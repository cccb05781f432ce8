//! Takes in what each agent is about to do: has it audited, and lets the operator and the ledger know.

use std::time::Duration;

use super::audit::{Audit, given_up, is_operators_word};
use super::rules::{Verdict, describe};
use crate::model::{Action, Answer, OnDataLoss, Plan, ShardState, SlotSet, Snapshot, Step};
use crate::sim::agent::Process;
use crate::sim::redis::{At, holds};
use crate::sim::world::World;

/// A look at nodes that all answer takes less than this, and news from Consul reaches an agent sooner.
const MOMENT: Duration = Duration::from_millis(60);

impl World {
    pub fn judge_plan(&mut self, by: &Process, snapshot: &Snapshot, plan: &Plan) -> Verdict {
        if by.is_foreign {
            return self.judge_neighbour(plan);
        }
        self.tally.plans += 1;
        self.tally.steps += plan.steps.len() as u64;
        self.trace_plan(plan);
        // Its news is old, and its writes to Consul fail. What it does to the nodes all the same is judged there.
        if by.state().term != self.consul.terms || !self.consul.is_led() || !self.reaches_consul(by) {
            return Ok(());
        }
        if self.has_seen_the_truth(by) {
            // A doubted document may bring back the counts that were kept when it was doubted before.
            let later = snapshot.spec.doubt().and_then(|doubt| self.specs.range(doubt.index + 1..).next());
            let told = by.state().told;
            let told = self.least_spec_since(later.map_or(told, |(index, _)| told.min(*index)));
            self.tally.audits += 1;
            Audit { world: self, snapshot, plan, told }.check()?;
            self.judge_beside_a_move_by_hand(plan)?;
        }
        self.accept_losses(snapshot, plan);
        self.read_status(plan, snapshot.spec.index);
        self.converged_at = plan.converged.then_some(self.net.now);
        if !plan.steps.is_empty() || plan.record.is_some() || !snapshot.moving.is_empty() {
            self.worked_at = self.net.now;
        }
        let is_change = plan.steps.iter().any(|planned| !matches!(planned.step, Step::Meet { .. }));
        if is_change || plan.record.is_some() || !snapshot.moving.is_empty() {
            self.progress_at = self.net.now;
        }
        Ok(())
    }

    pub fn judge_own_step(&mut self, by: &Process, snapshot: &Snapshot, step: &Step) -> Verdict {
        self.net.note(format_args!("agent of {:?}: {}", self.net[by.at].id, describe(step)));
        if self.is_election_on_silence(snapshot, step) {
            self.tally.elections += 1;
            return if self.is_prompt(by) { self.judge_election(step, by.at) } else { Ok(()) };
        }
        if by.is_foreign || !self.has_seen_the_truth(by) {
            return Ok(());
        }
        Audit { world: self, snapshot, plan: &Plan::default(), told: None }.step(step)
    }

    /// A plan can be held to the truth only if nothing has befallen the cluster since the look began. The others are
    /// judged by what comes of them.
    fn has_seen_the_truth(&self, by: &Process) -> bool {
        let looked_at = by.state().looked_at;
        self.net.now - looked_at < MOMENT && self.struck_at.max(self.consul.roster_changed_at) + MOMENT < looked_at
    }

    fn is_prompt(&self, by: &Process) -> bool {
        self.net.now - by.state().looked_at < 10 * MOMENT
    }

    /// The operator's word releases the clients' promises.
    fn accept_losses(&mut self, snapshot: &Snapshot, plan: &Plan) {
        if !plan.lost.is_empty() {
            self.ledger.given_up(&self.net, &given_up(snapshot, plan), None);
        }
        // A primary that has started again is chosen over its replicas, by a request or by the spec.
        let asked =
            snapshot.request.as_ref().filter(|_| plan.answer == Some(Answer::Done)).map(|request| &request.action);
        let is_delegated = snapshot.wanted().is_some_and(|spec| spec.on_data_loss == OnDataLoss::Recreate);
        for shard in plan.shards.iter().filter(|shard| shard.state == ShardState::Stale) {
            if is_delegated || asked == Some(&Action::FailOver { from: shard.primary, to: shard.primary }) {
                self.net
                    .find(shard.primary.into())
                    .into_iter()
                    .for_each(|at| self.ledger.restart_accepted(&self.net[at]));
            }
        }
        for planned in &plan.steps {
            let step = &planned.step;
            if let Step::Found { node, slots, .. } = step
                && holds(slots, 0)
            {
                self.founders.insert(*node);
            }
            match step {
                Step::Promote { to, .. } if is_operators_word(snapshot, planned) => {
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

    fn trace_plan(&mut self, plan: &Plan) {
        if self.net.trace.is_kept() {
            let reasons: Vec<_> =
                plan.conditions.iter().filter(|one| one.is_blocking()).map(|one| one.reason).collect();
            self.net.trace.note_change(self.net.now, "leader", format!("waits on {reasons:?}"));
            let steps = plan.steps.iter().map(|one| format!("{} ({:?})", describe(&one.step), one.purpose));
            let steps: Vec<_> = steps.chain(plan.answer.iter().map(|answer| format!("answer {answer:?}"))).collect();
            self.net.trace.note_change(self.net.now, "plan", steps.join("; "));
            self.conditions.clone_from(&plan.conditions);
        }
    }
}
