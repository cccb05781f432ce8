//! Gives every shard its share of the kept nodes, on different hosts and zones where there is a choice.

use std::cmp::Reverse;

use super::spot::{self, Spot, Spots};
use super::{Seat, Seating};
use crate::model::{NodeId, Purpose, Spec};
use crate::plan::cluster::{Cluster, Shard};
use crate::plan::placement::Placement;

/// A shard as it will be.
struct Table {
    primary: Spot,
    /// Its kept nodes, the primary among them if it is kept.
    seated: Vec<Spot>,
    /// How many surplus nodes it has beside those.
    lent: usize,
}

impl Table {
    fn cost(&self, spot: &Spot) -> i64 {
        spot.cost(self.primary, &self.seated)
    }

    /// What `spot` would cost in the place of `other`.
    fn cost_for(&self, spot: &Spot, other: &Spot) -> i64 {
        spot.cost(self.primary, self.seated.iter().filter(|seated| seated.id != other.id))
    }
}

struct Room<'a> {
    cluster: &'a Cluster<'a>,
    spec: Spec,
    tables: Vec<Table>,
    seating: Seating,
}

pub fn plan(
    cluster: &Cluster,
    placement: &Placement,
    spots: &Spots,
    spec: Spec,
    survivors: &[NodeId],
    idle: Vec<Spot>,
) -> Seating {
    let (mut idle, mut surplus): (Vec<_>, Vec<_>) =
        idle.into_iter().partition(|spot| placement.kept.contains(&spot.id));
    let table = |shard: &Shard| {
        let seated: Vec<_> = shard.nodes().filter(|node| placement.keeps(node)).map(|node| spots.of(node.id)).collect();
        let lent = shard.nodes().filter(|node| !placement.keeps(node) && !cluster.is_leaving(node.id)).count();
        Table { primary: spots.of(shard.id), seated, lent }
    };
    let tables = survivors.iter().filter_map(|id| cluster.shards.get(id)).map(table).collect();
    let mut room = Room { cluster, spec, tables, seating: Seating::default() };

    // An empty primary that already has replicas is a new shard half made. Any beyond the spec are taken apart.
    let mut begun: Vec<_> =
        cluster.shards.values().filter(|shard| !shard.serving && !shard.replicas.is_empty()).collect();
    begun.sort_by_key(|shard| (Reverse(shard.replicas.len()), shard.id));
    for shard in begun {
        let usable = shard.primary.is_some_and(|primary| {
            let can_sync = !shard.replicas.iter().any(|replica| shard.has_outgrown(replica));
            placement.keeps(primary) && primary.is_empty() && can_sync
        });
        if usable && room.tables.len() < spec.primaries {
            room.seating.new_primaries.push(shard.id);
            room.tables.push(table(shard));
        } else {
            let kept = shard.replicas.iter().filter(|node| placement.keeps(node));
            room.seating.release.extend(kept.map(|node| (node.id, Purpose::Replicas)));
        }
    }
    let wanted = spec.primaries - room.tables.len();
    for primary in spot::pick_primaries(&mut idle, room.tables.iter().map(|table| table.primary), wanted) {
        room.seating.new_primaries.push(primary.id);
        room.tables.push(Table { primary, seated: vec![primary], lent: 0 });
    }

    // Kept nodes at no table are idle, or will be once their shard has drained or been taken apart.
    let coming = spec.total().saturating_sub(room.tables.iter().map(|table| table.seated.len()).sum());
    room.release_excess(coming);
    let quiet = coming == 0 && room.seating.release.is_empty() && cluster.serving().count() == spec.primaries;
    room.seat(&mut idle);
    let short = room.tables.iter().filter(|table| table.seated.len() < spec.copies());
    room.seating.borrowing = short.map(|table| table.primary.id).collect();
    if quiet {
        room.spread(&mut surplus);
    }
    room.lend(&mut surplus);
    room.seating.unused = idle.into_iter().chain(surplus).map(|spot| spot.id).collect();
    room.seating
}

