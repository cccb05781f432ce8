//! Which replica is promoted unasked, and how.

use std::time::Duration;

use super::scenario::{
    NOTHING, accept_losses, after, ask_for_failover, cluster, condition, crashed, kill, live, mislead, node, outwait,
    record_move, steps,
};
use crate::diagnose::plan_and_explain as plan;
use crate::model::{Absence, Answer, Candidacy, Link, Reason, Role, SlotSet, Snapshot, Step, View};
use crate::plan::promotion::local::{self, Decision};
use crate::plan::safety::Waiting;

const THREE: &str = "0:primary 1:primary 2:primary 3:replica-of-0";

fn with_a_dead_primary() -> Snapshot {
    let mut snapshot = after(THREE, &THREE.replace("0:primary", "0:primary,missing"), 3, 1);
    kill(&mut snapshot, 0);
    snapshot
}

#[test]
fn a_replica_that_redis_would_not_let_stand_or_that_was_not_in_sync_waits_for_the_operator() {
    let (fit, seconds) = (Candidacy::default(), Duration::from_secs);
    assert_eq!(
        (steps(&with_a_dead_primary()), crashed(&with_a_dead_primary(), 0)),
        (vec!["force 0>3".into()], Some("force 0>3".into()))
    );
    for (candidacy, settled, words) in [
        (Candidacy { forbidden: true, ..fit }, 0, "cluster-replica-no-failover"),
        (Candidacy { data_age: seconds(67), ..fit }, 0, "lost its link about 1m 10s before"),
        (Candidacy { data_age: seconds(2), valid_for: Some(seconds(1)), ..fit }, 0, "cluster-replica-validity-factor"),
        (fit, 1, "had not received"),
    ] {
        let mut snapshot = with_a_dead_primary();
        live(&mut snapshot, 3).candidacy = candidacy;
        snapshot.absent.get_mut(&node(0)).unwrap().offset = Some(settled);
        assert_eq!((steps(&snapshot), crashed(&snapshot, 0)), (vec![], None));
        let down = condition(&snapshot, Reason::PrimaryDown);
        assert!(down.message.contains(words) && down.remedy.contains("`attache failover n3:7000`"), "{down}");
        ask_for_failover(&mut snapshot, 0, 3);
        assert_eq!(steps(&snapshot), ["takeover 0>3"]);
    }
}

#[test]
fn the_spec_chooses_an_outdated_replica_after_the_grace_period() {
    let mut snapshot = with_a_dead_primary();
    live(&mut snapshot, 3).candidacy.data_age = Duration::from_secs(600);
    outwait(&mut snapshot);
    assert_eq!(steps(&snapshot), NOTHING);
    accept_losses(&mut snapshot);
    assert_eq!(steps(&snapshot), ["takeover 0>3"]);
}

#[test]
fn only_a_stop_hands_over_to_a_replica_that_may_not_stand_and_only_if_there_is_no_other() {
    let mut snapshot = cluster("0:primary,leaving 1:replica-of-0 2:replica-of-0", 1, 2);
    live(&mut snapshot, 1).candidacy.forbidden = true;
    assert_eq!(steps(&snapshot), ["held 0>2"]);
    live(&mut snapshot, 2).candidacy.forbidden = true;
    assert_eq!(steps(&snapshot), ["held 0>1"]);

    let mut surplus = cluster("0:replica-of-1 1:primary", 1, 0);
    live(&mut surplus, 0).candidacy.forbidden = true;
    assert_eq!(steps(&surplus), NOTHING);
    assert!(condition(&surplus, Reason::ReplicasMissing).remedy.contains("attache failover"));
}

#[test]
fn primaries_that_die_together_are_succeeded_together() {
    let mut snapshot = cluster(
        "0:primary,missing 1:primary,missing 2:primary 3:primary 4:primary 5:replica-of-0 6:replica-of-1",
        5,
        2,
    );
    [0, 1].into_iter().for_each(|index| kill(&mut snapshot, index));
    assert_eq!(steps(&snapshot), ["takeover 0>5", "takeover 1>6"]);
}

#[test]
fn a_replica_that_has_copied_a_stranger_at_its_primarys_address_is_no_heir() {
    let mut snapshot = cluster("0:primary,missing 1:replica-of-0 2:replica-of-0", 1, 2);
    snapshot.absent.get_mut(&node(0)).unwrap().why = Absence::Replaced;
    live(&mut snapshot, 2).role = Role::Replica { of: node(0), link: Link::Broken };
    assert_eq!(crashed(&snapshot, 0).unwrap(), "takeover 0>2");

    let mut snapshot = cluster("0:primary,missing 1:replica-of-0", 1, 1);
    snapshot.absent.get_mut(&node(0)).unwrap().why = Absence::Replaced;
    condition(&snapshot, Reason::SlotsUnavailable);
}

