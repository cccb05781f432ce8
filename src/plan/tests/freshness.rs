//! No replica is promoted, and none made to drop its data, on what is only assumed.

use super::scenario::*;
use crate::diagnose::plan_and_explain as plan;
use crate::model::{
    Absence, Answer, Holding, Link, OnDataLoss, ProcessId, Reason, Restart, Role, ShardState, Snapshot, Start, Stream,
};

const THREE: &str = "0:primary 1:primary 2:primary 3:replica-of-0";

/// Node 0 has started again with so many keys. Its replica has 1,000, and dials the old address.
fn restarted_with(keys: u64) -> Snapshot {
    let mut snapshot = after(THREE, THREE, 3, 1);
    restart(&mut snapshot, 0);
    let primary = live(&mut snapshot, 0);
    (primary.keys, primary.health.most_keys_at_start, primary.stream.id) = (keys, keys, "new".into());
    let replica = live(&mut snapshot, 3);
    (replica.role, replica.keys) = (Role::Replica { of: node(0), link: Link::Syncing }, 1_000);
    (replica.upstream, replica.stream.id, replica.offset) = ("old:7000".parse().ok(), "old".into(), 500);
    snapshot
}

#[test]
fn a_replica_is_pointed_only_at_a_primary_that_has_gone_on_from_its_data() {
    assert_eq!(steps(&restarted_with(990)), ["3 follows 0"]);
    assert_eq!(steps(&restarted_with(0)), NOTHING);

    for (saved_at, expected) in [(500, &["3 follows 0"][..]), (499, &[])] {
        let mut snapshot = restarted_with(1_000);
        live(&mut snapshot, 0).stream = Stream { id: "new".into(), parent: Some(("old".into(), saved_at)) };
        assert_eq!(steps(&snapshot), expected);
    }

    // Its agent saw it empty, before clients filled it.
    let mut filled = restarted_with(990);
    filled.members[0].start = Some(Start { process: ProcessId::of(live(&mut filled, 0)), keys: 0 });
    assert_eq!(steps(&filled), NOTHING);

    // No agent has told, but it says so itself.
    let mut filled = restarted_with(990);
    live(&mut filled, 0).health.most_keys_at_start = 0;
    assert_eq!(steps(&filled), NOTHING);

    let mut shrunk = restarted_with(200);
    assert_eq!(steps(&shrunk), NOTHING);
    record_of(&mut shrunk).nodes.get_mut(&node(3)).unwrap().holding = Holding::Unknown;
    assert_eq!(steps(&shrunk), ["3 follows 0"]);

    let mut expired = restarted_with(0);
    live(&mut expired, 0).health.most_keys_at_start = 1_000;
    assert_eq!(steps(&expired), ["3 follows 0"]);
}

#[test]
fn the_two_are_kept_apart_however_the_primary_fills_up_and_until_the_operator_chooses() {
    let mut snapshot = restarted_with(0);
    store(&mut snapshot);
    live(&mut snapshot, 0).keys = 5_000;
    mislead(&mut snapshot, 3, |view| view.peers.get_mut(&node(0)).unwrap().connected = false);
    assert_eq!(steps(&snapshot), NOTHING);
    assert!(condition(&snapshot, Reason::StalePrimary).remedy.contains("`attache failover n3:7000`"));
    assert_eq!(plan(&snapshot).shards[0].state, ShardState::Stale);

    ask_for_failover(&mut snapshot, 0, 3);
    assert_eq!(steps(&snapshot), ["takeover 0>3"]);

    ask_for_failover(&mut snapshot, 0, 0);
    assert_eq!(plan(&snapshot).answer, Some(Answer::Done));
    store(&mut snapshot);
    snapshot.request = None;
    assert_eq!(steps(&snapshot), ["meet 0"]);
}

#[test]
fn a_replica_that_was_frozen_is_not_believed_that_it_is_in_sync() {
    let mut snapshot = restarted_with(0);
    live(&mut snapshot, 3).role = Role::Replica { of: node(0), link: Link::InSync };
    store(&mut snapshot);
    live(&mut snapshot, 3).role = Role::Replica { of: node(0), link: Link::Broken };
    assert_eq!(steps(&snapshot), NOTHING);
    assert!(has(&plan(&snapshot), Reason::StalePrimary));
}

#[test]
fn an_earlier_primary_is_not_introduced_to_a_successor_that_has_started_again_empty() {
    for (keys, expected) in [(1_000, true), (0, false)] {
        let mut snapshot = restarted_with(keys);
        claim(&mut snapshot, 0, "0-5461", 9);
        let earlier = live(&mut snapshot, 3);
        (earlier.role, earlier.slots) = (Role::Primary, "0-5461".parse().unwrap());
        for _ in 0..2 {
            assert_eq!(steps(&snapshot).iter().any(|step| step.starts_with("meet")), expected);
            assert_eq!(has(&plan(&snapshot), Reason::StalePrimary), !expected);
            store(&mut snapshot);
        }
    }
}

