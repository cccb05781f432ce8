//! Snapshots taken between two events, and what Redis leaves behind when it misses one.

use super::scenario::{cluster, has, node, steps};
use crate::model::{Absence, Action, Link, Reason, Request, Role, SlotSet, Snapshot, Timestamp};
use crate::plan::{local, plan};

const NOTHING: [&str; 0] = [];

fn resets(snapshot: &Snapshot) -> Vec<String> {
    steps(snapshot).into_iter().filter(|step| step.starts_with("reset")).collect()
}

fn ask_for_failover(snapshot: &mut Snapshot, from: u16, to: u16) {
    let action = Action::FailOver { from: node(from), to: node(to) };
    snapshot.request = Some(Request { identity: node(0), made_at: Timestamp(0), action, answer: None });
}

/// Changes what `viewer` believes.
fn mislead(snapshot: &mut Snapshot, viewer: u16, change: impl FnOnce(&mut crate::model::View)) {
    change(std::sync::Arc::make_mut(&mut snapshot.nodes.get_mut(&node(viewer)).unwrap().view));
}

#[test]
fn a_primary_that_has_not_heard_of_its_successor_keeps_its_replicas() {
    let mut snapshot = cluster("0:slotless 1:primary 2:replica-of-0", 1, 2);
    assert_eq!(resets(&snapshot), ["reset 2"]);
    snapshot.nodes.get_mut(&node(1)).unwrap().epoch = 9;
    snapshot.nodes.get_mut(&node(0)).unwrap().slots = SlotSet::all();
    assert_eq!(resets(&snapshot), NOTHING);
}

#[test]
fn a_replica_is_not_reset_while_another_follows_it() {
    let snapshot = cluster("0:primary 1:replica-of-0 2:replica-of-0 3:replica-of-2", 1, 1);
    assert_eq!(steps(&snapshot), ["reset 3"]);
}

#[test]
fn a_copy_that_the_voters_do_not_know_relieves_nobody() {
    let mut snapshot = cluster("0:primary 1:replica-of-0 2:replica-of-0", 1, 1);
    mislead(&mut snapshot, 0, |view| drop(view.peers.remove(&node(1))));
    assert_eq!(resets(&snapshot), NOTHING);
}

#[test]
fn a_replica_that_does_not_answer_still_counts_as_a_copy_of_slots_that_would_move() {
    let mut snapshot = cluster("0:primary 1:replica-of-0,syncing 2:primary 3:replica-of-2,missing", 1, 1);
    assert_eq!(steps(&snapshot), ["move 8192 2>0"]);
    snapshot.absent.get_mut(&node(3)).unwrap().why = Absence::Barred;
    for viewer in 0..3 {
        mislead(&mut snapshot, viewer, |view| view.peers.get_mut(&node(3)).unwrap().failed = false);
    }
    assert_eq!(steps(&snapshot), NOTHING);
}

#[test]
fn a_replica_that_dials_its_primarys_old_address_is_pointed_at_it_again() {
    let mut snapshot = cluster("0:primary 1:replica-of-0,syncing", 1, 1);
    assert_eq!(steps(&snapshot), NOTHING);
    snapshot.nodes.get_mut(&node(1)).unwrap().upstream = "n0:6000".parse().ok();
    assert_eq!(steps(&snapshot), ["1 follows 0"]);
    snapshot.nodes.get_mut(&node(0)).unwrap().attached = 1;
    assert_eq!(steps(&snapshot), NOTHING);
}

#[test]
fn a_replica_that_has_copied_a_stranger_at_its_primarys_address_is_no_heir() {
    let mut snapshot = cluster("0:primary,missing 1:replica-of-0 2:replica-of-0", 1, 2);
    snapshot.absent.get_mut(&node(0)).unwrap().why = Absence::Replaced;
    snapshot.nodes.get_mut(&node(2)).unwrap().role = Role::Replica { of: node(0), link: Link::Broken };
    let heir = local::crashed(&snapshot, node(0)).unwrap().describe(|id| (id == node(2)).to_string());
    assert_eq!(heir, "fail over from false to true (takeover)");

    let mut snapshot = cluster("0:primary,missing 1:replica-of-0", 1, 1);
    snapshot.absent.get_mut(&node(0)).unwrap().why = Absence::Replaced;
    assert!(has(&plan(&snapshot), Reason::SlotsUnavailable));
}

#[test]
fn a_voter_that_joined_after_a_primary_died_does_not_hold_up_its_takeover() {
    let mut snapshot = cluster("0:primary,missing 1:primary 2:replica-of-0,syncing", 2, 1);
    ask_for_failover(&mut snapshot, 0, 2);
    mislead(&mut snapshot, 1, |view| view.peers.get_mut(&node(0)).unwrap().slots = SlotSet::default());
    assert_eq!(steps(&snapshot), ["takeover 0>2"]);
}

#[test]
fn a_takeover_waits_if_a_missing_node_has_a_newer_claim() {
    let mut snapshot = cluster("0:primary,missing 1:primary 2:replica-of-0,syncing 3:slotless,missing", 2, 1);
    ask_for_failover(&mut snapshot, 0, 2);
    mislead(&mut snapshot, 1, |view| {
        let slots = view.peers.get_mut(&node(0)).unwrap().slots.take(100);
        let target = view.peers.get_mut(&node(3)).unwrap();
        (target.slots, target.epoch) = (slots, 9);
    });
    assert_eq!(steps(&snapshot), NOTHING);
}

#[test]
fn the_newcomer_of_a_trade_stays_and_its_partner_goes() {
    let text = "0:primary,host=a 1:primary,host=b 2:primary,host=a 3:replica-of-1,host=c 4:replica-of-1,host=a,syncing";
    assert_eq!(resets(&cluster(text, 3, 2)), ["reset 3"]);
}
