//! What a node lacks that clients may rely on: a user, a module or a function library.

use std::collections::{BTreeMap, BTreeSet};

use super::cluster::Cluster;
use crate::model::{Node, NodeId, Setup, WhenUnlike};

/// Of each kind of difference. Nodes that differ in more were set up apart, and the first few show that.
pub const MOST_NAMED: usize = 3;

/// A user or a module that a node lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lack {
    User(String),
    Module(String),
}

/// What all the other primaries have and `node` does not. Once one of them is without it too, the change is taken to
/// be meant.
pub fn lack(cluster: &Cluster, node: &Node) -> Option<Lack> {
    fn missing<V>(cluster: &Cluster, node: &Node, part: fn(&Setup) -> &Option<BTreeMap<String, V>>) -> Option<String> {
        let own = part(&node.setup).as_ref()?;
        let others =
            || primaries(cluster).filter(|other| other.id != node.id).filter_map(|other| part(&other.setup).as_ref());
        let lacked = others().next()?.keys().filter(|name| !own.contains_key(*name));
        lacked.into_iter().find(|name| others().all(|other| other.contains_key(*name))).cloned()
    }
    let user = missing(cluster, node, |setup| &setup.users).map(Lack::User);
    user.or_else(|| missing(cluster, node, |setup| &setup.modules).map(Lack::Module)).filter(|_| !is_allowed(cluster))
}

fn is_allowed(cluster: &Cluster) -> bool {
    cluster.spec().is_some_and(|spec| spec.when_unlike == WhenUnlike::Proceed)
}

pub fn primaries<'a>(cluster: &Cluster<'a>) -> impl Iterator<Item = &'a Node> {
    cluster.nodes.values().copied().filter(|node| !node.slots.is_empty())
}

/// The libraries that at least half the primaries have, each with those that do not. One that fewer have may be meant
/// for their keys alone.
pub fn missing_libraries(cluster: &Cluster) -> impl Iterator<Item = (String, Vec<NodeId>)> {
    let known = primaries(cluster).map(|node| Some((node.id, node.setup.libraries.as_ref()?)));
    let known = known.collect::<Option<Vec<_>>>().filter(|_| !is_allowed(cluster)).unwrap_or_default();
    let names: BTreeSet<_> = known.iter().flat_map(|(_, libraries)| libraries.keys()).collect();
    let missing = names.into_iter().filter_map(move |name| {
        let lacking: Vec<_> = known.iter().filter(|(_, own)| !own.contains_key(name)).map(|(id, _)| *id).collect();
        (!lacking.is_empty() && 2 * lacking.len() <= known.len()).then(|| (name.clone(), lacking))
    });
    missing.take(MOST_NAMED)
}
