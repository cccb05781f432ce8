//! What to ask of Nomad: a count that follows the spec, and allocations that are spread evenly.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::cluster::{Cluster, list};
use super::draft::Draft;
use super::{guard, volumes};
use crate::model::{
    Allocation, AllocationId, AllocationState, Disk, Job, JobName, Node, NodeStatus, Order, Reason, Relocation,
    Schedule, Standing, Steering,
};

/// Whether a lower count would stop the highest indexes and no others, as far as Nomad tells.
pub fn stops_in_order(cluster: &Cluster, total: usize) -> bool {
    match cluster.snapshot.job.as_ref().map(|job| &job.steering) {
        Some(Steering::On(schedule)) => schedule.count <= total || !schedule.has_failed,
        Some(Steering::Reading) => cluster.snapshot.members.len() <= total,
        Some(Steering::Off | Steering::Failing(_)) | None => true,
    }
}

/// The count that brings back, from their volumes, the nodes of every shard that has no primary.
fn count_for_absent_shards(cluster: &Cluster, job: &Job) -> usize {
    let down = cluster.serving().filter(|shard| shard.primary().is_none() && job.disk == Some(Disk::Volume));
    let indexes = down.flat_map(|shard| cluster.missing_members(shard.id)).filter_map(|(id, _)| cluster.index(id));
    indexes.max().map_or(0, |highest| highest as usize + 1)
}

/// Sets the count to the spec's total: up at once, and down when only spares would be stopped.
pub fn count(cluster: &Cluster, nodes: &[NodeStatus], drained: bool, draft: &mut Draft) {
    let snapshot = cluster.snapshot;
    let Some(job @ Job { name, steering: Steering::On(schedule), .. }) = &snapshot.job else { return };
    let Some(spec) = cluster.spec().filter(|_| snapshot.spec.problem.is_none()) else { return };
    let total = spec.total().max(count_for_absent_shards(cluster, job));
    // An allocation that is pending or has failed has no agent, but Nomad counts it and stops a higher index instead.
    let is_high = |node: &&NodeStatus| node.index.is_some_and(|index| index as usize >= total);
    let stops_only_spares =
        nodes.iter().filter(is_high).all(|node| matches!(node.role, Standing::Spare | Standing::Newcomer));
    let is_due = schedule.count < total || (schedule.count > total && drained && stops_only_spares);
    if !is_due || schedule.is_stopped || snapshot.pause.is_some() {
        return;
    }
    match &schedule.deployment {
        None => draft.order = Some(Order::Scale { count: total, index: schedule.index }),
        Some(id) => draft.note(Reason::DeploymentRunning.warns(
            format!("the job's count is {} and cannot be set to {total} during the deployment {id}", schedule.count),
            format!("Wait for it to end. If it cannot, end it with {}", name.command("deployment fail", &[id])),
        )),
    }
}

