//! Moves that were cut off.

use super::scenario::{
    NOTHING, after, ask_for_failover, claim, cluster, has, kill, live, mislead, moves, node, outwait, record_move,
    record_of, restart, steps, store,
};
use crate::diagnose::plan_and_explain as plan;
use crate::model::{Absence, Direction, Flavor, Node, Reason, Room, Snapshot, Transfer, TransferKind, Version};

#[test]
fn no_keys_are_moved_to_a_primary_that_has_not_heard_of_its_successor() {
    let mut snapshot = cluster("0:primary 1:primary 2:slotless", 2, 1);
    live(&mut snapshot, 0).migrating.insert(node(1), "7".parse().unwrap());
    assert!(steps(&snapshot).contains(&"move 1 0>1".into()));
    let slots = snapshot.nodes[&node(1)].slots.clone();
    let successor = live(&mut snapshot, 2);
    (successor.slots, successor.epoch) = (slots, 9);
    assert!(!steps(&snapshot).contains(&"move 1 0>1".into()));
}

#[test]
fn a_forgotten_target_loses_its_marks_before_it_is_reset() {
    let mut snapshot = cluster("0:primary", 1, 0);
    let earlier = cluster("0:primary 1:slotless", 1, 1);
    let importing = [(node(0), "7".parse().unwrap())].into();
    snapshot.nodes.insert(node(1), Node { importing, ..earlier.nodes[&node(1)].clone() });
    snapshot.members = earlier.members;
    assert_eq!(steps(&snapshot), ["clear 1"]);
}

#[test]
fn a_move_sees_that_its_source_was_succeeded_though_the_source_does_not() {
    let own = cluster("0:primary 1:primary 2:replica-of-0", 2, 1).nodes[&node(0)].view.clone();
    assert!(!own.shows_successor(node(0), &own));
    let later = cluster("0:slotless 1:primary 2:primary", 2, 1);
    assert!(later.nodes[&node(1)].view.shows_successor(node(0), &own));
}

#[test]
fn keys_from_an_old_dump_are_discarded_and_those_of_a_move_are_kept() {
    let mut snapshot = cluster("0:primary 1:primary", 2, 0);
    live(&mut snapshot, 1).importing.insert(node(0), "7-8".parse().unwrap());
    assert_eq!(steps(&snapshot), ["move 2 0>1"]);
    // CONFIG RESETSTAT does as much.
    live(&mut snapshot, 1).has_received = false;
    assert_eq!(steps(&snapshot), ["move 2 0>1"]);
    restart(&mut snapshot, 1);
    assert_eq!(steps(&snapshot), ["discard 2 1"]);
    for (flavor, major, minor, step) in [
        (Flavor::Valkey, 7, 2, "discard 2 1"),
        (Flavor::Valkey, 8, 0, "move 2 0>1"),
        (Flavor::Redis, 8, 8, "move 2 0>1"),
    ] {
        let mut snapshot = snapshot.clone();
        live(&mut snapshot, 1).version = Version { flavor, major, minor, patch: 0 };
        assert_eq!(steps(&snapshot), [step], "{flavor:?} {major}");
    }
    record_move(&mut snapshot, 0, 1, "7");
    assert_eq!(steps(&snapshot), ["discard 1 1"]);
    live(&mut snapshot, 0).migrating.insert(node(1), "8".parse().unwrap());
    assert_eq!(steps(&snapshot), ["move 1 0>1"]);

    let mut snapshot = cluster("0:primary 1:primary 9:replica-of-0,missing", 2, 1);
    restart(&mut snapshot, 1);
    let target = live(&mut snapshot, 1);
    (target.has_received, target.importing) = (false, [(node(9), "7".parse().unwrap())].into());
    assert_eq!(moves(&snapshot), ["move 1 0>1"]);
}

#[test]
fn a_repair_is_recorded_while_it_waits_and_outlives_a_failover_of_its_source() {
    let mut snapshot = cluster("0:primary 1:primary", 2, 0);
    live(&mut snapshot, 0).migrating.insert(node(1), "7".parse().unwrap());
    mislead(&mut snapshot, 0, |view| view.peers.get_mut(&node(1)).unwrap().suspected = true);
    assert_eq!(moves(&snapshot), NOTHING);
    let waiting = plan(&snapshot).record.unwrap().moves;

    let mut snapshot = cluster("2:primary 1:primary 0:replica-of-2", 2, 1);
    assert_eq!(moves(&snapshot), NOTHING);
    record_of(&mut snapshot).moves = waiting;
    assert_eq!(moves(&snapshot), ["move 1 2>1"]);
    assert!(has(&plan(&snapshot), Reason::SlotsOpen));
}

