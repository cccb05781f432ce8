//! Makes sense of a snapshot: which nodes are ours, and which shards they form.

mod moves;
mod succession;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::agreement::Agreement;
use crate::model::{
    Absence, Absent, Address, Member, Node, NodeId, Record, Recorded, SlotSet, Snapshot, Spec, Transfer,
};

/// The snapshot, sorted out.
pub struct Cluster<'a> {
    pub snapshot: &'a Snapshot,
    pub record: Option<&'a Record>,
    /// The nodes of this cluster that answered.
    pub nodes: BTreeMap<NodeId, &'a Node>,
    /// The nodes of this cluster that did not.
    pub missing: BTreeMap<NodeId, Missing<'a>>,
    /// Members' nodes that are empty and alone. Spares are among them.
    pub newcomers: BTreeMap<NodeId, &'a Node>,
    /// Members' nodes that are neither ours nor empty and alone.
    pub strangers: Vec<&'a Node>,
    /// By primary. An empty primary is a shard too, and so is a missing one on which something still depends.
    pub shards: BTreeMap<NodeId, Shard<'a>>,
    /// Slots that a running move has or had in hand. Their marks and owners are its business.
    pub moving: SlotSet,
    /// Other slots that are marked or claimed twice.
    pub open: SlotSet,
    /// Other slots that no answering node claims.
    pub unclaimed: SlotSet,
    /// What is left of the recorded moves that no mark may show.
    pub orphaned_moves: Vec<Transfer>,
    pub agreement: Agreement<'a>,
    members: BTreeMap<NodeId, &'a Member>,
    /// For a former primary, the replica that has taken its place since the record was written.
    heirs: BTreeMap<NodeId, NodeId>,
}

/// A node that did not answer, as the others see it.
pub struct Missing<'a> {
    pub absent: &'a Absent,
    /// What some view gives it.
    pub credited: SlotSet,
    /// The part of that which neither an answering node claims, nor a missing one with a higher epoch.
    pub slots: SlotSet,
    /// The highest that a view gives it.
    pub epoch: u64,
    pub follows: Option<NodeId>,
    /// Redis marks it failed, or has seen another node at its address, after which it never will.
    pub failed: bool,
    /// Some node has a link to it and no doubt about it.
    pub heard: bool,
}

/// A primary, its replicas and its slots.
pub struct Shard<'a> {
    pub id: NodeId,
    /// `None` when it does not answer.
    pub primary: Option<&'a Node>,
    /// Without those that a higher epoch claims.
    pub slots: SlotSet,
    /// Those that answered.
    pub replicas: Vec<&'a Node>,
    /// It has slots, or slots are on their way to it.
    pub serving: bool,
}

impl<'a> Shard<'a> {
    fn new(id: NodeId, primary: Option<&'a Node>, slots: SlotSet) -> Self {
        Self { id, primary, serving: !slots.is_empty(), slots, replicas: Vec::new() }
    }

    /// Its answering nodes, the primary first.
    pub fn nodes(&self) -> impl Iterator<Item = &'a Node> + '_ {
        self.primary.into_iter().chain(self.replicas.iter().copied())
    }

    /// The node has all that this shard's primary has.
    pub fn is_copy(&self, node: &Node) -> bool {
        node.id == self.id || (node.in_sync() && node.follows() == Some(self.id))
    }

    /// The replica will never be in sync, because it runs an older server than its primary.
    pub fn has_outgrown(&self, replica: &Node) -> bool {
        !replica.in_sync() && self.primary.is_some_and(|primary| !primary.version.can_send_to(replica.version))
    }
}

/// The answering nodes that can be reached from `roots` through what each knows.
pub fn connected(snapshot: &Snapshot, roots: impl IntoIterator<Item = NodeId>) -> BTreeMap<NodeId, &Node> {
    let mut queue: Vec<_> = roots.into_iter().filter_map(|id| snapshot.nodes.get(&id)).collect();
    let mut found: BTreeMap<_, _> = queue.iter().map(|node| (node.id, *node)).collect();
    let mut seen_views = BTreeSet::new();
    while let Some(node) = queue.pop() {
        if !seen_views.insert(Arc::as_ptr(&node.view)) {
            continue;
        }
        for peer in node.view.peers.keys().filter_map(|id| snapshot.nodes.get(id)) {
            // A peer that was reset by hand keeps its ID, and may since have joined another cluster.
            let belongs = || (peer.is_alone() && peer.is_empty()) || peer.view.peers.contains_key(&node.id);
            if !found.contains_key(&peer.id) && belongs() {
                found.insert(peer.id, peer);
                queue.push(peer);
            }
        }
    }
    found
}

