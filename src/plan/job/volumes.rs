//! Keeps each allocation index placeable: a volume on a host that takes it, and no other of that name.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::model::{
    Allocation, AllocationState, Host, HostState, Job, JobName, NodeId, OnDataLoss, Order, Record, Schedule, Steering,
    Storage, Volume, VolumeState,
};
use crate::plan::admission::Admitted;
use crate::plan::facts::Cluster;
use crate::plan::promotion::ranking;
use crate::plan::proposal::Proposal;
use crate::plan::safety::{NomadWait, Waiting, guard};

/// On how many hosts an index is given a volume while Nomad places it on none.
const MOST_TRIES: usize = 8;

/// The job, if the leader is to keep its volumes now.
fn steered<'a>(cluster: &Cluster<'a>) -> Option<(&'a JobName, &'a Schedule, &'a Storage)> {
    let Some(Job { name, steering: Steering::On(schedule), .. }) = &cluster.snapshot.job else { return None };
    let storage = schedule.storage.as_ref().filter(|_| !schedule.is_stopped && cluster.snapshot.pause.is_none())?;
    Some((name, schedule, storage))
}

/// Makes a volume for the first index that Nomad cannot place, unless its old one may hold an only copy.
pub fn provide(cluster: &Cluster) -> Vec<Proposal> {
    let Some((job, schedule, storage)) = steered(cluster) else { return Vec::new() };
    let (mut order, mut waits) = (None, Vec::from_iter(started_elsewhere(cluster, schedule, storage)));
    for index in unplaceable(storage, schedule.count) {
        let answers = |id: &NodeId| cluster.index(*id) == Some(index) && cluster.is_managed(*id);
        let is_running = cluster.nodes.keys().chain(cluster.newcomers.keys()).any(answers);
        // A node that only Nomad has lost touch with goes on serving. One on a closed host stays until it is updated.
        let is_in_use = storage.of_index(index).any(|volume| volume.state == VolumeState::InUse);
        if (is_running || is_in_use) && !(is_in_use && schedule.deployment.is_some()) {
            continue;
        }
        let old = last_used(storage, index, nodes_at(cluster, index).filter_map(|id| cluster.host(id)).collect());
        match old.filter(|_| !may_start_empty(cluster, index)) {
            Some(old) if is_awaited(cluster, index) => {
                waits.push(NomadWait::Volume { job: job.clone(), storage: storage.clone(), volume: old.clone() })
            }
            Some(_) => {}
            None => order = order.or_else(|| deal(schedule, index, &hosts_of_kin(cluster, index))),
        }
    }
    waits.into_iter().map(|why| Proposal::wait(Waiting::Nomad(why.into()))).chain(order.map(Proposal::order)).collect()
}

/// Nomad has started an index from another of its volumes than the one with the primary of a shard that is down.
fn started_elsewhere(cluster: &Cluster, schedule: &Schedule, storage: &Storage) -> Option<NomadWait> {
    let down = cluster.serving().filter(|shard| shard.primary().is_none());
    down.map(|shard| shard.id).find_map(|id| {
        let (index, host) = (cluster.index(id)?, cluster.host(id)?);
        let allocation = schedule.allocations.iter().find(|one| one.index == index && one.host != host)?;
        let used = storage.of_index(index).find(|volume| volume.state == VolumeState::InUse)?;
        let left = storage.of_index(index).find(|one| storage.host(&one.host).is_some_and(|own| own.name == host))?;
        Some(NomadWait::StartedElsewhere {
            allocation: allocation.clone(),
            used: used.clone(),
            left: storage.name_of(index, &left.host),
            host: host.to_owned(),
        })
    })
}

/// The next volume that `count` allocations lack while no leader tends them, or one that must wait for its host. Nomad
/// places none past an index that it cannot place, so without this there might never be a leader.
pub fn next_volume(schedule: &Schedule, count: usize, record: Option<&Record>) -> Result<Option<Order>, Volume> {
    let Some(storage) = &schedule.storage else { return Ok(None) };
    let (stuck, mut awaited) = (unplaceable(storage, count), None);
    // A replica that starts from its disk is not promoted unasked, so only a primary's volume is waited for.
    let primaries = || {
        record.iter().flat_map(|record| {
            record.nodes.iter().filter(|(id, _)| record.primary_of(**id).is_none_or(|primary| primary == **id))
        })
    };
    for &index in stuck.iter().filter(|index| storage.of_index(**index).all(|one| one.state != VolumeState::InUse)) {
        let own = primaries().filter(|(_, node)| node.index == Some(index));
        let hosts: Vec<_> = own.map(|(_, node)| node.host.as_deref().unwrap_or_default()).collect();
        match (!hosts.is_empty()).then(|| last_used(storage, index, hosts)).flatten() {
            Some(old) => awaited = Some(old.clone()),
            None if let Some(order) = deal(schedule, index, &BTreeSet::new()) => return Ok(Some(order)),
            None => {}
        }
    }
    awaited.map_or(Ok(None), Err)
}

