//! The order of the rules, which is their priority. What must wait does not hold up what follows.

use super::admission::Admitted;
use super::facts::standing::{self, Place};
use super::facts::{Cluster, Placement};
use super::job::steer;
use super::job::volumes::{self, Unused};
use super::live::rollout;
use super::membership::{form, join, loss, old_disks, retire};
use super::moves::{repair, reshard};
use super::promotion::{planned, primary_down, primary_restarted, request};
use super::proposal::{Proposal, RecordChange, Reply};
use super::record;
use super::replicas::assignment::{self, ReplicaAssignment};
use super::replicas::{attach, trade};
use super::safety::{Waiting, holds, troubles};
use crate::model::{Backlog, MoveLimits, Order, Planned, Record, SlotSet};

/// The steps that bring the cluster closer to its spec, and what stands in the way of the rest.
pub struct Decisions<'a> {
    /// As it must be before any step is taken.
    pub record: Option<Record>,
    pub steps: Vec<Planned>,
    pub limits: MoveLimits,
    pub order: Option<Order>,
    pub reply: Option<Reply>,
    /// All that keeps the cluster from being converged is here.
    pub waiting: Vec<Waiting>,
    pub placement: Placement,
    pub places: Vec<Place<'a>>,
    pub lost: SlotSet,
    pub backlog: Backlog,
    pub converged: bool,
    pub drained: bool,
}

pub fn decide<'a>(cluster: &'a Cluster<'a>) -> Decisions<'a> {
    let (placement, mut plan) = (Placement::new(cluster), Admitted::new(cluster));

    let (assignment, backlog) =
        if cluster.is_running() { tend(cluster, &placement, &mut plan) } else { Default::default() };
    if !cluster.is_running() && cluster.snapshot.twins.is_empty() {
        plan.admit(form::propose(cluster, &placement));
    }
    plan.admit(request::settle(cluster, &plan));
    plan.admit(rollout::propose(cluster));
    plan.admit(troubles::of_members(cluster, &placement).into_iter().map(Proposal::wait));

    let record = record::next(cluster, &plan);
    let places = standing::places(cluster, record.as_ref());
    let drained = standing::is_drained(cluster, &places, record.is_some());
    plan.admit(steer::count(cluster, &places, drained));
    plan.admit(volumes::provide(cluster));
    plan.admit(volumes::remove(cluster, Unused::Left, &plan));
    plan.admit(steer::relocate(cluster, &plan));
    plan.admit(trade::propose(cluster, &placement, &assignment, &plan));
    plan.admit(volumes::remove(cluster, Unused::Unreached, &plan));

    let relocation = plan.record_changes().iter().rev().find_map(|change| match change {
        RecordChange::Relocation(relocation) => Some(relocation.clone()),
        _ => None,
    });
    let record = record.map(|next| Record { relocation: relocation.unwrap_or(next.relocation), ..next });
    let record = record.map(|next| old_disks::remember(cluster, &plan, next));
    let (converged, lost) =
        (cluster.is_formed() && standing::match_spec(cluster, &places) && plan.is_at_rest(), plan.lost());
    let limits = reshard::limits(cluster, !assignment.evacuees.is_empty());
    let (steps, order, reply, waiting) = plan.into_parts();
    Decisions { record, steps, limits, order, reply, waiting, placement, places, lost, backlog, converged, drained }
}

/// The rules for a running cluster.
fn tend(cluster: &Cluster, placement: &Placement, plan: &mut Admitted) -> (ReplicaAssignment, Backlog) {
    plan.admit(holds::halts(cluster));
    plan.admit(old_disks::turn_back(cluster));
    plan.admit(request::fail_over(cluster, placement));
    plan.admit(primary_down::propose(cluster, plan));
    plan.admit(primary_restarted::propose(cluster, plan));
    for shard in cluster.serving() {
        plan.admit(loss::of_shard(cluster, placement, shard, plan));
    }
    plan.admit(loss::of_ownerless_slots(cluster, placement, plan));
    plan.admit(planned::hand_over(cluster, placement));
    plan.admit(repair::propose(cluster, plan));

    let assignment = assignment::choose(cluster, placement, |node| plan.is_reserved(node));
    plan.admit(attach::propose(cluster, placement, &assignment, plan));
    let (moves, backlog) = reshard::propose(cluster, placement, &assignment, plan);
    plan.admit(moves);
    plan.admit(retire::surplus(cluster, placement, &assignment, plan));
    plan.admit(retire::returners(cluster));
    plan.admit(retire::dead(cluster, placement, plan));
    plan.admit(attach::follow_successors(cluster, plan));
    plan.admit(join::propose(cluster, plan));

    plan.admit(troubles::of_cluster(cluster, placement).into_iter().map(Proposal::wait));
    plan.admit(planned::spread(cluster, placement, plan));
    (assignment, backlog)
}