impl<'a> Cluster<'a> {
    pub fn new(snapshot: &'a Snapshot, record: Option<&'a Record>) -> Self {
        let nodes = connected(snapshot, record.into_iter().flat_map(|record| record.nodes.keys().copied()));
        let moving: SlotSet = snapshot.moving.iter().map(|transfer| &transfer.slots).collect();
        let mut members = BTreeMap::new();
        for member in &snapshot.members {
            // A dead agent's entry can outlive the move of its node to a new address.
            let here = |id: &NodeId| snapshot.nodes.get(id).is_none_or(|node| node.address == member.address);
            members.extend(member.node.filter(here).map(|id| (id, member)));
        }
        let outsiders = members.keys().filter(|id| !nodes.contains_key(id)).filter_map(|id| snapshot.nodes.get(id));
        let (newcomers, strangers): (Vec<_>, _) = outsiders.partition(|node| node.is_alone() && node.is_empty());
        let mut cluster = Self {
            heirs: BTreeMap::new(),
            agreement: Agreement::new(&nodes, snapshot, &moving),
            newcomers: newcomers.into_iter().map(|node| (node.id, node)).collect(),
            missing: BTreeMap::new(),
            shards: BTreeMap::new(),
            open: SlotSet::default(),
            unclaimed: SlotSet::default(),
            orphaned_moves: Vec::new(),
            snapshot,
            record,
            nodes,
            strangers,
            moving,
            members,
        };
        cluster.find_owners();
        cluster.find_missing();
        cluster.find_heirs();
        cluster.find_dependants();
        cluster.orphaned_moves = cluster.recorded_moves().filter_map(|transfer| cluster.orphaned(transfer)).collect();
        cluster
    }

    fn find_owners(&mut self) {
        let mut primaries: Vec<_> = self.nodes.values().copied().filter(|node| node.is_primary()).collect();
        primaries.sort_by_key(|node| std::cmp::Reverse(node.epoch));
        let mut free = SlotSet::all();
        let mut open = Vec::new();
        for node in primaries {
            let slots = node.slots.intersect(&free).minus(&self.passed_on(node));
            free = free.minus(&slots);
            open.extend([node.slots.minus(&slots), node.open_slots()]);
            self.shards.insert(node.id, Shard::new(node.id, Some(node), slots));
        }
        self.open = open.iter().collect::<SlotSet>().minus(&self.moving);
        self.unclaimed = free.minus(&self.moving);
        // A move's slots are unclaimed for an instant as they change hands; but not because their owner died.
        let is_up = |id| self.nodes.get(id).is_some_and(|node| node.is_primary());
        for transfer in self.snapshot.moving.iter().filter(|transfer| !is_up(&transfer.from) || !is_up(&transfer.to)) {
            self.unclaimed = self.unclaimed.union(&transfer.slots.intersect(&free));
        }
    }

    fn find_missing(&mut self) {
        let rows = |id| self.agreement.views().filter_map(|view| view.peers.get(id)).collect::<Vec<_>>();
        let mut absent: Vec<_> = self.snapshot.absent.iter().map(|(id, absent)| (id, absent, rows(id))).collect();
        // Views that missed a change of hands go on crediting a dead former owner. The higher epoch wins here too.
        absent.sort_by_cached_key(|(.., rows)| std::cmp::Reverse(rows.iter().map(|row| row.epoch).max()));
        let mut free = self.unclaimed.clone();
        for (id, absent, rows) in absent {
            if rows.is_empty() && self.recorded(*id).is_none() {
                continue;
            }
            let credited: SlotSet = rows.iter().map(|row| &row.slots).collect();
            let epoch = rows.iter().map(|row| row.epoch).max().unwrap_or(0);
            let slots = self.less_given_away(*id, epoch, credited.intersect(&free));
            free = free.minus(&slots);
            if !slots.is_empty() {
                self.shards.insert(*id, Shard::new(*id, None, slots.clone()));
            }
            // A predecessor that has come back still lists it as its replica.
            let is_older = |id: &NodeId| self.nodes.get(id).is_some_and(|node| node.is_primary() && node.epoch < epoch);
            let follows = rows.iter().find_map(|row| row.follows);
            let follows = follows.filter(|primary| slots.is_empty() && (credited.is_empty() || !is_older(primary)));
            let failed = rows.is_empty() || rows.iter().any(|row| row.failed || row.address.is_none());
            let heard = rows.iter().any(|row| row.is_heard());
            self.missing.insert(*id, Missing { absent, credited, slots, epoch, follows, failed, heard });
        }
    }

    /// Gives each replica to its shard, and makes a shard serving when keys may be on their way to it.
    fn find_dependants(&mut self) {
        let nodes: Vec<_> = self.nodes.values().copied().collect();
        let mut targets: Vec<_> = self.snapshot.moving.iter().map(|transfer| transfer.to).collect();
        for node in nodes {
            match node.follows() {
                Some(primary) => self.shard_mut(primary).into_iter().for_each(|shard| shard.replicas.push(node)),
                None => targets.extend(node.migrating.keys().chain(node.importing.keys().map(|_| &node.id))),
            }
        }
        targets.extend(self.recorded_moves().map(|transfer| transfer.to).filter(|to| {
            self.successor(*to).is_some_and(|id| self.shards.get(&id).is_some_and(|shard| shard.primary.is_none()))
        }));
        for target in targets {
            self.shard_mut(target).into_iter().for_each(|shard| shard.serving = true);
        }
    }

