//! The clients, and what they have been promised.
//!
//! Each key is a set to which every write adds a member, and a client reads a key as it deletes it, so no later write
//! hides the loss of an earlier one. A client knows nothing of the truth: it writes to whichever server takes the
//! write. What was acknowledged must survive, unless an [`Excuse`] takes the promise back, and only as far as its event
//! explains.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::excuse::Excuse;
use super::rules::{Rule, Verdict};
use crate::model::SlotSet;
use crate::sim::redis::{
    At, Claim, Grounds, Happening, Id, KEY_COUNT, Keys, Life, Network, Order, Server, holds, slot_of,
};

/// A replica that lacks older writes than this was not in sync until its primary died.
const IN_SYNC_WITHIN: Duration = Duration::from_secs(10);
/// Redis's own manual failover holds writes for this long, so a planned one must be safe for as long.
const HELD_BY_REDIS: Duration = Duration::from_secs(10);

/// Whoever drives a migration can tell within this time that the target's replica is frozen.
const NOTICED_WITHIN: Duration = Duration::from_secs(1);

pub struct Ledger {
    /// The members that each key must have.
    promised: Keys,
    /// Every member that was ever added to it.
    written: Keys,
    /// The members that were deleted, and must not come back.
    deleted: Keys,
    /// The members that a primary has lost with its disk.
    dropped: Keys,
    /// The members that no client can read any more, though another shard has them. attache must still not delete them.
    out_of_reach: Keys,
    /// When each key was last written or migrated.
    touched_at: [Duration; KEY_COUNT],
    /// No fault of this run excuses a loss.
    strict: bool,
    /// Claims, as node and epoch, that the operator has given up.
    void: BTreeSet<(Id, u64)>,
    /// Claims whose node has been succeeded, and until when a planned failover must keep writes from it.
    succeeded: BTreeMap<(Id, u64), Duration>,
    /// The slots that were open when a source was succeeded without its marks, by successor.
    unmarked: BTreeMap<Id, SlotSet>,
    forgotten: BTreeSet<Id>,
    /// The node that the operator has last chosen, whatever it holds.
    pub chosen: Option<Id>,
    /// How many promises each excuse has taken back.
    pub excused: [u64; Excuse::ALL.len()],
}

impl Ledger {
    pub fn new(strict: bool) -> Self {
        let (void, succeeded, unmarked, forgotten, chosen, excused) = Default::default();
        let (promised, written, touched_at) = ([0; KEY_COUNT], [0; KEY_COUNT], [Duration::ZERO; KEY_COUNT]);
        Self {
            promised,
            written,
            deleted: written,
            dropped: written,
            out_of_reach: written,
            touched_at,
            strict,
            void,
            succeeded,
            unmarked,
            forgotten,
            chosen,
            excused,
        }
    }

    pub fn writes(&self) -> u32 {
        self.written.iter().map(|members| members.count_ones()).sum()
    }

    /// Tries one write, on any server that claims the key's slot, and follows `ASK`.
    pub fn write(&mut self, net: &mut Network, among: &[At], key: usize) {
        let Some(member) = 1_u64.checked_shl(self.written[key].count_ones()) else { return };
        let takers = among.iter().copied().filter(|&at| holds(net[at].slots(), key) && net.takes_writes(at));
        let takers: Vec<_> = takers.collect();
        let Some(asked) = net.dice.choice(takers) else { return };
        let mut at = asked;
        let target = net[at].migrating.iter().find(|(_, slots)| holds(slots, key)).map(|(target, _)| *target);
        if let Some(target) = target.filter(|_| net[at].keys[key] == 0) {
            let target = net[at].rows[&target].port.and_then(|port| net.listener(port));
            let Some(target) = target.filter(|&at| among.contains(&at) && net.takes_writes(at) && net[at].serves(key))
            else {
                return;
            };
            at = target;
            net[at].received += 1;
        }
        if net[at].keys[key] != 0 && net.chance(0.05) {
            let is_sure = self.strict
                || (target.is_none()
                    && !self.is_unmarked(net, at, key)
                    && !self.is_deposed(net, among, at, key)
                    && net.find(net[at].id) == Some(at)
                    && !self.void.contains(&claim_of(net, at)));
            self.promised[key] &= !net[at].keys[key];
            self.deleted[key] |= if is_sure { net[at].keys[key] } else { 0 };
            self.touched_at[key] = net.now;
            return net[at].set(key, 0);
        }
        let value = net[at].keys[key] | member;
        net[at].set(key, value);
        self.written[key] |= member;
        self.promised[key] |= member;
        self.touched_at[key] = net.now;
        if net.find(net[at].id) != Some(at) {
            self.excuse(Excuse::Twin, key, member);
        } else if self.void.contains(&claim_of(net, at)) {
            self.excuse(Excuse::OperatorsWord, key, member);
        } else if [asked, at].iter().any(|&at| self.is_deposed(net, among, at, key)) {
            self.excuse(Excuse::Deposed, key, member);
        } else if target.is_none() && self.is_unmarked(net, at, key) {
            self.excuse(Excuse::Unmarked, key, member | !value);
        }
    }

