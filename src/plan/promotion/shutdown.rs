//! Whether a stopping agent has anybody to wait for.

use std::collections::BTreeSet;

use crate::model::{AgentId, Member, NodeId, Record, View};

/// What an agent has seen since it was told to stop.
pub struct ShutdownWait {
    agent: AgentId,
    /// The nodes whose agents were told to stop. Those drop out of the roster when they exit, though their nodes may
    /// run a little longer.
    pub leavers: BTreeSet<NodeId>,
}

impl ShutdownWait {
    pub fn new(agent: AgentId) -> Self {
        Self { agent, leavers: BTreeSet::new() }
    }

    /// Takes in the roster, if Consul gives it, and tells whether a node that could take over may be staying. `view` is
    /// that of this agent's node, `me`.
    pub fn has_company(&mut self, roster: Option<&[Member]>, record: Option<&Record>, me: NodeId, view: &View) -> bool {
        let recorded = |id| record.and_then(|record| record.nodes.get(id));
        self.leavers.extend(view.peers.keys().filter(|id| recorded(id).is_some_and(|node| node.leaving)));
        let Some(roster) = roster else {
            // Should its primary hand over to it now, that one is stopping too, and must not get the role back.
            self.leavers.extend(view.peers.get(&me).and_then(|own| own.follows).filter(|_| self.leavers.is_empty()));
            return true;
        };
        for (node, member) in roster.iter().filter_map(|member| Some((member.node?, member))) {
            match member.leaving {
                true => self.leavers.insert(node),
                false => self.leavers.remove(&node),
            };
        }
        // Consul may have lost the other agents' sessions, so a node counts until it is known to be leaving.
        let mut peers = view.peers.iter().filter(|(id, row)| **id != me && row.connected && !self.leavers.contains(id));
        if record.is_some() && recorded(&me).is_none() {
            // A stranger has no claim on this cluster's nodes. One that knows them, or has a replica, may be newer than
            // the record.
            return peers.any(|(id, row)| row.follows == Some(me) || recorded(id).is_some());
        }
        peers.next().is_some() || roster.iter().any(|member| !member.leaving && member.agent != self.agent)
    }
}