    fn shard_mut(&mut self, node: NodeId) -> Option<&mut Shard<'a>> {
        let id = self.successor(node)?;
        Some(self.shards.entry(id).or_insert_with(|| Shard::new(id, None, SlotSet::default())))
    }

    /// The shard that `node` is or was in.
    pub fn shard_of(&self, node: NodeId) -> Option<&Shard<'a>> {
        self.shards.get(&self.successor(node)?)
    }

    pub fn serving(&self) -> impl Iterator<Item = &Shard<'a>> {
        self.shards.values().filter(|shard| shard.serving)
    }

    /// The missing nodes that were replicas of this shard.
    pub fn missing_replicas(&self, shard: NodeId) -> impl Iterator<Item = &Missing<'a>> {
        self.missing.values().filter(move |missing| missing.follows == Some(shard))
    }

    /// The replica's link is up, but to another server at its dead primary's address, whose data it has copied.
    pub fn is_overwritten(&self, replica: &Node) -> bool {
        let primary = replica.follows().and_then(|primary| self.missing.get(&primary));
        let known = replica.follows().and_then(|primary| replica.view.peers.get(&primary));
        let is_replaced = |primary: &Missing| {
            primary.absent.why == Absence::Replaced
                || known.is_some_and(|row| row.address.is_none())
                || self.snapshot.nodes.values().any(|other| replica.upstream.as_ref() == Some(&other.address))
        };
        replica.in_sync() && primary.is_some_and(is_replaced)
    }

    /// The replica's link is up, and leads to its own primary.
    pub fn is_linked(&self, replica: &Node) -> bool {
        replica.in_sync() && !self.is_overwritten(replica)
    }

    /// Enough of the primaries answer to hold an election.
    pub fn has_quorum(&self) -> bool {
        let voters = || self.shards.values().filter(|shard| !shard.slots.is_empty());
        2 * voters().filter(|shard| shard.primary.is_some()).count() > voters().count()
    }

    /// The last good spec, from this agent or from an earlier leader.
    pub fn spec(&self) -> Option<Spec> {
        self.snapshot.wanted()
    }

    pub fn member(&self, node: NodeId) -> Option<&'a Member> {
        self.members.get(&node).copied()
    }

    pub fn recorded(&self, node: NodeId) -> Option<&'a Recorded> {
        self.record?.nodes.get(&node)
    }

    pub fn is_spare(&self, node: NodeId) -> bool {
        self.record.is_some_and(|record| record.spares.contains(&node))
    }

    pub fn is_leaving(&self, node: NodeId) -> bool {
        self.member(node).is_some_and(|member| member.leaving)
    }

    /// Its agent is there and staying, so the node is ours to reset.
    pub fn is_managed(&self, node: NodeId) -> bool {
        self.member(node).is_some_and(|member| !member.leaving)
    }

    /// It may be given data or a role. A node whose agent has gone may be about to follow; one that never had an
    /// agent is run by someone else.
    pub fn is_dependable(&self, node: NodeId) -> bool {
        match self.member(node) {
            Some(member) => !member.leaving,
            None => self.recorded(node).is_none_or(|recorded| recorded.host.is_none()),
        }
    }

    pub fn index(&self, node: NodeId) -> Option<u32> {
        self.member(node).map_or_else(|| self.recorded(node)?.index, |member| member.index)
    }

    pub fn host(&self, node: NodeId) -> Option<&'a str> {
        self.member(node).map(|member| member.host.as_str()).or_else(|| self.recorded(node)?.host.as_deref())
    }

    pub fn zone(&self, node: NodeId) -> Option<&'a str> {
        self.member(node).map_or_else(|| self.recorded(node)?.zone.as_deref(), |member| member.zone.as_deref())
    }

    pub fn address(&self, node: NodeId) -> Option<&'a Address> {
        self.snapshot.address(node)
    }

    /// How a message names a node.
    pub fn name(&self, node: NodeId) -> String {
        self.snapshot.name(node)
    }

    /// How a message names several.
    pub fn names(&self, nodes: impl IntoIterator<Item = NodeId>) -> String {
        list(nodes.into_iter().collect(), |node| self.name(node))
    }
}

/// The first few items and a count of the rest, so that a message stays short in a large cluster.
pub fn list<T>(items: Vec<T>, name: impl Fn(T) -> String) -> String {
    const SHOWN: usize = 4;
    let rest = items.len().saturating_sub(SHOWN);
    let shown = items.into_iter().take(SHOWN).map(name).collect::<Vec<_>>().join(", ");
    if rest == 0 { shown } else { format!("{shown} and {rest} more") }
}
