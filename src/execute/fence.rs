//! Ends the migrations that earlier leaders left running on each node, before this one first uses it. Their connections
//! are closed when it connects.

use std::collections::BTreeSet;

use futures::future::join_all;

use crate::model::{Condition, NodeId, Plan, Standing, Step};
use crate::observe::Observation;

/// The nodes that one leader has to itself.
#[derive(Default)]
pub struct Fence {
    fenced: BTreeSet<NodeId>,
    failures: Vec<Condition>,
}

impl Fence {
    /// Takes in the plan's nodes that are not fenced yet. Tells whether there was such a node.
    pub(super) async fn extend(&mut self, plan: &Plan, observation: &Observation) -> bool {
        let ours = plan.nodes.iter().filter(|node| node.role != Standing::Refused).filter_map(|node| node.id);
        // A forgotten node that has come back is listed as refused until its reset, which needs the fence too.
        let wanted: BTreeSet<_> = ours.chain(plan.steps.iter().flat_map(|planned| planned.step.changes())).collect();
        let fresh = wanted.difference(&self.fenced).filter_map(|id| observation.connections.get_key_value(id));
        let fences =
            fresh.map(|(id, connection)| async move { connection.cancel_running_migrations().await.map(|()| *id) });
        let results = join_all(fences.collect::<Vec<_>>()).await;
        let mut any = false;
        self.failures.clear();
        for result in results {
            match result {
                Ok(id) => any |= self.fenced.insert(id),
                Err(error) => self.failures.push(error.condition()),
            }
        }
        let snapshot = &observation.snapshot;
        self.fenced.retain(|id| snapshot.nodes.contains_key(id) || snapshot.absent.contains_key(id));
        any
    }

    /// Every node that the step changes is fenced.
    pub(super) fn covers(&self, step: &Step) -> bool {
        step.changes().iter().all(|id| self.fenced.contains(id))
    }

    /// Why some nodes could not be fenced. They are left alone, and the others are not held up.
    pub(super) fn failures(&self) -> &[Condition] {
        &self.failures
    }
}
