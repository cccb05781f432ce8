//! Snapshots taken between two events, and what Redis leaves behind when it misses one.

use super::scenario::{NOTHING, cluster, has, live, mislead, moves, node, outwait, record_of, resets, steps};
use crate::diagnose::plan_and_explain as plan;
use crate::model::{Absence, Node, Reason, Snapshot, Step};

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
    live(&mut snapshot, 1).upstream = "n0:6000".parse().ok();
    assert_eq!(steps(&snapshot), ["1 follows 0"]);
    live(&mut snapshot, 0).attached = 1;
    assert_eq!(steps(&snapshot), NOTHING);
}

#[test]
fn the_newcomer_of_a_trade_stays_and_its_partner_goes() {
    let text = "0:primary,host=a 1:primary,host=b 2:primary,host=a 3:replica-of-1,host=c 4:replica-of-1,host=a,syncing";
    assert_eq!(resets(&cluster(text, 3, 2)), ["reset 3"]);
}

#[test]
fn a_forgotten_replica_is_taken_back_though_its_primary_has_become_a_replica_too() {
    let mut snapshot = cluster("0:primary 1:replica-of-0", 1, 1);
    let earlier = cluster("0:replica-of-1 1:primary 2:replica-of-1,syncing", 1, 2);
    snapshot.nodes.insert(node(2), Node { keys: 5, ..earlier.nodes[&node(2)].clone() });
    snapshot.members = earlier.members;
    assert_eq!(steps(&snapshot), ["reset 2"]);
}

#[test]
fn a_newcomer_trades_no_places_while_two_shards_lack_a_replica() {
    let text = "0:primary,host=a 1:primary,host=a 2:primary,host=b 3:replica-of-2,host=c 4:slotless,host=a 5:slotless";
    let mut snapshot = cluster(text, 3, 3);
    live(&mut snapshot, 5).keys = 1;
    assert!(matches!(steps(&snapshot)[0].as_str(), "4 follows 0" | "4 follows 1"));
}

#[test]
fn spares_that_know_of_no_cluster_do_not_call_it_drained() {
    assert!(!plan(&cluster("6:empty 7:empty", 2, 2)).drained);
    assert!(plan(&cluster("0:empty 2:empty", 2, 2)).drained);
}

#[test]
fn in_an_upgrade_a_new_shard_is_led_by_its_older_server() {
    assert_eq!(steps(&cluster("0:primary 1:replica-of-0 2:slotless,v=8 3:slotless", 2, 2)), ["2 follows 3"]);
    assert_eq!(resets(&cluster("0:primary 1:replica-of-0 2:slotless,v=8 3:replica-of-2,syncing", 2, 2)), ["reset 3"]);
}

#[test]
fn a_node_that_another_hears_again_is_not_forgotten() {
    let mut snapshot = cluster("0:primary 1:replica-of-0 2:replica-of-0,missing", 1, 1);
    assert_eq!(steps(&snapshot), ["forget 2"]);
    mislead(&mut snapshot, 1, |view| {
        let row = view.peers.get_mut(&node(2)).unwrap();
        (row.connected, row.failed) = (true, false);
    });
    assert_eq!(steps(&snapshot), NOTHING);
}

#[test]
fn an_odd_replica_is_not_released_only_to_be_seated_where_it_was() {
    let text = "1:primary,host=e 2:primary,host=b 0:replica-of-1,host=c 3:replica-of-2,host=g 4:replica-of-1,host=b \
                5:replica-of-1,host=b 6:replica-of-2,host=g";
    assert_eq!(resets(&cluster(text, 2, 5)), NOTHING);
}

#[test]
fn a_replica_that_is_too_old_to_sync_is_named_and_is_the_one_to_go() {
    let text = "0:primary,v=8,host=a 1:replica-of-0,v=8,host=a 2:replica-of-0,syncing 3:slotless";
    let snapshot = cluster(text, 2, 2);
    assert!(has(&plan(&snapshot), Reason::VersionOrder));
    assert_eq!(resets(&snapshot), ["reset 2"]);
}

#[test]
fn two_newcomers_that_have_heard_from_nobody_are_not_introduced_to_each_other() {
    let mut snapshot = cluster("0:primary 1:empty 2:empty", 1, 2);
    *record_of(&mut snapshot) = plan(&snapshot).record.unwrap();
    let are_introduced = |snapshot: &Snapshot| {
        let meets = |step: &Step| matches!(step, Step::Meet { from, to } if ![*from, *to].contains(&node(0)));
        plan(snapshot).steps.iter().any(|planned| meets(&planned.step))
    };
    assert!(are_introduced(&snapshot));
    [1, 2].into_iter().for_each(|index| live(&mut snapshot, index).current_epoch = 0);
    assert!(!are_introduced(&snapshot));
}

#[test]
fn nothing_is_drained_while_a_high_index_has_slots_and_no_agent() {
    assert!(plan(&cluster("0:primary 1:primary,missing 2:spare", 2, 0)).drained);
    assert!(!plan(&cluster("0:primary 1:empty 2:primary,missing", 2, 0)).drained);
    assert!(plan(&cluster("0:primary 2:primary", 2, 0)).drained);
    assert!(!plan(&cluster("0:primary 2:primary,agentless", 2, 0)).drained);
}

#[test]
fn a_founder_that_is_lost_after_the_spec_was_lowered_leaves_its_slots_to_another() {
    let founding = plan(&cluster("0:empty 1:empty", 2, 0)).record.unwrap();
    let mut snapshot = cluster("0:primary 1:primary,missing", 2, 0);
    *record_of(&mut snapshot) = founding;
    mislead(&mut snapshot, 0, |view| drop(view.peers.remove(&node(1))));
    outwait(&mut snapshot);
    assert_eq!(steps(&snapshot), NOTHING);
    snapshot.spec.good.as_mut().unwrap().primaries = 1;
    assert_eq!(steps(&snapshot), ["assign 8192 0"]);
}

#[test]
fn a_silent_replica_counts_as_a_copy_of_slots_to_be_moved_while_any_node_hears_it() {
    let staying = "0:primary 1:primary 2:replica-of-0,syncing 3:replica-of-1,syncing";
    let mut snapshot = cluster(&format!("{staying} 4:primary 5:replica-of-4,missing"), 2, 2);
    snapshot.absent.get_mut(&node(5)).unwrap().why = Absence::Silent;
    let judge = |snapshot: &mut Snapshot, viewer, is_heard: bool| {
        mislead(snapshot, viewer, |view| {
            let row = view.peers.get_mut(&node(5)).unwrap();
            (row.connected, row.failed, row.suspected) = (is_heard, !is_heard, false);
        });
    };
    (0..5).for_each(|viewer| judge(&mut snapshot, viewer, false));
    assert_eq!(moves(&snapshot).len(), 2);
    judge(&mut snapshot, 4, true);
    assert_eq!(moves(&snapshot), NOTHING);
}
