//! Judges each step of a plan against what is true in the world, and not against what the leader believes.
//!
//! Nothing here calls the planner's guards, so that a fault in one cannot hide in the other.

use std::collections::BTreeSet;

use super::rules::{Rule, Verdict};
use crate::model::{
    Absence, Action, Node, NodeId, OnDataLoss, Phase, Plan, Planned, Proof, Purpose, SlotSet, Snapshot, Spec, Step,
    TransferKind,
};
use crate::sim::nomad::State;
use crate::sim::redis::{At, Id, Life, Row, holds};
use crate::sim::world::World;

/// A plan, and the world as it was when the plan was made.
pub struct Audit<'a> {
    pub world: &'a World,
    pub snapshot: &'a Snapshot,
    pub plan: &'a Plan,
    /// The least counts that the operator has asked for, from the last that this leader read on.
    pub told: Option<Spec>,
}

impl Audit<'_> {
    pub fn check(&self) -> Verdict {
        self.plan.steps.iter().try_for_each(|planned| self.step(&planned.step))?;
        // An allocation that has yet to announce itself changes which ones the scheduler stops.
        let mut running = self.world.running();
        let spec = self.spec().filter(|_| self.plan.drained && running.iter().all(|&at| self.is_announced(at)));
        running.sort_by_key(|&at| self.world.allocations[at].index);
        for at in running.into_iter().skip(spec.map_or(usize::MAX, |spec| spec.total())) {
            let server = &self.world.net[at];
            if self.world.is_up(at) && !self.world.allocations[at].stranger && !server.slots().is_empty() {
                return Rule::TrueStatus.broken(format!("drained, though {:?} would be stopped with slots", server.id));
            }
        }
        Ok(())
    }

    pub fn step(&self, step: &Step) -> Verdict {
        let (world, net) = (self.world, &self.world.net);
        let stranger = |node: &NodeId| net.find((*node).into()).is_some_and(|at| world.allocations[at].stranger);
        let changes_it = !matches!(step, Step::Forget { .. }) && step.names().iter().any(stranger);
        Rule::OneCluster.unless(!changes_it, step, "that is a stranger")?;
        let mut twins = world.ours().into_iter().filter(|&at| world.is_twin(at) && world.member(at).is_some());
        let is_twin = twins.any(|at| world.is_up(at) && step.names().contains(&net[at].id.into()));
        Rule::OneCluster.unless(!is_twin || matches!(step, Step::Halt { .. }), step, "two servers have that ID")?;
        match step {
            Step::Found { node, slots, .. } => self.found(step, *node, slots),
            Step::Assign { slots, .. } => self.assign(step, slots),
            Step::Replicate { node, primary } => {
                let (Some(at), Some(primary)) = (self.at(*node), self.at(*primary)) else { return Ok(()) };
                let stays = net[at].follows() == Some(net[primary].id) || net[at].version == net[primary].version;
                let readable = stays || net[primary].version.can_send_to(net[at].version);
                Rule::MakeBeforeBreak.unless(readable, step, "it is an older server")?;
                self.drops_copy(step, at)
            }
            Step::Reset { node } => {
                let Some(at) = self.at(*node) else { return Ok(()) };
                Rule::AbsenceIsNotDeath.unless(self.is_announced(at), step, "it has no agent")?;
                Rule::OnlyCopy.unless(!self.is_followed(net[at].id), step, "a replica follows it")?;
                self.drops_copy(step, at)
            }
            Step::Flush { node } => {
                let Some(at) = self.at(*node) else { return Ok(()) };
                Rule::AbsenceIsNotDeath.unless(self.is_announced(at), step, "it has no agent")?;
                let is_copy = world.ledger.only_on(net, &world.ours(), at).is_empty();
                Rule::OnlyCopy.unless(is_copy, step, "no other node has all its writes")
            }
            Step::Discard { node, slots, .. } => {
                let only_here = self.at(*node).map(|at| world.ledger.only_on(net, &world.ours(), at));
                let unique = only_here.into_iter().flatten().any(|key| holds(slots, key));
                Rule::OnlyCopy.unless(!unique, step, "no other node has those keys")
            }
            Step::Forget { node, .. } => self.forget(step, (*node).into()),
            Step::Move(transfer) if transfer.kind == TransferKind::Fresh => {
                let (Some(from), Some(to)) = (self.at(transfer.from), self.at(transfer.to)) else { return Ok(()) };
                let readable = net[from].version.can_send_to(net[to].version);
                Rule::MakeBeforeBreak.unless(readable, step, "the target is an older server")?;
                // One that has begun to follow since it was read will halt the move at the next look.
                let is_new = |at: At| self.read(at).is_some_and(|node| node.follows() != Some(transfer.from));
                let is_going = |&at: &At| self.is_leaving(at) || is_new(at) || !(self.answers(at) || self.is_heard(at));
                let in_sync = world.replicas_of(net[from].id).into_iter().filter(|&at| net[at].in_sync());
                let going = in_sync.filter(is_going).count();
                let least = world.copies(from).saturating_sub(going).min(self.desired_copies());
                let forced = self.is_leaving(from);
                Rule::MakeBeforeBreak.unless(
                    forced || world.copies(to) >= least,
                    step,
                    "the target lacks a replica",
                )?;
                Rule::PlanOnAgreement.unless(!self.is_open(from) && !self.is_open(to), step, "slots are open")?;
                self.keeps_shape(step, from)
            }
            Step::Promote { from, to, proof, .. } => self.fail_over(step, *from, *to, *proof),
            _ => Ok(()),
        }
    }

    fn is_chosen(&self, step: &Step) -> bool {
        self.plan.steps.iter().any(|planned| planned.step == *step && is_operators_word(self.snapshot, planned))
    }

    fn found(&self, step: &Step, node: NodeId, slots: &SlotSet) -> Verdict {
        let record = self.plan.record.as_ref().or(self.world.consul.store.record());
        let listed = |phase: &Phase| matches!(phase, Phase::Forming(all) if all.iter().any(|one| one.node == node));
        Rule::OneCluster.unless(
            record.is_some_and(|record| listed(&record.phase)),
            step,
            "the record does not say so",
        )?;
        Rule::NoSpecNoChange.unless(self.spec().is_some(), step, "there is no spec")?;
        let belongs = |at: At| {
            let server = &self.world.net[at];
            let serves = server.rows.len() > 1 || server.key_count() > 0;
            self.world.is_up(at) && self.is_announced(at) && serves && server.slots().overlaps(slots)
        };
        Rule::OneCluster.unless(!self.world.ours().into_iter().any(belongs), step, "a member has those slots")
    }

    fn assign(&self, step: &Step, slots: &SlotSet) -> Verdict {
        let (world, net) = (self.world, &self.world.net);
        let Step::Assign { node, .. } = step else { return Ok(()) };
        if self.plan.lost.is_empty() && self.is_chosen(step) {
            return Ok(());
        }
        let unasked = slots.intersect(&self.plan.lost).minus(&given_up(self.snapshot, self.plan));
        Rule::OnlyCopy.unless(unasked.is_empty(), step, "nobody accepted the loss")?;
        let holds_data = |at: At| {
            let server = &net[at];
            let held = |key: usize| server.keys[key] > 0 && holds(slots, key);
            // What a replica has yet to delete of the slots that its primary gave away is no copy of them.
            let orphaned = |key: usize| {
                let gone = server.follows().filter(|primary| !self.snapshot.nodes.contains_key(&(*primary).into()));
                gone.is_some_and(|primary| net.find(primary).is_none_or(|at| net[at].serves(key)))
            };
            let claims = |key| server.slots().overlaps(slots) || server.replication.has_synced && orphaned(key);
            let has_as_much =
                |heir: At, key: usize| !server.is_primary() && server.keys[key] & !net[heir].keys[key] == 0;
            let is_lacking = |key: usize| held(key) && !self.at(*node).is_some_and(|heir| has_as_much(heir, key));
            server.id != (*node).into() && (0..server.keys.len()).any(|key| claims(key) && is_lacking(key))
        };
        // Nodes that were forgotten and have come back are refused, and left untouched. So are a second cluster's.
        let is_named =
            |at: At| self.snapshot.record.get().is_some_and(|all| all.nodes.contains_key(&net[at].id.into()));
        let are_forgotten =
            |both: [At; 2]| both.iter().all(|&at| world.ledger.is_forgotten(net[at].id) && !is_named(at));
        let lists = |other: At, at: At| {
            other != at
                && self.answers(other)
                && net[other].rows.contains_key(&net[at].id)
                && !are_forgotten([other, at])
        };
        let is_alone = |at: At| net[at].rows.len() == 1 && (is_named(at) || !world.is_disowned(at));
        let is_listed = |at: At| world.ours().into_iter().any(|other| lists(other, at)) || is_alone(at);
        let answering = world.ours().into_iter().any(|at| self.answers(at) && holds_data(at) && is_listed(at));
        Rule::OnlyCopy.unless(!answering, step, "a node that answers holds their keys")
    }

    /// The node loses its data, or at least its place.
    fn drops_copy(&self, step: &Step, at: At) -> Verdict {
        let (world, net) = (self.world, &self.world.net);
        let primary = net[at].follows().and_then(|primary| net.find(primary));
        if matches!(step, Step::Replicate { primary: new, .. } if self.is_successor(at, (*new).into())) {
            return Ok(());
        }
        Rule::OnlyCopy.unless(net[at].slots().is_empty(), step, "it owns slots")?;
        let orphan = net[at].replication.has_synced && primary.is_none_or(|primary| !world.is_up(primary));
        let unique = orphan && !world.ledger.only_on(net, &world.ours(), at).is_empty();
        Rule::OnlyCopy.unless(!unique, step, "no other node has all its writes")?;
        // The executor passes over the reset of a replica that has finished its sync since it was read.
        let was_in_sync = self.read(at).is_none_or(|node| node.in_sync());
        let counts = net[at].in_sync() && (was_in_sync || !matches!(step, Step::Reset { .. })) && world.is_known(at);
        let Some(primary) = primary.filter(|&primary| counts && world.is_owner(primary)) else {
            return Ok(());
        };
        let going = self.plan.steps.iter().filter(|other| match other.step {
            Step::Reset { node } | Step::Replicate { node, .. } => self
                .at(node)
                .is_some_and(|other| net[other].in_sync() && world.replicas_of(net[primary].id).contains(&other)),
            _ => false,
        });
        let left = (world.copies(primary) + self.just_dropped(primary)).saturating_sub(going.count());
        if self.is_trade(at, primary) && left + 1 == self.desired_copies() {
            return Ok(());
        }
        Rule::MakeBeforeBreak.unless(left >= self.desired_copies(), step, "its shard then lacks a copy")?;
        let Some(told) = self.told else { return Ok(()) };
        let obeyed = self.spec().is_some_and(|spec| spec.replicas >= told.replicas);
        Rule::NoSpecNoChange.unless(obeyed || left > told.replicas / told.primaries, step, "nobody asked for fewer")
    }

    /// The exception to make before break: a replica on its primary's host is all that the plan changes, and every
    /// shard had its copies when it was read.
    fn is_trade(&self, at: At, primary: At) -> bool {
        let nodes = || self.snapshot.nodes.values();
        let copies = |of: NodeId| 1 + nodes().filter(|node| node.follows() == Some(of) && node.in_sync()).count();
        let mut owners =
            self.world.ours().into_iter().filter_map(|at| self.read(at)).filter(|node| !node.slots.is_empty());
        self.world.allocations[at].host == self.world.allocations[primary].host
            && self.plan.steps.len() == 1
            && owners.all(|owner| copies(owner.id) >= self.desired_copies() || !self.is_recorded(owner.id))
    }

    fn is_recorded(&self, node: NodeId) -> bool {
        self.snapshot.record.get().is_some_and(|record| record.nodes.contains_key(&node))
    }

    /// How many of its replicas in sync a primary has dropped since it was read, as it does when it hears of a ban.
    fn just_dropped(&self, primary: At) -> usize {
        let (world, net) = (self.world, &self.world.net);
        let read = self.read(primary);
        let was_known = |&at: &At| read.is_some_and(|node| node.view.peers.contains_key(&net[at].id.into()));
        let is_copy = |&at: &At| world.is_up(at) && net[at].in_sync() && net[at].follows() == Some(net[primary].id);
        let stays = |at: At| self.plan.steps.iter().all(|one| one.step != Step::Reset { node: net[at].id.into() });
        world
            .ours()
            .into_iter()
            .filter(is_copy)
            .filter(was_known)
            .filter(|&at| !world.is_known(at) && stays(at))
            .count()
    }

    /// Whether `new` now serves what the replica is a copy of.
    fn is_successor(&self, at: At, new: Id) -> bool {
        let net = &self.world.net;
        let Some(new) = net.find(new) else { return false };
        let old = net[at].follows().and_then(|old| net.find(old));
        let superseded = old.is_none_or(|old| old == new || !self.world.is_up(old) || net[old].slots().is_empty());
        superseded && !net[at].is_primary() && net[at].replication.is_kin(&net[new].replication)
    }

    fn forget(&self, step: &Step, id: Id) -> Verdict {
        let (world, net) = (self.world, &self.world.net);
        let alive = net.find(id).is_some_and(|at| world.is_up(at) && !net[at].cut_off && self.is_heard(at));
        // The executor passes over a viewer that has heard from it only since it was read.
        let rows = || self.snapshot.nodes.values().filter_map(|node| node.view.peers.get(&id.into()));
        let is_replaced = self.snapshot.absent.get(&id.into()).is_some_and(|absent| absent.why == Absence::Replaced);
        let seemed_dead = is_replaced || rows().any(|row| row.failed || row.address.is_none());
        let alive = alive && (!seemed_dead || rows().any(|row| row.connected && !row.failed));
        Rule::AbsenceIsNotDeath.unless(!alive, step, "it is alive")?;
        Rule::AbsenceIsNotDeath.unless(!self.is_followed(id), step, "a live replica follows it")?;
        // A claim counts if it stands now, or stood when its node was read.
        let claims = world.ours().into_iter().filter(|&at| net[at].id != id).map(|at| net[at].slots());
        let read = self.snapshot.nodes.values().filter(|node| node.id != id.into());
        let claimed: SlotSet = claims.chain(read.map(|node| &node.slots)).collect();
        let Step::Forget { on, .. } = step else { return Ok(()) };
        let credited = on.iter().filter_map(|viewer| net[self.at(*viewer)?].rows.get(&id)).map(|row| &row.slots);
        Rule::OnlyCopy.unless(credited.collect::<SlotSet>().minus(&claimed).is_empty(), step, "it owns slots")
    }

    /// Some node that answers has an open line to it and no doubt about it.
    fn is_heard(&self, at: At) -> bool {
        let net = &self.world.net;
        let is_right = |row: &Row| row.failed_at.is_none() && row.connected && row.port == Some(net[at].port);
        let hears = |other: At| net[other].rows.get(&net[at].id).is_some_and(is_right);
        self.world.ours().into_iter().any(|other| net.linked(at, other) && self.answers(other) && hears(other))
    }

    fn fail_over(&self, step: &Step, from: NodeId, to: NodeId, proof: Proof) -> Verdict {
        let net = &self.world.net;
        let asked = self.snapshot.request.as_ref().is_some_and(|asked| asked.action == Action::FailOver { from, to });
        let asked = asked || self.is_chosen(step);
        let is_stopping = |at: At| matches!(self.world.allocations[at].state, State::Stopping { .. });
        let is_handover = proof == Proof::WritesHeld && self.at(from).is_some_and(is_stopping);
        let is_electable = asked || is_handover || self.at(to).is_none_or(|to| !net[to].no_failover);
        Rule::NoWorseThanRedis.unless(is_electable, step, "Redis would not let it stand")?;
        match (proof, self.at(from)) {
            (Proof::WritesHeld, Some(from)) => {
                Rule::PlanOnAgreement.unless(is_handover || !net[from].has_marks(), step, "the primary has open slots")
            }
            (_, Some(from)) if !asked => {
                let takes_writes = net[from].life != Life::Down && net[from].state_ok(net.settings, net.now);
                // One that has started on a new address, and has told nobody of it yet, is dead to all.
                let is_announced = self.world.member(from).is_some_and(|member| member.node.is_some());
                let is_found = self.answers(from) || is_announced || self.is_located(from);
                let kept = net[from].slots().minus(&given_up(self.snapshot, self.plan));
                let is_given_up = !self.answers(from) && !net[from].slots().is_empty() && kept.is_empty();
                Rule::Promise.unless(
                    !takes_writes || !is_found || is_given_up || net[from].key_count() == 0,
                    step,
                    "the primary is alive",
                )
            }
            _ => Ok(()),
        }
    }

    /// Slots may leave a shard for good only if the operator has asked for fewer.
    fn keeps_shape(&self, step: &Step, from: At) -> Verdict {
        let net = &self.world.net;
        if self.is_leaving(from) {
            return Ok(());
        }
        Rule::NoSpecNoChange.unless(self.spec().is_some(), step, "there is no spec")?;
        let moves = self.plan.steps.iter().filter_map(|planned| match &planned.step {
            Step::Move(transfer) => Some(transfer),
            _ => None,
        });
        let (mut owners, mut left) = (BTreeSet::new(), net[from].slots().clone());
        for transfer in moves.chain(&self.snapshot.moving) {
            owners.insert(Id::from(transfer.to));
            left = left.minus(&transfer.slots);
        }
        owners.extend(self.world.ours().into_iter().filter(|&at| !net[at].slots().is_empty()).map(|at| net[at].id));
        let asked =
            |told: Spec| owners.len() > told.primaries || self.spec().is_some_and(|s| s.primaries >= told.primaries);
        Rule::NoSpecNoChange.unless(!left.is_empty() || self.told.is_none_or(asked), step, "nobody asked for fewer")
    }

    /// Whether a primary has marks that no running move explains.
    fn is_open(&self, at: At) -> bool {
        let server = &self.world.net[at];
        let marked: SlotSet = server.migrating.values().chain(server.importing.values()).collect();
        !marked.minus(&self.snapshot.moving.iter().map(|transfer| &transfer.slots).collect()).is_empty()
    }

    fn spec(&self) -> Option<Spec> {
        self.snapshot.spec.good.or_else(|| self.snapshot.record.get()?.spec)
    }

    fn desired_copies(&self) -> usize {
        self.spec().map_or(usize::MAX, |spec| 1 + spec.replicas / spec.primaries)
    }

    fn at(&self, node: NodeId) -> Option<At> {
        self.world.net.find(node.into())
    }

    /// The server as it was read for this plan.
    fn read(&self, at: At) -> Option<&Node> {
        self.snapshot.nodes.get(&self.world.net[at].id.into())
    }

    fn answers(&self, at: At) -> bool {
        self.read(at).is_some()
    }

    /// A node that has begun to follow it since it was read has nothing of its data to lose.
    fn is_followed(&self, id: Id) -> bool {
        self.world
            .replicas_of(id)
            .into_iter()
            .filter_map(|at| self.read(at))
            .any(|node| node.follows() == Some(id.into()))
    }

    /// Some node that answers has its present address.
    fn is_located(&self, at: At) -> bool {
        let (net, port) = (&self.world.net, Some(self.world.net[at].port));
        let has_address = |other: At| net[other].rows.get(&net[at].id).is_some_and(|row| row.port == port);
        self.world.ours().into_iter().any(|other| self.answers(other) && has_address(other))
    }

    fn is_announced(&self, at: At) -> bool {
        self.world.member(at).is_some()
    }

    fn is_leaving(&self, at: At) -> bool {
        let has_exited = matches!(self.world.allocations[at].state, State::Stopping { .. });
        self.world.member(at).map_or(has_exited, |member| member.leaving)
    }
}

