//! The clients, and what they have been promised.
//!
//! An acknowledged write must survive. Only the events named here, which Redis itself cannot survive, take a promise
//! back, and only as far as the event explains.

use std::collections::BTreeSet;

use super::redis::{At, Id, KEY_COUNT, Keys, Life, Network, Order, Promotion, holds};
use crate::model::SlotSet;

pub struct Ledger {
    /// The least value that each key must have.
    promised: Keys,
    writes: u32,
    /// No fault of this run excuses a loss.
    strict: bool,
    /// Claims, as node and epoch, that the cluster has gone on without. Clients no longer heed them.
    void: BTreeSet<(Id, u64)>,
    forgotten: BTreeSet<Id>,
    /// Succeeded primaries that have restarted with an epoch that another primary has too.
    twins: BTreeSet<(Id, u64)>,
    /// The primary whose replica the operator has last asked to take over, whatever that replica holds.
    pub overruled: Option<Id>,
    /// Slots whose move the record has lost, and how many failovers there have been since.
    unrecorded: (SlotSet, u32),
}

impl Ledger {
    pub fn new(strict: bool) -> Self {
        Self {
            promised: [0; KEY_COUNT],
            writes: 0,
            strict,
            void: BTreeSet::new(),
            forgotten: BTreeSet::new(),
            twins: BTreeSet::new(),
            overruled: None,
            unrecorded: Default::default(),
        }
    }

    pub fn writes(&self) -> u32 {
        self.writes
    }

    /// Tries one write, as a client that follows `ASK`.
    pub fn write(&mut self, net: &mut Network, among: &[At], key: usize) {
        let serving = |&at: &At| {
            net[at].life == Life::Running
                && net[at].holds_writes_until <= net.now
                && net[at].state_ok(net.settings, net.now)
        };
        let Some(mut at) = self.owner(net, among, key).filter(serving) else { return };
        // Clients that are split between two claimants are beyond any promise.
        let is_rival = |other: &At| serving(other) && holds(net[*other].slots(), key) && !net[*other].has_marks();
        if among.iter().any(|other| *other != at && is_rival(other)) {
            return;
        }
        // So are those of a source's successor, while neither end of the move has heard of it.
        let hands_it_on = |&source: &At| {
            let is_unaware = |end: At| {
                let follows = net[end].rows.get(&net[at].id).and_then(|row| row.follows);
                net[end].life == Life::Running && follows == Some(net[source].id)
            };
            let mut targets = net[source].migrating.iter().filter(|(_, slots)| holds(slots, key));
            is_unaware(source) && targets.any(|(target, _)| net.find(*target).is_some_and(is_unaware))
        };
        if !self.strict && among.iter().any(hands_it_on) {
            return;
        }
        // So are those of a primary that has a successor or a rival, and has not heard of it.
        let epoch = net[at].own().epoch;
        let knows_better = |&other: &At| {
            let mut rows = net[other].rows.iter();
            rows.any(|(id, row)| {
                *id != net[at].id && row.epoch >= epoch && holds(&row.slots, key) && self.is_heeded(*id, row.epoch)
            })
        };
        if !self.strict && (!self.is_heeded(net[at].id, epoch) || among.iter().any(knows_better)) {
            return;
        }
        let target = net[at].migrating.iter().find(|(_, slots)| holds(slots, key));
        if let Some((&target, _)) = target.filter(|_| net[at].keys[key] == 0) {
            let Some(target) = net.find(target).filter(serving).filter(|&at| net[at].serves(key)) else { return };
            if is_replaced(net, among, net[target].id) {
                return;
            }
            (at, net[target].has_received) = (target, true);
        }
        self.writes += 1;
        self.promised[key] = self.writes;
        net[at].set(key, self.writes);
    }