#[test]
fn a_primary_keeps_a_slot_while_it_holds_keys_of_slots_that_are_coming() {
    let mut snapshot = cluster("0:primary 1:primary 2:slotless", 2, 1);
    live(&mut snapshot, 0).migrating.insert(node(2), "0-8191".parse().unwrap());
    assert_eq!(moves(&snapshot), ["move 8192 0>2"]);
    live(&mut snapshot, 1).migrating.insert(node(0), "9000".parse().unwrap());
    assert_eq!(moves(&snapshot), ["move 8191 0>2"]);

    let mut snapshot = cluster("0:primary 1:primary 2:slotless 3:slotless", 2, 2);
    live(&mut snapshot, 0).migrating.insert(node(3), "8191".parse().unwrap());
    live(&mut snapshot, 1).migrating.insert(node(0), "9000".parse().unwrap());
    let slots = "0-8190".parse().unwrap();
    snapshot.moving.push(Transfer {
        from: node(0),
        to: node(2),
        slots,
        kind: TransferKind::Repair,
        direction: Direction::Forward,
    });
    assert_eq!(moves(&snapshot), NOTHING);
}

#[test]
fn no_keys_go_to_a_target_whose_replica_may_be_about_to_be_elected() {
    let mut snapshot = cluster("0:primary 1:primary 2:replica-of-1,syncing", 2, 1);
    live(&mut snapshot, 0).migrating.insert(node(1), "7".parse().unwrap());
    assert_eq!(moves(&snapshot), ["move 1 0>1"]);
    mislead(&mut snapshot, 2, |view| view.peers.get_mut(&node(1)).unwrap().failed = true);
    assert_eq!(moves(&snapshot), ["move 1 0>1"]);
    mislead(&mut snapshot, 0, |view| view.peers.get_mut(&node(1)).unwrap().failed = true);
    assert_eq!(moves(&snapshot), NOTHING);
}

#[test]
fn a_sources_mark_is_pointed_at_the_targets_successor_before_the_repair() {
    let mut snapshot = after("0:primary 2:primary 1:replica-of-2", "0:primary 2:slotless,missing 1:primary", 2, 0);
    live(&mut snapshot, 0).migrating.insert(node(2), "7".parse().unwrap());
    assert_eq!(steps(&snapshot), ["mark 0>1"]);
    live(&mut snapshot, 0).migrating = [(node(1), "7".parse().unwrap())].into();
    assert!(steps(&snapshot).contains(&"move 1 0>1".into()));
}

#[test]
fn a_move_whose_ends_have_both_failed_over_is_known_to_the_record_until_it_is_repaired() {
    let before = "4:primary 5:primary 0:replica-of-4 1:replica-of-5";
    let mut snapshot = after(before, "4:slotless,missing 5:slotless,missing 0:primary 1:primary", 2, 0);
    record_move(&mut snapshot, 4, 5, "0-99");
    assert_eq!(moves(&snapshot), ["move 100 0>1"]);
    store(&mut snapshot);
    assert_eq!(moves(&snapshot), ["move 100 0>1"]);
    claim(&mut snapshot, 1, "0-99,8192-16383", 9);
    assert_eq!(
        plan(&snapshot).record.unwrap().moves.iter().filter(|one| one.transfer.kind == TransferKind::Repair).count(),
        0
    );
}

#[test]
fn only_a_server_that_keeps_foreign_keys_at_its_start_is_taken_to_have_old_copies() {
    let (redis, valkey) = (Flavor::Redis, Flavor::Valkey);
    for (flavor, major, minor, keeps_them) in
        [(redis, 7, 2, true), (valkey, 7, 2, true), (valkey, 8, 0, false), (redis, 8, 8, false)]
    {
        let mut snapshot = cluster("0:primary 1:primary", 2, 0);
        restart(&mut snapshot, 1);
        let holder = live(&mut snapshot, 1);
        (holder.version.flavor, holder.version.major, holder.version.minor) = (flavor, major, minor);
        (holder.has_received, holder.importing) = (false, [(node(0), "7".parse().unwrap())].into());
        assert_eq!(steps(&snapshot).contains(&"discard 1 1".into()), keeps_them, "{flavor:?} {major}.{minor}");
    }
}

