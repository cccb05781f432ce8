//! What only an observer that has been watching can tell: since when, and whether a replica had its primary's data.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::links::Reading;
use crate::model::{
    Absence, Absent, Address, Agents, Calm, Candidacy, ClusterName, Health, Link, Node, NodeId, Role, SlotSet,
    Snapshot, Stream, View,
};
use crate::redis::{Caller, Replication};
use crate::timing::UNSEEN_AT_MOST;

#[derive(Default)]
pub struct PastReadings {
    seen: BTreeMap<NodeId, Seen>,
    missing_since: BTreeMap<NodeId, Instant>,
    unclaimed_since: Option<Instant>,
    recalled: BTreeMap<NodeId, Address>,
    calm: Calm,
    first_look: Option<Instant>,
}

/// A node when it last answered.
struct Seen {
    address: Address,
    replication: Replication,
    /// When it was last known to run and take writes.
    at: Instant,
    read_at: Instant,
    settled_offset: u64,
}

impl PastReadings {
    pub fn recall(&mut self, reading: &Reading) {
        if self.seen.get(&reading.nodes.id).is_none_or(|seen| seen.at < reading.at) {
            self.see(reading);
        }
        let peers = reading.nodes.view.peers.iter();
        self.recalled = peers.filter_map(|(id, peer)| Some((*id, peer.address.clone()?))).collect();
        self.recalled.insert(reading.nodes.id, reading.connection.address().clone());
    }

    pub fn recalled(&self) -> impl Iterator<Item = (NodeId, &Address)> {
        self.recalled.iter().map(|(id, address)| (*id, address))
    }

    pub fn address(&self, id: NodeId) -> Option<&Address> {
        self.seen.get(&id).map(|seen| &seen.address)
    }

    fn see(&mut self, reading: &Reading) {
        let (address, replication) = (reading.connection.address().clone(), reading.vitals.replication.clone());
        self.seen.insert(
            reading.nodes.id,
            Seen {
                address,
                replication,
                at: reading.at,
                read_at: reading.at,
                settled_offset: reading.settled_offset.settled,
            },
        );
    }

    /// Takes in one round of readings, and writes the nodes and the absent into the snapshot.
    pub fn fill(
        &mut self,
        snapshot: &mut Snapshot,
        found: &BTreeMap<NodeId, (Reading, Arc<View>)>,
        absences: BTreeMap<NodeId, (Option<Address>, Absence)>,
        cluster: Option<&ClusterName>,
    ) {
        let now = Instant::now();
        found.values().for_each(|(reading, _)| self.see(reading));
        self.seen.retain(|id, _| found.contains_key(id) || absences.contains_key(id));
        self.missing_since.retain(|id, _| absences.contains_key(id));
        for (id, (address, why)) in absences {
            // A server that is loading, or that bars us, is not away.
            let missed = self.missing_since.entry(id).or_insert(now);
            *missed = if why.is_alive() { now } else { *missed };
            let since = now - *missed;
            let mut seen = self.seen.get_mut(&id);
            seen.iter_mut().filter(|_| why == Absence::Barred).for_each(|seen| seen.at = now);
            let unanswered = |(peer, _): &(Reading, _)| Some(peer.vitals.now.since(*peer.nodes.unanswered.get(&id)?));
            // A peer pings it only every few seconds, so the first ping that went unanswered tells best when it stopped.
            let by_peers = found.values().filter_map(unanswered).max();
            let quiet_for = by_peers.into_iter().chain(seen.as_ref().map(|seen| now - seen.at)).min().unwrap_or(since);
            let is_last_word =
                |seen: &&mut Seen| seen.replication.is_primary && now - seen.read_at <= quiet_for + UNSEEN_AT_MOST;
            let offset = seen.filter(is_last_word).map(|seen| seen.settled_offset);
            snapshot.absent.insert(id, Absent { address, why, since, quiet_for, offset });
        }
        for (&id, (reading, view)) in found {
            let Reading { connection, vitals, nodes, .. } = reading;
            let role = nodes.own.follows.map_or(Role::Primary, |of| {
                let (primary, why) = (self.seen.get(&of), snapshot.absent.get(&of).map(|absent| absent.why));
                Role::Replica { of, link: link(&vitals.replication, primary.map(|seen| &seen.replication), why) }
            });
            let node = Node {
                id,
                address: connection.address().clone(),
                endpoint: connection.endpoint(),
                bus_port: nodes.bus_port,
                role,
                candidacy: Candidacy {
                    forbidden: nodes.no_failover,
                    data_age: vitals.replication.data_age,
                    valid_for: vitals.valid_for,
                    has_called_election: vitals.votes_asked > 0,
                },
                agents: agents(reading, cluster),
                upstream: vitals.replication.upstream.clone(),
                attached: vitals.replication.attached,
                slots: nodes.own.slots.clone(),
                epoch: nodes.own.epoch,
                current_epoch: vitals.current_epoch,
                migrating: nodes.migrating.clone(),
                importing: nodes.importing.clone(),
                has_received: vitals.has_received,
                keys_received: vitals.keys_received,
                state_ok: vitals.state_ok,
                keys: vitals.keys,
                offset: vitals.replication.offset,
                stream: Stream { id: vitals.replication.id.clone(), parent: vitals.replication.parent.clone() },
                memory: vitals.memory,
                health: Health::default(),
                setup: reading.setup.as_ref().map(|read| read.setup.clone()).unwrap_or_default(),
                version: vitals.version,
                view: view.clone(),
            };
            snapshot.nodes.insert(id, node);
        }
        let whole = snapshot.nodes.values().map(|node| &node.slots).collect::<SlotSet>() == SlotSet::all();
        self.unclaimed_since = (!whole).then(|| self.unclaimed_since.unwrap_or(now));
        snapshot.unclaimed_for = self.unclaimed_since.map(|since| now - since).unwrap_or_default();
        snapshot.calm_for = self.calm.see(snapshot, now - *self.first_look.get_or_insert(now));
    }
}

/// Whose agents are connected to a node.
fn agents(reading: &Reading, ours: Option<&ClusterName>) -> Agents {
    let Some((clients, _)) = &reading.clients else { return Agents::default() };
    let mut agents = Agents { is_unattended: true, ..Agents::default() };
    for client in &clients.ours {
        match &client.caller {
            Caller::Agent(cluster, _) if Some(cluster) != ours => agents.beside.push(cluster.clone()),
            Caller::Leader(cluster, _) if Some(cluster) != ours => agents.leaders.push(cluster.clone()),
            Caller::Agent(..) => agents.is_unattended = false,
            _ => {}
        }
    }
    agents
}

/// How far a replica holds the data of its primary, which last said `primary` and may be absent now.
///
/// A link that is up proves little: a replica dials an address, and copies whatever has started there, even if empty.
fn link(replica: &Replication, primary: Option<&Replication>, absence: Option<Absence>) -> Link {
    // An absent primary may have renamed its stream since it was seen, on its promotion or for its first replica.
    let trusted = primary.filter(|primary| absence.is_none() || (primary.is_primary && primary.has_backlog));
    let same_stream =
        trusted.map_or(!(replica.link_up && absence == Some(Absence::Replaced)), |primary| primary.id == replica.id);
    match (same_stream, replica.link_up, replica.link_lost) {
        (true, true, _) => Link::InSync,
        (true, false, true) => Link::Broken,
        _ => Link::Syncing,
    }
}
