//! Slots of which no copy answers.

use super::scenario::{
    NOTHING, accept_losses, ask_for_failover, cluster, live, mislead, node, outwait, record_move, steps,
};
use crate::diagnose::plan_and_explain as plan;
use crate::model::{Action, Answer, SlotSet};

#[test]
fn a_dead_source_whose_slots_no_view_remembers_is_neither_forgotten_nor_dispossessed() {
    let mut snapshot = cluster("0:primary 1:primary,missing", 2, 0);
    outwait(&mut snapshot);
    mislead(&mut snapshot, 0, |view| view.peers.get_mut(&node(1)).unwrap().slots = SlotSet::default());
    assert_eq!(steps(&snapshot), NOTHING);
    record_move(&mut snapshot, 1, 0, "8192-16383");
    assert_eq!(steps(&snapshot), NOTHING);
}

#[test]
fn of_two_dead_claimants_the_later_one_counts() {
    let mut snapshot = cluster("0:primary 1:slotless,missing 2:primary,missing 3:replica-of-2 4:empty", 2, 1);
    accept_losses(&mut snapshot);
    mislead(&mut snapshot, 0, |view| {
        let slots = std::mem::take(&mut view.peers.get_mut(&node(2)).unwrap().slots);
        let former = view.peers.get_mut(&node(1)).unwrap();
        (former.slots, former.epoch) = (slots, 0);
    });
    assert_eq!(plan(&snapshot).lost, SlotSet::default());
}

#[test]
fn the_empty_replica_of_a_target_that_died_before_it_had_slots_is_set_free_once_no_slot_is_open() {
    let mut snapshot = cluster("0:primary 1:slotless,missing 2:replica-of-1,syncing", 1, 1);
    record_move(&mut snapshot, 0, 1, "0-99");
    live(&mut snapshot, 0).migrating.insert(node(1), "0".parse().unwrap());
    outwait(&mut snapshot);
    assert_eq!(steps(&snapshot), NOTHING);
    live(&mut snapshot, 0).migrating.clear();
    assert_eq!(steps(&snapshot), ["reset 2"]);
}

#[test]
fn a_voter_that_missed_a_move_to_a_dead_node_does_not_hold_up_the_recovery() {
    let mut snapshot = cluster("0:primary 1:primary 2:primary,missing", 2, 0);
    accept_losses(&mut snapshot);
    mislead(&mut snapshot, 0, |view| {
        let moved = view.peers.get_mut(&node(2)).unwrap().slots.take(100);
        let source = view.peers.get_mut(&node(1)).unwrap();
        source.slots = source.slots.union(&moved);
    });
    assert!(steps(&snapshot).contains(&"assign 5461 1".into()));
}

#[test]
fn slots_are_not_lost_while_a_replica_of_their_dead_target_can_be_promoted() {
    let mut snapshot = cluster("0:primary,missing 1:primary,missing 2:replica-of-1 3:empty", 2, 0);
    outwait(&mut snapshot);
    assert_eq!(plan(&snapshot).lost.len(), 8_192);
    record_move(&mut snapshot, 0, 1, "0-99");
    assert_eq!(plan(&snapshot).lost, SlotSet::default());
}

#[test]
fn lost_slots_go_first_to_the_targets_that_have_some_of_their_keys() {
    let mut snapshot = cluster("0:primary,missing 1:primary 2:empty", 2, 0);
    accept_losses(&mut snapshot);
    assert_eq!(steps(&snapshot), ["meet 2"]);
    record_move(&mut snapshot, 0, 1, "0-99");
    assert!(steps(&snapshot).contains(&"assign 100 1".into()));
}

#[test]
fn a_recovery_that_no_node_can_take_is_refused() {
    let mut snapshot = cluster("0:primary,missing 1:primary,missing 2:replica-of-1", 1, 0);
    outwait(&mut snapshot);
    ask_for_failover(&mut snapshot, 0, 0);
    snapshot.request.as_mut().unwrap().action = Action::Recover { slots: plan(&snapshot).lost, restores: false };
    assert!(matches!(plan(&snapshot).answer, Some(Answer::Refused(why)) if why.contains("promote a replica")));
}
