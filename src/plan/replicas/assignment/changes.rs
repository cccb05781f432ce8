//! What is to change about who follows whom.

use crate::model::{NodeId, Purpose};

/// The changes of role that are wanted now. Guards decide when each happens.
#[derive(Default)]
pub struct ReplicaAssignment {
    /// Empty nodes that are to be the primaries of new shards.
    pub new_primaries: Vec<NodeId>,
    pub attach: Vec<Attachment>,
    /// Kept replicas that are needed elsewhere.
    pub release: Vec<(NodeId, Purpose)>,
    /// A replica on its primary's host that could trade places, if its shard may fall short for a while.
    pub misplaced: Option<NodeId>,
    /// Shards that still need the surplus replicas that they have.
    pub borrowing: Vec<NodeId>,
    /// Leaving primaries with nobody to hand their role to.
    pub evacuees: Vec<NodeId>,
    /// Empty nodes for which there is no use.
    pub unused: Vec<NodeId>,
}

/// An empty node, and the primary that it is to follow.
pub struct Attachment {
    pub node: NodeId,
    pub primary: NodeId,
    pub purpose: Purpose,
}
