//! A snapshot that is made up from the rows of a status, for a preview or a planner case.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use crate::model::{
    Absence, Absent, AgentId, Agents, Candidacy, Holding, Link, Member, Node, NodeId, NodeStatus, Peer, Phase, Record,
    Recorded, RecordedShard, Role, ShardId, Snapshot, Standing, StoredRecord, View,
};

/// The snapshot that the rows of a status stand for, if all nodes agree.
pub fn snapshot_of(rows: &[NodeStatus], identity: Option<NodeId>) -> Snapshot {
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
    let owners = rows().filter(|(.., row)| is_joined(row) && !row.slots.is_empty());
    let names: BTreeMap<_, _> =
        (0..).zip(owners).map(|(at, (_, id, _, row))| (id, row.shard.unwrap_or(ShardId(at)))).collect();
    for (epoch, id, address, row) in rows().filter(|(.., row)| row.role != Standing::Refused) {
        let (index, zone) = (row.index, row.zone.clone());
        match &mut record {
            Some(record) if is_joined(row) => {
                let shard = row.primary.unwrap_or(id);
                let member_of = names.get(&shard).copied();
                if let Some(name) = member_of.filter(|_| shard == id) {
                    record
                        .shards
                        .insert(name, RecordedShard { slots: row.slots.clone(), epoch, ..RecordedShard::of(id) });
                }
                record.nodes.insert(
                    id,
                    Recorded {
                        address: Some(address.clone()),
                        index,
                        allocation: row.allocation.clone(),
                        host: row.host.clone(),
                        zone: zone.clone(),
                        shard,
                        member_of,
                        holding: if row.in_sync { Holding::Copy } else { Holding::Unknown },
                        leaving: row.leaving,
                        ..Recorded::unknown(id)
                    },
                );
            }
            Some(record) if row.role == Standing::Spare => record.spares.extend([id]),
            _ => {}
        }
        if row.agent {
            snapshot.members.push(Member {
                agent: AgentId(id.short()),
                address: address.clone(),
                node: Some(id),
                host: row.host.clone().unwrap_or_default(),
                zone,
                index,
                allocation: row.allocation.clone(),
                leaving: row.leaving,
                returns: false,
                start: None,
                problem: None,
                doubt: None,
                certificate_expiry: None,
                live: None,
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