/// Stops one replica's allocation if its host has two more than another. Gives what the record is to remember of it.
pub fn relocate(cluster: &Cluster, draft: &mut Draft) -> Option<Relocation> {
    let last = cluster.record.and_then(|record| record.relocation.clone());
    let Some(Job { name, steering, .. }) = &cluster.snapshot.job else { return last };
    if let Some(last) = last.as_ref().filter(|last| is_stopping(cluster, steering, &last.allocation)) {
        let message =
            format!("the allocation {} is being stopped, so that it moves to an emptier host", last.allocation);
        draft.note(Reason::UnevenHosts.blocks(message, "Wait for its replacement"));
    }
    let Steering::On(schedule) = steering else { return last };
    // A host that is drained and comes back is then worth another try.
    let last = last.map(|last| Relocation { hosts: last.hosts.min(schedule.hosts.len()), ..last });
    let is_full = cluster.spec().is_some_and(|spec| spec.total() == schedule.count);
    if !is_full || !schedule.is_at_rest() || schedule.is_pinned || !draft.is_idle(cluster) {
        return last;
    }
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
    let was_in_vain = |last: &&Relocation| {
        find(&last.allocation).is_none()
            && (next.crowding >= last.crowding && next.hosts <= last.hosts && next.count == last.count)
    };
    let emptiest: Vec<_> = schedule.hosts.iter().filter(|host| load.get(host.as_str()) == Some(&least)).collect();
    let names = list(emptiest.clone(), |host| format!("{host:?}"));
    let uneven = format!("the host {:?} has at least two allocations more than {names}", allocation.host);
    if let Some(vain) = last.as_ref().filter(was_in_vain) {
        let stop = name.command("alloc stop", &[&next.allocation.to_string()]);
        draft.note(Reason::UnevenHosts.warns(
            format!("{uneven}; the allocation {} was stopped, and Nomad did not move it there", vain.allocation),
            format!("See that the job's constraints and resources allow it there, and then run {stop}"),
        ));
        return last;
    }
    // An order that Nomad has refused is repeated, but nobody is to wait for it.
    let is_repeated = last.as_ref().is_some_and(|last| find(&last.allocation).is_some());
    let raise = if is_repeated { Reason::warns } else { Reason::blocks };
    draft.note(raise(
        Reason::UnevenHosts,
        format!("{uneven}, so the allocation {} is to move", next.allocation),
        "Wait: it is stopped once no node has come, gone or synced for --grace and --min-healthy-time together",
    ));
    // The volume is made while the calm is awaited.
    let has_room = schedule.storage.as_ref().is_none_or(|all| volumes::prepare_move(all, allocation, &emptiest, draft));
    if !has_room || !guard::is_calm(cluster.snapshot) {
        return last;
    }
    draft.order = Some(Order::Relocate(allocation.clone()));
    Some(next)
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
fn movable<'a>(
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

/// Says what Nomad waits for, and puts its commands into the remedies that need them.
pub fn advise(cluster: &Cluster, draft: &mut Draft) {
    let Some(job) = &cluster.snapshot.job else { return };
    let schedule = match &job.steering {
        Steering::On(schedule) => Some(schedule),
        Steering::Failing(condition) => {
            draft.note(condition.clone());
            None
        }
        Steering::Off | Steering::Reading => None,
    };
    let pending = schedule.and_then(pending);
    if let Some(message) = &pending {
        let remedy = format!("Wait. If it lasts, {} shows more", job.name.status_command());
        draft.note(Reason::AllocationPending.warns(message, remedy));
    }
    let is_by_hand = matches!(job.steering, Steering::Off | Steering::Failing(_));
    for condition in &mut draft.conditions {
        let remedy = match condition.reason {
            Reason::TooFewNodes => cluster.spec().map(|spec| more_nodes(&job.name, spec.total(), is_by_hand, &pending)),
            Reason::SharedLocation | Reason::CrowdedPrimaries if is_by_hand && !condition.is_blocking() => {
                move_by_hand(cluster, job).map(|remedy| format!("{remedy}. {}", condition.remedy))
            }
            _ => None,
        };
        condition.remedy = remedy.unwrap_or_else(|| condition.remedy.clone());
    }
}

fn pending(schedule: &Schedule) -> Option<String> {
    let starting = schedule.allocations.iter().filter_map(|allocation| match &allocation.state {
        AllocationState::Pending(why) => {
            Some(format!("{} on {} ({why})", AllocationId::new(&allocation.id), allocation.host))
        }
        _ => None,
    });
    let starting: Vec<_> = starting.collect();
    let starting = (!starting.is_empty()).then(|| format!("allocations are pending: {}", list(starting, |one| one)));
    let unplaced = schedule.unplaced.as_ref().map(|why| format!("Nomad has not placed all allocations: {why}"));
    unplaced.into_iter().chain(starting).reduce(|first, second| format!("{first}; {second}"))
}

fn more_nodes(name: &JobName, total: usize, is_by_hand: bool, pending: &Option<String>) -> String {
    let status = name.status_command();
    match (is_by_hand, pending) {
        (true, _) => format!(
            "If the job's count is below {total}, run {}; if not, {status} says what Nomad waits for",
            name.scale_command(total)
        ),
        (false, Some(_)) => "See `allocation-pending` for what Nomad waits for, or lower the spec".to_owned(),
        (false, None) => format!("Wait: the leader keeps the job's count at {total}. If it lasts, see {status}"),
    }
}

fn move_by_hand(cluster: &Cluster, job: &Job) -> Option<String> {
    let mut load = BTreeMap::<_, usize>::new();
    cluster.snapshot.members.iter().for_each(|member| *load.entry(member.host.as_str()).or_default() += 1);
    let host_load = |node: &Node| load.get(cluster.host(node.id)?).copied().filter(|load| *load > 1);
    let node =
        movable(cluster, host_load, |_| false).filter(|_| job.disk.is_none_or(|disk| disk == Disk::Ephemeral))?;
    let stop = job.name.command("alloc stop", &[&cluster.allocation(node.id)?.to_string()]);
    Some(format!("If a host has two allocations fewer than {:?}, move a replica with {stop}", cluster.host(node.id)?))
}
