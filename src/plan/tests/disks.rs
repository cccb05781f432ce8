//! Nodes that were reset, and nodes that come back on old disks.

use std::sync::Arc;

use super::scenario::{
    NOTHING, accept_losses, after, cluster, has, live, mislead, node, outwait, record_of, restart, steps, store,
};
use crate::diagnose::plan_and_explain as plan;
use crate::model::{Reason, Right, Snapshot, StoredRecord};

/// The cluster `now`, under the record that follows from `before`.
fn then(mut before: Snapshot, now: &str) -> Snapshot {
    store(&mut before);
    let spec = before.spec.good.unwrap();
    Snapshot { record: before.record, ..fresh(now, spec.primaries, spec.replicas) }
}

/// A cluster whose empty nodes have heard of no epoch.
fn fresh(text: &str, primaries: usize, replicas: usize) -> Snapshot {
    let mut snapshot = cluster(text, primaries, replicas);
    snapshot
        .nodes
        .values_mut()
        .filter(|node| node.is_alone() && node.is_empty())
        .for_each(|node| node.current_epoch = 0);
    snapshot
}

/// The replica with index 1 has been reset, and is now node 5.
fn just_reset() -> Snapshot {
    let before = cluster("0:primary 1:replica-of-0", 1, 0);
    assert_eq!(steps(&before), ["reset 1"]);
    let mut snapshot = then(before, "0:primary 5:empty,index=1,host=n1");
    record_of(&mut snapshot).nodes.remove(&node(1));
    snapshot
}

/// Has a lone node start from a disk with keys.
fn load_keys(snapshot: &mut Snapshot, index: u16) {
    (live(snapshot, index).keys, live(snapshot, index).slots) = (7, "1-7".parse().unwrap());
    mislead(snapshot, index, |view| view.peers.get_mut(&node(index)).unwrap().slots = "1-7".parse().unwrap());
}

fn deny(snapshot: &mut Snapshot, index: u16, right: Right) {
    Arc::make_mut(&mut live(snapshot, index).setup).denied.insert(right);
}

#[test]
fn a_reset_node_is_no_spare_and_does_not_join_until_its_disk_is_empty() {
    let mut snapshot = just_reset();
    assert_eq!((steps(&snapshot), plan(&snapshot).drained), (vec!["wipe 5".to_owned()], false));
    snapshot.spec.good.as_mut().unwrap().primaries = 2;
    assert_eq!(steps(&snapshot), ["wipe 5"]);

    let wiped = then(just_reset(), "0:primary 6:empty,index=1,host=n1");
    assert!(steps(&wiped).is_empty() && plan(&wiped).drained);
}

#[test]
fn a_reset_node_that_a_late_greeting_has_drawn_back_in_is_not_used() {
    let mut snapshot = then(cluster("0:primary 1:replica-of-0", 1, 0), "0:primary 5:slotless,index=1,host=n1");
    record_of(&mut snapshot).nodes.remove(&node(1));
    snapshot.spec.good.as_mut().unwrap().primaries = 2;
    assert_eq!(steps(&snapshot), ["reset 5"]);
}

#[test]
fn without_the_rights_a_reset_node_is_a_spare_and_a_risk() {
    let mut snapshot = just_reset();
    deny(&mut snapshot, 5, Right::Bgrewriteaof);
    let plan = plan(&snapshot);
    assert!(plan.steps.is_empty() && plan.drained && plan.risks[0].remedy.contains("+bgrewriteaof"));
}

#[test]
fn keys_in_the_place_of_a_reset_node_are_deleted_only_if_they_are_like_the_clusters() {
    let mut snapshot = just_reset();
    load_keys(&mut snapshot, 5);
    assert!(steps(&snapshot).is_empty() && has(&plan(&snapshot), Reason::NodeRefused));
    snapshot.akin.insert(node(5));
    assert_eq!(steps(&snapshot), ["flush 5"]);

    let mut elsewhere = snapshot.clone();
    elsewhere.members[1].host = "another".into();
    assert_eq!(steps(&elsewhere), NOTHING);
    let mut emptied = snapshot.clone();
    live(&mut emptied, 0).keys = 0;
    assert_eq!(steps(&emptied), NOTHING);
    deny(&mut snapshot, 5, Right::Flushall);
    assert!(steps(&snapshot).is_empty() && plan(&snapshot).conditions[0].remedy.contains("+flushall"));
}

