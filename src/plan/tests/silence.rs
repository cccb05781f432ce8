//! A host falls silent under `host-timeout`.

use std::time::Duration;

use super::scenario::{claim, cluster, live, mislead, node, word};
use crate::diagnose::plan_and_explain as plan;
use crate::model::{Absence, HostTimeout, Silence, Silences, Snapshot, Testimony};
use crate::plan::promotion::local::Decision;
use crate::plan::promotion::silence::{OwnView, election, may_let_go};

const THREE: &str = "0:primary 1:primary 2:primary 3:replica-of-0";
const FIVE: &str = "0:primary 1:primary 2:primary 4:primary 5:primary 3:replica-of-0";

fn second() -> HostTimeout {
    "1s".to_owned().try_into().unwrap()
}

fn outlook(snapshot: &Snapshot, me: u16) -> OwnView<'_> {
    OwnView { me: node(me), view: &snapshot.nodes[&node(me)].view }
}

fn silences(of: &[u16], millis: u64) -> Silences {
    let span = Duration::from_millis(millis);
    of.iter().map(|index| (node(*index), Silence { at_least: span, at_most: span })).collect()
}

/// The cluster once the host of primary 0 is silent.
fn without_0(text: &str) -> Snapshot {
    let mut snapshot = cluster(&text.replacen("0:primary", "0:primary,missing", 1), 3, 1);
    snapshot.absent.get_mut(&node(0)).unwrap().why = Absence::Silent;
    snapshot.nodes.values_mut().for_each(|node| (node.offset, node.current_epoch) = (100, 100));
    snapshot
}

fn called_by(snapshot: &Snapshot, me: u16) -> Option<String> {
    match election(snapshot, node(me), node(0)) {
        Decision::Take(step) => Some(word(step)),
        _ => None,
    }
}

#[test]
fn a_primary_holds_its_writes_only_without_a_majority_and_with_a_replica() {
    let four = "0:primary 1:primary 2:primary 4:primary 3:replica-of-0";
    let two = "0:primary 1:primary 3:replica-of-0";
    for (text, me, silent, holds) in [
        (THREE, 0, &[1][..], false),
        (THREE, 0, &[1, 2], true),
        (THREE, 1, &[0, 2], false),
        (THREE, 3, &[0, 1, 2], false),
        (four, 0, &[1, 2], true),
        (FIVE, 0, &[1, 2], false),
        (FIVE, 0, &[1, 2, 4], true),
        (two, 0, &[1], false),
    ] {
        let snapshot = cluster(text, 3, 1);
        assert_eq!(outlook(&snapshot, me).is_cut_off(&silences(silent, 500)), holds, "{me} of {text}: {silent:?}");
    }
}

#[test]
fn a_host_is_lost_when_most_primaries_lost_it_together_with_the_replica() {
    let snapshot = cluster(THREE, 3, 1);
    for (own, words, is_lost) in [
        (1_000, &[(1, 1_000), (2, 1_000)][..], true),
        (875, &[(1, 1_000), (2, 1_000)], false),
        (1_000, &[(1, 1_000), (2, 875)], false),
        (1_000, &[(1, 1_000), (1, 1_000)], false),
        (1_000, &[(1, 1_000), (3, 1_000)], false),
        (9_000, &[(1, 1_000), (2, 9_000)], false),
    ] {
        let say = |&(by, millis)| Testimony { by: node(by), about: node(0), silent_for: Duration::from_millis(millis) };
        let heard: Vec<_> = words.iter().map(say).collect();
        let verdict = outlook(&snapshot, 3).has_lost_its_primary(second(), &silences(&[0], own), &heard);
        assert_eq!(verdict, is_lost, "{own} ms, and {words:?}");
    }
}

#[test]
fn only_the_best_replica_calls_an_election_and_none_that_would_be_lost() {
    let mut lost = without_0(&format!("{THREE} 6:replica-of-0"));
    live(&mut lost, 6).offset += 1;
    assert_eq!([3, 6].map(|me| called_by(&lost, me)), [None, Some("force 0>6".into())]);

    let obstacles: [fn(&mut Snapshot); 7] = [
        |snapshot| live(snapshot, 3).candidacy.forbidden = true,
        |snapshot| live(snapshot, 1).current_epoch = u64::MAX,
        |snapshot| snapshot.absent.get_mut(&node(0)).unwrap().offset = Some(1 << 40),
        |snapshot| drop(snapshot.nodes.remove(&node(1))),
        |snapshot| mislead(snapshot, 3, |view| view.peers.get_mut(&node(1)).unwrap().connected = false),
        |snapshot| mislead(snapshot, 1, |view| view.peers.get_mut(&node(0)).unwrap().epoch += 9),
        |snapshot| snapshot.absent.get_mut(&node(0)).unwrap().why = Absence::Barred,
    ];
    assert_eq!(called_by(&without_0(THREE), 3), Some("force 0>3".into()));
    for (number, obstacle) in obstacles.into_iter().enumerate() {
        let mut snapshot = without_0(THREE);
        obstacle(&mut snapshot);
        assert_eq!(called_by(&snapshot, 3), None, "obstacle {number}");
    }
}

#[test]
fn a_hold_ends_only_when_most_primaries_and_the_replicas_confirm_the_owner() {
    let seconds = |snapshot: &Snapshot| may_let_go(snapshot, outlook(snapshot, 0)).map(|span| span.as_secs());
    assert_eq!(seconds(&cluster(THREE, 3, 1)), Some(0));
    assert_eq!(seconds(&cluster("0:primary 1:primary,missing 2:primary,missing 3:replica-of-0", 3, 1)), None);

    let mut silent = cluster(&format!("{THREE},missing"), 3, 1);
    silent.absent.get_mut(&node(3)).unwrap().why = Absence::Silent;
    for (failed, wait) in [(false, 5), (true, 0)] {
        mislead(&mut silent, 0, |view| view.peers.get_mut(&node(3)).unwrap().failed = failed);
        assert_eq!(seconds(&silent), Some(wait));
    }

    let mut succeeded = cluster(THREE, 3, 1);
    let unaware = succeeded.nodes[&node(0)].clone();
    claim(&mut succeeded, 3, &unaware.slots.to_string(), 9);
    succeeded.nodes.insert(node(0), unaware);
    assert_eq!(seconds(&succeeded), None);
}

#[test]
fn doctor_is_told_where_the_setting_does_nothing() {
    let risks = |text, primaries, unwatched: &[&str]| {
        let mut snapshot = cluster(text, primaries, 1);
        snapshot.spec.good.as_mut().unwrap().host_timeout = Some(second());
        snapshot.members[0].unwatched = unwatched.iter().map(|host| (*host).to_owned()).collect();
        plan(&snapshot).risks.into_iter().map(|risk| risk.message).collect::<String>()
    };
    assert_eq!(risks(THREE, 3, &[]), "");
    assert!(risks("0:primary 1:primary 3:replica-of-0", 2, &[]).contains("fewer than three primaries"));
    assert!(risks(THREE, 3, &["n2"]).contains("silence of n2"));
}
