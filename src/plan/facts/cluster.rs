//! Makes sense of a snapshot: which nodes are ours, and which shards they form.

use std::collections::BTreeMap;
use std::time::Duration;

use super::agreement::Agreement;
use super::capacity::{self, Footprint};
use super::freshness::{self, Freshness};
use super::nodes::{self, Missing, Nodes};
use super::ownership::{self, Ownership};
use super::shard::Shard;
use crate::model::{
    Address, AllocationId, Holding, Member, Node, NodeId, Phase, Reason, Record, Recorded, Room, SlotSet, Snapshot,
    Spec, Transfer, TransferKind,
};

/// By default a primary that has no writes to send pings its replicas this often.
const REPLICATION_PING: Duration = Duration::from_secs(10);

/// The snapshot, sorted out.
pub struct Cluster<'a> {
    pub snapshot: &'a Snapshot,
    pub record: Option<&'a Record>,
    /// The nodes of this cluster that answered.
    pub nodes: Nodes<'a>,
    /// The nodes of this cluster that did not.
    pub missing: BTreeMap<NodeId, Missing<'a>>,
    /// Nodes that are empty and alone, and beside which only our agent sits. Spares are among them.
    pub newcomers: Nodes<'a>,
    /// Members' nodes that are neither ours nor free to join.
    pub strangers: Vec<&'a Node>,
    /// By latest primary.
    pub shards: BTreeMap<NodeId, Shard<'a>>,
    /// Slots that a running move has or had in hand. Their marks and owners are its business.
    pub moving: SlotSet,
    /// Other slots that are marked or claimed twice.
    pub open: SlotSet,
    /// Other slots that no primary serves.
    pub unclaimed: SlotSet,
    /// The recorded moves that have stopped, and that no mark may show. Their ends are the present primaries.
    pub unfinished: Vec<Transfer>,
    pub agreement: Agreement<'a>,
    recorded_moves: Vec<Transfer>,
    members: BTreeMap<NodeId, &'a Member>,
    homes: BTreeMap<NodeId, NodeId>,
}

impl<'a> Cluster<'a> {
    pub fn new(snapshot: &'a Snapshot, record: Option<&'a Record>) -> Self {
        let nodes = record.map(|record| nodes::ours(snapshot, record)).unwrap_or_default();
        let moving: SlotSet = snapshot.moving.iter().map(|transfer| &transfer.slots).collect();
        let mut members = BTreeMap::new();
        for member in &snapshot.members {
            // A dead agent's entry can outlive the move of its node to a new address.
            let here = |id: &NodeId| snapshot.nodes.get(id).is_none_or(|node| node.address == member.address);
            members.extend(member.node.filter(here).map(|id| (id, member)));
        }
        let outsiders = members.keys().filter(|id| !nodes.contains_key(id)).filter_map(|id| snapshot.nodes.get(id));
        let is_free = |node: &&Node| {
            node.is_alone()
                && node.is_empty()
                && node.agents.beside.is_empty()
                && nodes::unreadable_for(&nodes, node).is_none()
        };
        let (newcomers, strangers): (Vec<_>, _) = outsiders.partition(is_free);
        let attended = newcomers.into_iter().filter(|node| !node.agents.is_unattended);
        let agreement = Agreement::new(&nodes, snapshot, &moving);
        let missing = nodes::missing(snapshot, record, &agreement);
        let Ownership { shards, homes } = ownership::find(snapshot, record, &nodes, &missing, &agreement);
        let (open, unclaimed, unfinished) = Default::default();
        let newcomers = attended.map(|node| (node.id, node)).collect();
        let mut cluster = Self {
            snapshot,
            record,
            nodes,
            missing,
            newcomers,
            strangers,
            shards,
            moving,
            open,
            unclaimed,
            unfinished,
            agreement,
            recorded_moves: record.into_iter().flat_map(Record::transfers).collect(),
            members,
            homes,
        };
        cluster.find_open_slots();
        cluster.unfinished = cluster.recorded_moves().filter_map(|transfer| cluster.left_of(transfer)).collect();
        cluster.find_targets();
        cluster.find_small_nodes();
        cluster.find_nodes_ahead();
        cluster
    }

