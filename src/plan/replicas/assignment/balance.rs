//! Gives every shard its share of the kept nodes, on different hosts and zones where there is a choice.

use std::cmp::Reverse;

use super::changes::{Attachment, ReplicaAssignment};
use crate::model::{NodeId, Purpose, Spec};
use crate::plan::facts::location::{self, Location, Locations};
use crate::plan::facts::{Cluster, Placement, Shard};

/// A shard as it will be.
struct Lineup {
    primary: Location,
    /// Its kept nodes, the primary among them if it is kept.
    assigned: Vec<Location>,
    /// How many surplus nodes it has beside those.
    lent: usize,
}

impl Lineup {
    fn cost(&self, location: &Location) -> i64 {
        location.cost(self.primary, &self.assigned)
    }

    /// What a node at `location` would cost in the place of `other`.
    fn cost_for(&self, location: &Location, other: &Location) -> i64 {
        location.cost(self.primary, self.assigned.iter().filter(|assigned| assigned.id != other.id))
    }
}

struct Balancer<'a> {
    cluster: &'a Cluster<'a>,
    spec: Spec,
    lineups: Vec<Lineup>,
    assignment: ReplicaAssignment,
}

pub fn plan(
    cluster: &Cluster,
    placement: &Placement,
    locations: &Locations,
    spec: Spec,
    survivors: &[NodeId],
    idle: Vec<Location>,
) -> ReplicaAssignment {
    let (mut idle, mut surplus): (Vec<_>, Vec<_>) =
        idle.into_iter().partition(|location| placement.kept.contains(&location.id));
    let lineup = |shard: &Shard| {
        let assigned: Vec<_> =
            shard.nodes().filter(|node| placement.keeps(node)).map(|node| locations.of(node.id)).collect();
        let lent = shard.nodes().filter(|node| !placement.keeps(node) && !cluster.is_leaving(node.id)).count();
        Lineup { primary: locations.of(shard.id), assigned, lent }
    };
    let lineups = survivors.iter().filter_map(|id| cluster.shards.get(id)).map(lineup).collect();
    let mut balancer = Balancer { cluster, spec, lineups, assignment: ReplicaAssignment::default() };

    // An empty primary that already has replicas is a new shard half made. Any beyond the spec are taken apart.
    let mut begun: Vec<_> =
        cluster.shards.values().filter(|shard| !shard.serving && !shard.replicas.is_empty()).collect();
    begun.sort_by_key(|shard| (Reverse(shard.replicas.len()), shard.id));
    for shard in begun {
        let usable = shard.primary().is_some_and(|primary| {
            let can_sync = !shard.replicas.iter().any(|replica| shard.has_outgrown(replica));
            placement.keeps(primary) && primary.is_empty() && can_sync
        });
        if usable && balancer.lineups.len() < spec.primaries {
            balancer.assignment.new_primaries.push(shard.id);
            balancer.lineups.push(lineup(shard));
        } else {
            let kept = shard.replicas.iter().filter(|node| placement.keeps(node));
            balancer.assignment.release.extend(kept.map(|node| (node.id, Purpose::Replicas)));
        }
    }
    let wanted = spec.primaries - balancer.lineups.len();
    for primary in location::pick_primaries(&mut idle, balancer.lineups.iter().map(|lineup| lineup.primary), wanted) {
        balancer.assignment.new_primaries.push(primary.id);
        balancer.lineups.push(Lineup { primary, assigned: vec![primary], lent: 0 });
    }

    // Kept nodes in no shard are idle, or will be once their shard has drained or been taken apart.
    let coming = spec.total().saturating_sub(balancer.lineups.iter().map(|lineup| lineup.assigned.len()).sum());
    balancer.release_excess(coming);
    let quiet = coming == 0 && balancer.assignment.release.is_empty() && cluster.serving().count() == spec.primaries;
    balancer.assign(&mut idle);
    let short = balancer.lineups.iter().filter(|lineup| lineup.assigned.len() < spec.copies());
    balancer.assignment.borrowing = short.map(|lineup| lineup.primary.id).collect();
    if quiet {
        balancer.spread(&mut surplus);
    }
    balancer.lend(&mut surplus);
    balancer.assignment.unused = idle.into_iter().chain(surplus).map(|location| location.id).collect();
    balancer.assignment
}

