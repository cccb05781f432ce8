//! Builds the snapshot that an agent would see.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::redis::{At, DATA_VALID_FOR, Id, KEY_COUNT, Life, Network, Port, Server, Wire};
use super::sabotage::Sabotage;
use super::world::{GRACE, World};
use crate::model::{
    Absence, Absent, Address, Agents, Calm, Candidacy, Link, Member, Memory, Node, NodeId, Peer, Role, SlotSet,
    Snapshot, SpecState, StoredRecord, Trail, View,
};

fn endpoint(port: Port) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, 1_000 + port as u16).into()
}

pub fn address(port: Port) -> Address {
    Address { host: "127.0.0.1".into(), port: endpoint(port).port() }
}

pub fn port(address: &Address) -> Port {
    usize::from(address.port) - 1_000
}

/// What one observer remembers between its looks.
#[derive(Clone, Default)]
pub struct Observer {
    /// It works for the neighbour.
    pub is_foreign: bool,
    missed_since: BTreeMap<NodeId, Duration>,
    seen: BTreeMap<NodeId, Seen>,
    /// Each server's view, and the ID and revision that it was read at.
    views: BTreeMap<At, (Id, u64, Arc<View>)>,
    unclaimed_since: Option<Duration>,
    calm: Calm,
}

/// A node when it last answered.
#[derive(Clone)]
struct Seen {
    port: Port,
    stream: u32,
    is_primary: bool,
    at: Duration,
    trail: Trail,
}

impl Observer {
    /// Asks the members' nodes, the record's, the `recalled`, and all that these know. Not all answer in the same
    /// instant: `meanwhile` happens between them.
    pub fn look(
        &mut self,
        world: &mut World,
        mut members: Vec<Member>,
        record: StoredRecord,
        spec: SpecState,
        recalled: &[(Id, Port)],
        mut meanwhile: impl FnMut(&mut Network),
    ) -> Snapshot {
        let mut named = BTreeMap::<NodeId, Vec<Port>>::new();
        let mut name = |id, port: Option<Port>| named.entry(id).or_default().extend(port);
        members.iter().for_each(|member| member.node.into_iter().for_each(|id| name(id, Some(port(&member.address)))));
        for (id, node) in record.get().into_iter().flat_map(|record| &record.nodes) {
            name(*id, node.address.as_ref().map(port));
        }
        recalled.iter().for_each(|(id, port)| name((*id).into(), Some(*port)));
        let mut queue: Vec<_> =
            members.iter().map(|member| port(&member.address)).chain(named.values().flatten().copied()).collect();
        world.net.dice.shuffle(&mut queue);

        let (mut nodes, mut views) = (BTreeMap::<NodeId, Node>::new(), Vec::new());
        let mut twins = BTreeMap::<NodeId, BTreeSet<Address>>::new();
        while let Some(at_port) = queue.pop() {
            let Ok(at) = world.reach(at_port) else { continue };
            let (id, agents) = (world.net[at].id.into(), self.agents(world, at));
            let is_vouched = |member: &&mut Member| {
                member.node == Some(id) || !agents.is_unattended || world.sabotage == Some(Sabotage::TrustAddresses)
            };
            let member = members.iter_mut().filter(|member| port(&member.address) == at_port).find(is_vouched);
            if member.map(|member| member.node = Some(id)).is_none() && !named.contains_key(&id) {
                continue;
            }
            if let Some(first) = nodes.get(&id).map(|first| port(&first.address)) {
                if first != at_port {
                    twins.entry(id).or_default().extend([first, at_port].map(address));
                }
                let known = record.get().and_then(|record| record.nodes.get(&id)?.address.as_ref());
                if first == at_port || known.map(port) != Some(at_port) {
                    continue;
                }
            }
            let known_views = views.len();
            nodes.insert(id, Node { agents, ..self.read(&world.net, at, &mut views) });
            for (id, row) in world.net[at].rows.iter().filter(|_| views.len() > known_views) {
                named.entry((*id).into()).or_default().extend(row.port);
                queue.extend(row.port);
            }
            meanwhile(&mut world.net);
        }
        for member in
            members.iter().filter(|member| world.reach(port(&member.address)).is_err_and(|why| !why.is_dead()))
        {
            if let Some(twin) = member.node.and_then(|id| nodes.get(&id)) {
                twins.entry(twin.id).or_default().extend([member.address.clone(), twin.address.clone()]);
            }
        }

        let now = world.net.now;
        named.retain(|id, _| !nodes.contains_key(id));
        self.missed_since.retain(|id, _| named.contains_key(id));
        let absent = |(id, mut ports): (NodeId, Vec<Port>)| {
            ports.extend(self.seen.get(&id).map(|seen| seen.port));
            let outcomes: Vec<_> =
                ports.iter().map(|port| world.reach(*port).err().unwrap_or(Absence::Replaced)).collect();
            let mut rows = views.iter().filter_map(|view| view.peers.get(&id));
            let given_up = rows.any(|peer| peer.failed || peer.address.is_none());
            let why = match [Absence::Loading, Absence::Barred, Absence::Silent]
                .into_iter()
                .find(|why| outcomes.contains(why))
            {
                Some(Absence::Barred) if given_up => Absence::Silent,
                hopeful => hopeful.or(outcomes.first().copied()).unwrap_or(Absence::Replaced),
            };
            let missed = self.missed_since.entry(id).or_insert(now);
            *missed = if why.is_alive() { now } else { *missed };
            let (since, mut seen) = (now - *missed, self.seen.get_mut(&id));
            seen.iter_mut().filter(|_| why == Absence::Barred).for_each(|seen| seen.at = now);
            let viewers = nodes.keys().filter_map(|viewer| world.net.find((*viewer).into()));
            let unanswered = viewers.filter_map(|viewer| world.net[viewer].rows.get(&id.into())?.unanswered_since);
            let quiet_for = unanswered.chain(seen.as_ref().map(|seen| seen.at)).max().map_or(since, |at| now - at);
            let offset = seen.filter(|seen| seen.is_primary).map_or(0, |seen| seen.trail.settled);
            (id, Absent { address: ports.first().copied().map(address), why, since, quiet_for, offset })
        };
        let absent: BTreeMap<_, _> = named.into_iter().map(absent).collect();
        for node in nodes.values_mut() {
            // A link that is up may lead to whatever has started at the primary's address.
            if let Role::Replica { of, link } = &mut node.role {
                let why = absent.get(of).map(|absent| absent.why);
                let primary = self.seen.get(of).filter(|primary| why.is_none() || primary.is_primary);
                let stranger = *link == Link::InSync && why == Some(Absence::Replaced);
                if primary.map_or(stranger, |primary| primary.stream != self.seen[&node.id].stream) {
                    *link = Link::Syncing;
                }
            }
        }
        let whole = nodes.values().map(|node| &node.slots).collect::<SlotSet>() == SlotSet::all();
        self.unclaimed_since = self.unclaimed_since.or(Some(now)).filter(|_| !whole);
        let unclaimed_for = self.unclaimed_since.map_or(Duration::ZERO, |since| now - since);
        let snapshot = Snapshot {
            spec,
            record,
            members,
            nodes,
            absent,
            twins,
            unclaimed_for,
            grace: GRACE,
            sizes: world.sizes.clone(),
            ..Snapshot::default()
        };
        Snapshot { calm_for: self.calm.see(&snapshot, now), akin: akin(world, &snapshot), ..snapshot }
    }

