//! Groups a status's nodes by shard.

use std::collections::BTreeMap;

use crate::model::{NodeId, NodeStatus, SlotSet, Standing, Status};

/// Every node of a status, once.
pub struct Layout<'a> {
    /// In the order of their lowest indexes, which neither a failover nor a move changes.
    pub shards: Vec<Shard<'a>>,
    /// Spares, newcomers and the like.
    pub outside: Vec<&'a NodeStatus>,
}

/// A primary and the nodes that follow it.
pub struct Shard<'a> {
    /// A, B, … Z, AA: a label for one display, in letters so that it is not taken for an index.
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
        let (mut groups, mut outside) = (BTreeMap::<NodeId, Vec<_>>::new(), Vec::new());
        for node in nodes {
            let head = match node.role {
                Standing::Primary => node.id,
                Standing::Replica | Standing::Missing => {
                    node.primary.or(node.id.filter(|id| !node.slots.is_empty() || followed(*id)))
                }
                _ => None,
            };
            match head {
                Some(head) => groups.entry(head).or_default().push(node),
                None => outside.push(node),
            }
        }
        let mut groups: Vec<(SlotSet, Vec<&NodeStatus>)> =
            groups.into_values().map(|nodes| (nodes.iter().map(|node| &node.slots).collect(), nodes)).collect();
        groups.sort_by_key(|(_, nodes)| nodes.iter().map(|node| node.index.unwrap_or(u32::MAX)).min());
        let shard = |(position, (slots, nodes))| Shard { label: letters(position), slots, nodes };
        Self { shards: groups.into_iter().enumerate().map(shard).collect(), outside }
    }
}

fn letters(position: usize) -> String {
    let front = (position / 26).checked_sub(1).map(letters).unwrap_or_default();
    format!("{front}{}", char::from(b'A' + (position % 26) as u8))
}
