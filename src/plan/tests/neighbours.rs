//! Whose node it is.

use super::scenario::{NOTHING, after, cluster, condition, crashed, kill, live, node, outwait, steps};
use crate::diagnose::plan_and_explain as plan;
use crate::model::{Pause, Reason, Snapshot, StoredRecord, Timestamp};

fn put_beside(snapshot: &mut Snapshot, index: u16) {
    live(snapshot, index).agents.beside.push("cache".parse().unwrap());
}

#[test]
fn a_cluster_is_not_adopted_while_another_names_agent_is_on_any_of_its_nodes() {
    let mut snapshot = Snapshot { record: StoredRecord::None, ..cluster("0:primary 1:primary,agentless", 1, 0) };
    assert!(plan(&snapshot).record.is_some());
    put_beside(&mut snapshot, 1);
    assert_eq!((plan(&snapshot).record, steps(&snapshot)), (None, vec![]));
    assert!(condition(&snapshot, Reason::OtherCluster).message.contains("the cluster cache"));
}

#[test]
fn a_misnamed_agent_is_a_warning_to_the_cluster_and_promotes_nobody() {
    let mut snapshot = cluster("0:primary 1:replica-of-0", 1, 1);
    put_beside(&mut snapshot, 0);
    assert!(plan(&snapshot).converged && !condition(&snapshot, Reason::OtherCluster).is_blocking());

    let mut snapshot = Snapshot { record: StoredRecord::None, ..cluster("0:primary,missing 1:replica-of-0", 1, 1) };
    kill(&mut snapshot, 0);
    assert!(crashed(&snapshot, 0).is_some());
    put_beside(&mut snapshot, 1);
    assert_eq!(crashed(&snapshot, 0), None);
}

#[test]
fn an_empty_node_joins_only_while_our_agent_and_no_other_is_connected_to_it() {
    let snapshot = || cluster("0:primary 1:empty", 1, 1);
    assert_eq!(steps(&snapshot()), ["meet 1"]);
    let (mut unattended, mut shared) = (snapshot(), snapshot());
    live(&mut unattended, 1).agents.is_unattended = true;
    put_beside(&mut shared, 1);
    assert_eq!([steps(&unattended), steps(&shared)], [NOTHING; 2]);
    condition(&shared, Reason::OtherCluster);
}

#[test]
fn nothing_is_built_on_a_shard_in_which_two_servers_have_one_id() {
    let mut snapshot = cluster("0:primary 1:primary 2:slotless 3:slotless", 2, 2);
    snapshot.twins.insert(node(0), ["n0:7000", "copy:7000"].map(|address| address.parse().unwrap()).into());
    assert_eq!(steps(&snapshot), ["3 follows 1"]);
    assert!(!plan(&snapshot).drained);
    assert!(condition(&snapshot, Reason::DuplicateNode).message.contains("copy:7000 and n0:7000"));
}

#[test]
fn a_pause_forgets_nobody() {
    let mut snapshot = after("0:primary 1:replica-of-0", "0:primary 1:replica-of-0,missing", 1, 0);
    outwait(&mut snapshot);
    assert!(!plan(&snapshot).record.unwrap().nodes.contains_key(&node(1)));
    snapshot.pause = Some(Pause { reason: "patching".into(), since: Timestamp(0) });
    assert!(plan(&snapshot).record.unwrap().nodes.contains_key(&node(1)));
}