    fn agents(&self, world: &World, at: At) -> Agents {
        let beside =
            [world.allocations[at].has_agent, world.neighbour.as_ref().is_some_and(|other| other.beside == at)];
        let (own, other) = (beside[usize::from(self.is_foreign)], beside[usize::from(!self.is_foreign)]);
        Agents {
            is_unattended: !own,
            beside: "other".parse().into_iter().filter(|_| other).collect(),
            leaders: Vec::new(),
        }
    }

    /// Takes in one answer of a server.
    pub fn see(&mut self, net: &Network, at: At) {
        let server = &net[at];
        let (port, stream, is_primary) = (server.port, server.replication.stream, server.is_primary());
        let last = self.seen.get(&server.id.into()).filter(|seen| seen.stream == stream);
        let trail =
            last.map(|seen| seen.trail.advance(net.now - seen.at, server.replication.offset)).unwrap_or_default();
        self.seen.insert(server.id.into(), Seen { port, stream, is_primary, at: net.now, trail });
    }

    fn read(&mut self, net: &Network, at: At, views: &mut Vec<Arc<View>>) -> Node {
        let server = &net[at];
        let cached = self.views.get(&at).filter(|(id, revision, _)| (*id, *revision) == (server.id, server.revision));
        let view = cached.map_or_else(|| Arc::new(view(server)), |(.., view)| view.clone());
        let view = views.iter().find(|other| **other == view).cloned().unwrap_or_else(|| {
            views.push(view.clone());
            view
        });
        self.views.insert(at, (server.id, server.revision, view.clone()));
        self.see(net, at);
        let link = match (server.in_sync(), server.replication.has_synced && server.replication.wire == Wire::Down) {
            (true, _) => Link::InSync,
            (false, true) => Link::Broken,
            (false, false) => Link::Syncing,
        };
        let attached = |&other: &At| {
            let replication = &net[other].replication;
            net[other].life != Life::Down && replication.source == Some(server.port) && replication.wire != Wire::Down
        };
        let marks =
            |marks: &BTreeMap<Id, SlotSet>| marks.iter().map(|(id, slots)| ((*id).into(), slots.clone())).collect();
        Node {
            id: server.id.into(),
            address: address(server.port),
            endpoint: endpoint(server.port),
            bus_port: 0,
            role: server.follows().map_or(Role::Primary, |of| Role::Replica { of: of.into(), link }),
            candidacy: Candidacy {
                forbidden: server.no_failover,
                data_age: server
                    .replication
                    .lost_at
                    .map(|at| Duration::from_secs((net.now - at).as_secs()))
                    .unwrap_or_default(),
                valid_for: Some(DATA_VALID_FOR),
                has_stood: server.candidacy.stood_at.is_some(),
            },
            agents: Agents::default(),
            upstream: server.replication.source.map(address),
            attached: (0..net.servers.len()).filter(attached).count(),
            slots: server.slots().clone(),
            epoch: server.own().epoch,
            current_epoch: server.current_epoch,
            migrating: marks(&server.migrating),
            importing: marks(&server.importing),
            has_received: server.has_received || server.importing.is_empty(),
            state_ok: server.state_ok(net.settings, net.now),
            keys: server.key_count() as u64,
            offset: server.replication.offset,
            memory: Memory::default(),
            health: Default::default(),
            setup: Default::default(),
            version: server.version,
            view,
        }
    }
}

