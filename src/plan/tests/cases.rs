use std::time::{Duration, Instant};

use super::scenario::{cluster, crashed, has, live, mislead, moves, node, steps};
use crate::diagnose::plan_and_explain as plan;
use crate::model::{
    Absence, Direction, Link, Memory, OnDataLoss, Pause, Reason, Role, SlotSet, Snapshot, StoredRecord, Timestamp,
    Transfer, TransferKind,
};

const THREE: &str = "0:primary 1:primary 2:primary 3:replica-of-0 4:replica-of-1 5:replica-of-2";
const NOTHING: [&str; 0] = [];

fn three_and(more: &str, primaries: usize, replicas: usize) -> Snapshot {
    cluster(&format!("{THREE} {more}"), primaries, replicas)
}

fn overdue(mut snapshot: Snapshot) -> Snapshot {
    snapshot.absent.values_mut().for_each(|absent| absent.since = Duration::from_secs(60));
    snapshot
}

fn slots(text: &str) -> SlotSet {
    text.parse().unwrap()
}

#[test]
fn a_cluster_that_matches_its_spec_is_left_alone() {
    let plan = plan(&three_and("", 3, 3));
    assert!(plan.converged && plan.drained && plan.steps.is_empty() && plan.conditions.is_empty(), "{plan:?}");
}

#[test]
fn forming_waits_for_all_nodes_and_records_its_founders_first() {
    assert!(has(&plan(&cluster("0:empty 1:empty", 2, 1)), Reason::TooFewNodes));
    assert_eq!(plan(&cluster("0:empty 1:empty", 2, 1)).record, None);
    let snapshot = cluster("0:empty,host=a 1:empty,host=a 2:empty,host=b", 2, 1);
    assert_eq!(steps(&snapshot), ["assign 8192 0", "assign 8192 2"]);
    assert_eq!(plan(&snapshot).record.unwrap().nodes.into_keys().collect::<Vec<_>>(), [node(0), node(2)]);
}

#[test]
fn a_running_cluster_without_a_record_is_adopted_as_it_is() {
    let plan = plan(&Snapshot { record: StoredRecord::None, ..three_and("", 3, 3) });
    assert!(plan.converged && plan.record.is_some_and(|record| record.nodes.len() == 6));
}

#[test]
fn without_a_spec_or_a_readable_record_nothing_changes() {
    let mut snapshot = three_and("6:empty 7:empty", 4, 4);
    assert_eq!(steps(&Snapshot { record: StoredRecord::Unreadable, ..snapshot.clone() }), NOTHING);
    snapshot.spec.good = None;
    assert_eq!(steps(&snapshot), NOTHING);
}

#[test]
fn a_new_shard_gets_its_replica_before_its_slots() {
    assert_eq!(steps(&three_and("6:empty", 4, 4)), NOTHING);
    assert_eq!(steps(&three_and("6:empty 7:empty", 4, 4)), ["meet 6", "meet 7"]);
    assert_eq!(steps(&three_and("6:slotless 7:slotless", 4, 4)), ["7 follows 6"]);
    assert_eq!(steps(&three_and("6:slotless 7:replica-of-6,syncing", 4, 4)), NOTHING);
    assert_eq!(
        steps(&three_and("6:slotless 7:replica-of-6", 4, 4)),
        ["move 1366 0>6", "move 1365 1>6", "move 1365 2>6"]
    );
}

#[test]
fn a_move_that_the_spec_no_longer_wants_is_halted() {
    let mut snapshot = three_and("6:slotless 7:replica-of-6", 3, 3);
    snapshot.moving = vec![Transfer {
        from: node(0),
        to: node(6),
        slots: slots("0-1365"),
        kind: TransferKind::Fresh,
        direction: Direction::Forward,
    }];
    assert_eq!(steps(&snapshot), ["halt 0>6"]);
}

#[test]
fn shrinking_fails_over_rather_than_moving_slots() {
    assert_eq!(steps(&cluster("0:replica-of-6 1:primary 2:primary 6:primary", 3, 0)), ["held 6>0"]);
}

#[test]
fn a_surplus_replica_stays_until_its_relief_is_in_sync() {
    assert_eq!(steps(&cluster("0:primary 1:replica-of-0,syncing 2:replica-of-0", 1, 1)), NOTHING);
    assert_eq!(steps(&cluster("0:primary 1:replica-of-0 2:replica-of-0", 1, 1)), ["reset 2"]);
    assert_eq!(steps(&cluster("0:primary 1:replica-of-0 2:replica-of-0,agentless", 1, 1)), NOTHING);
}

