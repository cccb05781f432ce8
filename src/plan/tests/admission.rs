//! A proposal goes ahead whole or not at all.

use super::scenario::*;
use crate::diagnose::plan_and_explain as plan;
use crate::model::{Pause, Reason, Snapshot, Timestamp};

fn paused(snapshot: Snapshot) -> Snapshot {
    Snapshot { pause: Some(Pause { reason: "a test".into(), since: Timestamp(0) }), ..snapshot }
}

#[test]
fn a_step_that_a_pause_refuses_changes_no_record() {
    let mut gone = after("0:primary 1:replica-of-0", "0:primary 1:replica-of-0,missing", 1, 0);
    outwait(&mut gone);
    let mut lost = after("0:primary 1:primary 2:slotless", "0:primary 1:primary,missing 2:slotless", 2, 0);
    accept_losses(&mut lost);
    for mut snapshot in [gone, lost] {
        let changes_it = |snapshot: &mut Snapshot| {
            let next = plan(snapshot).record.unwrap_or_else(|| record_of(snapshot).clone());
            next.last_loss.is_some() || !next.nodes.contains_key(&node(1))
        };
        assert!(changes_it(&mut snapshot));

        let mut snapshot = paused(snapshot);
        assert!(!changes_it(&mut snapshot) && steps(&snapshot).is_empty());
        assert!(condition(&snapshot, Reason::Paused).is_blocking());
    }
}

#[test]
fn a_pause_that_refuses_nothing_only_warns() {
    let snapshot = paused(cluster("0:primary", 1, 0));
    assert!(plan(&snapshot).converged && !condition(&snapshot, Reason::Paused).is_blocking());
}

#[test]
fn no_more_than_sixteen_moves_start_at_once() {
    let shards: Vec<_> = (0..20).map(|index| format!("{index}:primary")).collect();
    assert_eq!(moves(&cluster(&shards.join(" "), 1, 0)).len(), 16);
}
