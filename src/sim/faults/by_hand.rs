//! An operator who sends commands to the nodes, past the agents.

use std::time::Duration;

use super::Reshard;
use crate::model::{Plan, SlotSet, Step};
use crate::sim::checks::rules::{Rule, Verdict, describe};
use crate::sim::redis::{At, Id, KEY_COUNT, Mark, Reply, holds, require, slot_of};
use crate::sim::world::World;

/// A leader at rest has looked at every node within this time.
const NOTICED_WITHIN: Duration = Duration::from_secs(1);

impl World {
    /// It starts only on a cluster at rest.
    pub fn move_by_hand(&mut self, from: At) {
        let key = (0..KEY_COUNT).find(|&key| holds(self.net[from].slots(), key));
        let others =
            self.ours().into_iter().filter(|&to| self.net.linked(from, to) && !self.net[to].slots().is_empty());
        let others: Vec<_> = others.collect();
        let is_at_rest = self.is_undisturbed().and(self.is_converged()).is_ok() && self.converged_at.is_some();
        let Some((key, to)) = key.zip(self.net.dice.choice(others)).filter(|_| is_at_rest) else { return };
        let wanted: SlotSet = (slot_of(key)..slot_of(key) + 12).collect();
        let most = [5, 100][self.net.dice.usize(..2)];
        self.reshard = Some(Reshard {
            ends: [from, to].map(|at| (at, self.net[at].id)),
            left: wanted.intersect(self.net[from].slots()),
            sent: 0,
            commands_left: self.net.dice.u32(1..=most),
            began: self.net.now,
        });
    }

    pub fn go_on_by_hand(&mut self) {
        let Some(mut reshard) = self.reshard.take() else { return };
        let outcome = self.send_next(&mut reshard);
        self.net.note(format_args!("operator: reshards {:?}, at {}: {outcome:?}", reshard.left, reshard.sent));
        self.update_ledger();
        self.reshard = Some(reshard).filter(|one| outcome.is_ok() && one.commands_left > 0 && !one.left.is_empty());
    }

    fn send_next(&mut self, reshard: &mut Reshard) -> Reply {
        let [(from, source), (to, target)] = reshard.ends;
        let is_there = |(at, id): &(At, Id)| self.reach(self.net[*at].port) == Ok(*at) && self.net[*at].id == *id;
        require(reshard.ends.iter().all(|end| is_there(end) && self.net[end.0].is_primary()), "a node has gone")?;
        let slot = reshard.left.clone().take(1);
        (reshard.commands_left, reshard.sent) = (reshard.commands_left - 1, reshard.sent + 1);
        match reshard.sent {
            1 => self.net.mark(to, &slot, Mark::Importing(source)),
            2 => self.net.mark(from, &slot, Mark::Migrating(target)),
            3 if let Some(key) = (0..KEY_COUNT).find(|&key| holds(&slot, key) && self.net[from].keys[key] > 0) => {
                reshard.sent -= 1;
                self.net.migrate(from, to, key)
            }
            3 => self.net.mark(to, &slot, Mark::Owner(target)),
            _ => {
                (reshard.left, reshard.sent) = (reshard.left.minus(&slot), 0);
                self.net.mark(from, &slot, Mark::Owner(target))
            }
        }
    }

    /// No move or repair starts while someone else's is under way.
    pub fn judge_beside_a_move_by_hand(&self, plan: &Plan) -> Verdict {
        let is_alone = |one: &Reshard| self.disturbed_at <= one.began && one.began + NOTICED_WITHIN < self.net.now;
        let meddles = |step: &&Step| {
            matches!(step, Step::Move(_) | Step::Mark { .. } | Step::Clear { .. } | Step::Discard { .. })
        };
        match plan.steps.iter().map(|planned| &planned.step).find(meddles) {
            Some(step) if self.reshard.as_ref().is_some_and(is_alone) => {
                Rule::PlanOnAgreement.broken(format!("{}, though slots are being moved by hand", describe(step)))
            }
            _ => Ok(()),
        }
    }

    /// One node is told to forget a replica that runs.
    pub fn forget_by_hand(&mut self, replica: At) {
        let running = self.running();
        if let Some(on) = self.net.dice.choice(running).filter(|&on| self.is_up(on)) {
            let id = self.net[replica].id;
            let _ = self.net.forget(on, id);
        }
    }

    /// A replica is pointed at another shard.
    pub fn replicate_by_hand(&mut self, replica: At) {
        let primaries: Vec<_> = self.running().into_iter().filter(|&at| self.is_owner(at)).collect();
        if let Some(primary) = self.net.dice.choice(primaries).map(|at| self.net[at].id) {
            let _ = self.net.replicate(replica, primary);
        }
    }
}
