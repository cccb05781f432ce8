//! A primary's agent is told to stop.

use std::collections::BTreeSet;

use super::scenario::{NOTHING, cluster, condition, has, live, mislead, moves, node, record_of, steps, store};
use crate::diagnose::plan_and_explain as plan;
use crate::model::{Absence, Direction, Member, NodeId, Reason, Snapshot, Step, Transfer, TransferKind};
use crate::plan::promotion::local::{self, Decision};
use crate::plan::promotion::shutdown::ShutdownWait;

const SHARDS: &str = "0:primary,leaving 1:primary 2:primary 3:replica-of-0 4:replica-of-0";

fn wait(snapshot: &Snapshot) -> ShutdownWait {
    ShutdownWait::new(snapshot.members[0].agent.clone())
}

/// What node 0's agent makes of a roster of the first `members` agents.
fn has_company(wait: &mut ShutdownWait, snapshot: &Snapshot, members: Option<usize>) -> bool {
    let roster = members.map(|members| &snapshot.members[..members]);
    wait.has_company(roster, snapshot.record.get(), node(0), &snapshot.nodes[&node(0)].view)
}

fn heir(snapshot: &Snapshot, leavers: &BTreeSet<NodeId>) -> Option<NodeId> {
    match local::stopping(snapshot, node(0), leavers) {
        Decision::Take(Step::Promote { to, .. }) => Some(to),
        _ => None,
    }
}

#[test]
fn an_agent_goes_on_trying_when_consul_or_its_roster_is_lost() {
    let snapshot = cluster(SHARDS, 3, 2);
    let mut wait = wait(&snapshot);
    assert!([Some(5), Some(1), None].into_iter().all(|members| has_company(&mut wait, &snapshot, members)));
}

#[test]
fn nobody_stays_once_all_were_seen_leaving_in_the_roster_or_the_record() {
    let mut snapshot = cluster(SHARDS, 3, 2);
    snapshot.members.iter_mut().for_each(|member| member.leaving = true);
    let mut early = wait(&snapshot);
    assert!(!has_company(&mut early, &snapshot, Some(5)) && !has_company(&mut early, &snapshot, Some(1)));
    assert!(has_company(&mut wait(&snapshot), &snapshot, Some(1)));
    store(&mut snapshot);
    assert!(!has_company(&mut wait(&snapshot), &snapshot, Some(1)));
}

#[test]
fn the_role_passes_over_a_replica_whose_agent_has_left() {
    let mut snapshot = cluster(SHARDS, 3, 2);
    snapshot.members[3].leaving = true;
    let mut wait = wait(&snapshot);
    has_company(&mut wait, &snapshot, Some(5));
    snapshot.members.truncate(1);
    assert_eq!(heir(&snapshot, &BTreeSet::new()), Some(node(3)));
    assert_eq!(heir(&snapshot, &wait.leavers), Some(node(4)));
}

#[test]
fn a_primary_that_the_record_lacks_waits_but_a_stranger_does_not() {
    let mut snapshot = cluster(SHARDS, 3, 2);
    record_of(&mut snapshot).nodes.remove(&node(0));
    assert!(has_company(&mut wait(&snapshot), &snapshot, Some(5)));
    record_of(&mut snapshot).nodes.clear();
    assert!(has_company(&mut wait(&snapshot), &snapshot, Some(5)));
    mislead(&mut snapshot, 0, |view| view.peers.retain(|id, _| *id == node(0)));
    assert!(!has_company(&mut wait(&snapshot), &snapshot, Some(5)));
}

#[test]
fn either_end_of_a_move_hands_over_with_its_slots_open() {
    for (from, to, slot) in [(0, 1, "7"), (1, 0, "6000")] {
        let mut snapshot = cluster(SHARDS, 3, 2);
        live(&mut snapshot, from).migrating.insert(node(to), slot.parse().unwrap());
        live(&mut snapshot, to).importing.insert(node(from), slot.parse().unwrap());
        assert_eq!(steps(&snapshot), ["held 0>3"]);
        let (slots, kind) = (slot.parse().unwrap(), TransferKind::Repair);
        snapshot.moving.push(Transfer { from: node(from), to: node(to), slots, kind, direction: Direction::Forward });
        assert_eq!(steps(&snapshot), ["held 0>3"]);
    }
}

#[test]
fn a_source_does_not_hand_over_while_its_target_may_be_taking_slots_unseen() {
    let mut snapshot = cluster("0:primary,leaving 1:primary,missing 2:primary 3:replica-of-0", 3, 1);
    live(&mut snapshot, 0).migrating.insert(node(1), "7".parse().unwrap());
    [0, 2, 3]
        .into_iter()
        .for_each(|viewer| mislead(&mut snapshot, viewer, |view| view.peers.get_mut(&node(1)).unwrap().failed = false));
    assert_eq!(heir(&snapshot, &BTreeSet::new()), None);
    snapshot.absent.get_mut(&node(1)).unwrap().why = Absence::Refused;
    assert_eq!(heir(&snapshot, &BTreeSet::new()), Some(node(3)));
}

#[test]
fn a_node_that_was_told_to_stop_is_no_copy_after_its_agent_has_exited() {
    let mut snapshot = cluster("0:primary 1:replica-of-0,leaving", 1, 1);
    store(&mut snapshot);
    let agent = snapshot.members.pop().unwrap();
    assert!(!plan(&snapshot).converged && has(&plan(&snapshot), Reason::NodeLeaving));
    snapshot.members.push(Member { leaving: false, ..agent });
    assert!(plan(&snapshot).converged);
}

#[test]
fn a_primary_is_not_drained_when_its_job_starts_again_before_its_agent() {
    let mut snapshot = cluster("0:primary 1:primary,leaving", 2, 0);
    record_of(&mut snapshot).nodes.get_mut(&node(1)).unwrap().leaving = true;
    snapshot.members.pop();
    assert!(steps(&snapshot).is_empty() && !plan(&snapshot).converged);
}

#[test]
fn no_move_runs_that_the_sources_upgraded_successor_could_not_finish() {
    let growing = "0:primary 1:replica-of-0,v=8 2:slotless 3:replica-of-2";
    assert_eq!(moves(&cluster(growing, 2, 2)), NOTHING);
    assert!(condition(&cluster(growing, 2, 2), Reason::VersionOrder).is_blocking());
    assert_eq!(moves(&cluster(&growing.replace(",v=8", ""), 2, 2)).len(), 1);
}

#[test]
fn a_replica_that_is_back_before_its_agent_is_a_copy_that_a_move_must_match() {
    let mut snapshot = cluster("0:primary 1:primary 2:replica-of-1,agentless", 1, 1);
    record_of(&mut snapshot).nodes.get_mut(&node(2)).unwrap().leaving = true;
    assert_eq!(moves(&snapshot), NOTHING);
}