/// The index's volume on one of the `hosts` on which its nodes ran, or else its newest.
fn last_used<'s>(storage: &'s Storage, index: u32, hosts: Vec<&str>) -> Option<&'s Volume> {
    let was_used = |volume: &Volume| storage.host(&volume.host).is_some_and(|host| hosts.contains(&host.name.as_str()));
    storage.of_index(index).max_by_key(|volume| (was_used(volume), volume.age_order))
}

/// The indexes with no volume on an open host; or else those whose volumes have all been passed over. Nomad gives up
/// at the first index that it cannot place, so the second kind tells nothing while there is one of the first.
fn unplaceable(storage: &Storage, count: usize) -> Vec<u32> {
    let open = |index: u32| storage.of_index(index).filter(|volume| storage.host_state(volume) == HostState::Open);
    let homeless: Vec<_> = (0..count as u32).filter(|index| open(*index).next().is_none()).collect();
    let is_crowded_out = |index: &u32| {
        open(*index).all(|volume| volume.state == VolumeState::PassedOver) && open(*index).count() < MOST_TRIES
    };
    if homeless.is_empty() { (0..count as u32).filter(is_crowded_out).collect() } else { homeless }
}

/// The cluster's nodes that have, or last had, the index.
fn nodes_at<'c>(cluster: &'c Cluster, index: u32) -> impl Iterator<Item = NodeId> + 'c {
    cluster.nodes.keys().chain(cluster.missing.keys()).copied().filter(move |id| cluster.index(*id) == Some(index))
}

/// The only copy is never given up: the index may start on an empty volume only if its shard is served from elsewhere,
/// or if the spec says that a shard which stays away is to be made anew.
fn may_start_empty(cluster: &Cluster, index: u32) -> bool {
    if !cluster.is_formed() {
        return cluster.strangers.is_empty();
    }
    let recreates = cluster.spec().is_some_and(|spec| spec.on_data_loss == OnDataLoss::Recreate);
    nodes_at(cluster, index).all(|id| {
        let Some(shard) = cluster.home_of(id).filter(|shard| shard.serving) else { return true };
        let is_given_up =
            |node| cluster.snapshot.absent.get(&node).is_some_and(|gone| cluster.snapshot.is_overdue(gone));
        match shard.primary() {
            Some(_) => guard::copies(cluster, shard).iter().any(|copy| copy.id != id),
            None => recreates && ranking::with_most_data(cluster, shard).is_none() && is_given_up(id),
        }
    })
}

/// Its shard is down. One that still serves is about to be handed over, or stays where it is.
fn is_awaited(cluster: &Cluster, index: u32) -> bool {
    nodes_at(cluster, index).any(|id| cluster.home_of(id).is_some_and(|shard| shard.primary().is_none()))
}

/// The hosts of the other copies of the index's shard.
fn hosts_of_kin<'a>(cluster: &Cluster<'a>, index: u32) -> BTreeSet<&'a str> {
    let shards = nodes_at(cluster, index).filter_map(|id| cluster.home_of(id));
    let kin = shards.flat_map(|shard| shard.nodes()).filter(|node| cluster.index(node.id) != Some(index));
    kin.filter_map(|node| cluster.host(node.id)).collect()
}

