//! Keeps the record in step with the cluster.

use super::cluster::Cluster;
use super::draft::Draft;
use super::repair;
use crate::model::{NodeId, Record, Recorded, Step};

/// What to remember of a node.
pub fn entry(cluster: &Cluster, node: NodeId) -> Recorded {
    // A dead primary that views still credit with slots is a shard of its own, but who succeeded it must not be lost.
    // The same goes for one that is back and has yet to hear of its successor.
    let heir = cluster.living_heir(node).map(|heir| heir.id).or_else(|| cluster.unheard_heir(node));
    let shard = heir.or_else(|| cluster.successor(node));
    Recorded {
        address: cluster.address(node).cloned(),
        index: cluster.index(node),
        host: cluster.host(node).map(str::to_owned),
        zone: cluster.zone(node).map(str::to_owned),
        shard: shard.or(cluster.recorded(node).map(|recorded| recorded.shard)).unwrap_or(node),
    }
}

/// The record as it must be before the draft's steps are taken.
pub fn update(cluster: &Cluster, record: &Record, draft: &Draft) -> Record {
    // A newcomer is recorded before it is met, or a half-met one would look like a forgotten node that came back.
    let joining = draft.steps.iter().filter_map(|planned| match planned.step {
        Step::Meet { to, .. } => Some(to),
        _ => None,
    });
    let remembered = cluster.missing.keys().filter(|id| !draft.forgotten.contains(id));
    let nodes = cluster.nodes.keys().chain(remembered).copied().chain(joining);
    let unresolved = record.moves.iter().filter(|transfer| repair::is_unresolved(cluster, transfer));
    // A repair that has to wait may be shown by one mark alone, which the next failover would take with it.
    let wanted = draft.transfers().chain(&draft.repairs);
    let mut moves: Vec<_> = cluster.snapshot.moving.iter().chain(wanted).chain(unresolved).cloned().collect();
    moves.sort();
    moves.dedup();
    Record {
        identity: record.identity,
        phase: record.phase.clone(),
        nodes: nodes.map(|id| (id, entry(cluster, id))).collect(),
        spares: draft.spares.clone(),
        moves,
        spec: cluster.spec(),
        doubt: cluster.snapshot.spec.doubt(),
        chosen: draft.chosen.or(record.chosen).filter(|id| cluster.shards.contains_key(id)),
    }
}
