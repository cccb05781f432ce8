//! What Nomad waits for, and the commands that an operator can give it.

use std::collections::BTreeMap;

use crate::model::{
    AllocationId, AllocationState, Condition, Disk, HostState, Job, JobName, Node, Reason, Schedule, Steering, Storage,
    Volume, list,
};
use crate::plan::facts::Cluster;
use crate::plan::job::steer::movable;
use crate::plan::safety::{NomadWait, Tried};

pub fn condition(cluster: &Cluster, wait: &NomadWait) -> Condition {
    let job = cluster.snapshot.job.as_ref();
    let command = |verb, words: &[&str]| job.map(|job| job.name.command(verb, words)).unwrap_or_default();
    let stop = |allocation: &str| command("alloc stop", &[&AllocationId::new(allocation).to_string()]);
    match wait {
        NomadWait::Deployment { id, count, wanted } => Reason::DeploymentRunning.warns(
            format!("the job's count is {count} and cannot be set to {wanted} during the deployment {id}"),
            format!("Wait for it to end. If it cannot, end it with {}", command("deployment fail", &[id])),
        ),
        NomadWait::Stopping(allocation) => Reason::UnevenHosts.blocks(
            format!("the allocation {allocation} is being stopped, so that it moves to an emptier host"),
            "Wait for its replacement",
        ),
        NomadWait::UnevenHosts { allocation, emptiest, tried } => {
            let emptiest = list(emptiest.iter().collect(), |host| format!("{host:?}"));
            let uneven = format!("the host {:?} has at least two allocations more than {emptiest}", allocation.host);
            match tried {
                Tried::InVain(last) => Reason::UnevenHosts.warns(
                    format!("{uneven}; the allocation {last} was stopped, and Nomad did not move it there"),
                    format!("See that the job's constraints and resources allow it there, and then run {}", stop(&allocation.id)),
                ),
                Tried::Never | Tried::Refused => Reason::UnevenHosts.blocks(
                    format!("{uneven}, so the allocation {} is to move", AllocationId::new(&allocation.id)),
                    "Wait: it is stopped once no node has come, gone or synced for --grace and --min-healthy-time together",
                ),
            }
        }
        NomadWait::Volume { job, storage, volume } => volume_awaited(job, storage, volume),
        NomadWait::StartedElsewhere { allocation, used, left, host } => Reason::VolumeAwaited.blocks(
            format!("the primary of a shard that is down is in {left}, and Nomad has started index {} on {}", allocation.index, allocation.host),
            format!(
                "See that {host} takes allocations, run `nomad node eligibility -disable {:.8}` and {}, and enable that \
                 host again once the shard serves",
                used.host.0,
                stop(&allocation.id)
            ),
        ),
    }
}

pub fn volume_awaited(job: &JobName, storage: &Storage, volume: &Volume) -> Condition {
    let (why, first) = match storage.host_state(volume) {
        HostState::Lost => ("which Nomad has lost", "Bring the host back".to_owned()),
        HostState::Open => (
            "where Nomad does not place its allocation",
            "See that the host has room for it, and has the volume".to_owned(),
        ),
        HostState::Closed => (
            "which takes no allocations",
            format!("End the host's drain, and run `nomad node eligibility -enable {:.8}`", volume.host.0),
        ),
    };
    let delete = job.command("volume delete", &["-type", "host", "-force", &volume.id]);
    Reason::VolumeAwaited.blocks(
        format!("the latest keys of a shard are only in {}, {why}", storage.name_of(volume.index, &volume.host)),
        format!("{first}. If its disk is gone for good, give the volume up with {delete}"),
    )
}

/// Says what Nomad waits for, and puts its commands into the remedies that need them.
pub fn advise(cluster: &Cluster, conditions: &mut Vec<Condition>) {
    let Some(job) = &cluster.snapshot.job else { return };
    let schedule = match &job.steering {
        Steering::On(schedule) => Some(schedule),
        Steering::Failing(condition) => {
            conditions.push(condition.clone());
            None
        }
        Steering::Off | Steering::Reading => None,
    };
    let pending = schedule.and_then(pending);
    if let Some(message) = &pending {
        let remedy = format!("Wait. If it lasts, {} shows more", job.name.status_command());
        conditions.push(Reason::AllocationPending.warns(message, remedy));
    }
    let is_by_hand = matches!(job.steering, Steering::Off | Steering::Failing(_));
    for condition in conditions {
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
