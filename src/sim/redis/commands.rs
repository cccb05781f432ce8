//! The `CLUSTER` commands and `MIGRATE`, with the refusals that Redis makes.

use std::time::Duration;

use super::address::{At, Port};
use super::happening::{Grounds, Happening};
use super::network::Network;
use super::server::{Id, KEY_COUNT, Life, Server, holds, set_mark, slot_of};
use crate::model::SlotSet;

/// Gossip does not bring a forgotten node back for this long.
pub const BAN: Duration = Duration::from_secs(60);

/// A command's outcome, with the reason if it was refused.
pub type Reply = Result<(), &'static str>;

/// What `CLUSTER SETSLOT` can say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    Importing(Id),
    Migrating(Id),
    Owner(Id),
    Stable,
}

/// Refuses unless something holds.
pub fn require(holds: bool, otherwise: &'static str) -> Reply {
    holds.then_some(()).ok_or(otherwise)
}

impl Network {
    pub fn meet(&mut self, at: At, port: Port) {
        let until = self.now + self.node_timeout;
        self[at].greetings.insert(port, until);
    }

    pub fn set_epoch(&mut self, at: At, epoch: u64) -> Reply {
        let server = &mut self[at];
        require(server.rows.len() == 1 && server.own().epoch == 0, "it knows other nodes or has an epoch")?;
        server.edit(server.id).epoch = epoch;
        server.current_epoch = server.current_epoch.max(epoch);
        Ok(())
    }

    pub fn add_slots(&mut self, at: At, slots: &SlotSet) -> Reply {
        let server = &mut self[at];
        require(!server.rows.values().any(|row| row.slots.overlaps(slots)), "a slot is busy")?;
        set_mark(&mut server.importing, slots, None);
        server.give(slots, server.id);
        Ok(())
    }

    pub fn delete_slots(&mut self, at: At, slots: &SlotSet) -> Reply {
        let server = &mut self[at];
        let assigned = server.rows.values().map(|row| &row.slots).collect();
        require(slots.minus(&assigned).is_empty(), "a slot is unassigned")?;
        set_mark(&mut server.importing, slots, None);
        server.unassign(slots);
        Ok(())
    }

    pub fn replicate(&mut self, at: At, primary: Id) -> Reply {
        let (settings, now, server) = (self.settings, self.now, &mut self[at]);
        let row = server.rows.get(&primary).ok_or("unknown node")?;
        require(primary != server.id && !row.is_replica, "only another primary can be replicated")?;
        require(!server.is_primary() || (server.slots().is_empty() && server.key_count() == 0), "it is not empty")?;
        server.follow(primary);
        if server.state_ok(settings, now) {
            server.writable_at = now;
        }
        Ok(())
    }

    pub fn forget(&mut self, at: At, id: Id) -> Reply {
        let (until, server) = (self.now + BAN, &mut self[at]);
        require(id != server.id && server.follows() != Some(id), "it cannot forget itself or its primary")?;
        if server.rows.contains_key(&id) {
            server.bans.insert(id, until);
            server.remove(id);
        }
        Ok(())
    }

    /// `FLUSHALL`, which the append-only file takes in like any write.
    pub fn flush(&mut self, at: At) {
        (0..KEY_COUNT).for_each(|key| self[at].set(key, 0));
    }

    /// `CLUSTER RESET HARD`, which leaves the files as they are.
    pub fn reset(&mut self, at: At) -> Reply {
        require(!self[at].is_primary() || self[at].key_count() == 0, "it is a primary with keys")?;
        let fresh = Server::new(self.new_id(), self[at].port, self[at].version, self.dice.u32(..));
        let old = std::mem::replace(&mut self[at], fresh);
        (self[at].cut_off, self[at].candidacy.election_called_at) = (old.cut_off, old.candidacy.election_called_at);
        (self[at].locked_out, self[at].no_failover) = (old.locked_out, old.no_failover);
        (self[at].run, self[at].holds_writes_until) = (old.run, old.holds_writes_until);
        if self.settings.persistent {
            self[at].left_on_disk = std::array::from_fn(|key| old.keys[key] | old.left_on_disk[key]);
        }
        self.note(format_args!("redis: {:?} is now {:?}", old.id, self[at].id));
        Ok(())
    }

