//! How a message names nodes and shards.

use crate::model::{NodeId, NodeName, list};
use crate::plan::facts::Cluster;

impl Cluster<'_> {
    pub(super) fn name(&self, node: NodeId) -> String {
        self.snapshot.name(node)
    }

    /// For a message that has named the node's shard already.
    pub(super) fn name_in_shard(&self, node: NodeId) -> String {
        NodeName { shard: None, ..self.snapshot.name_of(node) }.to_string()
    }

    pub(super) fn names(&self, nodes: impl IntoIterator<Item = NodeId>) -> String {
        list(nodes.into_iter().collect(), |node| self.name(node))
    }

    pub(super) fn shard_name(&self, primary: NodeId) -> String {
        match self.shards.get(&primary).and_then(|shard| shard.name) {
            Some(name) => format!("shard {name}"),
            None => format!("the shard of {}", self.name(primary)),
        }
    }

    pub(super) fn shard_names(&self, primaries: impl IntoIterator<Item = NodeId>) -> String {
        let mut names: Vec<_> = primaries.into_iter().map(|primary| self.shard_name(primary)).collect();
        names.sort();
        list(names, |name| name)
    }

    /// The command that promotes a node.
    pub(super) fn failover_command(&self, node: NodeId) -> String {
        format!("`attache failover {}`", self.address(node).map_or(node.short(), ToString::to_string))
    }
}
