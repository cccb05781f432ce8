//! Nodes that are sick, full or not alike.

use std::sync::Arc;

use super::scenario::{NOTHING, ask_for_failover, cluster, condition, has, live, moves, node, steps};
use crate::diagnose::plan_and_explain as plan;
use crate::model::{
    Ailment, Answer, Balance, DiskSpace, Memory, MoveLimits, Reason, RiskName, Setup, Snapshot, SyncFault, WhenFull,
    WhenUnlike,
};

fn ail(snapshot: &mut Snapshot, index: u16, ailment: Ailment) {
    live(snapshot, index).health.ailments.push(ailment);
}

fn give_users(snapshot: &mut Snapshot, index: u16, names: &[&str]) {
    let users = Some(names.iter().map(|name| ((*name).to_owned(), None)).collect());
    live(snapshot, index).setup = Arc::new(Setup { users, ..Setup::default() });
}

#[test]
fn a_primary_that_cannot_persist_hands_over_only_to_a_replica_whose_disk_has_been_well() {
    let mut snapshot = cluster("0:primary 1:replica-of-0 2:replica-of-0", 1, 2);
    ail(&mut snapshot, 0, Ailment::CannotAppend);
    assert_eq!(steps(&snapshot), ["held 0>1"]);
    live(&mut snapshot, 1).health.had_disk_trouble = true;
    assert_eq!(steps(&snapshot), ["held 0>2"]);
    ail(&mut snapshot, 2, Ailment::CannotSnapshot);
    assert_eq!(steps(&snapshot), NOTHING);
    assert!(condition(&snapshot, Reason::CannotPersist).is_blocking());
}

#[test]
fn a_stop_prefers_a_replica_that_is_well_and_alike_and_takes_any_rather_than_none() {
    let mut snapshot = cluster("0:primary,leaving 1:replica-of-0 2:replica-of-0 3:replica-of-0", 1, 3);
    [0, 1, 3].into_iter().for_each(|index| give_users(&mut snapshot, index, &["shop"]));
    give_users(&mut snapshot, 2, &[]);
    ail(&mut snapshot, 1, Ailment::Full);
    assert_eq!(steps(&snapshot), ["held 0>3"]);
    ail(&mut snapshot, 3, Ailment::CannotAppend);
    assert_eq!(steps(&snapshot), ["held 0>2"]);
    ail(&mut snapshot, 2, Ailment::CannotAppend);
    assert_eq!(steps(&snapshot), ["held 0>1"]);
}

#[test]
fn after_a_failed_handover_another_replica_is_tried() {
    let mut snapshot = cluster("0:primary,leaving 1:replica-of-0 2:replica-of-0", 1, 2);
    snapshot.setbacks.insert(node(1), 1);
    assert_eq!(steps(&snapshot), ["held 0>2"]);
}

#[test]
fn a_replica_without_a_user_gets_no_planned_promotion_unless_the_spec_allows_it() {
    let mut snapshot = cluster("0:replica-of-2 2:primary", 1, 0);
    give_users(&mut snapshot, 2, &["shop"]);
    give_users(&mut snapshot, 0, &[]);
    assert_eq!(steps(&snapshot), NOTHING);
    assert!(condition(&snapshot, Reason::NodesDiffer).is_blocking());
    let mut asked = snapshot.clone();
    ask_for_failover(&mut asked, 2, 0);
    assert!(matches!(plan(&asked).answer, Some(Answer::Refused(why)) if why.contains("when-unlike")));
    snapshot.spec.good.as_mut().unwrap().when_unlike = WhenUnlike::Proceed;
    assert_eq!(steps(&snapshot), ["held 2>0"]);
}

#[test]
fn a_user_that_only_one_primary_has_holds_nothing_up() {
    let mut snapshot = cluster("0:primary 1:primary 2:slotless", 3, 0);
    give_users(&mut snapshot, 0, &["default", "debugging"]);
    [1, 2].into_iter().for_each(|index| give_users(&mut snapshot, index, &["default"]));
    assert_eq!(moves(&snapshot).len(), 2);
    assert!(!condition(&snapshot, Reason::NodesDiffer).is_blocking());
}

#[test]
fn a_stop_drains_past_a_replica_that_never_syncs_to_the_shards_that_have_room() {
    let mut snapshot = cluster("0:primary,leaving 1:primary 2:primary 3:replica-of-0,syncing", 3, 1);
    assert_eq!(moves(&snapshot), NOTHING);
    ail(&mut snapshot, 3, Ailment::Sync(SyncFault::Looping));
    assert_eq!(moves(&snapshot).len(), 2);
    assert!(has(&plan(&snapshot), Reason::SyncFailing));
    assert_eq!(
        plan(&snapshot).limits,
        MoveLimits { keys_per_second: None, when_full: WhenFull::Wait, is_draining: true }
    );

    live(&mut snapshot, 0).memory.data = 50;
    live(&mut snapshot, 1).memory = Memory { used: 99, data: 90, max: Some(100), evicts: true };
    assert_eq!(moves(&snapshot), ["move 5462 0>2"]);

    live(&mut snapshot, 2).memory = live(&mut snapshot, 1).memory;
    assert_eq!(moves(&snapshot), NOTHING, "a stop evicts no other shard's keys unasked");
    snapshot.spec.good.as_mut().unwrap().when_full = WhenFull::Evict;
    assert_eq!(moves(&snapshot).len(), 2);
}

#[test]
fn a_disk_is_a_risk_when_it_is_nearly_full_or_could_not_take_the_data_again() {
    let mut snapshot = cluster("0:primary", 1, 0);
    live(&mut snapshot, 0).memory.data = 4_000;
    for (bytes, percent_used, is_risk) in
        [(100_000, 84, false), (100_000, 85, true), (10_000, 61, true), (10_000, 60, false)]
    {
        snapshot.members[0].disk_space = Some(DiskSpace { bytes, percent_used });
        assert_eq!(plan(&snapshot).risks.iter().any(|risk| risk.name == RiskName::Disk), is_risk);
    }
}

#[test]
fn a_leader_with_no_sizes_leaves_a_balance_by_memory_alone() {
    let mut snapshot = cluster("0:primary 1:primary 2:slotless", 3, 0);
    snapshot.spec.good.as_mut().unwrap().balance = Balance::Memory;
    assert_eq!(moves(&snapshot).len(), 2, "an empty cluster shares out its slots");

    live(&mut snapshot, 0).memory.data = 1 << 30;
    snapshot.sizes.failure = Some("it timed out".into());
    assert_eq!(moves(&snapshot), NOTHING);
    assert!(condition(&snapshot, Reason::Measuring).message.contains("it timed out"));
}