#[test]
fn a_leader_that_has_not_seen_the_primary_leaves_its_replica_to_redis() {
    let mut snapshot = after(THREE, "0:primary,missing 1:primary 2:primary 3:replica-of-0", 3, 1);
    kill(&mut snapshot, 0);
    assert_eq!(steps(&snapshot), ["force 0>3"]);
    snapshot.absent.get_mut(&node(0)).unwrap().offset = None;
    assert_eq!(steps(&snapshot), NOTHING);
    assert!(condition(&snapshot, Reason::PrimaryDown).remedy.starts_with("Redis elects it"));
}

#[test]
fn a_refused_connection_proves_no_death_while_a_replica_has_its_link() {
    let mut snapshot = after(THREE, "0:primary,missing 1:primary 2:primary 3:replica-of-0", 3, 1);
    snapshot.absent.get_mut(&node(0)).unwrap().why = Absence::Refused;
    outwait(&mut snapshot);
    assert_eq!((crashed(&snapshot, 0), steps(&snapshot)), (None, Vec::new()));
    kill(&mut snapshot, 0);
    assert_eq!(crashed(&snapshot, 0).as_deref(), Some("force 0>3"));

    // Only its client port is refused.
    for viewers in [&[3][..], &[1, 2]] {
        let mut heard = snapshot.clone();
        for viewer in viewers {
            mislead(&mut heard, *viewer, |view| {
                let row = view.peers.get_mut(&node(0)).unwrap();
                (row.connected, row.failed) = (true, false);
            });
        }
        assert!(crashed(&heard, 0).is_none() && steps(&heard).iter().all(|step| step.starts_with("meet")));
    }
}

#[test]
fn a_primary_that_has_started_again_empty_or_from_a_dump_keeps_its_slots_while_its_replica_is_away() {
    for (keys, is_appending, expected) in [(100, true, &["move 8192 1>0"][..]), (100, false, &[]), (0, true, &[])] {
        let mut snapshot =
            after("0:primary 1:primary 2:replica-of-1", "0:primary 1:primary 2:replica-of-1,missing", 1, 0);
        snapshot.absent.get_mut(&node(2)).unwrap().why = Absence::Loading;
        restart(&mut snapshot, 1);
        live(&mut snapshot, 1).health.most_keys_at_start = keys;
        live(&mut snapshot, 1).health.is_appending = is_appending;
        assert_eq!(moves(&snapshot), expected);
        store(&mut snapshot);
        assert_eq!(moves(&snapshot), expected);
    }
}

#[test]
fn a_replica_with_writes_that_its_primary_had_lost_is_kept_when_a_stop_has_moved_the_slots() {
    for (keys, from_dump, on_data_loss, is_kept) in [
        (100, false, OnDataLoss::Wait, false),
        (100, true, OnDataLoss::Wait, true),
        (0, false, OnDataLoss::Wait, true),
        (0, false, OnDataLoss::Recreate, false),
    ] {
        let mut before = cluster("0:primary 1:slotless 2:replica-of-1,syncing", 1, 0);
        store(&mut before);
        let restart = Restart { keys, was_behind: false, from_dump };
        record_of(&mut before).nodes.get_mut(&node(2)).unwrap().primary_restart = Some(restart);
        let mut away = cluster("0:primary 1:slotless,missing 2:replica-of-1,missing", 1, 0);
        (away.record, away.absent.get_mut(&node(2)).unwrap().why) = (before.record, Absence::Loading);
        (0..2).for_each(|_| store(&mut away));
        // If it is forgotten meanwhile, this has it refused when it returns.
        assert_eq!(record_of(&mut away).nodes[&node(2)].carried_on, !restart.may_have_lost_writes());

        let mut snapshot =
            Snapshot { record: away.record, ..cluster("0:primary 1:slotless,missing 2:replica-of-1,syncing", 1, 0) };
        snapshot.spec.good.as_mut().unwrap().on_data_loss = on_data_loss;
        (live(&mut snapshot, 2).keys, live(&mut snapshot, 2).stream.id) = (150, "old".into());
        store(&mut snapshot);
        assert_eq!(resets(&snapshot).contains(&"reset 2".to_owned()), !is_kept);
        assert_eq!(has(&plan(&snapshot), Reason::NodeRefused), is_kept);
    }
}
