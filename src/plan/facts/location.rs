//! Where a node runs, and what it costs to put two copies in one place.

use std::collections::BTreeMap;

use super::cluster::Cluster;
use crate::model::{NodeId, Version};

/// One shared host outweighs any number of shared zones.
pub const SHARED_HOST: i64 = 1_000;
const OLDER_SERVER: i64 = 1_000_000;

/// A node, with its host and zone as numbers so that a thousand can be compared with a thousand.
#[derive(Clone, Copy)]
pub struct Location {
    pub id: NodeId,
    pub host: Option<usize>,
    pub zone: Option<usize>,
    version: Option<Version>,
}

impl Location {
    pub fn is_like(&self, other: &Self) -> bool {
        (self.host, self.zone, self.version) == (other.host, other.zone, other.version)
    }

    /// It can read the data of `primary`, as far as is known.
    pub fn can_follow(&self, primary: Location) -> bool {
        primary.version.zip(self.version).is_none_or(|(primary, own)| primary.can_send_to(own))
    }

    /// How bad it is as a copy in the shard of `primary`, beside `others`. It may be among them itself.
    pub fn cost<'s>(&self, primary: Location, others: impl IntoIterator<Item = &'s Location>) -> i64 {
        let shared = |a: Option<usize>, b| i64::from(a.is_some() && a == b);
        let clash = |other: &Location| SHARED_HOST * shared(self.host, other.host) + shared(self.zone, other.zone);
        OLDER_SERVER * i64::from(!self.can_follow(primary))
            + others.into_iter().filter(|other| other.id != self.id).map(clash).sum::<i64>()
    }
}

/// The location of every node that answered.
pub struct Locations(BTreeMap<NodeId, Location>);

impl Locations {
    pub fn new(cluster: &Cluster) -> Self {
        let mut numbers = BTreeMap::new();
        let mut number = |name| {
            let next = numbers.len();
            *numbers.entry(name).or_insert(next)
        };
        let mut locations = BTreeMap::new();
        for (&id, node) in cluster.nodes.iter().chain(&cluster.newcomers) {
            let (host, zone) = (cluster.host(id).map(&mut number), cluster.zone(id).map(&mut number));
            locations.insert(id, Location { id, host, zone, version: Some(node.version) });
        }
        Self(locations)
    }

    pub fn of(&self, id: NodeId) -> Location {
        self.0.get(&id).copied().unwrap_or(Location { id, host: None, zone: None, version: None })
    }
}

/// Removes and gives the cheapest; of equals, the first.
pub fn take_best(locations: &mut Vec<Location>, cost: impl Fn(&Location) -> i64) -> Option<Location> {
    let (mut best, mut least) = (None, i64::MAX);
    for (position, location) in locations.iter().enumerate() {
        let cost = cost(location);
        if cost < least {
            (best, least) = (Some(position), cost);
        }
        if least <= 0 {
            break;
        }
    }
    Some(locations.remove(best?))
}

/// Takes up to `count` new primaries from `idle`, each where there are the fewest primaries so far. Older servers go
/// first: a newer one could get no replica, so no slots, and would hold up the upgrade by never being ready.
pub fn pick_primaries(
    idle: &mut Vec<Location>,
    primaries: impl Iterator<Item = Location>,
    count: usize,
) -> Vec<Location> {
    let mut crowds = [Vec::new(), Vec::new()];
    let add = |crowds: &mut [Vec<i64>; 2], location: Location| {
        for (crowd, place) in crowds.iter_mut().zip([location.host, location.zone]) {
            if let Some(place) = place {
                crowd.resize(crowd.len().max(place + 1), 0);
                crowd[place] += 1;
            }
        }
    };
    primaries.for_each(|location| add(&mut crowds, location));
    let mut picked = Vec::new();
    while picked.len() < count {
        let size = |crowd: &[i64], place: Option<usize>| place.and_then(|place| crowd.get(place)).copied().unwrap_or(0);
        let oldest = idle.iter().filter_map(|location| location.version).min();
        let cost = |location: &Location| {
            let too_new = location.version.zip(oldest).is_some_and(|(own, oldest)| !own.can_send_to(oldest));
            OLDER_SERVER * i64::from(too_new)
                + SHARED_HOST * size(&crowds[0], location.host)
                + size(&crowds[1], location.zone)
        };
        let Some(location) = take_best(idle, cost) else { break };
        add(&mut crowds, location);
        picked.push(location);
    }
    picked
}