impl Room<'_> {
    /// The replicas of a table that are ours to reset.
    fn movable<'t>(&self, table: &'t Table) -> impl Iterator<Item = &'t Spot> {
        table.seated.iter().filter(|spot| spot.id != table.primary.id && self.cluster.is_managed(spot.id))
    }

    /// Releases replicas from the tables that have too many, and then as many more as the other tables lack.
    fn release_excess(&mut self, mut coming: usize) {
        let (least, most) = (self.spec.copies(), self.spec.most_copies());
        let short: Vec<_> = (0..self.tables.len()).filter(|at| self.tables[*at].seated.len() < least).collect();
        let unborn = self.spec.primaries - self.tables.len();
        let lacking = unborn * least + short.iter().map(|at| least - self.tables[*at].seated.len()).sum::<usize>();
        // Where a released replica would go. Without it, a trade's newcomer is released in its partner's place.
        let has_room = |at: &usize| self.tables[*at].seated.len() < most;
        let vacant: Vec<_> = if short.is_empty() { (0..self.tables.len()).filter(has_room).collect() } else { short };
        let mut candidates = Vec::new();
        for (at, table) in self.tables.iter().enumerate().filter(|(_, table)| table.seated.len() > least) {
            for spot in self.movable(table) {
                let elsewhere = vacant.iter().map(|other| self.tables[*other].cost(spot)).min().unwrap_or(0);
                let node = self.cluster.nodes.get(&spot.id);
                let in_sync = node.is_some_and(|node| node.in_sync());
                let shard = self.cluster.shards.get(&table.primary.id);
                let can_sync = node.zip(shard).is_none_or(|(node, shard)| !shard.has_outgrown(node));
                candidates.push((
                    can_sync,
                    elsewhere - table.cost(spot),
                    in_sync,
                    Reverse(self.cluster.index(spot.id)),
                    spot.id,
                    at,
                ));
            }
        }
        candidates.sort();
        for limit in [most, least] {
            for &(.., id, at) in &candidates {
                let seated = &mut self.tables[at].seated;
                let needed = seated.len() > limit && (limit == most || coming < lacking);
                if let Some(position) = seated.iter().position(|spot| spot.id == id).filter(|_| needed) {
                    seated.remove(position);
                    self.seating.release.push((id, Purpose::Replicas));
                    coming += 1;
                }
            }
        }
    }

    /// Seats the idle nodes: first where copies are lacking, then the odd ones where they fit best.
    fn seat(&mut self, idle: &mut Vec<Spot>) {
        let mut placed = Vec::new();
        for size in 0..self.spec.copies() {
            for (at, table) in self.tables.iter_mut().enumerate().filter(|(_, table)| table.seated.len() == size) {
                let Some(spot) = spot::take_best(idle, |spot| table.cost(spot)) else { break };
                table.seated.push(spot);
                placed.push((spot, at));
            }
        }
        while let Some(&spot) = idle.first()
            && let Some(at) = self.odd_seat(&spot)
        {
            self.tables[at].seated.push(idle.remove(0));
            placed.push((spot, at));
        }
        self.untangle(&mut placed);
        // A lone newcomer on the host of its shard's other copy can trade places with a replica, without any shard
        // falling short: it joins that replica's shard, which then has one to spare. With a second vacancy, the
        // newcomer itself could be the one that is spared, again and again.
        if let [(spot, at)] = &mut placed[..]
            && self.seating.release.is_empty()
            && self.tables.iter().all(|table| table.seated.len() >= self.spec.copies())
            && (self.tables[*at].cost(spot) >= spot::SHARED_HOST || self.tables[*at].lent > 0)
            && let Some(other) = self.trade(spot, *at)
        {
            self.tables[*at].seated.retain(|seated| seated.id != spot.id);
            self.tables[other].seated.push(*spot);
            *at = other;
        }
        for (spot, at) in placed {
            self.seating.attach.push(Seat {
                node: spot.id,
                primary: self.tables[at].primary.id,
                purpose: Purpose::Replicas,
            });
        }
    }

    /// The best table for one of the replicas that are left when all have their share. Of equals, one whose copies
    /// are badly placed, since it can then give one of them up. A seated one is taken to have been released.
    fn odd_seat(&self, spot: &Spot) -> Option<usize> {
        let others = |at: usize| self.tables[at].seated.iter().filter(|seated| seated.id != spot.id);
        let open = (0..self.tables.len()).filter(|at| others(*at).count() < self.spec.most_copies());
        let worst = |at: usize| others(at).map(|seated| self.tables[at].cost_for(seated, spot)).max();
        open.min_by_key(|at| (self.tables[*at].cost(spot), Reverse(worst(*at))))
    }

    /// Swaps newly placed nodes wherever that is better, since a greedy choice can leave the last one a bad seat.
    fn untangle(&mut self, placed: &mut [(Spot, usize)]) {
        if self.is_uniform() {
            return;
        }
        for first in 0..placed.len() {
            let (a, at) = placed[first];
            if self.tables[at].cost(&a) == 0 {
                continue;
            }
            if let Some(second) = placed.iter().position(|(b, other)| self.gain(&a, at, b, *other) > 0) {
                let (b, other) = placed[second];
                for (table, old, new) in [(at, a, b), (other, b, a)] {
                    self.tables[table].seated.iter_mut().filter(|spot| spot.id == old.id).for_each(|spot| *spot = new);
                }
                (placed[first].0, placed[second].0) = (b, a);
            }
        }
    }

    /// All nodes are in one place, as on a laptop, so no seat is better than another.
    fn is_uniform(&self) -> bool {
        let mut spots = self.tables.iter().flat_map(|table| &table.seated);
        spots.next().is_none_or(|first| spots.all(|spot| spot.is_like(first)))
    }

    /// What is saved if `a`, at one table, and `b`, at another, trade places.
    fn gain(&self, a: &Spot, at: usize, b: &Spot, other: usize) -> i64 {
        let (here, there) = (&self.tables[at], &self.tables[other]);
        if at == other { 0 } else { here.cost(a) + there.cost(b) - here.cost_for(b, a) - there.cost_for(a, b) }
    }

    /// A table with a replica that `spot` had better trade places with.
    fn trade(&self, spot: &Spot, at: usize) -> Option<usize> {
        (0..self.tables.len()).find(|other| {
            let table = &self.tables[*other];
            table.seated.len() >= self.spec.copies()
                && self.movable(table).any(|partner| self.gain(spot, at, partner, *other) > 0)
        })
    }

    /// Mends one badly placed replica, if that can be done without any shard falling short of its copies.
    fn spread(&mut self, surplus: &mut Vec<Spot>) {
        if self.is_uniform() {
            return;
        }
        let has_odd = |table: &Table| table.seated.len() > self.spec.copies();
        let misplaced = self.tables.iter().enumerate().flat_map(|(at, table)| {
            self.movable(table).filter(|spot| table.cost(spot) > 0).map(move |spot| (at, *spot))
        });
        let mut misplaced: Vec<_> = misplaced.collect();
        misplaced.sort_by_key(|(at, _)| (!has_odd(&self.tables[*at]), self.tables[*at].lent == 0));
        let is_better = |spot: &Spot, at: usize| {
            self.odd_seat(spot).is_some_and(|other| self.tables[other].cost(spot) < self.tables[at].cost(spot))
        };
        for (at, spot) in misplaced {
            let table = &self.tables[at];
            // An odd replica is free to go to a better table.
            if has_odd(table) && is_better(&spot, at) {
                return self.seating.release.push((spot.id, Purpose::Spread));
            }
            // One that is needed goes once an odd replica from elsewhere has come to relieve it.
            let relieves = |(other, odd): &(usize, &Spot)| {
                let stays = |candidate: &Table| candidate.cost_for(&spot, odd) < table.cost(&spot);
                table.cost(odd) == 0
                    && self.odd_seat(odd) == Some(at)
                    && (stays(&self.tables[*other]) || is_better(&spot, at))
            };
            let odd_tables = self.tables.iter().enumerate().filter(|(_, other)| has_odd(other) && !has_odd(table));
            let relief = odd_tables
                .flat_map(|(other, table)| self.movable(table).map(move |odd| (other, odd)))
                .find(relieves)
                .map(|(_, odd)| odd.id);
            if let Some(odd) = relief {
                return self.seating.release.push((odd, Purpose::Spread));
            }
            // Or a surplus node stands in for it while it trades places.
            if !has_odd(table) && (table.lent > 0 || !surplus.is_empty()) && self.trade(&spot, at).is_some() {
                let primary = table.primary;
                self.seating.borrowing.push(primary.id);
                if table.lent > 0 {
                    self.seating.release.push((spot.id, Purpose::Spread));
                } else if let Some(spare) = spot::take_best(surplus, |spare| table.cost(spare)) {
                    self.seating.attach.push(Seat { node: spare.id, primary: primary.id, purpose: Purpose::Spread });
                }
                return;
            }
        }
    }

    /// Lends surplus nodes to serving shards that would otherwise lack a copy until a kept node is free.
    fn lend(&mut self, surplus: &mut Vec<Spot>) {
        let soon = !self.seating.release.is_empty();
        for table in self.tables.iter().filter(|table| !soon && !self.seating.new_primaries.contains(&table.primary.id))
        {
            for _ in table.seated.len() + table.lent..self.spec.copies() {
                if let Some(spot) = spot::take_best(surplus, |spot| table.cost(spot)) {
                    self.seating.attach.push(Seat {
                        node: spot.id,
                        primary: table.primary.id,
                        purpose: Purpose::Replicas,
                    });
                }
            }
        }
    }
}
