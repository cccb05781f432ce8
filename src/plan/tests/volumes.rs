//! Where volumes are made, and when one may go.

use std::collections::BTreeSet;

use super::scenario::{accept_losses, after, cluster, condition, has, moves, node, record_of};
use super::steering::{DRAINED, order, schedule, steered};
use crate::diagnose::{plan_and_explain as plan, volume_awaited};
use crate::model::{
    Disk, Host, HostId, HostState, Order, Reason, Record, Schedule, Snapshot, Storage, Volume, VolumeState,
};
use crate::plan::job::volumes::next_volume;
use crate::plan::promotion::local::{self, Decision};

const EVEN: &str = "0:primary,host=a 1:primary,host=b 2:primary,host=c \
                    3:replica-of-0,host=b 4:replica-of-1,host=c 5:replica-of-2,host=a";

fn host(name: &str) -> Host {
    Host { id: HostId(name.into()), name: name.into(), zone: None, state: HostState::Open, setbacks: 0 }
}

fn add(storage: &mut Storage, index: u32, host: &str, age_order: u64, state: VolumeState) {
    storage.volumes.push(Volume { id: format!("{index}{host}"), index, host: HostId(host.into()), age_order, state });
}

/// Each node has its volume, on one of the hosts a, b and c. Those of missing nodes are free.
fn on_volumes(text: &str, primaries: usize, replicas: usize) -> Snapshot {
    let mut snapshot = steered(text, primaries, replicas);
    let mut storage = Storage { name: "cache".into(), hosts: ["a", "b", "c"].map(host).into(), volumes: Vec::new() };
    for recorded in record_of(&mut snapshot.clone()).nodes.values() {
        let runs = snapshot.members.iter().any(|member| member.index == recorded.index);
        let state = if runs { VolumeState::InUse } else { VolumeState::Free };
        add(&mut storage, recorded.index.unwrap(), recorded.host.as_ref().unwrap(), 10, state);
    }
    snapshot.job.as_mut().unwrap().disk = Some(Disk::Volume);
    let schedule = schedule(&mut snapshot);
    (schedule.count, schedule.storage) = (storage.volumes.len(), Some(storage));
    snapshot
}

fn storage(snapshot: &mut Snapshot) -> &mut Storage {
    schedule(snapshot).storage.as_mut().unwrap()
}

fn set_state(snapshot: &mut Snapshot, name: &str, state: HostState) {
    storage(snapshot).hosts.iter_mut().filter(|host| host.name == name).for_each(|host| host.state = state);
    schedule(snapshot).hosts.retain(|host| host != name);
}

/// Carries out the orders of `up`, and gives each new volume's host.
fn dealt(mut schedule: Schedule, count: usize, record: Option<&Record>) -> Vec<String> {
    let mut hosts = Vec::new();
    while let Ok(Some(Order::CreateVolume { name, host })) = next_volume(&schedule, count, record) {
        let index = name.volume.trim_start_matches("cache[").trim_end_matches(']').parse().unwrap();
        add(schedule.storage.as_mut().unwrap(), index, &host.0, 20, VolumeState::Pending);
        hosts.push(host.0);
    }
    hosts
}

#[test]
fn volumes_are_dealt_out_over_hosts_and_zones_and_any_prefix_leads_to_the_same_deal() {
    let zoned = |name: &str| Host { zone: Some(name[..1].into()), ..host(name) };
    let storage =
        Storage { name: "cache".into(), hosts: ["x1", "x2", "y1", "y2"].map(zoned).into(), volumes: Vec::new() };
    let mut schedule = Schedule { storage: Some(storage), count: 8, ..Schedule::default() };
    let hosts = dealt(schedule.clone(), 8, None);
    assert!(hosts.chunks(4).all(|round| round.iter().collect::<BTreeSet<_>>().len() == 4), "{hosts:?}");
    assert!(hosts.chunks(2).all(|pair| pair[0][..1] != pair[1][..1]), "{hosts:?}");
    for (index, host) in hosts.iter().enumerate() {
        add(schedule.storage.as_mut().unwrap(), index as u32, host, 1, VolumeState::Free);
        assert_eq!(dealt(schedule.clone(), 8, None), hosts[index + 1..]);
    }
}

