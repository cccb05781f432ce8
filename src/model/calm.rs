//! How long a cluster has been left alone.

use std::time::Duration;

use super::{AgentId, NodeId, Snapshot};

/// Tells a pause between two steps of a drain or a rolling update from the end of it.
#[derive(Clone, Debug, Default)]
pub struct Calm {
    agents: Vec<(AgentId, bool)>,
    roles: Vec<(NodeId, Option<NodeId>, bool)>,
    since: Duration,
}

impl Calm {
    /// How long no agent has come or gone, and no node has changed its role or finished a sync. `now` is by any clock.
    pub fn see(&mut self, snapshot: &Snapshot, now: Duration) -> Duration {
        let agents: Vec<_> = snapshot.members.iter().map(|member| (member.agent.clone(), member.leaving)).collect();
        let is_ours = |id| snapshot.record.get().is_some_and(|record| record.nodes.contains_key(id));
        let ours = snapshot.nodes.iter().filter(|(id, _)| is_ours(id));
        let roles: Vec<_> = ours.map(|(id, node)| (*id, node.follows(), node.in_sync())).collect();
        if (&agents, &roles) != (&self.agents, &self.roles) {
            *self = Self { agents, roles, since: now };
        }
        now.saturating_sub(self.since)
    }
}
