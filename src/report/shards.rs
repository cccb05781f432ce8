//! Groups a status's nodes by shard.

use std::collections::BTreeMap;

use crate::model::{Load, NodeId, NodeStatus, ShardId, SlotSet, Standing, Status};

/// Every node of a status, once.
pub struct Layout<'a> {
    /// In the order of their names.
    pub shards: Vec<Shard<'a>>,
    /// Spares, newcomers and the like.
    pub outside: Vec<&'a NodeStatus>,
}

/// A primary and the nodes that follow it.
pub struct Shard<'a> {
    /// Its name, or "new" until slots are on their way to it.
    pub label: String,
    pub slots: SlotSet,
    /// The primary first.
    pub nodes: Vec<&'a NodeStatus>,
}

impl<'a> Layout<'a> {
    pub fn of(status: &'a Status) -> Self {
        let mut nodes: Vec<_> = status.nodes.iter().collect();
        nodes.sort_by_key(|node| (node.primary.is_some(), node.index.is_none(), node.index, &node.address));
        let followed = |id| status.nodes.iter().any(|other| other.primary == Some(id));
        let (mut groups, mut outside) = (BTreeMap::<Group, Vec<_>>::new(), Vec::new());
        for node in nodes {
            let head = match node.role {
                Standing::Primary => node.id,
                Standing::Replica | Standing::Missing => {
                    node.primary.or(node.id.filter(|id| !node.slots.is_empty() || followed(*id)))
                }
                _ => None,
            };
            match node.shard.map(Group::Named).or(head.map(Group::Unnamed)) {
                Some(group) => groups.entry(group).or_default().push(node),
                None => outside.push(node),
            }
        }
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_by_key(|(group, nodes)| match group {
            Group::Named(name) => (false, Some(name.0)),
            Group::Unnamed(_) => (true, nodes.iter().map(|node| node.index.unwrap_or(u32::MAX)).min()),
        });
        let shard = |(group, nodes): (Group, Vec<&'a NodeStatus>)| {
            let label = match group {
                Group::Named(name) => name.to_string(),
                Group::Unnamed(_) => "new".to_owned(),
            };
            Shard { label, slots: nodes.iter().map(|node| &node.slots).collect(), nodes }
        };
        Self { shards: groups.into_iter().map(shard).collect(), outside }
    }
}

impl<'a> Shard<'a> {
    /// Its primary, if that answers.
    pub fn primary(&self) -> Option<&'a NodeStatus> {
        self.nodes.iter().copied().find(|node| node.role == Standing::Primary)
    }

    pub fn load(&self) -> Option<Load> {
        self.primary()?.load
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Named(ShardId),
    /// By primary.
    Unnamed(NodeId),
}