#[test]
fn a_replica_whose_host_is_gone_gets_a_volume_away_from_its_primary_unless_it_still_answers() {
    for state in [HostState::Closed, HostState::Lost] {
        let mut snapshot = on_volumes(&EVEN.replace("of-2,", "of-2,missing,"), 3, 3);
        set_state(&mut snapshot, "a", state);
        assert_eq!(order(&snapshot).unwrap(), "create the volume cache[5] on b");
    }
    let mut cut_off_from_nomad = on_volumes(EVEN, 3, 3);
    set_state(&mut cut_off_from_nomad, "a", HostState::Lost);
    storage(&mut cut_off_from_nomad).volumes.iter_mut().for_each(|volume| volume.state = VolumeState::Held);
    assert_eq!(order(&cut_off_from_nomad), None);
}

#[test]
fn an_only_copy_waits_for_its_host_unless_the_spec_gives_it_up() {
    let text = "0:primary,missing,host=a 1:primary,host=b 2:primary,host=c";
    let mut snapshot = on_volumes(text, 3, 0);
    set_state(&mut snapshot, "a", HostState::Lost);
    assert_eq!(order(&snapshot), None);
    assert!(condition(&snapshot, Reason::VolumeAwaited).remedy.contains("`nomad volume delete -type host -force 0a`"));
    let record = record_of(&mut snapshot).clone();
    assert_eq!(dealt(schedule(&mut snapshot).clone(), 3, Some(&record)), [""; 0]);

    let mut given_up = snapshot.clone();
    accept_losses(&mut given_up);
    storage(&mut snapshot).volumes.remove(0);
    for snapshot in [given_up, snapshot] {
        assert!(order(&snapshot).unwrap().starts_with("create the volume cache[0]"));
    }
}

#[test]
fn after_a_stop_up_replaces_a_replicas_volume_on_a_host_that_has_gone_and_waits_for_a_primarys() {
    let mut snapshot = on_volumes(EVEN, 3, 3);
    let record = record_of(&mut after(EVEN, EVEN, 3, 3)).clone();
    set_state(&mut snapshot, "a", HostState::Lost);
    storage(&mut snapshot).volumes.iter_mut().for_each(|volume| volume.state = VolumeState::Free);
    schedule(&mut snapshot).allocations.clear();
    assert_eq!(dealt(schedule(&mut snapshot).clone(), 6, Some(&record)).len(), 1);
    add(storage(&mut snapshot), 5, "b", 20, VolumeState::Free);
    // An empty one, made for a move that never happened.
    add(storage(&mut snapshot), 0, "gone", 20, VolumeState::Free);
    let job = snapshot.job.clone().unwrap().name;
    let awaited = next_volume(schedule(&mut snapshot), 6, Some(&record)).unwrap_err();
    let awaited = volume_awaited(&job, schedule(&mut snapshot).storage.as_ref().unwrap(), &awaited);
    assert!(awaited.message.contains("cache[0] on a, which Nomad has lost"), "{awaited}");
}

#[test]
fn a_volume_that_nomad_passes_over_gets_a_rival() {
    let mut snapshot = on_volumes(&EVEN.replace("of-2,", "of-2,missing,"), 3, 3);
    assert_eq!(order(&snapshot), None);
    storage(&mut snapshot).volumes[5].state = VolumeState::PassedOver;
    assert_eq!(order(&snapshot).unwrap(), "create the volume cache[5] on b");
}

