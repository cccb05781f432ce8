//! What to ask of Nomad: a count that follows the spec, and allocations that are spread evenly.
//!
//! Nothing else depends on Nomad: when it cannot be read, a plan has a warning and no order.

use std::cmp::Reverse;

use super::volumes;
use crate::model::{
    Allocation, AllocationId, AllocationState, Disk, Job, Node, Order, Relocation, Schedule, Standing, Steering,
};
use crate::plan::admission::Admitted;
use crate::plan::facts::Cluster;
use crate::plan::facts::standing::Place;
use crate::plan::proposal::{Proposal, RecordChange};
use crate::plan::safety::{NomadWait, Tried, Waiting, guard};

/// The count that brings back, from their volumes, the nodes of every shard that has no primary.
fn count_for_absent_shards(cluster: &Cluster, job: &Job) -> usize {
    let down = cluster.serving().filter(|shard| shard.primary().is_none() && job.disk == Some(Disk::Volume));
    let indexes = down.flat_map(|shard| cluster.missing_members(shard.id)).filter_map(|(id, _)| cluster.index(id));
    indexes.max().map_or(0, |highest| highest as usize + 1)
}

/// Sets the count to the spec's total: up at once, and down when only spares would be stopped.
pub fn count(cluster: &Cluster, places: &[Place], drained: bool) -> Option<Proposal> {
    let snapshot = cluster.snapshot;
    let job @ Job { steering: Steering::On(schedule), .. } = snapshot.job.as_ref()? else { return None };
    let spec = cluster.good_spec()?;
    let total = spec.total().max(count_for_absent_shards(cluster, job));
    // An allocation that is pending or has failed has no agent, but Nomad counts it and stops a higher index instead.
    let is_high = |place: &&Place| place.index.is_some_and(|index| index as usize >= total);
    let stops_only_spares =
        places.iter().filter(is_high).all(|place| matches!(place.standing, Standing::Spare | Standing::Newcomer));
    let is_due = schedule.count < total || (schedule.count > total && drained && stops_only_spares);
    if !is_due || schedule.is_stopped || snapshot.pause.is_some() {
        return None;
    }
    Some(match schedule.deployment.clone() {
        None => Proposal::order(Order::Scale { count: total, index: schedule.index }),
        Some(id) => wait(NomadWait::Deployment { id, count: schedule.count, wanted: total }),
    })
}

fn wait(why: NomadWait) -> Proposal {
    Proposal::wait(Waiting::Nomad(why.into()))
}

/// Stops one replica's allocation if its host has two more than another.
pub fn relocate(cluster: &Cluster, plan: &Admitted) -> Vec<Proposal> {
    let Some(Job { steering, .. }) = &cluster.snapshot.job else { return Vec::new() };
    let last = cluster.record.and_then(|record| record.relocation.clone());
    let stopping = last.as_ref().map(|last| &last.allocation).filter(|id| is_stopping(cluster, steering, id));
    let mut proposals = Vec::from_iter(stopping.map(|id| wait(NomadWait::Stopping(id.clone()))));
    let Steering::On(schedule) = steering else { return proposals };
    // A host that is drained and comes back is then worth another try.
    let last = last.map(|last| Relocation { hosts: last.hosts.min(schedule.hosts.len()), ..last });
    let is_full = cluster.spec().is_some_and(|spec| spec.total() == schedule.count);
    let is_time = is_full && schedule.is_at_rest() && !schedule.is_pinned && plan.is_idle() && proposals.is_empty();
    // Once the hosts are even, the last try is forgotten.
    let moving = if is_time { even_out(cluster, schedule, last.as_ref()) } else { Some(Vec::new()) };
    proposals.push(Proposal::record(RecordChange::Relocation(last.filter(|_| moving.is_some()))));
    proposals.extend(moving.into_iter().flatten());
    proposals
}

/// `None` if the hosts are as even as they can be.
fn even_out(cluster: &Cluster, schedule: &Schedule, last: Option<&Relocation>) -> Option<Vec<Proposal>> {
    let load = schedule.load();
    let least = schedule.hosts.iter().filter_map(|host| load.get(host.as_str())).min().copied()?;
    let find = |id: &AllocationId| schedule.allocations.iter().find(|one| AllocationId::new(&one.id) == *id);
    let allocation_of = |node: &Node| find(cluster.allocation(node.id)?);
    let host_load = |node: &Node| load.get(allocation_of(node)?.host.as_str()).copied();
    let is_emptiest = |node: &Node| host_load(node) == Some(least);
    let allocation = movable(cluster, |node| host_load(node).filter(|load| *load >= least + 2), is_emptiest)
        .and_then(allocation_of)?;
    let next = Relocation {
        allocation: AllocationId::new(&allocation.id),
        crowding: load.values().map(|load| load * load).sum(),
        hosts: schedule.hosts.len(),
        count: schedule.count,
    };
    let emptiest: Vec<_> =
        schedule.hosts.iter().filter(|host| load.get(host.as_str()) == Some(&least)).cloned().collect();
    let tried = match last {
        Some(last) if find(&last.allocation).is_some() => Tried::Refused,
        Some(last) if next.crowding >= last.crowding && next.hosts <= last.hosts && next.count == last.count => {
            Tried::InVain(last.allocation.clone())
        }
        _ => Tried::Never,
    };
    // The volume is made while the calm is awaited.
    let room =
        schedule.storage.as_ref().map_or(Ok(()), |storage| volumes::prepare_move(storage, allocation, &emptiest));
    let order = match room {
        _ if matches!(tried, Tried::InVain(_)) => None,
        Err(preparation) => preparation.map(Proposal::order),
        Ok(()) => guard::is_calm(cluster.snapshot).then(|| {
            Proposal::order(Order::Relocate(allocation.clone())).recording(RecordChange::Relocation(Some(next)))
        }),
    };
    let uneven = wait(NomadWait::UnevenHosts { allocation: allocation.clone(), emptiest, tried });
    Some(order.into_iter().chain([uneven]).collect())
}

/// Its agent has not heard of the stop yet, but Nomad has taken the order, or may have.
fn is_stopping(cluster: &Cluster, steering: &Steering, id: &AllocationId) -> bool {
    let is_going = |one: &Allocation| AllocationId::new(&one.id) == *id && one.state == AllocationState::Going;
    cluster.snapshot.members.iter().any(|member| member.allocation.as_ref() == Some(id))
        && match steering {
            Steering::Reading => true,
            Steering::On(schedule) => schedule.allocations.iter().any(is_going),
            Steering::Off | Steering::Failing(_) => false,
        }
}

/// The replica that is best moved off a host for which `load` gives a figure: from the fullest host, one that shares it
/// with its primary, and not one that would land beside its primary.
pub fn movable<'a>(
    cluster: &Cluster<'a>,
    load: impl Fn(&Node) -> Option<usize>,
    is_destination: impl Fn(&Node) -> bool,
) -> Option<&'a Node> {
    let replicas = cluster.serving().flat_map(|shard| shard.replicas.iter().map(move |node| (shard, *node)));
    let ranked = replicas.filter(|(_, node)| cluster.is_managed(node.id)).filter_map(|(shard, node)| {
        let primary = shard.primary().filter(|primary| cluster.is_dependable(primary.id))?;
        let is_beside = cluster.host(node.id) == cluster.host(shard.id);
        Some(((Reverse(load(node)?), !is_beside, is_destination(primary), node.id), node))
    });
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, node)| node)
}
