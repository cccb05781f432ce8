//! Primaries that have been succeeded, and nodes that have not heard of it.

use std::time::Duration;

use super::scenario::{
    NOTHING, accept_losses, ask_for_failover, cluster, has, live, mislead, moves, node, outwait, record_move,
    record_of, resets, steps,
};
use crate::model::{Absence, Answer, Link, Peer, Reason, Role, SlotSet, Snapshot, Spec, StoredRecord, View};
use crate::plan::{local, plan};

#[test]
fn a_primary_that_has_not_heard_of_its_successor_keeps_its_replicas() {
    let mut snapshot = cluster("0:slotless 1:primary 2:replica-of-0", 1, 2);
    assert_eq!(resets(&snapshot), ["reset 2"]);
    live(&mut snapshot, 1).epoch = 9;
    live(&mut snapshot, 0).slots = SlotSet::all();
    assert_eq!(resets(&snapshot), NOTHING);
}

#[test]
fn a_replica_that_has_copied_a_stranger_at_its_primarys_address_is_no_heir() {
    let mut snapshot = cluster("0:primary,missing 1:replica-of-0 2:replica-of-0", 1, 2);
    snapshot.absent.get_mut(&node(0)).unwrap().why = Absence::Replaced;
    live(&mut snapshot, 2).role = Role::Replica { of: node(0), link: Link::Broken };
    let heir = local::crashed(&snapshot, node(0), &View::default()).unwrap().describe(|id| (id == node(2)).to_string());
    assert_eq!(heir, "fail over from false to true (takeover)");

    let mut snapshot = cluster("0:primary,missing 1:replica-of-0", 1, 1);
    snapshot.absent.get_mut(&node(0)).unwrap().why = Absence::Replaced;
    assert!(has(&plan(&snapshot), Reason::SlotsUnavailable));
}

