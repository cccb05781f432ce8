//! Nodes whose `maxmemory` is below what their shards hold.

use std::collections::BTreeSet;

use super::scenario::{cluster, has, live, node, steps, store, word};
use crate::diagnose::plan_and_explain as plan;
use crate::model::{Memory, Reason, Record, Snapshot, WhenFull};
use crate::plan::facts::capacity::Footprint;
use crate::plan::membership::readiness::{Lack, Look, Own, Readiness};
use crate::plan::promotion::local::{self, Decision};

fn cache(used: u64, max: u64) -> Memory {
    Memory { used, data: used, max: Some(max), evicts: true }
}

/// Node 0 is full at 100 bytes, and the record knows that.
fn full(text: &str, primaries: usize, replicas: usize) -> Snapshot {
    let mut snapshot = cluster(text, primaries, replicas);
    (live(&mut snapshot, 0).memory, live(&mut snapshot, 0).health.run_id) = (cache(100, 100), "first".into());
    store(&mut snapshot);
    snapshot
}

fn is_too_low(snapshot: &Snapshot) -> bool {
    has(&plan(snapshot), Reason::MaxmemoryTooLow)
}

#[test]
fn a_replica_is_too_small_only_under_a_lower_limit_that_the_shard_exceeds() {
    let mut snapshot = full("0:primary 1:replica-of-0", 1, 1);
    for (used, replica, expected) in
        [(100, cache(103, 100), false), (100, cache(100, 90), true), (50, cache(50, 90), false)]
    {
        (live(&mut snapshot, 0).memory.used, live(&mut snapshot, 1).memory) = (used, replica);
        let by_its_agent = Footprint::of(&snapshot.nodes[&node(1)]).is_too_small(node(1), snapshot.record.get());
        assert_eq!((is_too_low(&snapshot), by_its_agent), (expected, expected), "{replica:?}");
    }
}

#[test]
fn a_stop_gives_a_small_replica_the_role_only_if_there_is_no_other() {
    let heir = |snapshot: &Snapshot| match local::stopping(snapshot, node(0), &BTreeSet::new()) {
        Decision::Take(step) => word(step),
        other => format!("{other:?}"),
    };
    for (text, expected) in [("1:replica-of-0 2:replica-of-0", "held 0>2"), ("1:replica-of-0", "held 0>1")] {
        let mut snapshot = full(&format!("0:primary,leaving {text}"), 1, 1);
        live(&mut snapshot, 1).memory = cache(100, 50);
        assert_eq!(heir(&snapshot), expected);
    }
}

#[test]
fn a_shrink_gives_a_small_replica_no_role_unless_the_spec_lets_it_evict() {
    let mut snapshot = full("0:primary,index=5 1:replica-of-0", 1, 0);
    live(&mut snapshot, 1).memory = cache(100, 50);
    assert!(steps(&snapshot).is_empty());
    snapshot.spec.good.as_mut().unwrap().when_full = WhenFull::Evict;
    assert_eq!(steps(&snapshot), ["held 0>1"]);
}

#[test]
fn a_primary_that_evicts_under_a_lower_limit_is_named_after_a_restart_and_not_after_config_set() {
    for (run_id, max, expected) in [("first", 50, false), ("second", 100, false), ("second", 50, true)] {
        let mut snapshot = full("0:primary", 1, 0);
        let primary = live(&mut snapshot, 0);
        (primary.memory, primary.health.run_id, primary.health.has_evicted) = (cache(max, max), run_id.into(), true);
        store(&mut snapshot);
        assert_eq!(is_too_low(&snapshot), expected, "{run_id} at {max}");
    }
}

#[test]
fn readiness_that_was_earned_before_the_record_was_read_is_held_against_it() {
    let own = Own {
        id: node(0),
        known: vec![node(0), node(1)],
        is_primary: true,
        has_slots: true,
        has_keys: true,
        link_up: false,
        state_ok: true,
        knows_every_owner: true,
        is_configured: true,
        footprint: Footprint { memory: cache(50, 50), run_id: "second".into(), has_evicted: true },
    };
    let (snapshot, mut readiness) = (full("0:primary 1:primary", 2, 0), Readiness::default());
    let mut judge = |record: Option<&Record>| readiness.judge(&1, Look::Answered(&own), record);
    assert_eq!(judge(None), Ok(()));
    assert_eq!([judge(snapshot.record.get()), judge(snapshot.record.get())], [Err(Lack::Memory); 2]);
}

#[test]
fn a_shrink_that_is_blocked_asks_for_no_replicas() {
    let with_replicas = "0:primary 2:primary 1:replica-of-0 3:replica-of-2";
    for (text, replicas) in [("0:primary 2:primary", 0), (with_replicas, 1)] {
        let mut snapshot = cluster(text, 1, replicas);
        snapshot
            .nodes
            .values_mut()
            .for_each(|node| node.memory = Memory { evicts: false, ..cache(90 << 20, 100 << 20) });
        let plan = plan(&snapshot);
        assert!(has(&plan, Reason::WouldNotFit) && !has(&plan, Reason::ReplicasMissing), "{:?}", plan.conditions);
    }
    assert!(!has(&plan(&cluster("0:primary 1:primary,missing", 2, 0)), Reason::ReplicasMissing));
    assert!(has(&plan(&cluster("0:primary 1:primary 2:replica-of-0", 2, 2)), Reason::ReplicasMissing));
}