    fn find_small_nodes(&mut self) {
        let spec = self.spec();
        for shard in self.shards.values_mut().filter(|shard| !shard.slots.is_empty()) {
            let Some(primary) = shard.primary() else { continue };
            let limit = self.record.and_then(|record| record.shards.get(&shard.name?)?.memory_limit.as_ref());
            let has_shrunk = limit.is_some_and(|limit| Footprint::of(primary).is_below(limit, spec));
            let replicas = shard.replicas.iter().filter(|replica| capacity::is_smaller(replica, primary, spec));
            shard.too_small = replicas.map(|replica| replica.id).chain(has_shrunk.then_some(primary.id)).collect();
        }
    }

    fn find_nodes_ahead(&mut self) {
        for node in self.nodes.values() {
            let home = self.homes.get(&node.id).and_then(|home| self.shards.get_mut(home));
            if let Some(shard) = home.filter(|shard| shard.serving && shard.id != node.id)
                && let Some(primary) = shard.primary()
                && freshness::of_primary(self.snapshot, self.record, primary, node) != Freshness::Proven
            {
                shard.ahead.push(node.id);
            }
        }
    }

    /// The node is ahead of its shard's primary, or is that primary. Once the two are in touch, Redis has the one that
    /// is ahead drop its data.
    pub fn is_kept_apart(&self, node: NodeId) -> bool {
        self.home_of(node)
            .is_some_and(|shard| shard.ahead.contains(&node) || (shard.id == node && !shard.ahead.is_empty()))
    }

    fn find_open_slots(&mut self) {
        let served = || self.shards.values().filter_map(|shard| Some((shard, shard.primary()?)));
        let open: Vec<_> =
            served().flat_map(|(shard, node)| [node.slots.minus(&shard.slots), node.open_slots()]).collect();
        // A move's slots are unclaimed for an instant as they change hands; but not because their owner died.
        let is_up = |id| self.nodes.get(id).is_some_and(|node| node.is_primary());
        let in_hand = self.snapshot.moving.iter().filter(|transfer| is_up(&transfer.from) && is_up(&transfer.to));
        let claimed = served().map(|(shard, _)| &shard.slots).chain(in_hand.map(|transfer| &transfer.slots));
        self.unclaimed = SlotSet::all().minus(&claimed.collect());
        self.open = open.iter().collect::<SlotSet>().minus(&self.moving);
    }

    /// What the record must go on saying of a move. Redis does not replicate the marks, so once both ends have failed
    /// over, only the record knows that the target's successor may hold keys.
    fn left_of(&self, transfer: &Transfer) -> Option<Transfer> {
        let (from, to) = (self.home_of(transfer.from)?, self.home_of(transfer.to)?);
        let mut slots = transfer.slots.intersect(&from.slots.union(&from.inherited));
        if let Some(Room::Relieved(closed)) = self.snapshot.rooms.get(&(from.id, to.id))
            && let Some((source, target)) = from.primary().zip(to.primary())
        {
            slots = slots.minus(&closed.minus(&source.open_slots()).minus(&target.open_slots()));
        }
        if from.id == to.id || slots.is_empty() || self.snapshot.moving.contains(transfer) {
            return None;
        }
        let has_marks = |shard: &Shard, end| shard.id == end && shard.primary().is_some();
        match transfer.kind {
            TransferKind::Fresh if from.primary().is_none() && to.id == transfer.to => Some(transfer.clone()),
            TransferKind::Fresh if has_marks(from, transfer.from) || has_marks(to, transfer.to) => None,
            _ => Some(Transfer { from: from.id, to: to.id, slots, kind: TransferKind::Repair, ..*transfer }),
        }
    }

    /// Makes a shard serving when keys may be on their way to it.
    fn find_targets(&mut self) {
        let moves = self.snapshot.moving.iter().chain(&self.unfinished);
        let mut targets: Vec<_> = moves.filter_map(|transfer| self.home(transfer.to)).collect();
        for node in self.nodes.values().filter(|node| node.is_primary()) {
            targets.extend(node.migrating.keys().filter_map(|target| self.home(*target)));
            targets.extend((!node.importing.is_empty()).then_some(node.id));
        }
        for target in targets {
            self.shards.entry(target).and_modify(|shard| shard.serving = true);
        }
    }

    /// The latest primary of the shard that `node` is or was a member of.
    pub fn home(&self, node: NodeId) -> Option<NodeId> {
        self.homes.get(&node).copied()
    }

