//! How a message names a node, so that it can be found in the status's table.

use std::fmt;

use super::{Address, AllocationId, NodeId, ShardId};

/// All that is known of a node. Shown as `index 2 of shard A on host-1 (10.0.0.5:6379)`.
pub struct NodeName<'a> {
    pub id: Option<NodeId>,
    pub shard: Option<ShardId>,
    pub index: Option<u32>,
    pub host: Option<&'a str>,
    pub address: Option<&'a Address>,
    pub allocation: Option<&'a AllocationId>,
}

impl fmt::Display for NodeName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.index, self.id) {
            (Some(index), _) => write!(f, "index {index}"),
            (None, Some(id)) => write!(f, "node {}", id.short()),
            (None, None) => write!(f, "a node"),
        }?;
        self.shard.iter().try_for_each(|shard| write!(f, " of shard {shard}"))?;
        self.host.iter().try_for_each(|host| write!(f, " on {}", split_host(host).0))?;
        match (self.address, self.allocation) {
            (Some(address), Some(allocation)) => write!(f, " ({address}, allocation {allocation})"),
            (Some(address), None) => write!(f, " ({address})"),
            (None, _) => Ok(()),
        }
    }
}

/// A host's own name, and its domain with the dot before it. An IP address has no domain.
pub fn split_host(host: &str) -> (&str, &str) {
    let dot = host.find('.').filter(|dot| *dot > 0 && host.parse::<std::net::IpAddr>().is_err());
    host.split_at(dot.unwrap_or(host.len()))
}
