//! What a spec would come to in the end, from a stored status and by the planner's own rules.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;

use super::allocation::Share;
use super::cluster::Cluster;
use super::draft::Draft;
use super::placement::Placement;
use super::{assignment, primaries, rules, slots};
use crate::model::{
    Absence, Absent, Address, AgentId, Agents, Candidacy, Condition, Link, Member, Memory, Node, NodeId, NodeStatus,
    Peer, Phase, Reason, Record, Recorded, Role, Sizes, SlotSet, Snapshot, Spec, SpecState, Standing, Status,
    StoredRecord, View, Weight,
};

/// The whole of a change, not only its next steps.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Preview {
    /// Primaries that hand their role over, each with the replica that takes it.
    pub failovers: Vec<(NodeId, NodeId)>,
    pub moves: Vec<PreviewMove>,
    /// Nodes of the cluster that end as spares.
    pub spares: Vec<NodeId>,
    /// Empty nodes that join.
    pub joining: Vec<NodeId>,
    /// How many more nodes must be started. The rest is previewed as if they had been.
    pub nodes_missing: usize,
    /// About what the targets will evict to make room.
    pub evicted: Weight,
    /// What stands in the way.
    pub conditions: Vec<Condition>,
}

/// Slots that change shard, with an estimate of what they hold.
#[derive(Clone, Debug, PartialEq)]
pub struct PreviewMove {
    pub from: NodeId,
    /// `None` is a node that is still to be freed or started.
    pub to: Option<NodeId>,
    pub slots: usize,
    pub keys: u64,
    pub bytes: u64,
}

/// Previews `spec` on the cluster that `status` shows.
pub fn preview(status: &Status, spec: Spec) -> Preview {
    let mut snapshot = snapshot_of(&status.nodes, status.identity);
    snapshot.spec = SpecState { good: Some(spec), ..SpecState::default() };
    snapshot.sizes = Sizes { outdated: false, ..status.sizes.clone() };
    let nodes_missing = Placement::new(&Cluster::new(&snapshot, snapshot.record.get())).short;
    // A status shows no views, marks or keys of ours, so only the leader knows of trouble with those.
    let recomputed = |reason| {
        matches!(reason, Reason::TooFewNodes | Reason::WouldNotFit | Reason::ReplicasMissing | Reason::VersionOrder)
    };
    let mut conditions = rules::plan(&snapshot).conditions;
    conditions.retain(|condition| recomputed(condition.reason) && condition.reason != Reason::ReplicasMissing);
    conditions.extend(
        status
            .conditions
            .iter()
            .filter(|condition| {
                !recomputed(condition.reason) && (condition.is_blocking() || condition.reason == Reason::Paused)
            })
            .cloned(),
    );
    conditions.sort();

    let Some(model) = status.nodes.iter().find(|row| row.version.is_some()) else {
        return Preview { nodes_missing, conditions, ..Preview::default() };
    };
    let imagined = (0..nodes_missing as u16).map(|number| {
        let mut id = [0; 20];
        id[..2].copy_from_slice(&number.to_be_bytes());
        let address = Address { host: format!("new-{number}"), port: 1 };
        let (id, host, role) = (Some(NodeId(id)), Some(address.host.clone()), Standing::Newcomer);
        let (slots, memory, address) = (SlotSet::default(), Memory { used: 0, data: 0, ..model.memory }, Some(address));
        NodeStatus {
            id,
            address,
            host,
            zone: None,
            index: None,
            allocation: None,
            role,
            primary: None,
            slots,
            keys: 0,
            memory,
            agent: true,
            leaving: false,
            ..model.clone()
        }
    });
    let rows: Vec<_> = status.nodes.iter().cloned().chain(imagined).collect();
    let full =
        Snapshot { spec: snapshot.spec.clone(), sizes: snapshot.sizes.clone(), ..snapshot_of(&rows, status.identity) };
    let cluster = Cluster::new(&full, full.record.get());
    let placement = Placement::new(&cluster);
    let mut preview = Preview { nodes_missing, conditions, ..Preview::default() };
    preview.conditions.extend(placement.refusal.clone());
    preview.conditions.sort();
    preview.conditions.dedup();
    let is_real = |id: &NodeId| snapshot.nodes.contains_key(id);
    preview.joining =
        cluster.newcomers.keys().filter(|id| placement.kept.contains(id)).copied().filter(is_real).collect();
    let Some((_, survivors)) = placement.target().filter(|_| !cluster.nodes.is_empty()) else { return preview };

    let assignment = assignment::plan(&cluster, &placement, &Draft::default());
    let retired = |id: &&NodeId| !placement.kept.contains(id) && cluster.is_managed(**id);
    preview.spares = cluster.nodes.keys().filter(retired).copied().collect();
    // A shard with no node that stays gets one of those that are assigned, released or drained.
    let drained = cluster.serving().filter(|shard| !survivors.contains(&shard.id)).flat_map(|shard| shard.nodes());
    let mut freed = assignment
        .release
        .iter()
        .map(|(id, _)| *id)
        .chain(drained.filter(|node| placement.keeps(node)).map(|node| node.id));
    for shard in survivors.iter().filter(|id| !placement.kept.contains(id)).filter_map(|id| cluster.shards.get(id)) {
        let own = primaries::heir(&cluster, shard, |node| placement.keeps(node)).ok();
        let assigned = || {
            assignment.attach.iter().find(|attachment| attachment.primary == shard.id).map(|attachment| attachment.node)
        };
        preview
            .failovers
            .extend(own.map(|node| node.id).or_else(assigned).or_else(|| freed.next()).map(|to| (shard.id, to)));
    }
    let (allocation, _) = slots::allocate(&cluster, &placement, &assignment, &[]);
    preview.evicted = allocation.evicted(&cluster);
    for share in allocation.shares() {
        let weight = share.weight(&cluster);
        preview.conditions.extend(obstacle(&cluster, spec, &share));
        preview.moves.push(PreviewMove {
            from: share.from,
            to: share.to.filter(is_real),
            slots: share.slots.len(),
            keys: weight.keys,
            bytes: weight.bytes,
        });
    }
    preview
}