/// Chooses the host for a new volume. It depends on nothing but its arguments, so two who choose at once choose the
/// same host, which then refuses the second volume.
fn deal(schedule: &Schedule, index: u32, kin: &BTreeSet<&str>) -> Option<Order> {
    let storage = schedule.storage.as_ref()?;
    // Each other index counts once, at its newest volume that can be used.
    let mut others: Vec<_> = storage.volumes.iter().filter(|volume| volume.index != index).collect();
    others.retain(|volume| volume.index < index.max(schedule.count as u32));
    others.retain(|volume| storage.host_state(volume) == HostState::Open);
    others.sort_by_key(|volume| (volume.state == VolumeState::InUse, volume.age_order));
    let homes: BTreeMap<_, _> = others.iter().map(|volume| (volume.index, storage.host(&volume.host))).collect();
    let (mut hosts, mut zones) = (BTreeMap::<_, usize>::new(), BTreeMap::<_, usize>::new());
    for host in homes.into_values().flatten() {
        *hosts.entry(&host.id).or_default() += 1;
        *zones.entry(&host.zone).or_default() += 1;
    }
    // An allocation that is to move onto its first volume stays where it is.
    let runs_on = |host: &Host| schedule.allocations.iter().any(|one| one.index == index && one.host == host.name);
    // Among equals each cluster has an order of its own, so that they do not all crowd the same hosts.
    let lot = |host: &Host| BuildHasherDefault::<DefaultHasher>::default().hash_one((&storage.name, &host.id));
    let host = candidates(storage, index).min_by_key(|host| {
        let load = (hosts.get(&host.id).copied(), zones.get(&host.zone).copied());
        (host.setbacks, !runs_on(host), kin.contains(host.name.as_str()), load, lot(host))
    })?;
    Some(Order::CreateVolume { name: storage.name_of(index, &host.id), host: host.id.clone() })
}

fn candidates(storage: &Storage, index: u32) -> impl Iterator<Item = &Host> {
    let lacks_it = move |host: &&Host| storage.of_index(index).all(|volume| volume.host != host.id);
    storage.hosts.iter().filter(|host| host.state == HostState::Open).filter(lacks_it)
}

/// Whether an allocation that is stopped now can go to one of the `emptiest` hosts. If not, it gives any order that is due.
pub fn prepare_move(storage: &Storage, allocation: &Allocation, emptiest: &[String]) -> Result<(), Option<Order>> {
    let is_wanted = |host: &Host| emptiest.contains(&host.name);
    let mut there =
        storage.of_index(allocation.index).filter(|volume| storage.host(&volume.host).is_some_and(is_wanted));
    if let Some(volume) = there.next() {
        return if volume.state == VolumeState::Pending { Err(None) } else { Ok(()) };
    }
    let host = candidates(storage, allocation.index).filter(|host| is_wanted(host)).min_by_key(|host| host.setbacks);
    Err(host
        .map(|host| Order::CreateVolume { name: storage.name_of(allocation.index, &host.id), host: host.id.clone() }))
}

/// Which of an index's unused volumes are meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unused {
    /// Those from before the one in use. They hold stale data, and Nomad might start the index from them.
    Left,
    /// Those made for a move that has not happened.
    Unreached,
}

/// Deletes one volume whose index runs on another. Nomad would delete it in use too, so the proof is ours: nothing
/// runs on it, every slot is served, and the index's shard has all its copies without it.
pub fn remove(cluster: &Cluster, which: Unused, plan: &Admitted) -> Option<Proposal> {
    let ((_, schedule, storage), spec) = steered(cluster).zip(cluster.spec())?;
    let is_whole = cluster.is_formed()
        && cluster.unclaimed.is_empty()
        && cluster.open.is_empty()
        && cluster.snapshot.twins.is_empty()
        && cluster.serving().all(|shard| shard.primary().is_some());
    let is_time = which == Unused::Left || (schedule.is_at_rest() && plan.is_idle());
    if !is_whole || !is_time || schedule.deployment.is_some() {
        return None;
    }
    let is_safe = |index: u32| {
        let runs = |one: &Allocation| one.index == index && one.state == AllocationState::Running;
        let is_copy = |id: NodeId| {
            let copies = cluster.shard_of(id).map(|shard| guard::copies(cluster, shard)).unwrap_or_default();
            copies.len() >= spec.copies() && copies.iter().any(|copy| copy.id == id) && cluster.is_managed(id)
        };
        schedule.allocations.iter().any(runs) && nodes_at(cluster, index).any(is_copy)
    };
    let in_use = storage.volumes.iter().filter(|volume| volume.state == VolumeState::InUse);
    let in_use: BTreeMap<_, _> =
        in_use.filter(|volume| storage.host_state(volume) == HostState::Open).map(|one| (one.index, one)).collect();
    let is_due = |volume: &&Volume| {
        let Some(used) = in_use.get(&volume.index) else { return false };
        matches!(volume.state, VolumeState::Free | VolumeState::PassedOver)
            && storage.host_state(volume) != HostState::Lost
            && (volume.age_order < used.age_order) == (which == Unused::Left)
            && is_safe(volume.index)
    };
    let troubles = |volume: &Volume| storage.host(&volume.host).map(|host| host.setbacks);
    let volume = storage.volumes.iter().filter(is_due).min_by_key(|volume| troubles(volume))?.clone();
    Some(Proposal::order(Order::DeleteVolume { name: storage.name_of(volume.index, &volume.host), volume }))
}
