//! Whether a node's `maxmemory` has room for its shard.
//!
//! A cache always sits at its limit, and its replicas a little above or below. So what a node holds never counts against
//! it by itself: its limit must also be lower than the one under which the shard was filled.

use crate::model::{Memory, MemoryLimit, Node, NodeId, Record, Spec, WhenFull};

/// What one server process says of its memory.
#[derive(Clone, Debug, Default)]
pub struct Footprint {
    pub memory: Memory,
    pub run_id: String,
    /// It is a primary, and has evicted keys since it started.
    pub has_evicted: bool,
}

impl Footprint {
    pub fn of(node: &Node) -> Self {
        let has_evicted = node.is_primary() && node.health.has_evicted;
        Self { memory: node.memory, run_id: node.health.run_id.clone(), has_evicted }
    }

    /// Judges by the limit of the shard's primary as it was recorded. That process itself has a lower one only by
    /// `CONFIG SET`, which is the operator's word.
    pub fn is_below(&self, limit: &MemoryLimit, spec: Option<Spec>) -> bool {
        // A server evicts as soon as it has loaded its disk, before anyone can see how much that held.
        let held = if self.has_evicted { u64::MAX } else { self.memory.used };
        self.run_id != limit.run_id && lacks_room(self.memory, held, limit.bytes, spec)
    }

    /// The same for an agent. Without a recorded limit, only data far above its own is no full cache.
    pub fn is_too_small(&self, node: NodeId, record: Option<&Record>) -> bool {
        let spec = record.and_then(|record| record.spec);
        match record.and_then(|record| record.memory_limit(node)) {
            Some(limit) => self.is_below(limit, spec),
            None => lacks_room(self.memory, self.memory.data - self.memory.data / 10, None, spec),
        }
    }
}

/// The replica would refuse writes or evict keys, which its primary does not, the moment it took over.
pub fn is_smaller(replica: &Node, primary: &Node, spec: Option<Spec>) -> bool {
    lacks_room(replica.memory, primary.memory.used.max(replica.memory.used), primary.memory.max, spec)
}

fn lacks_room(own: Memory, held: u64, filled_under: Option<u64>, spec: Option<Spec>) -> bool {
    let may_evict = own.evicts && spec.is_some_and(|spec| spec.when_full == WhenFull::Evict);
    !may_evict && own.max.is_some_and(|max| held > max && filled_under.is_none_or(|limit| max < limit))
}
