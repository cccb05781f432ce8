//! What is asked of Nomad, and when.

use super::scenario::{cluster, condition, record_of, steps, store};
use crate::diagnose::plan_and_explain as plan;
use crate::model::{
    Allocation, AllocationId, AllocationState, Job, JobName, Order, Pause, Reason, Schedule, Snapshot, Steering,
    Timestamp,
};

/// Three shards on two hosts, as a drain of the third leaves them.
pub const DRAINED: &str = "0:primary,host=a 1:primary,host=a 2:primary,host=b \
                       3:replica-of-0,host=b 4:replica-of-1,host=b 5:replica-of-2,host=a";

/// A calm cluster whose job runs just its members, and may use the hosts a, b and c.
pub fn steered(text: &str, primaries: usize, replicas: usize) -> Snapshot {
    let mut snapshot = cluster(text, primaries, replicas);
    let mut schedule = Schedule { index: 7, hosts: ["a", "b", "c"].map(String::from).into(), ..Schedule::default() };
    for member in &mut snapshot.members {
        let id = format!("alloc-{}", member.index.unwrap());
        member.allocation = Some(AllocationId::new(&id));
        schedule.allocations.push(Allocation {
            id,
            index: member.index.unwrap(),
            host: member.host.clone(),
            state: AllocationState::Running,
        });
        schedule.count += 1;
    }
    let name = JobName { namespace: "default".into(), id: "cache".into(), group: "node".into() };
    let job = Some(Job { name, disk: None, steering: Steering::On(schedule) });
    Snapshot { job, calm_for: snapshot.grace, ..snapshot }
}

pub fn schedule(snapshot: &mut Snapshot) -> &mut Schedule {
    let Some(Job { steering: Steering::On(schedule), .. }) = &mut snapshot.job else { panic!("it is not steered") };
    schedule
}

pub fn order(snapshot: &Snapshot) -> Option<String> {
    plan(snapshot).order.map(|order| order.describe().0)
}

#[test]
fn the_count_rises_at_once_and_falls_when_only_spares_would_be_stopped() {
    assert_eq!(plan(&steered("0:primary", 2, 1)).order, Some(Order::Scale { count: 3, index: 7 }));
    assert_eq!(order(&steered("0:primary 1:primary", 1, 0)), None);
    assert_eq!(order(&steered("0:primary 1:replica-of-0", 1, 0)), None);
    assert_eq!(order(&steered("0:primary 1:spare", 1, 0)).unwrap(), "set the job's count to 1");
}

#[test]
fn the_count_stays_while_a_pending_allocation_would_be_kept_in_place_of_a_node() {
    let mut snapshot = steered("0:primary 2:primary", 2, 0);
    let pending = Allocation {
        id: "alloc-1".into(),
        index: 1,
        host: "c".into(),
        state: AllocationState::Pending("pulling".into()),
    };
    schedule(&mut snapshot).allocations.push(pending);
    schedule(&mut snapshot).count = 3;
    assert_eq!(order(&snapshot), None);
    assert!(condition(&snapshot, Reason::AllocationPending).message.contains("alloc-1 on c (pulling)"));
    // Nomad counts one that has failed too, until it has replaced it.
    schedule(&mut snapshot).allocations.pop();
    assert_eq!(order(&snapshot), None);
}

#[test]
fn nothing_is_ordered_under_a_pause_or_a_doubtful_spec_or_for_a_job_that_is_stopped_or_deploying() {
    let hindrances: [fn(&mut Snapshot); 4] = [
        |snapshot| snapshot.pause = Some(Pause { reason: String::new(), since: Timestamp(0) }),
        |snapshot| snapshot.spec.problem = Some(Reason::SpecRewound.blocks("", "")),
        |snapshot| schedule(snapshot).is_stopped = true,
        |snapshot| schedule(snapshot).deployment = Some("d".into()),
    ];
    for due in [steered("0:primary", 2, 0), steered("0:primary 1:spare", 1, 0), steered(DRAINED, 3, 3)] {
        assert!(order(&due).is_some());
        for hinder in hindrances {
            let mut snapshot = due.clone();
            hinder(&mut snapshot);
            assert_eq!(order(&snapshot), None);
        }
    }
}