/// The lost slots that the operator has given up, by a request or by the spec.
pub fn given_up(snapshot: &Snapshot, plan: &Plan) -> SlotSet {
    let spec = snapshot.spec.good.or_else(|| snapshot.record.get()?.spec);
    match snapshot.request.as_ref().filter(|request| request.answer.is_none()).map(|request| &request.action) {
        _ if spec.is_some_and(|spec| spec.on_data_loss == OnDataLoss::Recreate) => plan.lost.clone(),
        Some(Action::Recover { slots, .. }) => slots.intersect(&plan.lost),
        _ => SlotSet::default(),
    }
}

/// The step goes on with a node's data on the operator's word, and that word was given.
pub fn is_operators_word(snapshot: &Snapshot, Planned { step, purpose }: &Planned) -> bool {
    let (Step::Assign { node, .. } | Step::Promote { to: node, proof: Proof::Operator, .. }) = step else {
        return false;
    };
    let spec = snapshot.spec.good.or_else(|| snapshot.record.get()?.spec);
    match (purpose, snapshot.request.as_ref().filter(|request| request.answer.is_none()).map(|request| &request.action))
    {
        (Purpose::Recover, _) => spec.is_some_and(|spec| spec.on_data_loss == OnDataLoss::Recreate),
        (Purpose::Request, Some(Action::FailOver { to, .. })) => to == node,
        (Purpose::Request, Some(Action::Recover { .. })) => true,
        _ => false,
    }
}