#[test]
fn a_shrink_that_would_not_fit_is_refused_with_the_figures() {
    let mut snapshot = cluster("0:primary 1:primary", 1, 0);
    snapshot
        .nodes
        .values_mut()
        .for_each(|node| node.memory = Memory { used: 60 << 20, data: 50 << 20, max: Some(100 << 20), evicts: false });
    let plan = plan(&snapshot);
    assert!(plan.steps.is_empty() && plan.conditions[0].message.contains("110.0 MiB"), "{plan:?}");
}

#[test]
fn drained_means_that_nomad_would_stop_only_spares() {
    let drained = |more, replicas| plan(&three_and(more, 3, replicas)).drained;
    assert!(drained("", 6) && drained("6:spare", 3) && drained("9:empty", 3));
    assert!(!drained("7:replica-of-0 8:spare", 4));
    assert!(!drained("6:replica-of-0", 3) && !drained("6:spare,index=5", 3) && !drained("6:spare,leaving", 3));
}

#[test]
fn a_leaving_primary_hands_over_to_a_replica_or_else_gives_its_slots_away() {
    assert_eq!(steps(&cluster("0:primary,leaving 1:replica-of-0", 1, 1)), ["held 0>1"]);
    assert_eq!(steps(&cluster("0:primary,leaving 1:primary 2:spare", 2, 0)), ["meet 2"]);
    assert_eq!(steps(&cluster("0:primary,leaving 1:primary 2:primary", 3, 0)), ["move 2731 0>1", "move 2731 0>2"]);
    assert_eq!(steps(&cluster("0:primary,leaving 1:primary,leaving 2:replica-of-0,leaving", 2, 1)), NOTHING);
}

#[test]
fn a_spare_that_is_being_stopped_is_no_lapse() {
    let silent = |text| {
        let mut snapshot = cluster(text, 1, 0);
        snapshot.nodes.remove(&node(1));
        let member = snapshot.members.iter_mut().find(|member| member.node == Some(node(1))).unwrap();
        member.problem = Some(Reason::RedisUnreachable.blocks("it refuses connections", "Start it"));
        plan(&snapshot)
    };
    assert!(has(&silent("0:primary 1:spare"), Reason::RedisUnreachable));
    assert!(!silent("0:primary 1:spare,leaving").conditions.iter().any(|condition| condition.is_blocking()));
}

#[test]
fn a_pause_holds_back_all_but_a_handover() {
    let paused = |mut snapshot: Snapshot| {
        snapshot.pause = Some(Pause { reason: "backup".into(), since: Timestamp(0) });
        steps(&snapshot)
    };
    assert_eq!(paused(three_and("6:slotless 7:replica-of-6", 4, 4)), NOTHING);
    assert_eq!(paused(cluster("0:primary,leaving 1:replica-of-0", 1, 1)), ["held 0>1"]);
}

#[test]
fn data_never_flows_to_an_older_server() {
    let plan = plan(&cluster("0:primary,v=8 1:slotless", 1, 1));
    assert!(plan.steps.is_empty() && has(&plan, Reason::VersionOrder));
}

#[test]
fn a_missing_node_is_forgotten_once_replaced_or_overdue() {
    let text = "0:primary 1:replica-of-0,missing";
    assert_eq!(steps(&cluster(&format!("{text} 2:spare"), 1, 1)), NOTHING);
    assert_eq!(steps(&overdue(cluster(&format!("{text} 2:spare"), 1, 1))), ["forget 1", "meet 2"]);
    assert_eq!(steps(&cluster(&format!("{text} 2:replica-of-0,index=1"), 1, 1)), ["forget 1"]);
}

#[test]
fn lost_slots_get_a_new_owner_only_with_consent() {
    let text = "0:primary 1:primary,missing 2:slotless,index=1";
    assert!(has(&plan(&cluster(text, 2, 0)), Reason::SlotsUnavailable));
    let mut snapshot = overdue(cluster(text, 2, 0));
    assert_eq!((steps(&snapshot), plan(&snapshot).lost), (vec![], slots("8192-16383")));
    snapshot.spec.good.as_mut().unwrap().on_data_loss = OnDataLoss::Recreate;
    assert_eq!(steps(&snapshot), ["assign 8192 2"]);
}