    /// A primary that died or fell silent takes with it what its successor had not yet received.
    pub fn promoted(&mut self, net: &Network, promotion: &Promotion) {
        let old = net.find(promotion.old);
        let restarted = |old: At| net[old].replication.stream != promotion.stream;
        let gone = old.is_none_or(|old| net[old].life != Life::Running || net[old].cut_off || restarted(old));
        let overruled = self.overruled.take_if(|overruled| *overruled == promotion.old).is_some();
        let fit = promotion.had_synced || overruled;
        self.unrecorded.1 += 1;
        if let (slots, 2) = self.unrecorded.clone() {
            self.excuse(|key| holds(&slots, key), &[0; KEY_COUNT]);
        }
        if promotion.order.is_none() || (gone && fit && promotion.order != Some(Order::Plain)) {
            let differs = |key: usize| match old {
                _ if overruled && holds(&promotion.slots, key) => true,
                Some(old) => net[old].keys[key] != promotion.keys[key],
                None => holds(&promotion.slots, key),
            };
            self.excuse(differs, &promotion.keys);
        }
    }

    /// Should both ends of a move fail over, only the record tells where its keys are.
    pub fn unrecorded(&mut self, slots: SlotSet) {
        self.unrecorded = (slots.union(&self.unrecorded.0), 0);
    }

    /// A primary that comes back with less than it had, before it has been replaced, empties its replicas too.
    pub fn restarting(&mut self, net: &Network, among: &[At], at: At, kept: bool) {
        let claim = (net[at].id, net[at].own().epoch);
        let is_twin = |&other: &At| other != at && net[other].is_primary() && net[other].own().epoch == claim.1;
        if among.iter().any(is_twin) && is_replaced(net, among, claim.0) {
            self.twins.insert(claim);
        }
        if !kept && net[at].is_primary() && !is_replaced(net, among, net[at].id) {
            let astray = self.astray_on(net, among, at);
            self.excuse(|key| net[at].serves(key) || astray.contains(&key), &[0; KEY_COUNT]);
        }
        // A target that knows of no owner for the slots of its moved keys claims them, loses them, and drops the keys.
        if kept && net[at].is_primary() {
            let owned = net[at].rows.values().map(|row| &row.slots).chain(net[at].importing.values()).collect();
            let outranks = |owner: At| owner != at && net[owner].own().epoch >= claim.1;
            let mut astray = self.astray_on(net, among, at);
            astray.retain(|&key| !holds(&owned, key) && self.owner(net, among, key).is_some_and(outranks));
            self.excuse(|key| astray.contains(&key), &[0; KEY_COUNT]);
        }
    }

    /// A primary that died before it had settled a shared epoch may do so when it is back, and outrank its successor.
    pub fn settle_twins(&mut self, net: &Network) {
        let has_settled = |(id, epoch): &(Id, u64)| net.find(*id).is_some_and(|at| net[at].own().epoch > *epoch);
        let settled: Vec<_> = self.twins.extract_if(.., has_settled).filter_map(|(id, _)| net.find(id)).collect();
        for at in settled {
            self.excuse(|key| holds(net[at].slots(), key), &net[at].keys);
        }
        self.twins.retain(|(id, _)| net.find(*id).is_some_and(|at| net[at].is_primary()));
    }

    /// The leader gives this node slots, so a rise of its epoch is the leader's doing.
    pub fn raised(&mut self, id: Id) {
        self.twins.retain(|(twin, _)| *twin != id);
    }

    /// The keys that a move had taken to a target go with it, if it stays away for longer than anyone waits.
    pub fn abandoned(&mut self, net: &Network, among: &[At], at: At) {
        let (importing, astray) = (net[at].importing.values().collect(), self.astray_on(net, among, at));
        let is_stray = |key: usize| net[at].is_primary() && astray.contains(&key) && !holds(net[at].slots(), key);
        self.excuse(|key| holds(&importing, key) || is_stray(key), &[0; KEY_COUNT]);
    }

    /// A primary that is stopped for good without a synced replica takes with it what no other server has.
    pub fn removed(&mut self, net: &Network, among: &[At], at: At) {
        let unique = self.only_on(net, among, at);
        self.excuse(|key| holds(net[at].slots(), key) && unique.contains(&key), &[0; KEY_COUNT]);
    }

    /// The keys that a server holds with their promised value, and that their slot's owner lacks.
    fn astray_on(&self, net: &Network, among: &[At], at: At) -> Vec<usize> {
        let keeps = |at: At, key: usize| net[at].keys[key] >= self.promised[key];
        let with_owner = |key| self.owner(net, among, key).is_some_and(|owner| keeps(owner, key));
        (0..KEY_COUNT).filter(|&key| keeps(at, key) && !with_owner(key)).collect()
    }

