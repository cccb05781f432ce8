//! Compares the nodes' users, modules, function libraries, search indexes and settings.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Condition, Node, NodeId, Reason, Setting, Setup, Tunable, User};
use crate::plan::facts::Cluster;
use crate::plan::facts::likeness::{self, Lack, MOST_NAMED};

const ON_EVERY_PRIMARY: &str = "Load it on every primary with `FUNCTION LOAD REPLACE`, or delete it from all";

pub fn lacked(lack: &Lack) -> String {
    match lack {
        Lack::User(name) => format!("the user {name:.60?}"),
        Lack::Module(name) => format!("the module {name:.60?}"),
    }
}

pub fn library_missing(cluster: &Cluster, name: &str, shards: &[NodeId]) -> Condition {
    let shards = cluster.shard_names(shards.iter().copied());
    Reason::LibrariesDiffer.blocks(
        format!("the function library {name:.60?} is missing on {shards}, so calls fail there"),
        format!("{ON_EVERY_PRIMARY}. If that is meant, set `when-unlike: proceed` in the spec"),
    )
}

/// Names the differences among the nodes of the cluster and those that are about to join.
pub fn find(cluster: &Cluster, kept: &BTreeSet<NodeId>) -> Vec<Condition> {
    let joining = cluster.newcomers.values().filter(|node| kept.contains(&node.id));
    let nodes: Vec<_> = cluster.nodes.values().chain(joining).copied().collect();
    if nodes.windows(2).all(|pair| pair[0].setup == pair[1].setup) {
        return Vec::new();
    }
    let kinds = [users(cluster, &nodes), modules(cluster, &nodes), settings(cluster, &nodes), indexes(cluster)];
    let found = kinds.into_iter().flat_map(|found| found.into_iter().take(MOST_NAMED));
    let found = found.map(|(message, remedy)| Reason::NodesDiffer.warns(message, remedy));
    found.chain(libraries(cluster)).collect()
}

/// The nodes that share each value, the largest group first. Primaries with slots settle a tie.
fn groups<'n, V: Ord>(nodes: &[&'n Node], value: impl Fn(&'n Node) -> Option<V>) -> Vec<(V, Vec<NodeId>)> {
    let mut groups = BTreeMap::<V, Vec<&Node>>::new();
    for (node, value) in nodes.iter().filter_map(|node| Some((node, value(node)?))) {
        groups.entry(value).or_default().push(node);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    let serving = |nodes: &[&Node]| nodes.iter().filter(|node| !node.slots.is_empty()).count();
    groups.sort_by_key(|(_, nodes)| std::cmp::Reverse((nodes.len(), serving(nodes))));
    groups.into_iter().map(|(value, nodes)| (value, nodes.iter().map(|node| node.id).collect())).collect()
}

/// The nodes outside the largest group, if there are any.
fn odd<'n, V: Ord>(nodes: &[&'n Node], value: impl Fn(&'n Node) -> Option<V>) -> Option<Vec<NodeId>> {
    let odd: Vec<_> = groups(nodes, value).into_iter().skip(1).flat_map(|(_, nodes)| nodes).collect();
    (!odd.is_empty()).then_some(odd)
}

/// The nodes that are known not to have something, if there are any.
fn without(nodes: &[&Node], has: impl Fn(&Setup) -> Option<bool>) -> Option<Vec<NodeId>> {
    let without: Vec<_> = nodes.iter().filter(|node| has(&node.setup) == Some(false)).map(|node| node.id).collect();
    (!without.is_empty()).then_some(without)
}

fn users(cluster: &Cluster, nodes: &[&Node]) -> Vec<(String, String)> {
    let names: BTreeSet<_> = nodes.iter().flat_map(|node| node.setup.users.iter().flat_map(BTreeMap::keys)).collect();
    // Each release writes the same rules in its own way.
    let release = |node: &Node| (node.version.flavor, node.version.major, node.version.minor);
    let common = groups(nodes, |node| Some(release(node))).first().map(|(release, _)| *release);
    let difference = |name: &String| {
        let user = |node: &Node| -> Option<User> { *node.setup.users.as_ref()?.get(name)? };
        let lacking = without(nodes, |setup| Some(setup.users.as_ref()?.contains_key(name)));
        let rules = || odd(nodes, |node| user(node).filter(|_| Some(release(node)) == common).map(|user| user.rules));
        let (what, nodes) = (lacking.map(|nodes| ("is missing", nodes)))
            .or_else(|| Some(("has other rules", rules()?)))
            .or_else(|| Some(("has other passwords", odd(nodes, |node| Some(user(node)?.passwords))?)))?;
        Some((
            format!("the user {name:.60?} {what} on {}", cluster.names(nodes)),
            "Give every node the user by `attache users`, or by the item redis_conf of the secret. A new node lacks what `ACL SETUSER` has made".to_owned(),
        ))
    };
    names.into_iter().filter_map(difference).take(MOST_NAMED).collect()
}

