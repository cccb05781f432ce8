//! Builds the snapshot: finds the nodes, reads them, and remembers since when each has been missing.
//!
//! At rest the leader reads every node's `INFO` and only a few nodes' `CLUSTER NODES`, in turn, so the load grows with
//! the node count and not with its square. It reads every view before it takes a step.

mod busy_slots;
mod by_hand;
mod health;
mod links;
mod load;
mod memory;
mod sample;
mod setup;
mod shared_keys;
mod sizer;
mod task;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use by_hand::MovesByHand;
use health::HealthHistory;
use links::{Links, MaxAge};
pub use links::{READ_AT_ONCE, Reading, read};
use memory::PastReadings;
pub use sizer::Sizer;

use crate::model::{Absence, Address, Member, NodeId, Reason, Snapshot, View};
use crate::redis::{Caller, Connection, Connector, Error};

/// How many views a glance fetches whether or not they seem to have changed. Marks show nowhere else.
const VIEWS_A_GLANCE: usize = 4;

/// How often the leader looks for other clusters' agents on its own nodes.
const LIST_CLIENTS_EVERY: Duration = Duration::from_secs(10);

/// How old a node's setup may be at rest, and when a step may rest on it.
const SETUP_AT_A_GLANCE: Duration = Duration::from_secs(15);
const SETUP_IN_FULL: Duration = Duration::from_secs(1);

/// What an agent says of its node that is over once the node answers.
const PASSING: [Reason; 3] = [Reason::RedisUnreachable, Reason::NodeLoading, Reason::NodeBusy];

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
    /// For the steps that need connections of their own.
    pub connector: Connector,
}

pub struct Observer {
    connector: Connector,
    /// It looks at no more than a failover needs.
    is_hurried: bool,
    links: Links,
    memory: PastReadings,
    health: HealthHistory,
    by_hand: MovesByHand,
    turn: usize,
    /// The last search's twins. Their peers name now the one and now the other.
    twins: BTreeMap<NodeId, BTreeSet<Address>>,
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
    twins: BTreeMap<NodeId, BTreeSet<Address>>,
    /// The addresses at which the node that answered is its member's.
    vouched: BTreeSet<Address>,
    /// The addresses at which the node that answered is none of ours.
    foreign: BTreeSet<Address>,
}

impl Observer {
    pub fn new(connector: Connector) -> Self {
        let (links, memory, twins) = (Links::new(connector.clone()), PastReadings::default(), BTreeMap::new());
        Self {
            connector,
            is_hurried: false,
            links,
            memory,
            health: HealthHistory::default(),
            by_hand: MovesByHand::default(),
            turn: 0,
            twins,
        }
    }