#[test]
fn open_slots_are_finished_towards_the_target_whichever_side_is_marked() {
    let marked = |on, migrating: bool, peer| {
        let mut snapshot = three_and("", 3, 3);
        let marked = snapshot.nodes.get_mut(&node(on)).unwrap();
        if migrating { &mut marked.migrating } else { &mut marked.importing }.insert(node(peer), slots("7"));
        snapshot
    };
    assert_eq!(steps(&marked(0, true, 1)), ["move 1 0>1"]);
    assert_eq!(steps(&marked(1, false, 0)), ["move 1 0>1"]);
    assert_eq!(steps(&marked(0, true, 4)), ["mark 0>1"]);
    assert_eq!(steps(&marked(2, true, 1)), ["clear 2"]);
    assert!(plan(&marked(3, true, 1)).converged);
}

#[test]
fn a_dead_primarys_agent_forces_an_election_or_takes_over_where_none_can_be_won() {
    let mode = |text: &str, why| {
        let mut snapshot = cluster(text, 1, 1);
        snapshot.absent.get_mut(&node(0)).unwrap().why = why;
        snapshot.nodes.get_mut(&node(3)).unwrap().role = Role::Replica { of: node(0), link: Link::Broken };
        crashed(&snapshot, 0)
    };
    let three = "0:primary,missing 1:primary 2:primary 3:replica-of-0";
    assert!(mode(three, Absence::Refused).unwrap().starts_with("force"));
    assert_eq!(mode(three, Absence::Silent), None);
    assert!(mode("0:primary,missing 3:replica-of-0", Absence::Refused).unwrap().starts_with("takeover"));
    assert_eq!(mode("0:primary,missing 3:replica-of-0 4:replica-of-0,missing", Absence::Refused), None);
}

/// Prints its times for docs/performance.md, and asserts only the plans.
#[test]
fn a_thousand_nodes_are_planned() {
    let words = |count: u16, word: &dyn Fn(u16) -> String| {
        (0..count).map(|at| format!("{at}:{},host=h{} ", word(at), at % 37)).collect::<String>()
    };
    let shards = |count: u16| {
        move |at: u16| match at / count {
            0 => "primary".to_owned(),
            1 => format!("replica-of-{}", at - count),
            _ => "slotless".to_owned(),
        }
    };
    for (case, text, primaries, expected) in [
        ("forming", words(1000, &|_| "empty".into()), 500, 500),
        ("at rest", words(1000, &shards(500)), 500, 0),
        ("growing", words(1000, &shards(250)), 500, 250),
        ("shrinking", words(1000, &shards(500)), 250, 16),
    ] {
        let snapshot = cluster(&text, primaries, primaries);
        let start = Instant::now();
        let plan = plan(&snapshot);
        println!("{case}: {:?}", start.elapsed());
        assert_eq!(plan.steps.len(), expected, "{case}");
    }
}

#[test]
fn a_primary_that_has_just_started_is_woken_before_it_gets_its_replicas() {
    let starting = |third: &str| {
        let mut snapshot = cluster(&format!("0:primary 1:replica-of-0 {third} 3:slotless 4:slotless 5:slotless"), 2, 4);
        for index in 3..6 {
            let node = live(&mut snapshot, index);
            (node.health.is_starting, node.state_ok) = (true, false);
        }
        steps(&snapshot)
    };
    assert_eq!(starting("2:replica-of-0"), ["wake 3>4"]);

    // Its new epoch could spoil an election.
    let beside_a_loss = starting("2:replica-of-0,missing");
    assert!(
        beside_a_loss.iter().all(|step| step.contains("follows")) && !beside_a_loss.is_empty(),
        "{beside_a_loss:?}"
    );
}

#[test]
fn a_new_primary_gets_slots_though_its_epoch_was_set_back_but_not_before_it_knows_its_replica() {
    let mut snapshot = cluster("0:primary 1:replica-of-0 2:slotless 3:replica-of-2", 2, 2);
    mislead(&mut snapshot, 0, |view| view.peers.get_mut(&node(2)).unwrap().epoch += 7);
    assert_eq!(moves(&snapshot), ["move 8192 0>2"]);

    mislead(&mut snapshot, 2, |view| view.peers.get_mut(&node(3)).unwrap().follows = None);
    assert_eq!(moves(&snapshot), NOTHING);
}
