//! Decides what to do: a snapshot in, a plan out. No I/O, no clock, no memory of earlier plans.

mod agreement;
mod allocation;
mod cluster;
mod draft;
pub mod farewell;
mod form;
mod guard;
mod health;
mod join;
pub mod local;
mod loss;
mod placement;
mod preview;
mod primaries;
pub mod readiness;
mod record;
mod recreate;
mod repair;
mod replicas;
mod report;
mod request;
mod retire;
mod seating;
mod slots;
#[cfg(test)]
mod tests;

use cluster::Cluster;
use draft::Draft;
use placement::Placement;
pub use preview::{Preview, PreviewMove, preview};

use crate::model::{Phase, Plan, Record, Snapshot};

/// The steps that bring the cluster closer to its spec, and what stands in the way of the rest.
pub fn plan(snapshot: &Snapshot) -> Plan {
    let mut draft = Draft::default();
    let record = form::identify(snapshot);
    let cluster = Cluster::new(snapshot, record.as_ref());
    let placement = Placement::new(&cluster);
    let next = match &record {
        Some(record) if record.phase == Phase::Formed && !cluster.nodes.is_empty() => {
            Some(tend(&cluster, &placement, record, &mut draft))
        }
        _ => form::plan(&cluster, &placement, &mut draft),
    };
    request::settle(&cluster, &mut draft);
    health::of_members(&cluster, &placement, &mut draft);
    report::finish(&cluster, draft, next)
}

/// Applies the rules for a running cluster, the most urgent first. Gives the record as it should now be.
fn tend(cluster: &Cluster, placement: &Placement, record: &Record, draft: &mut Draft) -> Record {
    request::plan(cluster, placement, draft);
    loss::plan(cluster, placement, draft);
    repair::plan(cluster, draft);
    primaries::hand_over(cluster, placement, draft);
    let seating = seating::plan(cluster, placement, draft);
    replicas::plan(cluster, placement, &seating, draft);
    slots::plan(cluster, placement, &seating, draft);
    retire::plan(cluster, placement, &seating, draft);
    replicas::follow_successors(cluster, draft);
    join::plan(cluster, draft);
    health::of_cluster(cluster, placement, draft);
    primaries::spread(cluster, placement, draft);
    request::obey_pause(cluster, draft);
    record::update(cluster, record, draft)
}
