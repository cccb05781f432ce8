//! What the record remembers of each shard, and what is made of it after a failover.

use std::time::Duration;

use super::scenario::{
    NOTHING, accept_losses, after, ask_for_failover, claim, cluster, condition, live, mislead, node, outwait,
    record_move, record_of, steps, store,
};
use crate::diagnose::plan_and_explain as plan;
use crate::model::{
    Answer, Holding, Link, Pause, Reason, Role, ShardId, ShardState, SlotSet, Snapshot, StoredRecord, Timestamp,
};

fn states(snapshot: &Snapshot) -> Vec<(String, ShardState, usize)> {
    plan(snapshot).shards.iter().map(|shard| (shard.name.to_string(), shard.state, shard.slots.len())).collect()
}

/// Node 1 succeeded node 0 and is silent, and node 0 is back without having heard of it. Node 2 follows node 1.
fn with_a_stale_primary() -> Snapshot {
    let before = "0:replica-of-1 1:primary 2:replica-of-1";
    let mut snapshot = after(before, "0:primary 1:slotless,missing 2:replica-of-1,syncing", 1, 2);
    live(&mut snapshot, 2).keys = 5;
    mislead(&mut snapshot, 0, |view| view.peers.get_mut(&node(1)).unwrap().follows = Some(node(0)));
    outwait(&mut snapshot);
    snapshot
}

#[test]
fn shards_are_rebuilt_from_the_first_releases_record_and_keep_their_names_from_then_on() {
    let mut snapshot = cluster("1:primary 0:primary 2:replica-of-1 3:replica-of-0", 2, 2);
    let record = record_of(&mut snapshot);
    record.shards.clear();
    record.nodes.values_mut().for_each(|node| (node.member_of, node.holding) = Default::default());
    *record = serde_json::from_value(serde_json::to_value(&*record).unwrap()).unwrap();
    store(&mut snapshot);
    let named = |snapshot: &Snapshot| plan(snapshot).shards.iter().map(|shard| shard.primary).collect::<Vec<_>>();
    assert_eq!(named(&snapshot), [node(0), node(1)]);
    assert_eq!(plan(&snapshot).record, None);

    let mut later = cluster("7:primary 8:primary 0:replica-of-8,missing 1:replica-of-7,missing 2:replica-of-7", 2, 2);
    later.record = snapshot.record;
    claim(&mut later, 7, "0-8191", 20);
    claim(&mut later, 8, "8192-16383", 21);
    assert_eq!(named(&later), [node(8), node(7)]);
    assert_eq!(plan(&later).record.unwrap().generation, 2);
}

#[test]
fn a_new_shard_is_named_before_its_first_slot_and_a_replica_before_it_follows() {
    let record = |text| plan(&after("0:primary 1:replica-of-0", text, 2, 2)).record.unwrap();
    assert_eq!(record("0:primary 1:replica-of-0 2:slotless 3:replica-of-2").shard_of(node(3)), Some(ShardId(1)));
    let joining = plan(&after("0:primary", "0:primary 1:slotless", 1, 1)).record.unwrap();
    assert_eq!((joining.shard_of(node(1)), joining.nodes[&node(1)].holding), (Some(ShardId(0)), Holding::Unknown));
}

#[test]
fn a_move_by_hand_is_taken_into_the_record_once_all_nodes_agree() {
    let text = "0:primary 1:primary 2:replica-of-0";
    let mut snapshot = after(text, text, 2, 1);
    let before = snapshot.nodes[&node(2)].view.clone();
    claim(&mut snapshot, 1, "8000-16383", 9);
    claim(&mut snapshot, 0, "0-7999", 1);
    let recorded = |snapshot: &Snapshot| plan(snapshot).record.unwrap().shards[&ShardId(1)].slots.len();
    assert_eq!(recorded(&snapshot), 8_384);
    live(&mut snapshot, 2).view = before;
    assert_eq!(recorded(&snapshot), 8_192);
}

#[test]
fn a_primary_below_the_recorded_epoch_is_stale_and_no_timer_drops_the_later_copy() {
    let snapshot = with_a_stale_primary();
    assert_eq!(states(&snapshot), [("A".into(), ShardState::Stale, 16_384)]);
    assert!(steps(&snapshot).iter().all(|step| step.starts_with("meet")), "{:?}", steps(&snapshot));
    let remedy = condition(&snapshot, Reason::StalePrimary).remedy;
    assert!(remedy.contains("`attache failover n2:7000`") && remedy.contains("`attache failover n0:7000`"), "{remedy}");
}

#[test]
fn a_rival_of_the_same_epoch_is_stale_too_whichever_the_record_has_seen() {
    for seen in ["0:primary 1:replica-of-0 2:replica-of-0", "1:primary 0:replica-of-1 2:replica-of-1"] {
        let mut snapshot = after(seen, "0:primary 1:slotless,missing 2:replica-of-1,syncing", 1, 2);
        (live(&mut snapshot, 2).keys, live(&mut snapshot, 0).epoch) = (5, 7);
        mislead(&mut snapshot, 2, |view| {
            let rival = view.peers.get_mut(&node(1)).unwrap();
            (rival.slots, rival.epoch) = (SlotSet::all(), 7);
        });
        outwait(&mut snapshot);
        assert_eq!(states(&snapshot)[0].1, ShardState::Stale);
        assert!(steps(&snapshot).iter().all(|step| step.starts_with("meet")), "{:?}", steps(&snapshot));
    }
}