#[test]
fn no_keys_are_discarded_that_a_recorded_move_may_have_left_with_their_holder() {
    let mut snapshot = cluster("0:primary 1:primary 2:slotless,missing", 2, 0);
    restart(&mut snapshot, 1);
    let holder = live(&mut snapshot, 1);
    (holder.has_received, holder.importing) = (false, [(node(0), "7".parse().unwrap())].into());
    assert!(steps(&snapshot).contains(&"discard 1 1".into()));
    record_move(&mut snapshot, 0, 2, "7");
    record_of(&mut snapshot).moves[0].transfer.kind = TransferKind::Repair;
    assert_eq!(steps(&snapshot), NOTHING);
}

#[test]
fn a_stopping_primary_gives_no_slots_to_shards_whose_repair_waits_for_an_upgrade() {
    let mut snapshot = cluster("0:primary,leaving 1:primary,v=8 2:primary 3:primary", 4, 0);
    live(&mut snapshot, 1).version.flavor = Flavor::Valkey;
    live(&mut snapshot, 1).migrating.insert(node(2), "5000".parse().unwrap());
    assert_eq!(moves(&snapshot), ["move 4096 0>3"]);
}

#[test]
fn a_mark_that_names_a_forgotten_target_is_turned_to_its_successor_and_not_cleared() {
    let mut snapshot = cluster("0:primary 1:primary", 2, 0);
    live(&mut snapshot, 0).migrating.insert(node(9), "0-9".parse().unwrap());
    assert_eq!(steps(&snapshot), ["clear 0"]);
    record_move(&mut snapshot, 0, 1, "0-9");
    record_of(&mut snapshot).moves[0].transfer.kind = TransferKind::Repair;
    assert_eq!(steps(&snapshot), ["mark 0>1"]);
}

#[test]
fn no_node_is_forgotten_while_a_silent_source_may_have_marks_that_name_it() {
    let mut snapshot = cluster("0:primary,missing 1:primary 2:primary 3:replica-of-1,missing 4:replica-of-0", 3, 1);
    outwait(&mut snapshot);
    snapshot.absent.get_mut(&node(0)).unwrap().why = Absence::Silent;
    assert!(steps(&snapshot).contains(&"forget 3".to_owned()));
    record_move(&mut snapshot, 0, 1, "0-9");
    assert!(!steps(&snapshot).contains(&"forget 3".to_owned()));
}

#[test]
fn an_old_dumps_keys_are_discarded_though_their_slot_has_moved_on_or_their_holder_was_succeeded() {
    // The owner that it knew has given the slot away, has handed over, or has left.
    for named in [2, 3, 9] {
        let mut snapshot = cluster("0:primary 1:primary 2:primary 3:replica-of-0", 3, 1);
        restart(&mut snapshot, 1);
        let holder = live(&mut snapshot, 1);
        (holder.has_received, holder.importing) = (false, [(node(named), "7".parse().unwrap())].into());
        assert_eq!(steps(&snapshot), ["discard 1 1"], "{named}");
    }

    let mut snapshot =
        after("0:primary 1:primary 2:replica-of-1", "0:primary 2:primary 1:slotless 9:replica-of-0,missing", 2, 1);
    claim(&mut snapshot, 2, "8192-16383", 9);
    restart(&mut snapshot, 1);
    let holder = live(&mut snapshot, 1);
    (holder.slots, holder.epoch, holder.keys) = ("8192-16383".parse().unwrap(), 1, 5);
    (holder.has_received, holder.importing) = (false, [(node(9), "7".parse().unwrap())].into());
    assert!(steps(&snapshot).contains(&"discard 1 1".into()) && moves(&snapshot).is_empty(), "{:?}", steps(&snapshot));
}

