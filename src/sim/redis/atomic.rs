//! Atomic slot migration, as Redis 8.4 has it: the target drives, and takes the slots without waiting for its replicas.

use std::time::Duration;

use super::address::At;
use super::clients::{Client, ClientId};
use super::commands::{Reply, require};
use super::happening::{Grounds, Happening};
use super::network::Network;
use super::server::{Import, KEY_COUNT, Life, holds};
use crate::model::SlotSet;

const RUNNING: &str = "accumulate-buffer";

impl Import {
    /// Whoever started it has just asked how it stands.
    pub fn is_watched(&self, net: &Network) -> bool {
        let is_asking = |client: &Client| net.now - client.last_command_at < Duration::from_millis(200);
        self.due + Duration::from_secs(1) > net.now && net.clients.get(&self.by).is_some_and(is_asking)
    }
}

impl Network {
    pub(super) fn start_import(&mut self, at: At, slots: SlotSet, by: ClientId) -> Reply {
        require(self[at].is_primary() && !self[at].has_marks(), "it is a replica, or has open slots")?;
        require(!self[at].slots().overlaps(&slots), "it owns a slot already")?;
        require(self[at].imports.iter().all(|import| import.state != RUNNING), "another migration runs")?;
        let most = [100, 3_000][self.dice.usize(..2)];
        let (began, due) = (self.now, self.now + self.up_to(most));
        self[at].imports.push(Import { slots, state: RUNNING, began, retries: 0, due, by });
        Ok(())
    }

    pub(super) fn cancel_imports(&mut self, at: At) {
        self[at]
            .imports
            .iter_mut()
            .filter(|import| import.state == RUNNING)
            .for_each(|import| import.state = "canceled");
    }

    /// Ends a server's running migration, if it is due.
    pub(super) fn import(&mut self, at: At) {
        let Some(import) = self[at].imports.last().filter(|one| one.state == RUNNING && one.due <= self.now) else {
            return;
        };
        let slots = import.slots.clone();
        if self[at].life != Life::Running {
            return;
        } else if !self[at].is_primary() || self[at].has_marks() {
            return self.cancel_imports(at);
        }
        let owner = self[at].rows.iter().find(|(_, row)| slots.minus(&row.slots).is_empty());
        let is_ready = |&from: &At| {
            let is_free = [from, at].iter().all(|&end| self.takes_writes(end) && !self[end].has_marks());
            self.linked(from, at) && slots.minus(self[from].slots()).is_empty() && is_free
        };
        let source = owner.and_then(|(_, row)| self.listener(row.port?)).filter(is_ready);
        let (retry_at, epoch) = (self.now + Duration::from_secs(1), self[at].own().epoch);
        let import = self[at].imports.last_mut().unwrap();
        let Some(from) = source else { return (import.retries, import.due) = (import.retries + 1, retry_at) };
        import.state = "completed";
        for key in (0..KEY_COUNT).filter(|&key| holds(&slots, key)) {
            let (value, replaced) = (self[from].keys[key], self[at].keys[key]);
            self[at].set(key, value);
            self.happenings.push(Happening::Migrated { from, to: at, key, replaced });
        }
        self.deliver(from, at);
        let id = self[at].id;
        self[at].give(&slots, id);
        self[at].bump_epoch();
        self.note(format_args!("redis: {id:?} has imported {slots:?}"));
        self.happenings.push(Happening::Imported { to: at, slots });
        self.note_claim(at, Grounds::Import(epoch), None);
        // The source holds its writes until it hears of this.
        self.deliver(at, from);
        self.broadcast(at);
    }
}