/// The doubtful disks with a key that its slot's owner has too.
fn akin(world: &World, snapshot: &Snapshot) -> BTreeSet<NodeId> {
    let keys = |id: &NodeId| snapshot.nodes.get(id).and_then(|_| world.net.find((*id).into())).map(|at| &world.net[at]);
    let shares_a_key = |id: &NodeId| {
        let mut owners = snapshot.record.get().into_iter().flat_map(|record| record.nodes.keys()).filter_map(keys);
        keys(id).is_some_and(|own| {
            owners.any(|owner| (0..KEY_COUNT).any(|key| own.keys[key] > 0 && owner.keys[key] > 0 && owner.serves(key)))
        })
    };
    snapshot.doubtful_disks().map(|node| node.id).filter(shares_a_key).collect()
}

/// `CLUSTER NODES`.
pub fn view(server: &Server) -> View {
    let peers = server.rows.iter().map(|(id, row)| {
        let peer = Peer {
            address: row.port.map(address),
            follows: row.follows.map(Into::into),
            slots: row.slots.clone(),
            epoch: if row.follows.is_some() { 0 } else { row.epoch },
            failed: row.failed_at.is_some(),
            suspected: row.suspected,
            connected: row.connected,
        };
        ((*id).into(), peer)
    });
    View { peers: peers.collect() }
}

impl World {
    /// The server that answers an agent on a port, or why none does.
    pub(super) fn reach(&self, port: Port) -> Result<At, Absence> {
        let is_parted = |from| {
            (0..self.allocations.len()).any(|at| self.net[at].port == port && self.net.parted_since(from, at).is_some())
        };
        if self.acting.filter(|_| !self.net.cuts.is_empty()).is_some_and(is_parted) {
            return Err(Absence::Silent);
        }
        let Some(at) = self.net.listener(port) else {
            let lost =
                |at: At| self.net[at].port == port && self.allocations[at].state == super::scheduler::State::Lost;
            return Err(if (0..self.allocations.len()).any(lost) { Absence::Silent } else { Absence::Refused });
        };
        match &self.allocations[at] {
            _ if self.net[at].life == Life::Paused => Err(Absence::Silent),
            allocation if allocation.barred => Err(Absence::Barred),
            allocation if allocation.loading => Err(Absence::Loading),
            _ => Ok(at),
        }
    }

    /// The roster's entry for a server's address.
    pub(super) fn member(&self, at: At) -> Option<&Member> {
        self.consul.members().rfind(|member| port(&member.address) == self.net[at].port)
    }

    /// The roster, with the newest entry for each address.
    pub(super) fn roster(&self) -> Vec<Member> {
        let newest: BTreeMap<_, _> = self.consul.members().map(|member| (member.address.port, member)).collect();
        newest.into_values().cloned().collect()
    }
}