    /// An observer for one failover, which waits no longer than `timeout` for a node.
    pub fn hurried(connector: Connector, timeout: Duration) -> Self {
        Self { is_hurried: true, links: Links::new(connector.with_timeout(timeout)), ..Self::new(connector) }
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
        #[cfg(test)]
        if let Some(process) = crate::environment::simulated::process() {
            process.looks();
        }
        let mut search = self.search(&snapshot, seeds, depth).await;
        self.links.retain(|address| search.tried.contains_key(address) && !search.foreign.contains(address));
        for member in &mut snapshot.members {
            match search.tried.get(&member.address) {
                Some(Ok(_)) if !search.vouched.contains(&member.address) => {}
                Some(Ok(id)) => {
                    member.node = Some(*id);
                    member.problem.take_if(|problem| PASSING.contains(&problem.reason));
                }
                Some(Err(error)) => {
                    member.problem.get_or_insert_with(|| error.condition());
                    // A copy answers for a node that may only be slow, or cut off.
                    let is_other = |(twin, _): &&(Reading, _)| !self.is_hurried && !is_beside(member, twin);
                    if let Some((twin, _)) = member
                        .node
                        .and_then(|id| search.found.get(&id))
                        .filter(is_other)
                        .filter(|_| !error.absence().is_dead())
                    {
                        let addresses = [member.address.clone(), twin.connection.address().clone()];
                        search.twins.entry(twin.nodes.id).or_default().extend(addresses);
                    }
                }
                None => {}
            }
        }
        snapshot.seeds = seeds.iter().filter_map(|seed| search.tried.get(seed)?.as_ref().ok()).copied().collect();
        let absences = search.named.iter().filter(|(id, _)| !search.found.contains_key(id));
        let absences = absences
            .map(|(id, addresses)| (*id, (addresses.first().cloned(), search.absence(*id, addresses))))
            .collect();
        self.memory.fill(&mut snapshot, &search.found, absences, self.connector.cluster());
        self.health.fill(&mut snapshot, |id| search.found.get(&id).map(|(reading, _)| reading));
        self.twins.clone_from(&search.twins);
        snapshot.twins = search.twins;
        let connections = search.found.into_iter().map(|(id, (reading, _))| (id, reading.connection)).collect();
        if !self.is_hurried {
            snapshot.is_moved_by_hand = self.by_hand.see(&snapshot);
            snapshot.akin = shared_keys::find(&snapshot, &connections).await;
            snapshot.old_copies = shared_keys::old_copies(&snapshot, &connections).await;
        }

        Observation { snapshot, connections, connector: self.connector.clone() }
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
        let members: BTreeMap<_, _> = snapshot.members.iter().map(|member| (&member.address, member)).collect();
        let recorded = |id| snapshot.record.get().and_then(|record| record.nodes.get(&id));
        let is_hurried = self.is_hurried;
        let max_age = |reading: &Reading| {
            let is_recorded = recorded(reading.nodes.id).is_some();
            let is_ours = is_recorded || members.contains_key(reading.connection.address());
            let setup = if depth == Depth::Full { SETUP_IN_FULL } else { SETUP_AT_A_GLANCE };
            MaxAge {
                clients: if is_recorded { (!is_hurried).then_some(LIST_CLIENTS_EVERY) } else { Some(Duration::ZERO) },
                setup: (is_ours && !is_hurried).then_some(setup),
                is_outside: !is_recorded,
            }
        };
        let mut wave: BTreeSet<_> =
            members.keys().copied().chain(seeds).chain(self.twins.values().flatten()).cloned().collect();
        let mut untaken = Vec::new();
        loop {
            let may_reuse = |address: &Address| depth == Depth::Glance && !due.contains(address);
            let mut results = self.links.read(wave, may_reuse, max_age).await;
            results.sort_by_key(|(address, _)| !members.contains_key(address));
            for (address, result) in results {
                let id = result.as_ref().map(|reading| reading.nodes.id).map_err(Clone::clone);
                search.tried.insert(address.clone(), id);
                let Ok(reading) = result else { continue };
                let is_vouched = members.get(&address).is_some_and(|member| vouches(member, &reading));
                search.vouched.extend(is_vouched.then(|| address.clone()));
                let is_ours = is_vouched || seeds.contains(&address);
                untaken.push((address, reading, is_ours));
            }
            // A node counts whether it was read before or after the view that names it.
            while let Some(next) = untaken
                .iter()
                .position(|(_, reading, is_ours)| *is_ours || search.named.contains_key(&reading.nodes.id))
            {
                let (address, reading, _) = untaken.remove(next);
                let is_known_here =
                    recorded(reading.nodes.id).is_some_and(|node| node.address.as_ref() == Some(&address));
                self.take(&mut search, reading, is_known_here);
            }
            wave =
                search.sought(self.is_hurried).filter(|address| !search.tried.contains_key(address)).cloned().collect();
            if wave.is_empty() {
                // Whoever else has taken a dead node's address is none of our business.
                search.foreign.extend(untaken.into_iter().map(|(address, ..)| address));
                return search;
            }
        }
    }

    fn take(&self, search: &mut Search, reading: Reading, is_known_here: bool) {
        let view = search.views.get(&reading.nodes.view).cloned().unwrap_or_else(|| {
            for (id, peer) in &reading.nodes.view.peers {
                self.name(search, *id, peer.address.as_ref(), false);
                peer.follows.into_iter().for_each(|primary| self.name(search, primary, None, false));
            }
            let view = reading.nodes.view.clone();
            search.views.insert(view.clone());
            view
        });
        let id = reading.nodes.id;
        match search.found.get(&id) {
            // One process can answer at two addresses.
            Some((first, _)) if first.vitals.run_id == reading.vitals.run_id => return,
            Some((first, _)) => {
                let addresses = [first, &reading].map(|twin| twin.connection.address().clone());
                search.twins.entry(id).or_default().extend(addresses);
                if !is_known_here {
                    return;
                }
            }
            None => {}
        }
        search.found.insert(id, (reading, view));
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

/// A member vouches for a node, never for an address: by its ID, or by being connected to it.
fn vouches(member: &Member, reading: &Reading) -> bool {
    member.node == Some(reading.nodes.id) || is_beside(member, reading)
}

fn is_beside(member: &Member, reading: &Reading) -> bool {
    let mut clients = reading.clients.iter().flat_map(|(clients, _)| &clients.ours);
    clients.any(|client| matches!(&client.caller, Caller::Agent(_, agent) if *agent == member.agent))
}

impl Search {
    /// The addresses of the nodes that have not answered. Unless in a hurry, also those at which peers hear a node that
    /// calls another address its own: a twin may run there.
    fn sought(&self, is_hurried: bool) -> impl Iterator<Item = &Address> {
        let missing = self.named.iter().filter(|(id, _)| !self.found.contains_key(id)).flat_map(|(_, all)| all);
        let rows = self.views.iter().filter(move |_| !is_hurried).flat_map(|view| &view.peers);
        let elsewhere = rows.filter(|(_, row)| row.is_heard()).filter_map(|(id, row)| {
            let own = self.found.get(id)?.0.nodes.own.address.as_ref()?;
            row.address.as_ref().filter(|address| *address != own)
        });
        missing.chain(elsewhere)
    }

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