#[test]
fn a_shard_that_cannot_drain_until_its_upgrade_gets_the_free_node_as_its_replica() {
    let mut snapshot = cluster("0:primary,v=8 1:replica-of-0,v=8 2:slotless,v=8 3:primary", 1, 2);
    (0..3).for_each(|index| live(&mut snapshot, index).version.flavor = Flavor::Valkey);
    live(&mut snapshot, 0).migrating.insert(node(3), "0".parse().unwrap());
    live(&mut snapshot, 3).importing.insert(node(0), "0".parse().unwrap());
    assert_eq!(steps(&snapshot), ["2 follows 3"]);
}

#[test]
fn a_move_that_awaits_an_upgrade_does_not_keep_an_updated_node_from_getting_slots() {
    let mut snapshot = cluster("0:primary,v=8 1:primary,v=8 2:slotless,v=8 3:primary", 4, 0);
    live(&mut snapshot, 0).migrating.insert(node(3), "0".parse().unwrap());
    live(&mut snapshot, 3).importing.insert(node(0), "0".parse().unwrap());
    assert!(moves(&snapshot).iter().any(|step| step.ends_with("1>2")), "{:?}", steps(&snapshot));
}

#[test]
fn open_slots_go_back_from_a_target_that_is_older_or_has_proved_to_be_full() {
    let mut snapshot = cluster("0:primary,v=8 1:primary", 2, 0);
    live(&mut snapshot, 0).migrating.insert(node(1), "7".parse().unwrap());
    assert_eq!(steps(&snapshot), ["take back 1 0>1"]);

    live(&mut snapshot, 1).version.major = 8;
    assert_eq!(steps(&snapshot), ["move 1 0>1"]);
    snapshot.rooms.insert((node(0), node(1)), Room::Lacking);
    assert_eq!(steps(&snapshot), ["take back 1 0>1"]);

    // The next leader goes on in that direction, and tries the other once that has ended.
    store(&mut snapshot);
    snapshot.rooms.clear();
    assert_eq!(steps(&snapshot), ["take back 1 0>1"]);
    snapshot.rooms.insert((node(0), node(1)), Room::Relieved("7".parse().unwrap()));
    assert_eq!(steps(&snapshot), ["move 1 0>1"]);
    live(&mut snapshot, 0).migrating.clear();
    assert_eq!((steps(&snapshot), plan(&snapshot).record.unwrap().moves), (Vec::new(), Vec::new()));
}

#[test]
fn a_recorded_move_is_between_shards_whoever_their_primaries_are() {
    let mut snapshot = cluster("0:primary 1:primary", 2, 0);
    live(&mut snapshot, 0).migrating.insert(node(1), "7".parse().unwrap());
    store(&mut snapshot);
    live(&mut snapshot, 0).migrating.clear();
    let transfer = &mut record_of(&mut snapshot).moves[0].transfer;
    (transfer.from, transfer.to) = (node(8), node(9));
    assert_eq!(steps(&snapshot), ["move 1 0>1"]);
}

#[test]
fn no_node_is_forgotten_while_a_dead_source_may_come_back_with_marks_that_name_it() {
    let mut snapshot = cluster("0:primary,missing 1:primary 2:primary 3:replica-of-1,missing", 3, 0);
    outwait(&mut snapshot);
    snapshot.absent.get_mut(&node(0)).unwrap().why = Absence::Refused;
    assert!(steps(&snapshot).contains(&"forget 3".to_owned()));
    record_move(&mut snapshot, 0, 1, "0-9");
    assert!(!steps(&snapshot).contains(&"forget 3".to_owned()));
}

#[test]
fn nothing_is_moved_or_repaired_beside_a_move_by_hand() {
    let mut snapshot = cluster("0:primary 1:primary 2:slotless", 3, 0);
    live(&mut snapshot, 0).migrating.insert(node(1), "7".parse().unwrap());
    assert_ne!(steps(&snapshot), NOTHING);
    snapshot.is_moved_by_hand = true;
    assert_eq!(steps(&snapshot), NOTHING);
    assert!(plan(&snapshot).conditions.iter().any(|condition| condition.message.contains("by hand")));
}