impl Balancer<'_> {
    /// The replicas of a shard that are ours to reset.
    fn movable<'t>(&self, lineup: &'t Lineup) -> impl Iterator<Item = &'t Location> {
        lineup
            .assigned
            .iter()
            .filter(|location| location.id != lineup.primary.id && self.cluster.is_managed(location.id))
    }

    /// Releases replicas from the shards that have too many, and then as many more as the other shards lack.
    fn release_excess(&mut self, mut coming: usize) {
        let (least, most) = (self.spec.copies(), self.spec.most_copies());
        let short: Vec<_> = (0..self.lineups.len()).filter(|at| self.lineups[*at].assigned.len() < least).collect();
        let unborn = self.spec.primaries - self.lineups.len();
        let lacking = unborn * least + short.iter().map(|at| least - self.lineups[*at].assigned.len()).sum::<usize>();
        // Where a released replica would go. Without it, a trade's newcomer is released in its partner's place.
        let has_room = |at: &usize| self.lineups[*at].assigned.len() < most;
        let vacant: Vec<_> = if short.is_empty() { (0..self.lineups.len()).filter(has_room).collect() } else { short };
        let mut candidates = Vec::new();
        for (at, lineup) in self.lineups.iter().enumerate().filter(|(_, lineup)| lineup.assigned.len() > least) {
            for location in self.movable(lineup) {
                let elsewhere = vacant.iter().map(|other| self.lineups[*other].cost(location)).min().unwrap_or(0);
                let node = self.cluster.nodes.get(&location.id);
                let in_sync = node.is_some_and(|node| node.in_sync());
                let shard = self.cluster.shards.get(&lineup.primary.id);
                let can_sync = node.zip(shard).is_none_or(|(node, shard)| !shard.has_outgrown(node));
                candidates.push((
                    can_sync,
                    elsewhere - lineup.cost(location),
                    in_sync,
                    Reverse(self.cluster.index(location.id)),
                    location.id,
                    at,
                ));
            }
        }
        candidates.sort();
        for limit in [most, least] {
            for &(.., id, at) in &candidates {
                let assigned = &mut self.lineups[at].assigned;
                let needed = assigned.len() > limit && (limit == most || coming < lacking);
                if let Some(position) = assigned.iter().position(|location| location.id == id).filter(|_| needed) {
                    assigned.remove(position);
                    self.assignment.release.push((id, Purpose::Replicas));
                    coming += 1;
                }
            }
        }
    }

    /// Assigns the idle nodes: first where copies are lacking, then the odd ones where they fit best.
    fn assign(&mut self, idle: &mut Vec<Location>) {
        let mut placed = Vec::new();
        for size in 0..self.spec.copies() {
            for (at, lineup) in self.lineups.iter_mut().enumerate().filter(|(_, lineup)| lineup.assigned.len() == size)
            {
                let Some(location) = location::take_best(idle, |location| lineup.cost(location)) else { break };
                lineup.assigned.push(location);
                placed.push((location, at));
            }
        }
        while let Some(&location) = idle.first()
            && let Some(at) = self.odd_place(&location)
        {
            self.lineups[at].assigned.push(idle.remove(0));
            placed.push((location, at));
        }
        self.untangle(&mut placed);
        // A lone newcomer on the host of its shard's other copy can trade places with a replica, without any shard
        // falling short: it joins that replica's shard, which then has one to spare. With a second vacancy, the
        // newcomer itself could be the one that is spared, again and again.
        if let [(location, at)] = &mut placed[..]
            && self.assignment.release.is_empty()
            && self.lineups.iter().all(|lineup| lineup.assigned.len() >= self.spec.copies())
            && (self.lineups[*at].cost(location) >= location::SHARED_HOST || self.lineups[*at].lent > 0)
            && let Some(other) = self.trade(location, *at)
        {
            self.lineups[*at].assigned.retain(|assigned| assigned.id != location.id);
            self.lineups[other].assigned.push(*location);
            *at = other;
        }
        for (location, at) in placed {
            self.assignment.attach.push(Attachment {
                node: location.id,
                primary: self.lineups[at].primary.id,
                purpose: Purpose::Replicas,
            });
        }
    }

    /// The best shard for one of the replicas that are left when all have their share. Of equals, one whose copies
    /// are badly placed, since it can then give one of them up. One that is assigned already is taken to have been released.
    fn odd_place(&self, location: &Location) -> Option<usize> {
        let others = |at: usize| self.lineups[at].assigned.iter().filter(|assigned| assigned.id != location.id);
        let open = (0..self.lineups.len()).filter(|at| others(*at).count() < self.spec.most_copies());
        let worst = |at: usize| others(at).map(|assigned| self.lineups[at].cost_for(assigned, location)).max();
        open.min_by_key(|at| (self.lineups[*at].cost(location), Reverse(worst(*at))))
    }

    /// Swaps newly placed nodes wherever that is better, since a greedy choice can leave the last one a bad place.
    fn untangle(&mut self, placed: &mut [(Location, usize)]) {
        if self.is_uniform() {
            return;
        }
        for first in 0..placed.len() {
            let (a, at) = placed[first];
            if self.lineups[at].cost(&a) == 0 {
                continue;
            }
            if let Some(second) = placed.iter().position(|(b, other)| self.gain(&a, at, b, *other) > 0) {
                let (b, other) = placed[second];
                for (lineup, old, new) in [(at, a, b), (other, b, a)] {
                    self.lineups[lineup]
                        .assigned
                        .iter_mut()
                        .filter(|location| location.id == old.id)
                        .for_each(|location| *location = new);
                }
                (placed[first].0, placed[second].0) = (b, a);
            }
        }
    }

    /// All nodes are in one place, as on a laptop, so no place is better than another.
    fn is_uniform(&self) -> bool {
        let mut locations = self.lineups.iter().flat_map(|lineup| &lineup.assigned);
        locations.next().is_none_or(|first| locations.all(|location| location.is_like(first)))
    }

    /// What is saved if `a`, in one shard, and `b`, in another, trade places.
    fn gain(&self, a: &Location, at: usize, b: &Location, other: usize) -> i64 {
        let (here, there) = (&self.lineups[at], &self.lineups[other]);
        if at == other { 0 } else { here.cost(a) + there.cost(b) - here.cost_for(b, a) - there.cost_for(a, b) }
    }

    /// A shard with a replica that the node at `location` had better trade places with.
    fn trade(&self, location: &Location, at: usize) -> Option<usize> {
        let gains = (0..self.lineups.len()).map(|other| (self.best_gain(location, at, other), Reverse(other)));
        gains.max().filter(|(gain, _)| *gain > 0).map(|(_, Reverse(other))| other)
    }

    fn best_gain(&self, location: &Location, at: usize, other: usize) -> i64 {
        let lineup = &self.lineups[other];
        let partners = self.movable(lineup).filter(|_| lineup.assigned.len() >= self.spec.copies());
        partners.map(|partner| self.gain(location, at, partner, other)).max().unwrap_or(0)
    }

    /// Mends one badly placed replica, if no shard falls short of its copies for it, or else names one for a trade.
    /// A trade leaves a shard short of a copy for two syncs, so a replica that shares only a zone is never named.
    fn spread(&mut self, surplus: &mut Vec<Location>) {
        if self.is_uniform() {
            return;
        }
        let has_odd = |lineup: &Lineup| lineup.assigned.len() > self.spec.copies();
        let misplaced = self.lineups.iter().enumerate().flat_map(|(at, lineup)| {
            self.movable(lineup).filter(|location| lineup.cost(location) > 0).map(move |location| (at, *location))
        });
        let mut misplaced: Vec<_> = misplaced.collect();
        misplaced.sort_by_key(|(at, _)| (!has_odd(&self.lineups[*at]), self.lineups[*at].lent == 0));
        let can_part = |(at, location): &&(usize, Location)| {
            let lineup = &self.lineups[*at];
            let is_beside = location.host.is_some() && location.host == lineup.primary.host;
            let parts = |other: usize| self.best_gain(location, *at, other) > location::SHARED_HOST / 2;
            is_beside && !has_odd(lineup) && (0..self.lineups.len()).any(parts)
        };
        let last_resort = misplaced.iter().find(can_part).map(|(_, location)| location.id);
        let is_better = |location: &Location, at: usize| {
            self.odd_place(location)
                .is_some_and(|other| self.lineups[other].cost(location) < self.lineups[at].cost(location))
        };
        for (at, location) in misplaced {
            let lineup = &self.lineups[at];
            // An odd replica is free to go to a better shard.
            if has_odd(lineup) && is_better(&location, at) {
                return self.assignment.release.push((location.id, Purpose::Spread));
            }
            // One that is needed goes once an odd replica from elsewhere has come to relieve it.
            let relieves = |(other, odd): &(usize, &Location)| {
                let stays = |candidate: &Lineup| candidate.cost_for(&location, odd) < lineup.cost(&location);
                lineup.cost(odd) == 0
                    && self.odd_place(odd) == Some(at)
                    && (stays(&self.lineups[*other]) || is_better(&location, at))
            };
            let odd_tables = self.lineups.iter().enumerate().filter(|(_, other)| has_odd(other) && !has_odd(lineup));
            let relief = odd_tables
                .flat_map(|(other, lineup)| self.movable(lineup).map(move |odd| (other, odd)))
                .find(relieves)
                .map(|(_, odd)| odd.id);
            if let Some(odd) = relief {
                return self.assignment.release.push((odd, Purpose::Spread));
            }
            // Or a surplus node stands in for it while it trades places.
            if !has_odd(lineup) && (lineup.lent > 0 || !surplus.is_empty()) && self.trade(&location, at).is_some() {
                let primary = lineup.primary;
                self.assignment.borrowing.push(primary.id);
                if lineup.lent > 0 {
                    self.assignment.release.push((location.id, Purpose::Spread));
                } else if let Some(spare) = location::take_best(surplus, |spare| lineup.cost(spare)) {
                    self.assignment.attach.push(Attachment {
                        node: spare.id,
                        primary: primary.id,
                        purpose: Purpose::Spread,
                    });
                }
                return;
            }
        }
        self.assignment.misplaced = last_resort;
    }

    /// Lends surplus nodes to serving shards that would otherwise lack a copy until a kept node is free.
    fn lend(&mut self, surplus: &mut Vec<Location>) {
        let soon = !self.assignment.release.is_empty();
        for lineup in
            self.lineups.iter().filter(|lineup| !soon && !self.assignment.new_primaries.contains(&lineup.primary.id))
        {
            for _ in lineup.assigned.len() + lineup.lent..self.spec.copies() {
                if let Some(location) = location::take_best(surplus, |location| lineup.cost(location)) {
                    self.assignment.attach.push(Attachment {
                        node: location.id,
                        primary: lineup.primary.id,
                        purpose: Purpose::Replicas,
                    });
                }
            }
        }
    }
}