    /// A primary that was succeeded, and comes back when its successor is down, serves what it has: nobody tells it.
    pub fn outlived(&mut self, net: &Network, among: &[At], down: At) {
        let (claim, running) =
            (net[down].own(), among.iter().map(|&at| &net[at]).filter(|old| old.life == Life::Running));
        for old in running.filter(|old| old.own().epoch <= claim.epoch && old.slots().overlaps(&claim.slots)) {
            self.excuse(|key| holds(old.slots(), key) && holds(&claim.slots, key), &old.keys);
        }
    }

    /// The operator has given these slots up.
    pub fn given_up(&mut self, net: &Network, slots: &SlotSet) {
        let away = net.servers.iter().filter(|server| server.slots().overlaps(slots) && !self.strict);
        self.void.extend(away.map(|server| (server.id, server.own().epoch)));
        self.excuse(|key| holds(slots, key), &[0; KEY_COUNT]);
    }

    /// The operator removes a primary that is refused because a restored record does not name it.
    pub fn disowned(&mut self, net: &Network, among: &[At], at: At) {
        let astray = |key| among.iter().all(|&other| net[other].keys[key] < self.promised[key]);
        let lost: Vec<_> = (0..KEY_COUNT).filter(|&key| holds(net[at].slots(), key) && astray(key)).collect();
        self.excuse(|key| lost.contains(&key), &[0; KEY_COUNT]);
    }

    /// The cluster goes on without this node.
    pub fn forgotten(&mut self, net: &Network, id: Id) {
        self.void.extend(net.find(id).map(|at| (id, net[at].own().epoch)));
        self.forgotten.insert(id);
    }

    pub fn is_forgotten(&self, id: Id) -> bool {
        self.forgotten.contains(&id)
    }

    /// From now on, the events named here take promises back.
    pub fn relent(&mut self) {
        self.strict = false;
    }

    fn is_heeded(&self, id: Id, epoch: u64) -> bool {
        !self.void.contains(&(id, epoch))
    }

    fn excuse(&mut self, affected: impl Fn(usize) -> bool, left: &Keys) {
        for key in (0..KEY_COUNT).filter(|&key| !self.strict && affected(key)) {
            self.promised[key] = self.promised[key].min(left[key]);
        }
    }

    /// The keys of which only this server has a value that keeps the promise.
    pub fn only_on(&self, net: &Network, among: &[At], at: At) -> Vec<usize> {
        let keeps = |at: At, key: usize| net[at].keys[key] >= self.promised[key];
        let elsewhere = |key| among.iter().any(|&other| other != at && keeps(other, key));
        (0..KEY_COUNT).filter(|&key| keeps(at, key) && !elsewhere(key)).collect()
    }

    /// Reads every key from its owner, and describes the first that has lost a write.
    pub fn verify(&self, net: &Network, among: &[At]) -> Result<(), (usize, String)> {
        for (key, &promised) in self.promised.iter().enumerate() {
            let found = self.owner(net, among, key).map_or(0, |at| net[at].keys[key]);
            if found < promised {
                let slot = super::redis::slot_of(key);
                let loss = format!("key {key} in slot {slot} holds write {found}, but {promised} was acknowledged");
                return Err((key, loss));
            }
        }
        Ok(())
    }

    /// The server with the strongest claim to a key's slot, running or not.
    fn owner(&self, net: &Network, among: &[At], key: usize) -> Option<At> {
        let claimants = among.iter().copied().filter(|&at| holds(net[at].slots(), key));
        let claim = |at: At| (net[at].id, net[at].own().epoch);
        claimants.max_by_key(|&at| (!self.void.contains(&claim(at)), claim(at).1, net[at].life == Life::Running))
    }
}

/// Whether stronger claims cover all of a primary's slots.
pub fn is_replaced(net: &Network, among: &[At], id: Id) -> bool {
    let Some(old) = net.find(id).map(|at| net[at].own()) else { return false };
    let stronger = among.iter().map(|&at| net[at].own()).filter(|row| row.epoch > old.epoch).map(|row| &row.slots);
    !old.slots.is_empty() && old.slots.minus(&stronger.collect()).is_empty()
}
