//! What the servers do that bears on a write, noted in the instant that they do it.

use std::time::Duration;

use super::{At, Id, KEY_COUNT, Keys, Life, Network, Order, holds};
use crate::model::SlotSet;

#[derive(Clone, Debug)]
pub enum Happening {
    Claimed(Box<Claim>),
    /// `replaced` is what the target had of the key.
    Migrated {
        from: At,
        to: At,
        key: usize,
        replaced: u64,
    },
    /// A replica has copied a server that lacks these members. `was_told` if a command has pointed it there.
    Overwritten {
        replica: At,
        lost: Box<Keys>,
        was_told: bool,
    },
    /// An atomic migration has ended.
    Imported {
        to: At,
        slots: SlotSet,
    },
}

/// A primary has taken a new highest epoch.
#[derive(Clone, Debug)]
pub struct Claim {
    pub by: Id,
    pub grounds: Grounds,
    pub epoch: u64,
    pub slots: SlotSet,
    pub keys: Keys,
    /// The primary that it followed until now.
    pub old: Option<Predecessor>,
    /// What other shards, and other successors of its own, have of the keys that it claims.
    pub outranked: Keys,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grounds {
    /// One that Redis held unasked.
    Election,
    Order(Order),
    SharedEpoch,
    /// It closed a slot that it imported. Until then it had this epoch.
    Import(u64),
}

#[derive(Clone, Debug)]
pub struct Predecessor {
    pub id: Id,
    pub epoch: u64,
    /// What it, or a replica of it, has of the keys that it serves.
    pub keys: Keys,
    pub own_keys: Keys,
    pub migrating: SlotSet,
    /// When it last replicated a write, unless it still does.
    pub stopped_at: Option<Duration>,
}

impl Network {
    /// Notes the claim that a server has just made, before any other has heard of it.
    pub(super) fn note_claim(&mut self, at: At, grounds: Grounds, old: Option<Id>) {
        let server = &self[at];
        let (mut outranked, mut left) = ([0; KEY_COUNT], [0; KEY_COUNT]);
        for other in self.servers.iter().filter(|other| other.id != server.id) {
            let is_kin = old.is_some_and(|old| other.id == old || other.follows() == Some(old));
            for key in (0..KEY_COUNT).filter(|&key| other.keys[key] != 0) {
                if is_kin {
                    left[key] |= other.keys[key];
                } else if holds(server.slots(), key) && holds(&other.announced().slots, key) {
                    outranked[key] |= other.keys[key];
                }
            }
        }
        let old = old.map(|id| {
            let old = self.find(id).map(|at| &self[at]);
            let parted_since = self.find(id).and_then(|old| self.parted_since(old, at));
            let is_linked = |old: &&super::Server| {
                old.life == Life::Running && !old.cut_off && old.replication.stream == server.replication.stream
            };
            Predecessor {
                id,
                epoch: old.map_or(0, |old| old.own().epoch),
                keys: left,
                own_keys: old.map_or([0; KEY_COUNT], |old| old.keys),
                migrating: old.map_or_else(|| server.slots().clone(), |old| old.migrating.values().collect()),
                stopped_at: match old.filter(is_linked) {
                    // An election can end just after the cut for which it was called.
                    Some(old) => parted_since.or(old.is_held.then_some(old.stopped_at)),
                    None => Some(old.map_or(Duration::ZERO, |old| old.stopped_at)),
                },
            }
        });
        let claim = Claim {
            by: server.id,
            grounds,
            epoch: server.own().epoch,
            slots: server.slots().clone(),
            keys: server.keys,
            old,
            outranked,
        };
        self.happenings.push(Happening::Claimed(Box::new(claim)));
    }
}
