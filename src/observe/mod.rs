//! Builds the snapshot: finds the nodes, reads them, and remembers since when each has been missing.

mod links;
mod memory;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use links::Links;
pub use links::{Reading, read};
use memory::Memory;

use crate::model::{Absence, Address, NodeId, Reason, Snapshot, View};
use crate::redis::{Connection, Connector, Error};

/// How many views a glance fetches whether or not they seem to have changed. Marks show nowhere else.
const VIEWS_A_GLANCE: usize = 4;

/// How closely to look.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Every node's view. Steps are taken only on this.
    Full,
    /// Every node's vitals and a few views in turn, so that the load at rest grows only with the node count.
    Glance,
}

/// A snapshot, and the connections on which it was taken.
pub struct Observation {
    pub snapshot: Snapshot,
    pub connections: BTreeMap<NodeId, Connection>,
}

pub struct Observer {
    links: Links,
    memory: Memory,
    turn: usize,
}

/// The state of one search for nodes.
#[derive(Default)]
struct Search {
    /// Who answered at each address that was tried.
    tried: BTreeMap<Address, Result<NodeId, Error>>,
    found: BTreeMap<NodeId, (Reading, Arc<View>)>,
    /// Every node that somebody names, with its addresses, the most trusted first.
    named: BTreeMap<NodeId, Vec<Address>>,
    views: HashSet<Arc<View>>,
}

impl Observer {
    pub fn new(connector: Connector) -> Self {
        Self { links: Links::new(connector), memory: Memory::default(), turn: 0 }
    }

    /// Starts from what another task has read, so that this node and its peers are looked for.
    pub fn recall(&mut self, reading: &Reading) {
        self.memory.recall(reading);
    }

    /// Returns when a node closes its connection, as one that dies does.
    pub async fn any_closed(&self) {
        self.links.any_closed().await;
    }

    /// Fills in what the nodes say. `snapshot` has what Consul says, and `seeds` are further places to look.
    pub async fn observe(&mut self, mut snapshot: Snapshot, seeds: &[Address], depth: Depth) -> Observation {
        let search = self.search(&snapshot, seeds, depth).await;
        self.links.retain(|address| search.tried.contains_key(address));
        for member in &mut snapshot.members {
            match search.tried.get(&member.address) {
                Some(Ok(id)) => {
                    member.node = Some(*id);
                    member.problem.take_if(|problem| problem.reason == Reason::RedisUnreachable);
                }
                Some(Err(error)) => drop(member.problem.get_or_insert_with(|| error.condition())),
                None => {}
            }
        }
        snapshot.seeds = seeds.iter().filter_map(|seed| search.tried.get(seed)?.as_ref().ok()).copied().collect();
        let absences = search.named.iter().filter(|(id, _)| !search.found.contains_key(id));
        let absences = absences
            .map(|(id, addresses)| (*id, (addresses.first().cloned(), search.absence(*id, addresses))))
            .collect();
        self.memory.fill(&mut snapshot, &search.found, absences);
        let connections = search.found.into_iter().map(|(id, (reading, _))| (id, reading.connection)).collect();
        Observation { snapshot, connections }
    }

    async fn search(&mut self, snapshot: &Snapshot, seeds: &[Address], depth: Depth) -> Search {
        let known: Vec<_> = self.links.addresses().cloned().collect();
        let due: BTreeSet<_> = known.iter().cycle().skip(self.turn % known.len().max(1)).take(VIEWS_A_GLANCE).collect();
        self.turn = self.turn.wrapping_add(VIEWS_A_GLANCE);

        let mut search = Search::default();
        for member in &snapshot.members {
            member.node.into_iter().for_each(|id| self.name(&mut search, id, Some(&member.address), true));
        }
        for (id, recorded) in snapshot.record.get().into_iter().flat_map(|record| &record.nodes) {
            self.name(&mut search, *id, recorded.address.as_ref(), false);
        }
        for (id, address) in self.memory.recalled() {
            self.name(&mut search, id, Some(address), false);
        }
        let members: BTreeSet<_> = snapshot.members.iter().map(|member| &member.address).collect();
        let vouched: BTreeSet<_> = members.iter().copied().chain(seeds).cloned().collect();
        let mut wave = vouched.clone();
        loop {
            let mut results = self.links.read(wave, |address| depth == Depth::Glance && !due.contains(address)).await;
            results.sort_by_key(|(address, _)| !members.contains(address));
            for (address, result) in results {
                search
                    .tried
                    .insert(address.clone(), result.as_ref().map(|reading| reading.nodes.id).map_err(Clone::clone));
                // Whoever else has taken a dead node's address is none of our business.
                if let Some(reading) = result
                    .ok()
                    .filter(|reading| vouched.contains(&address) || search.named.contains_key(&reading.nodes.id))
                {
                    self.take(&mut search, reading);
                }
            }
            let sought = search
                .named
                .iter()
                .filter(|(id, _)| !search.found.contains_key(id))
                .flat_map(|(_, addresses)| addresses);
            wave = sought.filter(|address| !search.tried.contains_key(address)).cloned().collect();
            if wave.is_empty() {
                return search;
            }
        }
    }

    fn take(&self, search: &mut Search, reading: Reading) {
        let view = search.views.get(&reading.nodes.view).cloned().unwrap_or_else(|| {
            for (id, peer) in &reading.nodes.view.peers {
                self.name(search, *id, peer.address.as_ref(), false);
                peer.follows.into_iter().for_each(|primary| self.name(search, primary, None, false));
            }
            let view = Arc::new(reading.nodes.view.clone());
            search.views.insert(view.clone());
            view
        });
        search.found.entry(reading.nodes.id).or_insert((reading, view));
    }

    /// An agent's word for its own node's address comes first, then where the node last answered.
    fn name(&self, search: &mut Search, id: NodeId, address: Option<&Address>, first_hand: bool) {
        let addresses = search
            .named
            .entry(id)
            .or_insert_with(|| self.memory.address(id).filter(|_| !first_hand).cloned().into_iter().collect());
        addresses.extend(address.filter(|address| !addresses.contains(address)).cloned());
    }
}

impl Search {
    /// The most hopeful of the things that happened at a node's addresses.
    fn absence(&self, id: NodeId, addresses: &[Address]) -> Absence {
        let given_up =
            self.views.iter().filter_map(|view| view.peers.get(&id)).any(|peer| peer.failed || peer.address.is_none());
        let outcome = |address| match self.tried.get(address).map(|tried| tried.as_ref().map_err(Error::absence)) {
            Some(Ok(_)) => Absence::Replaced,
            // Its peers have lost it too, so the server that bars us is another that got its port.
            Some(Err(Absence::Barred)) if given_up => Absence::Silent,
            Some(Err(absence)) => absence,
            None => Absence::Silent,
        };
        let outcomes: Vec<_> = addresses.iter().map(outcome).collect();
        let hopeful =
            [Absence::Loading, Absence::Barred, Absence::Silent].into_iter().find(|why| outcomes.contains(why));
        hopeful.or(outcomes.first().copied()).unwrap_or(Absence::Replaced)
    }
}