#[test]
fn the_operator_chooses_either_history_and_the_spec_the_later_one() {
    let mut snapshot = with_a_stale_primary();
    accept_losses(&mut snapshot);
    assert!(steps(&snapshot).contains(&"takeover 1>2".into()));

    let mut snapshot = with_a_stale_primary();
    ask_for_failover(&mut snapshot, 1, 2);
    assert!(steps(&snapshot).contains(&"takeover 1>2".into()));
    ask_for_failover(&mut snapshot, 1, 0);
    assert!(steps(&snapshot).contains(&"assign 16384 0".into()));
    store(&mut snapshot);
    assert_eq!(states(&snapshot)[0].1, ShardState::Serving);
    assert!(steps(&snapshot).contains(&"2 follows 0".into()));
}

#[test]
fn a_successor_that_was_given_up_is_forgotten_at_once_and_until_that_has_worked_even_in_a_pause() {
    let mut snapshot = after("0:replica-of-1 1:primary", "0:primary 1:slotless,missing", 1, 1);
    mislead(&mut snapshot, 0, |view| view.peers.get_mut(&node(1)).unwrap().follows = Some(node(0)));
    snapshot.pause = Some(Pause { reason: String::new(), since: Timestamp(0) });
    ask_for_failover(&mut snapshot, 1, 0);
    assert_eq!(steps(&snapshot), ["assign 16384 0"]);

    for _ in 0..2 {
        store(&mut snapshot);
        assert_eq!(steps(&snapshot), ["forget 1"]);
    }

    // It starts again before the record has dropped it.
    let back = cluster("0:replica-of-1 1:primary", 1, 1);
    (snapshot.pause, snapshot.request, snapshot.members) = (None, None, back.members);
    mislead(&mut snapshot, 0, |view| drop(view.peers.remove(&node(1))));
    snapshot.absent.clear();
    snapshot.nodes.insert(node(1), back.nodes[&node(1)].clone());
    assert_eq!(steps(&snapshot), NOTHING);
    assert!(condition(&snapshot, Reason::NodeRefused).message.contains("n1:7000"));

    // With the chosen one gone for good, it has the last copy.
    snapshot.nodes.remove(&node(0));
    snapshot.members.retain(|member| member.node != Some(node(0)));
    accept_losses(&mut snapshot);
    assert_eq!(plan(&snapshot).record.unwrap().shards[&ShardId(0)].primary, node(1));
}

#[test]
fn a_primary_whose_epoch_is_overrated_takes_a_new_one_only_after_greetings_and_while_nobody_doubts_it() {
    let mut snapshot = cluster("0:primary 1:primary 2:replica-of-0", 2, 1);
    let is_raised = |snapshot: &Snapshot| steps(snapshot).contains(&"assign 8192 0".into());
    mislead(&mut snapshot, 1, |view| view.peers.get_mut(&node(0)).unwrap().epoch += 1);
    assert!(!is_raised(&snapshot));
    snapshot.setbacks.insert(node(0), 1);
    assert!(is_raised(&snapshot));
    mislead(&mut snapshot, 2, |view| view.peers.get_mut(&node(0)).unwrap().suspected = true);
    assert!(!is_raised(&snapshot));
}

#[test]
fn a_successor_is_given_the_slots_that_it_never_heard_of_only_if_it_was_in_sync() {
    let succeeded = |before| {
        let mut snapshot = after(before, "0:primary,missing 1:primary 2:slotless", 2, 1);
        claim(&mut snapshot, 2, "100-8191", 9);
        snapshot
    };
    let mut copy = succeeded("0:primary 1:primary 2:replica-of-0");
    assert!(steps(&copy).contains(&"assign 100 2".into()));
    store(&mut copy);
    assert!(steps(&copy).contains(&"assign 100 2".into()));

    let mut other = succeeded("0:primary 1:primary 2:replica-of-0,syncing");
    outwait(&mut other);
    store(&mut other);
    assert_eq!(states(&other)[2], ("C".into(), ShardState::Lost, 100));
    assert!(steps(&other).iter().all(|step| step.starts_with("meet")), "{:?}", steps(&other));
}

#[test]
fn slots_that_a_dead_target_had_taken_are_its_own_though_no_view_says_so() {
    let text = "0:primary 1:primary,missing";
    let mut snapshot = after("0:primary 1:primary", text, 2, 0);
    record_move(&mut snapshot, 0, 1, "0-99");
    claim(&mut snapshot, 0, "100-8191", 1);
    assert_eq!(states(&snapshot)[1], ("B".into(), ShardState::Lost, 8_292));
}

