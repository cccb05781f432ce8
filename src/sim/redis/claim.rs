//! What a server had, and what others had, when it took a new highest epoch.

use std::time::Duration;

use super::address::At;
use super::happening::{Claim, Grounds, Happening, Predecessor};
use super::network::Network;
use super::server::{Id, KEY_COUNT, Life, Server, holds};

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
            let is_linked = |old: &&Server| {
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
