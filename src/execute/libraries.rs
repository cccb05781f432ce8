//! Gives a primary the cluster's function libraries as it gets its first slots. Only replication carries them by itself.

use tracing::warn;

use crate::model::{Node, NodeId};
use crate::observe::Observation;
use crate::redis::{Connection, Error, Fault};

/// Copies the libraries of `donor`, if it has any. Without the rights it does not, and `libraries-differ` follows.
pub async fn copy(donor: &Connection, target: &Connection) -> Result<(), Error> {
    if donor.vitals().await?.signs.libraries == 0 {
        return Ok(());
    }
    match donor.copy_libraries(target).await {
        Err(error @ Error { fault: Fault::Permission(_), .. }) => {
            warn!("{} gets slots without the function libraries: {error}", target.address());
            Ok(())
        }
        outcome => outcome,
    }
}

/// The same for a primary that takes lost slots, from the shard that has the most. No failure keeps those slots down.
pub async fn after_loss(observation: &Observation, heir: NodeId) {
    let (snapshot, connections) = (&observation.snapshot, &observation.connections);
    let Some((node, target)) = snapshot.nodes.get(&heir).zip(connections.get(&heir)) else { return };
    let is_ours = |id| snapshot.record.get().is_some_and(|record| record.shard_of(id).is_some());
    let is_donor = |other: &&Node| {
        other.id != heir && is_ours(other.id) && !other.slots.is_empty() && other.version.can_send_to(node.version)
    };
    let donor = snapshot.nodes.values().filter(is_donor).max_by_key(|other| other.setup.library_count);
    let donor = donor.filter(|donor| donor.setup.library_count > 0).and_then(|donor| connections.get(&donor.id));
    if let Some(donor) = donor
        && let Err(error) = copy(donor, target).await
    {
        warn!("{} gets slots without the function libraries: {error}", target.address());
    }
}