/// A key that will stop this move, where it has to go by `MIGRATE`.
fn obstacle(cluster: &Cluster, spec: Spec, share: &Share) -> Option<Condition> {
    let source = cluster.nodes.get(&share.from)?;
    let target = share.to.and_then(|to| cluster.snapshot.nodes.get(&to)).unwrap_or(source);
    let is_atomic = spec.max_keys_per_second.is_none() && source.version.migrates_atomically_to(target.version);
    let mut portions = cluster.snapshot.sizes.portions.iter().filter(|_| !is_atomic);
    let portion = portions.find(|portion| portion.blocks_migrate && portion.slots.overlaps(&share.slots))?;
    Some(Reason::MoveFailed.blocks(
        format!(
            "the move from {} will stop at {}, where a key of about {} is too large for MIGRATE",
            cluster.name(source.id),
            portion.slots.describe(),
            ByteSize(portion.largest_key)
        ),
        "Split or delete that key first, or raise cluster-node-timeout. Redis 8.4 and Valkey 9 move it atomically, \
         unless max-keys-per-second is set",
    ))
}

/// The snapshot that the rows of a status stand for, if all nodes agree.
pub(super) fn snapshot_of(rows: &[NodeStatus], identity: Option<NodeId>) -> Snapshot {
    let mut snapshot = Snapshot { grace: Duration::from_secs(30), ..Snapshot::default() };
    let mut record = identity.map(|identity| Record::new(identity, Phase::Formed));
    let rows = || (1..).zip(rows).filter_map(|(epoch, row)| Some((epoch, row.id?, row.address.clone()?, row)));
    let is_joined = |row: &NodeStatus| matches!(row.role, Standing::Primary | Standing::Replica | Standing::Missing);
    let peer = |epoch, row: &NodeStatus| Peer {
        address: row.address.clone(),
        follows: row.primary,
        slots: row.slots.clone(),
        epoch: if row.primary.is_some() { 0 } else { epoch },
        failed: row.role == Standing::Missing,
        suspected: false,
        connected: row.role != Standing::Missing,
    };
    let shared = Arc::new(View {
        peers: rows().filter(|(.., row)| is_joined(row)).map(|(epoch, id, _, row)| (id, peer(epoch, row))).collect(),
    });
    for (epoch, id, address, row) in rows().filter(|(.., row)| row.role != Standing::Refused) {
        let (index, zone) = (row.index, row.zone.clone());
        match &mut record {
            Some(record) if is_joined(row) => {
                let shard = row.primary.unwrap_or(id);
                record.nodes.insert(
                    id,
                    Recorded {
                        address: Some(address.clone()),
                        index,
                        allocation: row.allocation.clone(),
                        host: row.host.clone(),
                        zone: zone.clone(),
                        shard,
                        member_of: row.shard,
                        leaving: row.leaving,
                        ..Recorded::unknown(id)
                    },
                );
            }
            Some(record) if row.role == Standing::Spare => record.spares.extend([id]),
            _ => {}
        }
        if row.agent {
            let (agent, host, address) = (AgentId(id.short()), row.host.clone().unwrap_or_default(), address.clone());
            let leaving = row.leaving;
            snapshot.members.push(Member {
                agent,
                address,
                node: Some(id),
                host,
                zone,
                index,
                allocation: row.allocation.clone(),
                leaving,
                returns: false,
                start: None,
                problem: None,
                doubt: None,
                certificate_expiry: None,
                disk_space: None,
                page: None,
                unwatched: Vec::new(),
            });
        }
        let Some(version) = row.version.filter(|_| row.role != Standing::Missing) else {
            snapshot.absent.insert(
                id,
                Absent {
                    address: Some(address),
                    why: Absence::Silent,
                    since: Duration::ZERO,
                    quiet_for: Duration::ZERO,
                    offset: Some(0),
                },
            );
            continue;
        };
        let link = if row.in_sync { Link::InSync } else { Link::Syncing };
        let node = Node {
            id,
            endpoint: SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), address.port),
            address,
            bus_port: 0,
            role: row.primary.map_or(Role::Primary, |of| Role::Replica { of, link }),
            candidacy: Candidacy::default(),
            agents: Agents::default(),
            upstream: None,
            attached: 0,
            slots: row.slots.clone(),
            epoch,
            current_epoch: u64::MAX,
            migrating: BTreeMap::new(),
            importing: BTreeMap::new(),
            has_received: true,
            keys_received: 0,
            stream: Default::default(),
            state_ok: is_joined(row),
            keys: row.keys,
            offset: 0,
            memory: row.memory,
            health: Default::default(),
            setup: Default::default(),
            version,
            view: if is_joined(row) {
                shared.clone()
            } else {
                Arc::new(View { peers: [(id, peer(epoch, row))].into() })
            },
        };
        snapshot.nodes.insert(id, node);
    }
    snapshot.record = record.map_or(StoredRecord::None, StoredRecord::Present);
    snapshot
}