#[test]
fn a_stale_volume_goes_only_when_nothing_runs_on_it_and_the_cluster_is_whole_without_it() {
    let with_stale = |text: &str, state| {
        let mut snapshot = on_volumes(text, 3, 3);
        add(storage(&mut snapshot), 5, "b", 1, state);
        snapshot
    };
    assert_eq!(order(&with_stale(EVEN, VolumeState::Free)).unwrap(), "delete the volume cache[5] on b");
    let mut lost = with_stale(EVEN, VolumeState::Free);
    set_state(&mut lost, "b", HostState::Lost);
    let mut deploying = with_stale(EVEN, VolumeState::Free);
    schedule(&mut deploying).deployment = Some("d".into());
    let unwell = [("of-2,", "of-2,syncing,"), ("of-2,", "of-2,leaving,"), ("0:primary,", "0:primary,missing,")];
    let unwell = unwell.map(|(well, unwell)| with_stale(&EVEN.replace(well, unwell), VolumeState::Free));
    for snapshot in [lost, deploying, with_stale(EVEN, VolumeState::Held)].into_iter().chain(unwell) {
        assert!(!matches!(plan(&snapshot).order, Some(Order::DeleteVolume { .. })), "{:?}", order(&snapshot));
    }
}

#[test]
fn an_index_that_was_started_from_the_wrong_volume_is_named_and_keeps_the_right_one() {
    let mut snapshot = on_volumes("0:primary,missing,host=a 1:primary,host=b 2:primary,host=c", 3, 0);
    let mut empty = steered("0:primary 9:empty,index=0,host=b", 1, 0);
    snapshot.members.extend(empty.members.pop());
    snapshot.nodes.extend(empty.nodes.pop_last());
    let allocation = schedule(&mut empty).allocations.pop();
    schedule(&mut snapshot).allocations.extend(allocation);
    add(storage(&mut snapshot), 0, "b", 20, VolumeState::InUse);
    assert!(condition(&snapshot, Reason::VolumeAwaited).message.contains("cache[0] on a, and Nomad has started"));
    assert_eq!(order(&snapshot), None);
}

#[test]
fn a_replica_moves_to_an_empty_host_once_its_volume_there_is_ready() {
    let mut snapshot = on_volumes(DRAINED, 3, 3);
    assert_eq!(order(&snapshot).unwrap(), "create the volume cache[3] on c");
    add(storage(&mut snapshot), 3, "c", 20, VolumeState::Pending);
    assert_eq!(order(&snapshot), None);
    storage(&mut snapshot).volumes[6].state = VolumeState::Free;
    assert_eq!(order(&snapshot).unwrap(), "stop the allocation alloc-3 on b");
    set_state(&mut snapshot, "c", HostState::Closed);
    assert_eq!(order(&snapshot).unwrap(), "delete the volume cache[3] on c");
}

#[test]
fn the_count_rises_past_the_spec_for_a_shard_that_was_stopped_with_its_slots() {
    let mut snapshot = on_volumes("0:primary,host=a 1:primary,host=b 2:primary,missing,host=c", 2, 0);
    schedule(&mut snapshot).count = 2;
    assert_eq!(order(&snapshot).unwrap(), "set the job's count to 3");
}

#[test]
fn the_cluster_is_not_drained_while_a_failed_allocation_awaits_its_replacement() {
    let mut snapshot = steered("0:primary 1:spare", 1, 0);
    schedule(&mut snapshot).count = 3;
    assert!(plan(&snapshot).drained);
    schedule(&mut snapshot).has_failed = true;
    assert!(!plan(&snapshot).drained && order(&snapshot).is_none());
}

#[test]
fn a_primary_that_returns_from_its_volume_keeps_its_slots_but_still_hands_over_to_a_replica() {
    let stopping = |snapshot: &Snapshot| local::stopping(snapshot, node(0), &BTreeSet::new());
    let mut alone = cluster("0:primary,leaving 1:primary 2:primary", 3, 0);
    assert!(!moves(&alone).is_empty() && matches!(stopping(&alone), Decision::Wait(_)));
    alone.members[0].returns = true;
    assert!(moves(&alone).is_empty() && matches!(stopping(&alone), Decision::GiveUp(_)));
    assert!(!has(&plan(&alone), Reason::WouldNotFit));

    let mut replicated = cluster("0:primary,leaving 1:replica-of-0", 1, 1);
    replicated.members[0].returns = true;
    assert!(matches!(stopping(&replicated), Decision::Take(_)));
    let mut in_a_restart = cluster("0:primary,leaving 1:replica-of-0,missing", 1, 1);
    in_a_restart.members[0].returns = true;
    assert!(matches!(stopping(&in_a_restart), Decision::Wait(_)));
}