    /// It has succeeded a source that may have sent the key away.
    fn is_unmarked(&self, net: &Network, at: At, key: usize) -> bool {
        self.unmarked.get(&net[at].id).is_some_and(|slots| holds(slots, key))
    }

    /// It has not heard of a stronger claim, and no planned failover holds its writes.
    fn is_deposed(&self, net: &Network, among: &[At], at: At, key: usize) -> bool {
        let own = claim_of(net, at);
        let outranks = |&other: &At| {
            let claim = claim_of(net, other);
            claim.0 != own.0 && claim.1 >= own.1 && holds(net[other].slots(), key) && !self.void.contains(&claim)
        };
        match self.succeeded.get(&own) {
            Some(held_until) if net.now < *held_until => false,
            Some(_) => !holds(net[at].slots(), key) || among.iter().any(outranks),
            None => holds(net[at].slots(), key) && !net[at].is_migrating(key) && among.iter().any(outranks),
        }
    }

    /// Takes in what the servers have done since the last call.
    pub fn catch_up(&mut self, net: &mut Network, among: &[At]) -> Verdict {
        for happening in std::mem::take(&mut net.happenings) {
            match happening {
                Happening::Claimed(claim) => self.claimed(net, &claim)?,
                Happening::Overwritten { replica, lost, was_told } => {
                    self.overwritten(net, among, replica, &lost, was_told)?
                }
                Happening::Imported { to, slots } => self.imported(net, among, to, &slots)?,
                Happening::Migrated { from, to, key, replaced } => {
                    self.touched_at[key] = net.now;
                    if [from, to].iter().any(|&at| self.is_deposed(net, among, at, key)) {
                        self.excuse(Excuse::Deposed, key, net[to].keys[key] | replaced);
                        self.deleted[key] &= !net[to].keys[key];
                    }
                }
            }
        }
        for (id, slots) in &mut self.unmarked {
            let server = net.find(*id).map(|at| &net[at]);
            *slots = server.map_or_else(SlotSet::default, |server| {
                slots.intersect(server.slots()).minus(&server.migrating.values().collect())
            });
        }
        self.unmarked.retain(|_, slots| !slots.is_empty());
        Ok(())
    }

    /// Redis by itself has a replica copy a primary that has lost its disk. No command of attache's may.
    fn overwritten(&mut self, net: &Network, among: &[At], replica: At, lost: &Keys, was_told: bool) -> Verdict {
        for key in (0..KEY_COUNT).filter(|&key| lost[key] & self.dropped[key] != 0).collect::<Vec<_>>() {
            let elsewhere = within_reach(net, among, &net[replica], key);
            let last = lost[key] & self.dropped[key] & self.promised[key] & !elsewhere;
            if was_told && last != 0 {
                return Rule::OnlyCopy.broken(format!(
                    "{:?} had the only copy of key {key}, and was told to follow a primary without it",
                    net[replica].id
                ));
            }
            self.excuse(Excuse::RestartedEmpty, key, last);
        }
        Ok(())
    }

    /// No slot is handed to a target whose replica has long fallen behind.
    fn imported(&mut self, net: &Network, among: &[At], to: At, slots: &SlotSet) -> Verdict {
        (0..KEY_COUNT).filter(|&key| holds(slots, key)).for_each(|key| self.touched_at[key] = net.now);
        let lags = |&&at: &&At| {
            let is_frozen = net[at].life == Life::Paused && net.now - net[at].stopped_at > NOTICED_WITHIN;
            is_frozen && net[at].follows() == Some(net[to].id) && net[at].in_sync()
        };
        let mut replicas = among.iter().filter(|&&at| net[at].follows() == Some(net[to].id));
        match among.iter().find(lags).filter(|_| replicas.all(|at| lags(&at))) {
            Some(&at) if net[to].imports.iter().any(|import| import.is_watched(net)) => Rule::MakeBeforeBreak
                .broken(format!("{:?} got {slots:?} while its replica {:?} was frozen", net[to].id, net[at].id)),
            _ => Ok(()),
        }
    }