    /// The shard that `node` is or was a member of.
    pub fn home_of(&self, node: NodeId) -> Option<&Shard<'a>> {
        self.shards.get(&self.home(node)?)
    }

    /// The same, but a primary that has not heard of its successor is still a shard with its replicas. `None` also
    /// when a snapshot that was taken in the middle of a failover shows two replicas of each other.
    pub fn shard_of(&self, node: NodeId) -> Option<&Shard<'a>> {
        let Some(live) = self.nodes.get(&node) else { return self.home_of(node) };
        let has_it = |shard: &&Shard| shard.nodes().any(|other| other.id == node);
        let likely = self.shards.get(&live.follows().unwrap_or(node)).filter(has_it);
        likely.or_else(|| self.shards.values().find(has_it))
    }

    pub fn is_formed(&self) -> bool {
        self.record.is_some_and(|record| record.phase == Phase::Formed)
    }

    /// It is formed, and some node of it answers.
    pub fn is_running(&self) -> bool {
        self.is_formed() && !self.nodes.is_empty()
    }

    pub fn serving(&self) -> impl Iterator<Item = &Shard<'a>> {
        self.shards.values().filter(|shard| shard.serving)
    }

    /// The members of a shard that do not answer.
    pub fn missing_members(&self, shard: NodeId) -> impl Iterator<Item = (NodeId, &Missing<'a>)> {
        self.missing.iter().filter(move |(id, _)| self.home(**id) == Some(shard)).map(|(id, missing)| (*id, missing))
    }

    /// The missing nodes that were replicas of this shard's primary.
    pub fn missing_replicas(&self, shard: NodeId) -> impl Iterator<Item = &Missing<'a>> {
        self.missing.values().filter(move |missing| missing.follows == Some(shard))
    }

    /// The node does not answer, but its process is there: it is loading, busy, or will not let us in.
    pub fn still_runs(&self, node: NodeId) -> bool {
        self.snapshot.absent.get(&node).is_some_and(|absent| absent.why.is_alive())
    }

    /// How often, of late, a step that rested on the node has come to nothing.
    pub fn setbacks(&self, node: NodeId) -> u32 {
        self.snapshot.setbacks.get(&node).copied().unwrap_or(0)
    }

    /// The replica's link is up, and leads to its own primary. A link to a lost host looks up for a minute.
    pub fn is_linked(&self, replica: &Node) -> bool {
        let is_silent = replica.doubts_its_primary() && replica.candidacy.data_age > REPLICATION_PING;
        replica.in_sync() && !is_silent && !nodes::is_overwritten(self.snapshot, replica)
    }

    /// The moves that may have been started, by this leader or an earlier one.
    pub fn recorded_moves(&self) -> impl Iterator<Item = &Transfer> {
        self.recorded_moves.iter()
    }

    /// Slots that their owners still mark as migrating to this shard, by owner.
    pub fn inbound(&self, shard: &Shard) -> Vec<(NodeId, SlotSet)> {
        let sources = self.nodes.values().filter(|node| node.is_primary());
        let marks = sources.flat_map(|node| node.migrating.iter().map(move |(to, slots)| (node, *to, slots)));
        marks
            .filter(|(_, to, _)| self.home(*to) == Some(shard.id))
            .map(|(node, _, slots)| (node.id, slots.intersect(&node.slots)))
            .collect()
    }

    /// A move to the shard is open, and cannot end until its primary runs a server as new as the source's.
    pub fn awaits_upgrade(&self, shard: &Shard) -> bool {
        let Some(target) = shard.primary().filter(|target| !target.importing.is_empty()) else { return false };
        let sources = self.inbound(shard).into_iter().filter(|(_, slots)| !slots.is_empty());
        sources.filter_map(|(id, _)| self.nodes.get(&id)).any(|source| !source.version.can_send_to(target.version))
    }

    /// The half-moved or disputed slots of which a shard may hold keys, but for those of a running move.
    pub fn open_on(&self, shard: &Shard, primary: &Node) -> SlotSet {
        let mut open = vec![primary.slots.union(&primary.open_slots()).intersect(&self.open), shard.inherited.clone()];
        if !self.open.is_empty() {
            open.extend(self.inbound(shard).into_iter().map(|(_, slots)| slots));
        }
        open.extend(self.old_copies(shard.id).into_iter().map(|(_, slots)| slots));
        let unmarked = self.unfinished.iter().filter(|one| one.other_end(shard.id).is_some());
        open.iter().chain(unmarked.map(|transfer| &transfer.slots)).collect::<SlotSet>().minus(&self.moving)
    }

    /// The slots of other primaries of which one has old copies to delete, by owner. Those of an owner that may have lost
    /// its own are kept.
    pub fn old_copies(&self, primary: NodeId) -> Vec<(NodeId, SlotSet)> {
        // A successor's keys are counted only once the record names it.
        let recorded = || Some(&self.record?.shards.get(&self.shards.get(&primary)?.name?)?.old_copies);
        let held = self.snapshot.old_copies.get(&primary).or_else(recorded).filter(|held| !held.is_empty());
        let Some(held) = held else { return Vec::new() };
        let held = held.minus(&self.recorded_moves().map(|transfer| &transfer.slots).collect());
        let is_whole =
            |owner: &&Node| owner.keys > 0 && !freshness::may_have_lost_writes(self.snapshot, self.record, owner);
        let others = self.serving().filter(|shard| shard.id != primary && shard.ahead.is_empty());
        let owners = others.filter_map(Shard::primary).filter(is_whole);
        let owned = owners.map(|owner| (owner.id, held.intersect(&owner.slots).minus(&owner.open_slots())));
        owned.filter(|(_, slots)| !slots.is_empty()).collect()
    }

    /// Members whose node may be part of the cluster, and does not answer.
    pub fn silent_members(&self) -> impl Iterator<Item = &'a Member> + use<'a> {
        let snapshot = self.snapshot;
        snapshot.members.iter().filter(|member| {
            let standalone = member.problem.as_ref().is_some_and(|problem| problem.reason == Reason::ClusterModeOff);
            !standalone && !member.leaving && member.node.is_none_or(|id| !snapshot.nodes.contains_key(&id))
        })
    }

    /// The refused nodes that hold keys of these slots.
    pub fn holders(&self, slots: &SlotSet) -> Vec<&'a Node> {
        let holds = |node: &&Node| {
            let row = node.view.peers.get(&node.follows().unwrap_or(node.id));
            node.keys > 0 && row.is_some_and(|row| row.slots.overlaps(slots))
        };
        self.strangers.iter().copied().filter(holds).collect()
    }

    /// Enough of the primaries answer to hold an election.
    pub fn has_quorum(&self) -> bool {
        let voters = || self.shards.values().filter(|shard| !shard.slots.is_empty());
        2 * voters().filter(|shard| shard.primary().is_some()).count() > voters().count()
    }

    /// The last good spec, from this agent or from an earlier leader.
    pub fn spec(&self) -> Option<Spec> {
        self.snapshot.wanted()
    }

    /// The spec, unless what Consul has now cannot be obeyed.
    pub fn good_spec(&self) -> Option<Spec> {
        self.spec().filter(|_| self.snapshot.spec.problem.is_none())
    }

    pub fn member(&self, node: NodeId) -> Option<&'a Member> {
        self.members.get(&node).copied()
    }

    pub fn recorded(&self, node: NodeId) -> Option<&'a Recorded> {
        self.record?.nodes.get(&node)
    }

    pub fn is_given_up(&self, node: NodeId) -> bool {
        self.recorded(node).is_some_and(|recorded| recorded.holding == Holding::GivenUp)
    }

    pub fn is_spare(&self, node: NodeId) -> bool {
        self.record.is_some_and(|record| record.spares.contains(&node))
    }

    /// Its agent was told to stop, and may have exited since.
    pub fn was_told_to_stop(&self, node: NodeId) -> bool {
        self.member(node).map_or_else(|| self.recorded(node).is_some_and(|node| node.leaving), |member| member.leaving)
    }

    /// The same, but a primary whose agent has exited keeps its role: when a whole job is started again, its nodes
    /// answer before their agents do.
    pub fn is_leaving(&self, node: NodeId) -> bool {
        let is_replica = || self.nodes.get(&node).is_some_and(|node| !node.is_primary());
        self.was_told_to_stop(node) && (self.member(node).is_some() || is_replica())
    }

    /// It is stopping, and will start again with its data.
    pub fn returns(&self, node: NodeId) -> bool {
        self.member(node).is_some_and(|member| member.leaving && member.returns)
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

    pub fn allocation(&self, node: NodeId) -> Option<&'a AllocationId> {
        self.member(node).map_or_else(|| self.recorded(node)?.allocation.as_ref(), |member| member.allocation.as_ref())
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
}