#[test]
fn a_replica_does_not_take_over_slots_that_only_its_dead_primary_knew_to_have_moved() {
    let mut snapshot = cluster("0:primary,missing 1:slotless,missing 2:replica-of-0", 2, 1);
    snapshot.absent.values_mut().for_each(|absent| absent.why = Absence::Refused);
    live(&mut snapshot, 2).role = Role::Replica { of: node(0), link: Link::Broken };
    let mut last = View::clone(&snapshot.nodes[&node(2)].view);
    assert!(local::crashed(&snapshot, node(0), &last).is_ok());
    let moved = last.peers.get_mut(&node(0)).unwrap().slots.take(100);
    let target = last.peers.get_mut(&node(1)).unwrap();
    (target.slots, target.epoch) = (moved, 9);
    assert!(local::crashed(&snapshot, node(0), &last).unwrap_err().contains("slots that went to n1:7000"));
    mislead(&mut snapshot, 2, |view| drop(view.peers.remove(&node(1))));
    snapshot.record = StoredRecord::None;
    assert!(local::crashed(&snapshot, node(0), &last).is_err());
    // The slots may have come back since that view was read, which raised the epoch.
    mislead(&mut snapshot, 2, |view| view.peers.get_mut(&node(0)).unwrap().epoch = 10);
    assert!(local::crashed(&snapshot, node(0), &last).is_ok());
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
fn a_dead_successor_gives_way_to_its_revived_predecessor_only_after_the_grace_period() {
    let mut snapshot = cluster("0:primary 1:primary 2:slotless,missing", 2, 0);
    mislead(&mut snapshot, 1, |view| {
        let slots = std::mem::take(&mut view.peers.get_mut(&node(0)).unwrap().slots);
        view.peers.get_mut(&node(2)).unwrap().slots = slots;
    });
    assert!(!steps(&snapshot).contains(&"forget 2".into()));
    outwait(&mut snapshot);
    assert!(steps(&snapshot).contains(&"forget 2".into()));
}

#[test]
fn a_predecessor_that_comes_back_is_not_given_its_dead_successors_slots() {
    let mut snapshot = cluster("0:primary 1:primary,missing", 2, 0);
    record_move(&mut snapshot, 0, 1, "8192-16383");
    record_of(&mut snapshot).nodes.get_mut(&node(0)).unwrap().shard = node(1);
    assert!(!steps(&snapshot).contains(&"assign 8192 0".into()));
    live(&mut snapshot, 0).epoch = 9;
    assert!(steps(&snapshot).contains(&"assign 8192 0".into()));
}

#[test]
fn the_record_keeps_the_heir_of_a_dead_primary_that_is_still_credited_with_slots() {
    let mut snapshot = cluster("1:primary,missing 0:primary", 2, 0);
    record_of(&mut snapshot).nodes.get_mut(&node(0)).unwrap().shard = node(1);
    assert_eq!(plan(&snapshot).record.unwrap().nodes[&node(1)].shard, node(0));
}

#[test]
fn a_dead_predecessor_is_remembered_while_its_slots_have_no_owner() {
    let mut snapshot = cluster("0:primary 1:slotless,missing 2:primary,missing 3:replica-of-0", 2, 1);
    outwait(&mut snapshot);
    assert!(steps(&snapshot).contains(&"forget 1".into()));
    mislead(&mut snapshot, 3, |view| {
        let slots = std::mem::take(&mut view.peers.get_mut(&node(2)).unwrap().slots);
        view.peers.get_mut(&node(1)).unwrap().slots = slots;
    });
    assert!(!steps(&snapshot).contains(&"forget 1".into()));
}

#[test]
fn a_takeover_is_refused_while_a_sibling_runs_and_does_not_answer() {
    let mut snapshot = cluster("0:primary,missing 1:replica-of-0,syncing 2:replica-of-0,missing", 1, 2);
    ask_for_failover(&mut snapshot, 0, 1);
    assert_eq!(steps(&snapshot), ["takeover 0>1"]);
    snapshot.absent.get_mut(&node(2)).unwrap().why = Absence::Barred;
    assert_eq!(steps(&snapshot), NOTHING);
    assert!(matches!(plan(&snapshot).answer, Some(Answer::Refused(_))));
}

#[test]
fn a_replica_of_a_dead_node_whose_heir_is_forgotten_is_retired() {
    let mut snapshot = cluster("0:primary 1:slotless,missing 2:replica-of-1,syncing", 1, 0);
    outwait(&mut snapshot);
    record_of(&mut snapshot).nodes.get_mut(&node(1)).unwrap().shard = node(9);
    assert_eq!(resets(&snapshot), ["reset 2"]);
}

#[test]
fn a_predecessor_that_claims_its_silent_successors_slots_is_not_recorded_as_its_heir() {
    let mut snapshot = cluster("0:primary 1:slotless,missing", 1, 1);
    record_of(&mut snapshot).nodes.get_mut(&node(0)).unwrap().shard = node(1);
    mislead(&mut snapshot, 0, |view| view.peers.get_mut(&node(1)).unwrap().failed = false);
    assert_eq!(plan(&snapshot).record.unwrap().nodes[&node(1)].shard, node(1));
}

#[test]
fn a_dead_successor_is_no_replica_merely_because_its_predecessor_says_so() {
    let mut snapshot = cluster("0:primary 1:primary 2:slotless,missing", 2, 1);
    mislead(&mut snapshot, 0, |view| view.peers.get_mut(&node(2)).unwrap().follows = Some(node(0)));
    mislead(&mut snapshot, 1, |view| {
        let slots = std::mem::take(&mut view.peers.get_mut(&node(0)).unwrap().slots);
        view.peers.get_mut(&node(2)).unwrap().slots = slots;
    });
    assert_eq!(plan(&snapshot).record.map_or(node(2), |record| record.nodes[&node(2)].shard), node(2));
}

#[test]
fn a_source_that_missed_the_end_of_its_move_does_not_hold_up_the_targets_takeover() {
    let mut snapshot = cluster("0:primary 1:primary,missing 2:replica-of-1,syncing", 2, 1);
    ask_for_failover(&mut snapshot, 1, 2);
    let moved: SlotSet = "0-99".parse().unwrap();
    mislead(&mut snapshot, 2, |view| {
        let target = view.peers.get_mut(&node(1)).unwrap();
        target.slots = target.slots.union(&moved);
    });
    assert!(!steps(&snapshot).contains(&"takeover 1>2".into()));
    live(&mut snapshot, 0).migrating.insert(node(1), moved);
    assert!(steps(&snapshot).contains(&"takeover 1>2".into()));
}

#[test]
fn a_replica_of_a_silent_successor_is_not_released_because_the_predecessor_is_back() {
    let mut snapshot = cluster("0:primary 1:slotless,missing 2:replica-of-1", 1, 0);
    live(&mut snapshot, 2).keys = 5;
    assert_eq!(resets(&snapshot), ["reset 2"]);
    mislead(&mut snapshot, 2, |view| view.peers.get_mut(&node(1)).unwrap().slots = SlotSet::all());
    assert_eq!(resets(&snapshot), NOTHING);
}

#[test]
fn a_predecessor_that_is_never_told_yields_to_its_silent_successors_replica() {
    let mut snapshot = cluster("0:primary 1:slotless,missing 2:replica-of-1,syncing", 1, 1);
    live(&mut snapshot, 2).keys = 5;
    mislead(&mut snapshot, 2, |view| view.peers.get_mut(&node(1)).unwrap().slots = SlotSet::all());
    assert!(!has(&plan(&snapshot), Reason::PrimaryDown));
    mislead(&mut snapshot, 0, |view| view.peers.get_mut(&node(1)).unwrap().follows = Some(node(0)));
    assert!(has(&plan(&snapshot), Reason::PrimaryDown));
    ask_for_failover(&mut snapshot, 1, 2);
    assert!(steps(&snapshot).contains(&"takeover 1>2".into()));
}

#[test]
fn a_predecessor_moves_no_slots_that_a_replica_credits_to_its_silent_successor() {
    let mut snapshot = cluster("0:primary 1:primary 2:replica-of-0 3:slotless,missing,index=9", 1, 1);
    assert_eq!(moves(&snapshot), ["move 8192 1>0"]);
    let slots = snapshot.nodes[&node(1)].slots.clone();
    mislead(&mut snapshot, 2, |view| view.peers.get_mut(&node(3)).unwrap().slots = slots);
    assert_eq!(moves(&snapshot), NOTHING);
}

#[test]
fn a_successor_that_is_first_seen_while_it_is_away_is_recorded_as_the_heir() {
    let mut snapshot = cluster("0:primary 1:slotless,missing 2:primary,missing", 2, 0);
    record_of(&mut snapshot).nodes.get_mut(&node(2)).unwrap().shard = node(1);
    assert_eq!(plan(&snapshot).record.unwrap().nodes[&node(1)].shard, node(2));
}

#[test]
fn a_replica_that_missed_a_failover_can_take_over_when_the_successor_is_gone() {
    let mut snapshot = cluster("0:primary,missing 1:replica-of-0,missing 2:replica-of-1,syncing", 1, 0);
    live(&mut snapshot, 2).keys = 5;
    assert!(has(&plan(&snapshot), Reason::PrimaryDown));
    ask_for_failover(&mut snapshot, 1, 2);
    assert_eq!(steps(&snapshot), ["takeover 1>2"]);

    let mut snapshot = cluster("0:primary,missing 1:replica-of-0,syncing 2:replica-of-1,syncing", 1, 0);
    live(&mut snapshot, 2).keys = 5;
    ask_for_failover(&mut snapshot, 1, 2);
    assert_eq!(steps(&snapshot), ["takeover 1>2"]);
}

#[test]
fn an_heir_is_given_only_the_slots_that_are_known_to_have_come_to_its_shard() {
    let mut snapshot = cluster("0:primary,missing 1:primary 2:primary", 2, 0);
    record_of(&mut snapshot).nodes.get_mut(&node(1)).unwrap().shard = node(0);
    assert_eq!(steps(&snapshot), NOTHING);
    record_move(&mut snapshot, 2, 0, "0-99");
    assert_eq!(steps(&snapshot), ["assign 100 1"]);
    mislead(&mut snapshot, 1, |view| {
        let taken = view.peers.get_mut(&node(0)).unwrap().slots.take(200);
        let source = view.peers.get_mut(&node(2)).unwrap();
        source.slots = source.slots.union(&taken);
    });
    assert!(steps(&snapshot).contains(&"assign 200 1".into()));
}

#[test]
fn a_takeover_that_brought_no_slots_back_is_not_reported_as_done() {
    let mut snapshot = cluster("0:primary,missing 1:replica-of-0,syncing 2:slotless", 1, 1);
    record_of(&mut snapshot).nodes.get_mut(&node(2)).unwrap().shard = node(0);
    live(&mut snapshot, 2).keys = 5;
    ask_for_failover(&mut snapshot, 1, 2);
    assert!(matches!(plan(&snapshot).answer, Some(Answer::Refused(why)) if why.contains("attache recover")));
    accept_losses(&mut snapshot);
    assert_eq!(steps(&snapshot), ["assign 16384 2"]);
}

#[test]
fn a_replica_that_is_linked_to_another_answering_node_does_not_prove_its_primary_alive() {
    let mut snapshot = cluster("0:primary,missing 1:replica-of-0 2:empty", 1, 1);
    snapshot.absent.get_mut(&node(0)).unwrap().why = Absence::Refused;
    ask_for_failover(&mut snapshot, 0, 1);
    assert!(matches!(plan(&snapshot).answer, Some(Answer::Refused(_))));
    live(&mut snapshot, 1).upstream = "n2:7000".parse().ok();
    assert!(steps(&snapshot).contains(&"takeover 0>1".into()));
}

#[test]
fn a_predecessor_hands_nothing_over_while_a_node_outside_the_record_remembers_its_successor() {
    let mut snapshot = cluster("0:primary,leaving 1:replica-of-0 2:slotless,missing 3:empty", 1, 1);
    snapshot.absent.get_mut(&node(2)).unwrap().since = Duration::ZERO;
    assert!(steps(&snapshot).contains(&"plain 0>1".into()));
    let row = snapshot.nodes[&node(0)].view.peers[&node(2)].clone();
    let successor = Peer { slots: SlotSet::all(), epoch: 9, ..row };
    mislead(&mut snapshot, 3, |view| drop(view.peers.insert(node(2), successor)));
    assert!(!steps(&snapshot).contains(&"plain 0>1".into()));
}

#[test]
fn the_record_keeps_the_heir_of_a_primary_that_is_back_and_has_not_heard_of_it() {
    let mut snapshot = cluster("0:slotless 1:primary", 1, 1);
    record_of(&mut snapshot).nodes.get_mut(&node(0)).unwrap().shard = node(1);
    let recorded_shard = |snapshot: &Snapshot| plan(snapshot).record.map_or(node(1), |next| next.nodes[&node(0)].shard);
    assert_eq!(recorded_shard(&snapshot), node(0));
    live(&mut snapshot, 0).slots = SlotSet::all();
    live(&mut snapshot, 1).epoch = 9;
    assert_eq!(recorded_shard(&snapshot), node(1));
    live(&mut snapshot, 0).epoch = 10;
    assert_eq!(recorded_shard(&snapshot), node(0));
}

#[test]
fn the_replica_of_a_silent_primary_does_not_follow_a_rival_of_the_same_epoch() {
    let mut snapshot = cluster("0:primary 1:slotless,missing 2:replica-of-1,syncing", 1, 1);
    record_of(&mut snapshot).nodes.get_mut(&node(1)).unwrap().shard = node(0);
    live(&mut snapshot, 2).keys = 5;
    mislead(&mut snapshot, 2, |view| {
        let rival = view.peers.get_mut(&node(1)).unwrap();
        (rival.slots, rival.epoch) = (SlotSet::all(), 7);
    });
    let follows = |snapshot: &Snapshot| steps(snapshot).contains(&"2 follows 0".into());
    live(&mut snapshot, 0).epoch = 8;
    assert!(follows(&snapshot));
    live(&mut snapshot, 0).epoch = 7;
    assert!(!follows(&snapshot));
    let mut surplus = snapshot.clone();
    mislead(&mut surplus, 0, |view| view.peers.get_mut(&node(0)).unwrap().epoch = 7);
    surplus.spec.good = Some(Spec::new(1, 0).unwrap());
    assert_eq!(resets(&surplus), NOTHING);
    outwait(&mut snapshot);
    outwait(&mut surplus);
    assert!(follows(&snapshot));
    assert_eq!(resets(&surplus), ["reset 2"]);
}

#[test]
fn a_dead_source_that_keeps_its_target_down_is_forgotten_once_the_marks_name_its_predecessor() {
    let mut snapshot = cluster("0:primary 1:primary 2:slotless,missing", 2, 0);
    let open: SlotSet = "0-99".parse().unwrap();
    record_move(&mut snapshot, 2, 1, "0-99");
    live(&mut snapshot, 0).migrating.insert(node(1), open.clone());
    outwait(&mut snapshot);
    let forgets = |snapshot: &Snapshot| steps(snapshot).contains(&"forget 2".into());
    assert!(!forgets(&snapshot));
    mislead(&mut snapshot, 1, |view| {
        let slots = std::mem::take(&mut view.peers.get_mut(&node(0)).unwrap().slots);
        view.peers.get_mut(&node(2)).unwrap().slots = slots;
    });
    assert!(forgets(&snapshot));
    live(&mut snapshot, 1).importing.insert(node(2), open);
    assert!(!forgets(&snapshot));
}

#[test]
fn a_dead_primarys_agent_looks_again_while_its_only_replica_is_slow() {
    let last = View::clone(&cluster("0:primary 1:replica-of-0", 1, 1).nodes[&node(0)].view);
    let mut snapshot = cluster("0:primary,missing 1:replica-of-0,missing", 1, 1);
    snapshot.absent.get_mut(&node(1)).unwrap().why = Absence::Silent;
    assert!(local::may_be_needed(&snapshot, node(0), &last) && local::may_have_heir(&snapshot, node(0), &last));
    snapshot.absent.get_mut(&node(1)).unwrap().why = Absence::Refused;
    assert!(!local::may_be_needed(&snapshot, node(0), &last));
}

#[test]
fn a_dead_source_is_remembered_while_its_target_has_no_successor() {
    let mut snapshot = cluster("0:primary 1:primary,missing 2:slotless,missing 3:replica-of-1,syncing", 2, 1);
    mislead(&mut snapshot, 3, |view| {
        let slots = std::mem::take(&mut view.peers.get_mut(&node(0)).unwrap().slots);
        view.peers.get_mut(&node(2)).unwrap().slots = slots;
    });
    outwait(&mut snapshot);
    assert!(steps(&snapshot).contains(&"forget 2".into()));
    record_move(&mut snapshot, 2, 1, "0-99");
    assert!(!steps(&snapshot).contains(&"forget 2".into()));
}

#[test]
fn a_replica_that_credits_a_dead_predecessor_is_short_of_votes() {
    let mut snapshot = cluster("0:primary 1:primary 2:primary,missing 3:replica-of-2 4:slotless,missing", 3, 1);
    assert!(!has(&plan(&snapshot), Reason::NoQuorum));
    mislead(&mut snapshot, 3, |view| {
        let slots = std::mem::take(&mut view.peers.get_mut(&node(0)).unwrap().slots);
        view.peers.get_mut(&node(4)).unwrap().slots = slots;
    });
    let conditions = plan(&snapshot).conditions;
    let short = conditions.iter().find(|condition| condition.reason == Reason::NoQuorum).unwrap();
    assert!(short.message.contains("knows too few of the live primaries"), "{short:?}");
}
