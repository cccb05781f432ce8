//! A primary's agent is told to stop, and Consul loses what it knew of the others.

use std::time::Duration;

use super::scenario::{cluster, mislead, node, record_of};
use crate::model::{Snapshot, Step, StoredRecord};
use crate::plan::farewell::{Company, Farewell};
use crate::plan::local;

const SHARDS: &str = "0:primary,leaving 1:primary 2:primary 3:replica-of-0 4:replica-of-0";

fn farewell(snapshot: &Snapshot, stop_timeout: f32) -> Farewell {
    Farewell::new(snapshot.members[0].agent.clone(), Duration::from_secs_f32(stop_timeout))
}

/// What node 0's agent makes of a roster of the first `members` agents, `seconds` after the signal.
fn company(farewell: &mut Farewell, snapshot: &Snapshot, members: Option<usize>, seconds: f32) -> Company {
    let roster = members.map(|members| &snapshot.members[..members]);
    let own = (node(0), &*snapshot.nodes[&node(0)].view);
    farewell.company(roster, snapshot.record.get(), own, Duration::from_secs_f32(seconds))
}

#[test]
fn the_wait_for_lost_agents_counts_from_their_loss() {
    let snapshot = cluster(SHARDS, 3, 2);
    let mut farewell = farewell(&snapshot, 60.0);
    for (members, seconds, expected) in [
        (Some(5), 0.0, Company::Staying),
        (Some(1), 11.0, Company::Unsure),
        (None, 12.0, Company::Unknown),
        (Some(1), 30.0, Company::Unsure),
        (Some(1), 39.0, Company::Unsure),
        (Some(1), 40.0, Company::Overdue),
    ] {
        assert_eq!(company(&mut farewell, &snapshot, members, seconds), expected, "after {seconds} s");
    }
}

#[test]
fn an_agent_has_its_own_turn_within_a_short_timeout() {
    let snapshot = cluster(SHARDS, 3, 2);
    for (stop_timeout, led, unled) in [(1.0, 200, 200), (3.5, 2300, 1450), (25.0, 3000, 3000)] {
        let mut farewell = farewell(&snapshot, stop_timeout);
        assert_eq!([true, false].map(|is_led| farewell.leaders_turn(is_led).as_millis()), [led, unled]);
        let turn = farewell.leaders_turn(true).as_secs_f32();
        assert_eq!(company(&mut farewell, &snapshot, Some(1), 0.0), Company::Unsure);
        assert_eq!(company(&mut farewell, &snapshot, Some(1), turn + 0.1), Company::Unsure);
        assert_eq!(company(&mut farewell, &snapshot, Some(1), stop_timeout - 0.5), Company::Overdue);
    }
}

#[test]
fn nobody_stays_once_all_were_seen_leaving() {
    let mut snapshot = cluster(SHARDS, 3, 2);
    snapshot.members.iter_mut().for_each(|member| member.leaving = true);
    let mut farewell = farewell(&snapshot, 25.0);
    assert_eq!(company(&mut farewell, &snapshot, Some(5), 0.0), Company::Nobody);
    assert_eq!(company(&mut farewell, &snapshot, Some(1), 1.0), Company::Nobody);
}

#[test]
fn the_role_passes_over_a_replica_whose_agent_has_left() {
    let mut snapshot = cluster(SHARDS, 3, 2);
    snapshot.members[3].leaving = true;
    let mut farewell = farewell(&snapshot, 25.0);
    company(&mut farewell, &snapshot, Some(5), 0.0);
    assert_eq!(company(&mut farewell, &snapshot, Some(1), 1.0), Company::Unsure);

    (snapshot.members, snapshot.record) = (farewell.with_leavers(&snapshot.members[..1]), StoredRecord::None);

    let step = local::stopping(&snapshot, node(0));
    assert!(matches!(step, Ok(Step::FailOver { to, .. }) if to == node(4)), "{step:?}");
}

#[test]
fn a_primary_that_a_restored_record_lacks_waits_but_a_stranger_does_not() {
    let mut snapshot = cluster(SHARDS, 3, 2);
    record_of(&mut snapshot).nodes.remove(&node(0));
    assert_eq!(company(&mut farewell(&snapshot, 25.0), &snapshot, Some(5), 0.0), Company::Unsure);

    record_of(&mut snapshot).nodes.clear();
    assert_eq!(company(&mut farewell(&snapshot, 25.0), &snapshot, Some(5), 0.0), Company::Unsure);

    mislead(&mut snapshot, 0, |view| view.peers.retain(|id, _| *id == node(0)));
    assert_eq!(company(&mut farewell(&snapshot, 25.0), &snapshot, Some(5), 0.0), Company::Nobody);
}