    fn claimed(&mut self, net: &Network, claim: &Claim) -> Verdict {
        let is_chosen = self.chosen.take_if(|chosen| *chosen == claim.by).is_some();
        let is_redis = match claim.grounds {
            Grounds::Election | Grounds::Order(Order::Plain) | Grounds::SharedEpoch => true,
            Grounds::Import(epoch) => self.succeeded.contains_key(&(claim.by, epoch)),
            Grounds::Order(_) => false,
        };
        let is_planned = claim.old.as_ref().is_some_and(|old| old.stopped_at.is_none()) && !is_redis && !is_chosen;
        for key in 0..KEY_COUNT {
            let lacking = !claim.keys[key];
            if !is_planned && !self.strict && (claim.old.is_some() || is_redis) {
                // A delete is a write like any other.
                self.deleted[key] &= lacking;
            }
            if let Some(old) =
                claim.old.as_ref().filter(|old| is_planned && old.epoch <= claim.epoch && holds(&claim.slots, key))
                && old.own_keys[key] & self.promised[key] & lacking != 0
            {
                return Rule::Promise.broken(format!(
                    "{:?} took over from the running {:?} without its writes to key {key}",
                    claim.by, old.id
                ));
            }
            if is_chosen && holds(&claim.slots, key) {
                self.excuse(Excuse::OperatorsWord, key, lacking);
            }
            if let Some(old) = claim.old.as_ref().filter(|_| !is_planned) {
                let is_late = old.stopped_at.is_some_and(|at| at <= self.touched_at[key] + IN_SYNC_WITHIN);
                if is_redis || is_chosen || is_late {
                    self.excuse(Excuse::Unreplicated, key, old.keys[key] & lacking);
                } else if old.epoch <= claim.epoch
                    && holds(&claim.slots, key)
                    && !holds(&old.migrating, key)
                    && old.own_keys[key] & self.promised[key] & lacking != 0
                {
                    return Rule::Promise.broken(format!(
                        "{:?} was promoted unasked without the old writes of {:?} to key {key}",
                        claim.by, old.id
                    ));
                }
                if holds(&old.migrating, key) && claim.keys[key] != 0 {
                    self.excuse(Excuse::Unmarked, key, lacking);
                }
            }
            // The voters judge a forced election as they judge any other.
            if is_redis || claim.grounds == Grounds::Order(Order::Force) {
                self.excuse(Excuse::Outranked, key, claim.outranked[key] & lacking);
            }
        }
        if let Some(old) = &claim.old {
            self.succeeded.insert((old.id, old.epoch), if is_planned { net.now + HELD_BY_REDIS } else { net.now });
            let inherited = self.unmarked.get(&old.id).cloned().unwrap_or_default();
            self.unmarked.insert(claim.by, if is_planned { inherited } else { inherited.union(&old.migrating) });
        }
        Ok(())
    }

    /// A server that was as `before` has started again, with what its disk had.
    pub fn restarted(&mut self, net: &Network, among: &[At], at: At, before: &Server) {
        self.succeeded.entry((before.id, before.own().epoch)).and_modify(|held_until| *held_until = net.now);
        for key in 0..KEY_COUNT {
            let lost = before.keys[key] & !net[at].keys[key];
            self.no_copy_left(key, lost & !within_reach(net, among, before, key));
            self.dropped[key] |= if before.is_primary() { lost } else { 0 };
            // It serves its old copy of a key that a move had taken away.
            if net[at].is_migrating(key) && net[at].keys[key] & !before.keys[key] != 0 {
                self.excuse(Excuse::RestartedEmpty, key, !net[at].keys[key]);
            }
            if holds(net[at].slots(), key) || before.serves(key) {
                self.deleted[key] &= !net[at].keys[key];
            }
        }
    }

    /// A server's keys are gone for good, and not by attache's doing.
    pub fn destroyed(&mut self, net: &Network, among: &[At], at: At) {
        for key in 0..KEY_COUNT {
            let others: Vec<_> = among.iter().copied().filter(|other| *other != at).collect();
            self.no_copy_left(key, net[at].keys[key] & !within_reach(net, &others, &net[at], key));
            self.dropped[key] |= if net[at].is_primary() { net[at].keys[key] } else { 0 };
        }
    }

    fn no_copy_left(&mut self, key: usize, members: u64) {
        self.out_of_reach[key] |= members & self.promised[key];
        self.excuse(Excuse::NoCopyLeft, key, members);
    }