#[test]
fn the_spares_of_a_record_that_knows_no_old_disks_are_wiped() {
    let mut snapshot = fresh("0:primary 1:spare", 1, 0);
    assert_eq!(steps(&snapshot), NOTHING);
    record_of(&mut snapshot).old_disks = None;
    assert_eq!(steps(&snapshot), ["wipe 1"]);
}

/// Node 1 comes back from its disk as it was in `0:primary 1:primary`.
fn with_the_old_primary(mut snapshot: Snapshot) -> Snapshot {
    let old = cluster("0:primary 1:primary", 2, 0);
    snapshot.nodes.insert(node(1), old.nodes[&node(1)].clone());
    snapshot.members.push(old.members[1].clone());
    snapshot
}

#[test]
fn no_disk_is_emptied_for_a_replica_while_slots_are_down() {
    let before = cluster("0:primary 1:primary 2:replica-of-0", 2, 0);
    let mut snapshot = then(before, "0:primary,missing 1:primary 5:empty,index=2,host=n2");
    record_of(&mut snapshot).nodes.remove(&node(2));
    snapshot.spec.good.as_mut().unwrap().replicas = 2;
    assert_eq!(steps(&snapshot), NOTHING);
}

#[test]
fn a_forgotten_primary_is_flushed_only_while_its_successor_serves_its_keys() {
    let mut succeeded = after("0:primary 1:primary 2:replica-of-1", "0:primary 1:slotless,missing 2:primary", 2, 0);
    outwait(&mut succeeded);
    assert_eq!(steps(&succeeded), ["forget 1"]);

    // Its successor has keys, but they may all be new ones.
    let mut back = with_the_old_primary(then(succeeded.clone(), "0:primary 2:primary"));
    assert_eq!(steps(&back), NOTHING);
    back.akin.insert(node(1));
    assert_eq!(steps(&back), ["flush 1"]);
    let down = with_the_old_primary(then(succeeded, "0:primary 2:primary,missing"));
    assert_eq!(steps(&Snapshot { akin: back.akin, ..down }), NOTHING);
}

#[test]
fn a_forgotten_primary_whose_keys_were_given_up_is_left_untouched() {
    let mut lost = after("0:primary 1:primary 2:slotless", "0:primary 1:primary,missing 2:slotless", 2, 0);
    accept_losses(&mut lost);
    assert_eq!(steps(&lost), ["assign 8192 2"]);
    let mut recreated = then(lost, "0:primary 1:slotless,missing 2:primary");
    outwait(&mut recreated);
    assert_eq!(steps(&recreated), ["forget 1"]);

    let back = Snapshot { akin: [node(1)].into(), ..with_the_old_primary(then(recreated, "0:primary 2:primary")) };
    assert!(matches!(&back.record, StoredRecord::Present(record) if !record.nodes.contains_key(&node(1))));
    assert!(steps(&back).is_empty() && has(&plan(&back), Reason::NodeRefused));
}

/// The replica 1 was forgotten, and has woken with its keys and a link that looks up.
fn with_a_forgotten_replica() -> Snapshot {
    let mut gone = after("0:primary 1:replica-of-0", "0:primary 1:replica-of-0,missing", 1, 0);
    outwait(&mut gone);
    assert_eq!(steps(&gone), ["forget 1"]);
    let (mut back, old) = (then(gone, "0:primary"), cluster("0:primary 1:replica-of-0", 1, 0));
    back.nodes.insert(node(1), old.nodes[&node(1)].clone());
    back.members.push(old.members[1].clone());
    live(&mut back, 1).keys = 100;
    back.akin.insert(node(1));
    back
}

#[test]
fn a_forgotten_replica_is_left_untouched_once_its_primary_has_started_again_empty_or_from_a_dump() {
    assert_eq!(steps(&with_a_forgotten_replica()), ["reset 1"]);
    for (is_appending, keys, expected) in [(true, 100, &["reset 1"][..]), (true, 0, &[]), (false, 100, &[])] {
        let mut back = with_a_forgotten_replica();
        restart(&mut back, 0);
        let primary = live(&mut back, 0);
        (primary.health.is_appending, primary.health.most_keys_at_start) = (is_appending, keys);
        primary.stream.id = "new".into();
        assert_eq!(steps(&back), expected);
        store(&mut back);
        assert_eq!(steps(&back), expected);
    }
}