fn modules(cluster: &Cluster, nodes: &[&Node]) -> Vec<(String, String)> {
    let names: BTreeSet<_> = nodes.iter().flat_map(|node| node.setup.modules.iter().flat_map(BTreeMap::keys)).collect();
    let difference = |name: &String| {
        let lacking = without(nodes, |setup| Some(setup.modules.as_ref()?.contains_key(name)));
        let (what, nodes) = (lacking.map(|nodes| ("is missing", nodes)))
            .or_else(|| Some(("has another version", odd(nodes, |node| node.setup.modules.as_ref()?.get(name))?)))?;
        Some((
            format!("the module {name:.60?} {what} on {}", cluster.names(nodes)),
            "Give every node the same image and `loadmodule` lines, or finish the update that changes them".to_owned(),
        ))
    };
    names.into_iter().filter_map(difference).collect()
}

fn settings(cluster: &Cluster, nodes: &[&Node]) -> Vec<(String, String)> {
    let difference = |setting: Setting| {
        let mut groups = groups(nodes, |node| node.setup.settings.get(&setting)).into_iter();
        let ((usual, _), (other, nodes)) = (groups.next()?, groups.next()?);
        Some((
            format!("{setting} is {other:.60?} on {}, but {usual:.60?} on most nodes", cluster.names(nodes)),
            match Tunable::named(&setting.to_string()) {
                Ok(_) => format!("Run `attache config set {setting} {usual:?}`"),
                Err(_) => "Put it in the job's variable redis_config, or finish the update that changes it".to_owned(),
            },
        ))
    };
    Setting::COMPARED.into_iter().filter_map(difference).collect()
}

/// Replicas get their indexes and libraries from their primaries, so only those are compared.
fn indexes(cluster: &Cluster) -> Vec<(String, String)> {
    let primaries: Vec<_> = cluster.serving().filter_map(|shard| shard.primary()).collect();
    let names: BTreeSet<_> = primaries.iter().flat_map(|node| node.setup.indexes.iter().flatten()).collect();
    let difference = |name: &String| {
        let lacking = without(&primaries, |setup| Some(setup.indexes.as_ref()?.contains(name)))?;
        Some((
            format!("the search index {name:.60?} is missing on {}", cluster.names(lacking)),
            "Run its `FT.CREATE` there. Until then searches miss the keys of that shard".to_owned(),
        ))
    };
    names.into_iter().filter_map(difference).take(MOST_NAMED).collect()
}

fn libraries(cluster: &Cluster) -> Vec<Condition> {
    let primaries: Vec<_> = likeness::primaries(cluster).collect();
    let shards = |nodes: Vec<NodeId>| cluster.shard_names(nodes);
    if primaries.iter().any(|node| node.setup.libraries.is_none()) {
        let most = primaries.iter().map(|node| node.setup.library_count).max().unwrap_or(0);
        let fewer = without(&primaries, |setup| setup.modules.as_ref().map(|_| setup.library_count == most));
        return Vec::from_iter(fewer.map(|fewer| {
            Reason::LibrariesDiffer.warns(
                format!("there are fewer function libraries on {} than the {most} on another shard", shards(fewer)),
                "Copy them with `FUNCTION DUMP` and `FUNCTION RESTORE`. Grant the agent's user +function|list \
                 +function|dump +function|restore, and it copies them to new primaries itself",
            )
        }));
    }
    let names: BTreeSet<_> =
        primaries.iter().flat_map(|node| node.setup.libraries.iter().flat_map(BTreeMap::keys)).collect();
    let blocking: Vec<_> = likeness::missing_libraries(cluster).map(|(name, _)| name).collect();
    let difference = |name: &String| {
        let lacking = without(&primaries, |setup| Some(setup.libraries.as_ref()?.contains_key(name)));
        let (what, nodes) = (lacking.map(|nodes| ("is missing", nodes)))
            .or_else(|| Some(("has other code", odd(&primaries, |node| node.setup.libraries.as_ref()?.get(name))?)))?;
        let message = format!("the function library {name:.60?} {what} on {}", shards(nodes));
        Some(Reason::LibrariesDiffer.warns(message, ON_EVERY_PRIMARY))
    };
    let others = names.into_iter().filter(|name| !blocking.contains(name));
    others.filter_map(difference).take(MOST_NAMED - blocking.len()).collect()
}