#[test]
fn a_shard_is_remembered_when_no_view_knows_of_its_slots() {
    let mut snapshot = after("0:primary 1:primary", "0:primary 1:primary,missing", 2, 0);
    mislead(&mut snapshot, 0, |view| drop(view.peers.remove(&node(1))));
    outwait(&mut snapshot);
    assert!(condition(&snapshot, Reason::SlotsUnavailable).message.contains(
        "shard B is down: no node answers for its 8192 slots (8192-16383), last held by index 1 on n1 (n1:7000)"
    ));
    // All that changes is that its disk may now have the only copy.
    record_of(&mut snapshot).nodes.get_mut(&node(1)).unwrap().carried_on = false;
    assert_eq!(plan(&snapshot).record, None);
}

#[test]
fn a_replica_of_a_replica_that_the_operator_promotes_gets_its_shards_slots() {
    let before = "0:primary 1:replica-of-0 2:replica-of-0,syncing";
    let mut snapshot = after(before, "0:primary,missing 1:replica-of-0,missing 2:replica-of-1,syncing", 1, 2);
    live(&mut snapshot, 2).keys = 5;
    ask_for_failover(&mut snapshot, 1, 2);
    assert_eq!(steps(&snapshot), ["takeover 1>2"]);
    store(&mut snapshot);
    (live(&mut snapshot, 2).role, live(&mut snapshot, 2).epoch) = (Role::Primary, 9);
    assert!(steps(&snapshot).contains(&"assign 16384 2".into()));
}

#[test]
fn a_replica_that_still_follows_a_dead_predecessor_keeps_its_shard_from_being_emptied() {
    let before = "0:replica-of-1 1:primary 2:replica-of-1";
    let mut snapshot = after(before, "0:slotless,missing 1:primary,missing 2:replica-of-0,syncing 3:empty", 1, 1);
    live(&mut snapshot, 2).keys = 5;
    outwait(&mut snapshot);
    assert_eq!(steps(&snapshot), NOTHING);
    accept_losses(&mut snapshot);
    assert_eq!(steps(&snapshot), ["takeover 0>2"]);
}

#[test]
fn a_link_proves_a_primary_alive_unless_it_is_silent_or_leads_to_another_node() {
    let mut snapshot = cluster("0:primary,missing 1:replica-of-0 2:empty", 1, 1);
    live(&mut snapshot, 1).role = Role::Replica { of: node(0), link: Link::InSync };
    ask_for_failover(&mut snapshot, 0, 1);
    assert_eq!((steps(&snapshot), plan(&snapshot).answer), (vec![], None));
    let mut silent = snapshot.clone();
    live(&mut silent, 1).candidacy.data_age = Duration::from_secs(11);
    assert!(steps(&silent).contains(&"takeover 0>1".into()));
    mislead(&mut snapshot, 1, |view| view.peers.get_mut(&node(0)).unwrap().failed = false);
    assert!(matches!(plan(&snapshot).answer, Some(Answer::Refused(_))));
    live(&mut snapshot, 1).upstream = "n2:7000".parse().ok();
    assert!(steps(&snapshot).contains(&"takeover 0>1".into()));
}

#[test]
fn nodes_that_a_record_has_left_behind_are_not_adopted_in_its_place_unasked() {
    let mut snapshot = cluster("5:primary", 1, 0);
    let gone = after("9:empty 8:empty 0:primary", "0:primary,missing", 1, 0);
    (snapshot.record, snapshot.absent) = (gone.record, gone.absent);
    outwait(&mut snapshot);
    assert!(condition(&snapshot, Reason::SlotsLost).message.contains("The refused index 5 on n5 (n5:7000)"));
    assert!(condition(&snapshot, Reason::NodeRefused).remedy.starts_with("Keep it"));
    live(&mut snapshot, 5).epoch = 9;
    assert!(plan(&snapshot).record.unwrap().nodes.contains_key(&node(5)));
}

#[test]
fn the_record_of_a_thousand_nodes_fits_a_transaction() {
    let word = |at: u16| if at < 500 { "primary".to_owned() } else { format!("replica-of-{}", at - 500) };
    let host = "ip-10-42-100-117.eu-west-1.compute.internal";
    let mut snapshot =
        cluster(&(0..1000).map(|at| format!("{at}:{},host={host} ", word(at))).collect::<String>(), 500, 500);
    store(&mut snapshot);
    for entry in record_of(&mut snapshot).nodes.values_mut() {
        (entry.address, entry.zone) = ("10.142.100.117:31000".parse().ok(), Some("eu-central-1a".into()));
    }
    let StoredRecord::Present(record) = &snapshot.record else { panic!("there is no record") };
    assert!(serde_json::to_vec(record).unwrap().len() * 4 / 3 < 500 * 1024);
}

#[test]
fn an_outdated_record_of_a_move_gives_nobody_the_slots_that_have_gone_on_to_a_silent_primary() {
    let mut snapshot = after("0:primary 1:primary 2:primary", "0:primary 1:primary 2:primary,missing", 3, 0);
    record_move(&mut snapshot, 0, 1, "0-99");
    claim(&mut snapshot, 0, "100-5461", 1);
    assert!(steps(&snapshot).contains(&"assign 100 1".into()));
    claim(&mut snapshot, 2, "0-99,10923-16383", 9);
    assert_eq!(steps(&snapshot), NOTHING);
}
