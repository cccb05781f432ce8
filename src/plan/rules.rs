//! Applies the rules in their order.

use super::cluster::Cluster;
use super::draft::Draft;
use super::placement::Placement;
use super::volumes::{self, Unused};
use super::{
    ailments, assignment, backup, by_hand, form, guard, health, histories, join, likeness, loss, old_disks, pause,
    primaries, promote, record, repair, replicas, report, request, retire, slots, steer, trade,
};
use crate::model::{Phase, Plan, Purpose, Record, Snapshot, Step};

/// The steps that bring the cluster closer to its spec, and what stands in the way of the rest.
pub fn plan(snapshot: &Snapshot) -> Plan {
    let mut draft = Draft::default();
    let record = form::identify(snapshot).map(|record| old_disks::migrate(record, snapshot));
    let cluster = Cluster::new(snapshot, record.as_ref());
    let placement = Placement::new(&cluster);
    let next = match &record {
        Some(record) if record.phase == Phase::Formed && !cluster.nodes.is_empty() => {
            Some(tend(&cluster, &placement, record, &mut draft))
        }
        _ if !snapshot.twins.is_empty() => record.clone(),
        _ => form::plan(&cluster, &placement, &mut draft),
    };
    request::settle(&cluster, &mut draft);
    backup::report(snapshot, &mut draft);
    health::of_members(&cluster, &placement, &mut draft);
    volumes::provide(&cluster, &mut draft);
    volumes::remove(&cluster, Unused::Left, &mut draft);
    let next = next.map(|next| Record { relocation: steer::relocate(&cluster, &mut draft), ..next });
    trade::plan(&cluster, &placement, &mut draft);
    volumes::remove(&cluster, Unused::Unreached, &mut draft);
    let next = next.map(|next| old_disks::remember(&cluster, &draft, next));
    report::finish(&cluster, draft, next)
}

/// Applies the rules for a running cluster, the most urgent first. Gives the record as it should now be.
fn tend(cluster: &Cluster, placement: &Placement, record: &Record, draft: &mut Draft) -> Record {
    old_disks::turn_back(cluster, draft);
    request::plan(cluster, placement, draft);
    promote::plan(cluster, draft);
    histories::plan(cluster, draft);
    loss::plan(cluster, placement, draft);
    primaries::hand_over(cluster, placement, draft);
    repair::plan(cluster, draft);
    let assignment = assignment::plan(cluster, placement, draft);
    draft.misplaced = assignment.misplaced;
    replicas::plan(cluster, placement, &assignment, draft);
    slots::plan(cluster, placement, &assignment, draft);
    retire::plan(cluster, placement, &assignment, draft);
    replicas::follow_successors(cluster, draft);
    join::plan(cluster, draft);
    health::of_cluster(cluster, placement, draft);
    ailments::plan(cluster, draft);
    draft.conditions.extend(likeness::differences(cluster, &placement.kept));
    primaries::spread(cluster, placement, draft);
    leave_twins_alone(cluster, draft);
    by_hand::give_way(cluster, draft);
    backup::obey(cluster, draft);
    pause::obey(cluster, draft);
    record::update(cluster, record, draft)
}

/// Drops every step that touches a shard in which two servers have one ID, and halts that shard's moves.
fn leave_twins_alone(cluster: &Cluster, draft: &mut Draft) {
    let is_safe = |step: &Step| step.names().into_iter().all(|node| guard::is_unique(cluster, node).is_ok());
    if cluster.snapshot.twins.is_empty() {
        return;
    }
    // A node is forgotten by all or by none.
    draft.steps.retain(|planned| is_safe(&planned.step) && !matches!(planned.step, Step::Forget { .. }));
    (draft.forgotten, draft.overruled, draft.promoted) = Default::default();
    for transfer in &cluster.snapshot.moving {
        let halt = Step::Halt { from: transfer.from, to: transfer.to };
        if !is_safe(&halt) {
            draft.take(halt, Purpose::Replan);
        }
    }
}