    /// `CLUSTER SETSLOT` for each slot, in one pipeline: those that are not refused take effect.
    pub fn mark(&mut self, at: At, slots: &SlotSet, mark: Mark) -> Reply {
        let server = &mut self[at];
        require(server.is_primary(), "it is not a primary")?;
        if let Mark::Importing(peer) | Mark::Migrating(peer) | Mark::Owner(peer) = mark {
            require(!server.rows.get(&peer).ok_or("unknown node")?.is_replica, "the other node is not a primary")?;
        }
        // A claim that it ignored while it imported the slot is news again.
        server.revision += 1;
        let owned = slots.intersect(server.slots());
        match mark {
            Mark::Importing(source) => {
                set_mark(&mut server.importing, &slots.minus(&owned), Some(source));
                require(owned.is_empty(), "it owns the slot already")
            }
            Mark::Migrating(target) => {
                set_mark(&mut server.migrating, &owned, Some(target));
                require(owned == *slots, "it does not own the slot")
            }
            Mark::Stable => {
                set_mark(&mut server.importing, slots, None);
                set_mark(&mut server.migrating, slots, None);
                Ok(())
            }
            Mark::Owner(owner) => self.hand_over(at, slots, owner),
        }
    }

    fn hand_over(&mut self, at: At, slots: &SlotSet, owner: Id) -> Reply {
        let (settings, server) = (self.settings, &mut self[at]);
        let filled: SlotSet = server.keys_in(slots).map(slot_of).collect();
        let kept = if owner == server.id { SlotSet::default() } else { filled.intersect(server.slots()) };
        let (given, had_slots) = (slots.minus(&kept), !server.slots().is_empty());
        set_mark(&mut server.migrating, &slots.minus(&filled), None);
        server.give(&given, owner);
        if owner != server.id && had_slots && server.slots().is_empty() && settings.replica_migration {
            server.follow(owner);
        } else if owner == server.id && server.importing.values().any(|importing| importing.overlaps(slots)) {
            set_mark(&mut server.importing, slots, None);
            let epoch = server.own().epoch;
            server.bump_epoch();
            self.note_claim(at, Grounds::Import(epoch), None);
            self.broadcast(at);
        }
        require(given == *slots, "it still holds keys of the slot")
    }

    /// `MIGRATE … REPLACE` of one key.
    pub fn migrate(&mut self, from: At, to: At, key: usize) -> Reply {
        require(self[to].life == Life::Running && self.linked(from, to), "the target does not answer")?;
        require([from, to].iter().all(|&at| self[at].state_ok(self.settings, self.now)), "the cluster is down")?;
        require([from, to].iter().all(|&at| self[at].holds_writes_until <= self.now), "writes are held")?;
        require(self[from].is_primary() && self[from].serves(key), "the source redirects")?;
        require(self[to].is_primary() && self[to].serves(key), "the target redirects")?;
        require(
            self[to].keys[key] > 0 || !self[to].is_migrating(key) || !holds(self[to].slots(), key),
            "the target redirects",
        )?;
        require(self[to].room.is_none_or(|room| self[to].key_count() < room), "OOM the target is full")?;
        require(self[from].version.can_send_to(self[to].version), "the target cannot read the payload")?;
        let value = self[from].keys[key];
        if value > 0 {
            let replaced = self[to].keys[key];
            self.happenings.push(Happening::Migrated { from, to, key, replaced });
            self[to].set(key, value);
            self[to].received += 1;
            self[from].set(key, 0);
        }
        Ok(())
    }
}
