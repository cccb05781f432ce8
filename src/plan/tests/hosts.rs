//! Where copies and primaries are, and how that heals.

use super::scenario::{NOTHING, cluster, condition, steps};
use crate::diagnose::plan_and_explain as plan;
use crate::model::{Pause, Reason, Snapshot, Timestamp};

const BESIDE: &str = "0:primary,host=a 1:primary,host=b 2:replica-of-0,host=a 3:replica-of-1,host=c";

fn calm(text: &str, primaries: usize, replicas: usize) -> Snapshot {
    let snapshot = cluster(text, primaries, replicas);
    Snapshot { calm_for: snapshot.grace, ..snapshot }
}

#[test]
fn a_replica_on_its_primarys_host_is_relieved_first_where_a_copy_can_be_spared() {
    assert_eq!(steps(&calm(&format!("{BESIDE} 4:spare"), 2, 2)), ["meet 4"]);
    assert_eq!(steps(&cluster(&format!("{BESIDE} 4:replica-of-0"), 2, 2)), ["reset 2"]);
    assert_eq!(steps(&calm(&format!("{BESIDE} 4:replica-of-1,host=d"), 2, 3)), ["reset 3"]);
}

#[test]
fn without_a_spare_it_trades_places_once_all_is_calm_and_the_other_shard_never_falls_short() {
    let early = cluster(BESIDE, 2, 2);
    assert_eq!(steps(&early), NOTHING);
    assert!(condition(&early, Reason::SharedLocation).is_blocking());

    assert_eq!(steps(&calm(BESIDE, 2, 2)), ["reset 2"]);
    assert_eq!(steps(&cluster(&BESIDE.replace("2:replica-of-0", "2:slotless"), 2, 2)), ["2 follows 1"]);
    assert_eq!(steps(&cluster(&BESIDE.replace("2:replica-of-0", "2:replica-of-1,syncing"), 2, 2)), NOTHING);
    assert_eq!(steps(&cluster(&BESIDE.replace("2:replica-of-0", "2:replica-of-1"), 2, 2)), ["reset 3"]);
}

#[test]
fn no_replica_trades_places_while_anything_else_is_amiss_or_for_less_than_a_host() {
    for amiss in ["3:replica-of-1,syncing", "3:replica-of-1,agentless", "3:replica-of-1,missing"] {
        assert_eq!(steps(&calm(&BESIDE.replace("3:replica-of-1", amiss), 2, 2)), NOTHING, "{amiss}");
    }
    let pause = Some(Pause { reason: String::new(), since: Timestamp(0) });
    assert_eq!(steps(&Snapshot { pause, ..calm(BESIDE, 2, 2) }), NOTHING);

    let no_better = plan(&calm(&BESIDE.replace("host=c", "host=a"), 2, 2));
    assert!(no_better.converged && no_better.steps.is_empty());
}

#[test]
fn a_host_is_fatal_with_a_whole_shard_or_half_the_primaries() {
    let fatal = |text: &str| plan(&cluster(text, 3, 3)).fatal_hosts;
    let even = "0:primary,host=a 1:primary,host=b 2:primary,host=c \
                3:replica-of-0,host=b 4:replica-of-1,host=c 5:replica-of-2,host=a";
    assert_eq!(fatal(even), NOTHING);
    assert_eq!(fatal(&even.replace("of-0,host=b", "of-0,host=a")), ["a"]);
    assert_eq!(fatal(&even.replace("of-1,host=c", "of-1,syncing,host=c")), ["b"]);
    assert_eq!(fatal(&even.replace("2:primary,host=c", "2:primary,host=b")), ["b"]);
}