#[test]
fn a_replica_moves_to_an_empty_host_only_when_all_is_calm_and_nothing_ties_it() {
    assert_eq!(order(&steered(DRAINED, 3, 3)).unwrap(), "stop the allocation alloc-3 on b");
    let hindrances: [fn(&mut Snapshot); 4] = [
        |snapshot| snapshot.calm_for /= 2,
        |snapshot| schedule(snapshot).is_pinned = true,
        |snapshot| schedule(snapshot).allocations[0].state = AllocationState::Going,
        |snapshot| schedule(snapshot).hosts.retain(|host| host != "c"),
    ];
    for hinder in hindrances {
        let mut snapshot = steered(DRAINED, 3, 3);
        hinder(&mut snapshot);
        assert_eq!(order(&snapshot), None);
    }
    assert_eq!(order(&steered(&DRAINED.replace("of-2", "of-2,syncing"), 3, 3)), None);
}

#[test]
fn another_replica_moves_only_if_the_last_move_helped_or_a_host_has_come() {
    let mut before = steered(DRAINED, 3, 3);
    store(&mut before);
    let after = |text: &str| Snapshot { record: before.record.clone(), ..steered(text, 3, 3) };
    let moved = "0:replica-of-3,host=a 1:primary,host=a 2:primary,host=b \
                 3:primary,index=9,host=c 4:replica-of-1,host=b 5:replica-of-2,host=a";
    let mut moved = steered(moved, 3, 3);
    record_of(&mut moved).relocation = record_of(&mut before.clone()).relocation.clone();
    assert_eq!(order(&moved).unwrap(), "stop the allocation alloc-5 on a");

    let mut put_back = after(&DRAINED.replace("3:replica-of-0", "3:replica-of-0,index=9"));
    store(&mut put_back);
    assert!(plan(&put_back).converged && order(&put_back).is_none());
    assert!(condition(&put_back, Reason::UnevenHosts).message.contains("alloc-3 was stopped, and Nomad did not move"));
    schedule(&mut put_back).hosts.remove("a");
    store(&mut put_back);
    schedule(&mut put_back).hosts.insert("a".into());
    assert!(order(&put_back).is_some());
}

#[test]
fn nothing_else_begins_while_an_allocation_is_being_stopped_and_a_refused_stop_blocks_nothing() {
    let mut snapshot = steered(DRAINED, 3, 3);
    store(&mut snapshot);
    assert!(plan(&snapshot).converged && order(&snapshot).is_some());

    snapshot.job.as_mut().unwrap().steering = Steering::Reading;
    assert!(condition(&snapshot, Reason::UnevenHosts).is_blocking());
}

#[test]
fn a_trade_waits_for_nomad_to_come_to_rest_without_blocking() {
    let mut snapshot = steered("0:primary,host=a 1:primary,host=b 2:replica-of-0,host=a 3:replica-of-1,host=c", 2, 2);
    assert_eq!(steps(&snapshot), ["reset 2"]);
    schedule(&mut snapshot).deployment = Some("d".into());
    assert!(plan(&snapshot).converged);
    snapshot.job.as_mut().unwrap().steering = Steering::Reading;
    assert!(steps(&snapshot).is_empty());
}

#[test]
fn without_steering_the_remedies_have_the_commands() {
    let by_hand = |text, replicas| {
        let mut snapshot = steered(text, 3, replicas);
        let job = snapshot.job.as_mut().unwrap();
        (job.steering, job.name.namespace) = (Steering::Off, "team a".into());
        snapshot
    };
    let crowded = condition(&by_hand(DRAINED, 3), Reason::CrowdedPrimaries);
    assert!(crowded.remedy.contains("`nomad alloc stop -namespace 'team a' alloc-3`"), "{crowded}");
    let short = condition(&by_hand(DRAINED, 5), Reason::TooFewNodes);
    assert!(short.remedy.contains("`nomad job scale -namespace 'team a' cache node 8`"), "{short}");
}