#[test]
fn a_replica_does_not_take_over_slots_that_may_have_gone_to_a_target_that_is_down() {
    let mut snapshot =
        after("0:primary 1:primary 2:replica-of-0", "0:primary,missing 1:primary,missing 2:replica-of-0", 2, 1);
    [0, 1].into_iter().for_each(|index| kill(&mut snapshot, index));
    let mut last = View::clone(&snapshot.nodes[&node(2)].view);
    assert!(matches!(local::crashed(&snapshot, node(0), &last), Decision::Take(_)));
    let moved = last.peers.get_mut(&node(0)).unwrap().slots.take(100);
    let target = last.peers.get_mut(&node(1)).unwrap();
    (target.slots, target.epoch) = (moved, 9);
    assert!(matches!(local::crashed(&snapshot, node(0), &last), Decision::Wait(Waiting::WouldTakeSlotsBack { .. })));
    record_move(&mut snapshot, 0, 1, "0-99");
    assert_eq!(crashed(&snapshot, 0), None);
}

#[test]
fn a_voter_that_joined_after_a_primary_died_does_not_hold_up_its_takeover() {
    let mut snapshot = cluster("0:primary,missing 1:primary 2:replica-of-0,syncing", 2, 1);
    ask_for_failover(&mut snapshot, 0, 2);
    mislead(&mut snapshot, 1, |view| view.peers.get_mut(&node(0)).unwrap().slots = SlotSet::default());
    assert_eq!(steps(&snapshot), ["takeover 0>2"]);
}

#[test]
fn a_replica_that_would_claim_another_shards_slots_is_promoted_without_them() {
    let promoted_with = |snapshot: &Snapshot| {
        plan(snapshot).steps.into_iter().find_map(|planned| match planned.step {
            Step::Promote { slots, .. } => Some(slots.to_string()),
            _ => None,
        })
    };
    let mut snapshot = with_a_dead_primary();
    ask_for_failover(&mut snapshot, 0, 3);
    mislead(&mut snapshot, 3, |view| view.peers.get_mut(&node(0)).unwrap().slots = "0-5999".parse().unwrap());
    live(&mut snapshot, 1).epoch = 9;
    assert_eq!(promoted_with(&snapshot).unwrap(), "0-5461");
    // Unless their owner was giving them to the dead primary, and only missed the end of the move.
    live(&mut snapshot, 1).migrating.insert(node(0), "5462-5999".parse().unwrap());
    assert_eq!(promoted_with(&snapshot).unwrap(), "0-5999");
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
fn a_dead_primarys_agent_looks_again_while_its_only_replica_is_slow() {
    // A new replica is in sync before its primary's view shows whom it follows.
    for follows in [Some(node(0)), None, Some(node(7))] {
        let mut last = View::clone(&cluster("0:primary 1:replica-of-0", 1, 1).nodes[&node(0)].view);
        last.peers.get_mut(&node(1)).unwrap().follows = follows;
        let mut snapshot = cluster("0:primary,missing 1:replica-of-0,missing", 1, 1);
        kill(&mut snapshot, 0);
        assert!(matches!(local::crashed(&snapshot, node(0), &last), Decision::Wait(_)), "{follows:?}");
        kill(&mut snapshot, 1);
        assert!(!matches!(local::crashed(&snapshot, node(0), &last), Decision::Wait(_)), "{follows:?}");
    }
}

#[test]
fn a_replica_that_still_lists_a_dead_predecessor_is_short_of_votes() {
    let mut snapshot = cluster("4:slotless,missing 0:primary 1:primary 2:primary,missing 3:replica-of-2", 3, 1);
    condition(&snapshot, Reason::PrimaryDown);
    mislead(&mut snapshot, 3, |view| {
        let slots = std::mem::take(&mut view.peers.get_mut(&node(0)).unwrap().slots);
        view.peers.get_mut(&node(4)).unwrap().slots = slots;
    });
    assert!(condition(&snapshot, Reason::NoQuorum).message.contains("knows too few of the live primaries"));
}

#[test]
fn a_primary_that_has_not_heard_of_its_successor_keeps_its_replicas() {
    let mut snapshot = cluster("0:slotless 1:primary 2:replica-of-0", 1, 2);
    assert!(steps(&snapshot).contains(&"reset 2".into()));
    (live(&mut snapshot, 1).epoch, live(&mut snapshot, 0).slots) = (9, SlotSet::all());
    assert!(!steps(&snapshot).contains(&"reset 2".into()));
}

#[test]
fn the_successor_in_the_status_is_a_replica_that_stays() {
    let mut snapshot = cluster("0:primary 1:replica-of-0,v=8 2:replica-of-0", 1, 2);
    assert_eq!(plan(&snapshot).shards[0].successor, Some(node(2)));
    snapshot.spec.good.as_mut().unwrap().replicas = 1;
    assert_eq!(plan(&snapshot).shards[0].successor, Some(node(1)));
}