#[test]
fn a_replica_that_is_promoted_after_it_has_missed_a_move_has_its_old_copies_deleted() {
    let mut snapshot = after("0:primary 1:primary 2:replica-of-0", "0:primary 1:primary 2:replica-of-0", 2, 1);
    claim(&mut snapshot, 0, "100-8191", 1);
    claim(&mut snapshot, 1, "0-99,8192-16383", 5);
    store(&mut snapshot);
    let mut down = cluster("0:primary,missing 1:primary 2:replica-of-0", 2, 1);
    down.record = snapshot.record;
    claim(&mut down, 1, "0-99,8192-16383", 5);
    kill(&mut down, 0);
    mislead(&mut down, 2, |view| view.peers.get_mut(&node(0)).unwrap().slots = "0-8191".parse().unwrap());
    ask_for_failover(&mut down, 0, 2);
    assert!(steps(&down).contains(&"takeover 0>2".into()));
    store(&mut down);

    let mut promoted = cluster("2:primary 1:primary", 2, 0);
    promoted.record = down.record;
    claim(&mut promoted, 1, "0-99,8192-16383", 5);
    claim(&mut promoted, 2, "100-8191", 6);
    let recorded =
        |snapshot: &mut _| record_of(snapshot).shards.values().map(|one| one.old_copies.len()).sum::<usize>();
    assert_eq!(recorded(&mut promoted), 100);
    assert_eq!(steps(&promoted), NOTHING);
    store(&mut promoted);
    promoted.old_copies.insert(node(2), "7".parse().unwrap());
    assert_eq!(steps(&promoted), ["discard 1 2"]);

    // Their owner has started again empty, and has been written to.
    let mut last_copies = promoted.clone();
    restart(&mut last_copies, 1);
    assert!(steps(&last_copies).iter().all(|step| !step.starts_with("discard")));
    store(&mut last_copies);
    assert_eq!(recorded(&mut last_copies), 0);

    promoted.old_copies.insert(node(2), Default::default());
    assert_eq!(steps(&promoted), ["move 100 1>2"]);
    store(&mut promoted);
    assert_eq!(recorded(&mut promoted), 0);
}

#[test]
fn a_replica_that_has_heard_of_a_move_and_missed_its_keys_has_them_deleted_once_it_is_promoted() {
    let lossy = Some(crate::model::Restart { keys: 0, was_behind: false, from_dump: false });
    for (replica, restart, expected) in
        [("2:replica-of-0,syncing", None, 100), ("2:replica-of-0", None, 0), ("2:replica-of-0,syncing", lossy, 0)]
    {
        let moved = |text: &str, record| {
            let mut snapshot = Snapshot { record, ..cluster(text, 2, 1) };
            claim(&mut snapshot, 1, "0-99,8192-16383", 5);
            snapshot
        };
        let before = after("0:primary 1:primary 2:replica-of-0", "0:primary 1:primary 2:replica-of-0", 2, 1);
        let mut snapshot = moved(&format!("0:primary 1:primary {replica}"), before.record);
        claim(&mut snapshot, 0, "100-8191", 1);
        if restart.is_some() {
            record_of(&mut snapshot).nodes.get_mut(&node(2)).unwrap().primary_restart = restart;
            (live(&mut snapshot, 2).keys, live(&mut snapshot, 2).stream.id) = (150, "old".into());
        }
        store(&mut snapshot);

        let mut down = moved("0:primary,missing 1:primary 2:replica-of-0", snapshot.record);
        kill(&mut down, 0);
        ask_for_failover(&mut down, 0, 2);
        assert!(steps(&down).contains(&"takeover 0>2".into()));
        store(&mut down);

        let mut promoted = moved("2:primary 1:primary", down.record);
        claim(&mut promoted, 2, "100-8191", 6);
        store(&mut promoted);
        let recorded: usize = record_of(&mut promoted).shards.values().map(|one| one.old_copies.len()).sum();
        assert_eq!(recorded, expected, "{replica}");
        promoted.old_copies.insert(node(2), (expected > 0).then_some(7).into_iter().collect());
        assert_eq!(steps(&promoted).contains(&"discard 1 2".into()), expected > 0);
    }
}

#[test]
fn no_slots_go_to_a_shard_whose_replica_is_frozen_and_not_yet_marked_failed() {
    let mut snapshot = cluster("0:primary 1:primary 2:replica-of-0,missing", 1, 0);
    assert_eq!(moves(&snapshot), ["move 8192 1>0"]);
    for viewer in [0, 1] {
        mislead(&mut snapshot, viewer, |view| view.peers.get_mut(&node(2)).unwrap().failed = false);
    }
    assert_eq!(moves(&snapshot), NOTHING);
}