    /// The operator has given these slots up, but for what `heir` has of them.
    pub fn given_up(&mut self, net: &Network, slots: &SlotSet, heir: Option<At>) {
        let away = (0..net.servers.len()).filter(|&at| net[at].slots().overlaps(slots) && Some(at) != heir);
        // With a primary go the keys that a move had brought it.
        for at in away.clone().filter(|&at| net[at].life == Life::Down) {
            let has_left = |key| net.servers.iter().all(|other| !holds(other.slots(), key) || other.keys[key] == 0);
            let is_imported = |key| net[at].importing.values().any(|slots| holds(slots, key));
            for key in (0..KEY_COUNT).filter(|&key| is_imported(key) && has_left(key)) {
                self.excuse(Excuse::OperatorsWord, key, net[at].keys[key]);
            }
        }
        self.void.extend(
            away.filter(|&at| !net[at].has_marks() || net[at].life != Life::Running).map(|at| claim_of(net, at)),
        );
        for key in (0..KEY_COUNT).filter(|&key| holds(slots, key)) {
            self.excuse(Excuse::OperatorsWord, key, heir.map_or(u64::MAX, |heir| !net[heir].keys[key]));
            (self.deleted[key], self.out_of_reach[key]) = (0, 0);
        }
    }

    /// The operator has given up what this primary has lost with its disk, the keys that a move had brought it too.
    pub fn restart_accepted(&mut self, primary: &Server) {
        for key in (0..KEY_COUNT).filter(|&key| primary.serves(key)) {
            self.excuse(Excuse::OperatorsWord, key, self.dropped[key]);
        }
    }

    /// The cluster goes on without this node.
    pub fn forgotten(&mut self, id: Id) {
        self.forgotten.insert(id);
    }

    pub fn has_forgotten(&self) -> bool {
        !self.forgotten.is_empty()
    }

    pub fn is_forgotten(&self, id: Id) -> bool {
        self.forgotten.contains(&id)
    }

    /// From now on, excuses count.
    pub fn allow_excuses(&mut self) {
        self.strict = false;
    }

    fn excuse(&mut self, excuse: Excuse, key: usize, members: u64) {
        if !self.strict {
            self.excused[excuse as usize] += u64::from((self.promised[key] & members).count_ones());
            self.promised[key] &= !members;
        }
    }

    /// The promised members of a key that only this server has.
    fn unique(&self, net: &Network, among: &[At], at: At, key: usize) -> u64 {
        let others = among.iter().filter(|&&other| other != at);
        others.fold(net[at].keys[key] & (self.promised[key] | self.out_of_reach[key]), |unique, &other| {
            unique & !net[other].keys[key]
        })
    }

    /// The keys of which only this server has some promised member.
    pub fn only_on(&self, net: &Network, among: &[At], at: At) -> Vec<usize> {
        (0..KEY_COUNT).filter(|&key| self.unique(net, among, at, key) != 0).collect()
    }

    /// Reads every key from its owner, and describes the first that has lost a write.
    pub fn verify(&self, net: &Network, among: &[At]) -> Result<(), (usize, String)> {
        for (key, &promised) in self.promised.iter().enumerate() {
            let owner = among.iter().find(|&&at| holds(net[at].slots(), key));
            let value = owner.map_or(0, |&at| net[at].keys[key]);
            let (lost, back) = (promised & !value, self.deleted[key] & value);
            if lost != 0 {
                return Err((key, format!("key {key} in slot {} has lost the writes {lost:b}", slot_of(key))));
            } else if back != 0 {
                return Err((
                    key,
                    format!("key {key} in slot {} has the deleted members {back:b} again", slot_of(key)),
                ));
            }
        }
        Ok(())
    }
}

/// What is left of a key that a server has lost. A copy in a shard that neither owns nor imports its slot does not count,
/// since no client will ever read it: Redis has a replica copy whichever node takes its dead primary's address.
fn within_reach(net: &Network, among: &[At], loser: &Server, key: usize) -> u64 {
    let shard = |server: &Server| server.follows().unwrap_or(server.id);
    let counts = |other: &&Server| {
        let primary = net.find(shard(other)).map(|at| &net[at]);
        shard(other) == shard(loser) || other.has_stake_in(key) || primary.is_some_and(|primary| primary.serves(key))
    };
    among.iter().map(|&at| &net[at]).filter(counts).fold(0, |all, other| all | other.keys[key])
}

fn claim_of(net: &Network, at: At) -> (Id, u64) {
    (net[at].id, net[at].own().epoch)
}

/// Whether stronger claims cover all of a primary's slots.
pub fn is_replaced(net: &Network, among: &[At], id: Id) -> bool {
    let Some(old) = net.find(id).map(|at| net[at].own()) else { return false };
    let stronger = among.iter().map(|&at| net[at].own()).filter(|row| row.epoch > old.epoch).map(|row| &row.slots);
    !old.slots.is_empty() && old.slots.minus(&stronger.collect()).is_empty()
}
