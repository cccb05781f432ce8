//! The cluster bus: handshakes, pings, gossip, failure detection, and the claims by which slots change hands.

use std::time::Duration;

use super::address::{At, Port};
use super::happening::Grounds;
use super::network::Network;
use super::server::{Id, KEY_COUNT, Life, Row, Server, holds};
use super::settings::Settings;
use crate::model::SlotSet;

impl Network {
    /// Every running server pings every node that it knows.
    pub(super) fn gossip(&mut self) {
        let mut order: Vec<_> = (0..self.servers.len()).filter(|&at| self[at].life == Life::Running).collect();
        self.dice.shuffle(&mut order);
        for at in order {
            let (now, server) = (self.now, &mut self[at]);
            server.revision += server.bans.extract_if(.., |_, until| *until <= now).count() as u64;
            for (port, until) in std::mem::take(&mut server.greetings) {
                if !self.shake_hands(at, port) && until > now {
                    self[at].greetings.insert(port, until);
                }
            }
            self.broadcast(at);
        }
    }

    /// One server pings every node that it knows, as it does at once when it has taken slots.
    pub(super) fn broadcast(&mut self, at: At) {
        let peers: Vec<_> = self[at].rows.iter().filter_map(|(id, row)| Some((*id, row.port?))).collect();
        for (id, port) in peers {
            if id != self[at].id && self[at].rows.contains_key(&id) {
                self.ping(at, id, port);
            }
        }
    }

    fn shake_hands(&mut self, at: At, port: Port) -> bool {
        let Some(peer) = self.listener(port).filter(|&peer| self.linked(at, peer)) else { return false };
        if self.is_late() {
            return false;
        }
        for (sender, receiver) in [(at, peer), (peer, at)] {
            let (id, port) = (self[sender].id, self[sender].port);
            self[receiver].edit(id).port.get_or_insert(port);
            let dialled = self[receiver].replication.source;
            self[receiver].readdress(id, port);
            let replication = &mut self[receiver].replication;
            replication.was_told |= replication.source != dialled;
            self.deliver(sender, receiver);
        }
        true
    }

    fn ping(&mut self, at: At, id: Id, port: Port) {
        let listener = self.listener(port).filter(|&peer| !self[at].cut_off && !self[peer].cut_off);
        // A link whose packets are dropped stays open until Redis gives up on it, and may carry news one way.
        let parted_for = listener.and_then(|peer| self.parted_since(at, peer)).map(|since| self.now - since);
        let listener = listener.filter(|_| parted_for.is_none_or(|span| span < self.node_timeout / 2));
        let is_heard = |peer: &At| self.passes(at, *peer) && self[*peer].life == Life::Running;
        if let Some(peer) = listener.filter(|_| parted_for.is_some()).filter(is_heard) {
            self.deliver(at, peer);
        }
        if !self[at].rows.contains_key(&id) {
            return;
        }
        if self[at].rows[&id].connected != listener.is_some() {
            self[at].edit(id).connected = listener.is_some();
        }
        let Some(peer) = listener.filter(|&peer| self.linked(at, peer)) else { return self.miss(at, id) };
        if self.is_late() {
            return;
        }
        if self[peer].id != id {
            let row = self[at].edit(id);
            (row.port, row.connected) = (None, false);
            return;
        }
        let (own_id, own_port, now) = (self[at].id, self[at].port, self.now);
        self[peer].readdress(own_id, own_port);
        self.deliver(at, peer);
        self.servers[at].answered(id, now, self.node_timeout);
        self.deliver(peer, at);
    }

    /// A ping goes unanswered. In time that raises suspicion, and with a majority a verdict that all hear of.
    fn miss(&mut self, at: At, id: Id) {
        let (now, node_timeout, server) = (self.now, self.node_timeout, &mut self[at]);
        let Some(row) = server.rows.get_mut(&id).filter(|row| row.failed_at.is_none()) else { return };
        if now - *row.unanswered_since.get_or_insert(now) <= node_timeout {
            return;
        }
        if !row.suspected {
            server.edit(id).suspected = true;
        }
        let recent = |reporter: &&Id| server.rows.get(reporter).is_some_and(|row| !row.is_missed());
        if server.rows[&id].reporters.iter().filter(recent).count() + usize::from(server.is_primary()) < server.quorum()
        {
            return;
        }
        let judge = server.id;
        self.note(format_args!("redis: {judge:?} marks {id:?} as failed"));
        for peer in 0..self.servers.len() {
            let hears = peer == at || self.linked(at, peer) && self[peer].rows.contains_key(&judge);
            if hears && self[peer].id != id && self[peer].rows.get(&id).is_some_and(|row| row.failed_at.is_none()) {
                let row = self[peer].edit(id);
                (row.suspected, row.failed_at) = (false, Some(now));
            }
        }
    }

    /// One message. It is ignored if the receiver does not know the sender.
    pub(super) fn deliver(&mut self, from: At, to: At) {
        let Ok([sender, receiver]) = self.servers.get_disjoint_mut([from, to]) else { return };
        if sender.id == receiver.id {
            return;
        }
        let revisions = (sender.revision, receiver.revision);
        let Some(row) = receiver.rows.get_mut(&sender.id) else { return };
        receiver.current_epoch = receiver.current_epoch.max(sender.current_epoch);
        if std::mem::replace(&mut row.heard, revisions) == revisions {
            return;
        }
        let before = [sender.follows(), receiver.follows()];
        let epoch = receiver.own().epoch;
        receiver.hear(sender, self.settings);
        receiver.correct(sender, self.settings);
        receiver.hear_gossip(sender, self.settings, self.now);
        if self[to].own().epoch > epoch && !self[to].slots().is_empty() {
            self.note(format_args!("redis: {:?} shared its epoch, and takes {}", self[to].id, self[to].own().epoch));
            self.note_claim(to, Grounds::SharedEpoch, None);
        }
        for (at, before) in [from, to].into_iter().zip(before) {
            if let Some(primary) = self[at].follows().filter(|primary| Some(*primary) != before) {
                self.note(format_args!("redis: {:?} now follows {primary:?}", self[at].id));
            }
        }
    }
}

impl Server {
    fn readdress(&mut self, id: Id, port: Port) {
        if self.rows.get(&id).is_some_and(|row| row.port != Some(port)) {
            self.edit(id).port = Some(port);
            if self.follows() == Some(id) {
                self.replication.point_at(Some(port));
            }
        }
    }

    fn answered(&mut self, id: Id, now: Duration, node_timeout: Duration) {
        let Some(row) = self.rows.get_mut(&id) else { return };
        row.unanswered_since = None;
        // A primary with slots stays failed for a while, so that its replicas have time to replace it.
        let cleared = row.failed_at.is_some_and(|since| row.slots.is_empty() || now - since > node_timeout * 2);
        if row.suspected || cleared {
            let row = self.edit(id);
            (row.suspected, row.failed_at) = (false, None);
        }
    }

    /// Takes in what the sender says of itself.
    fn hear(&mut self, sender: &Self, settings: Settings) {
        let (announced, row) = (sender.announced(), &self.rows[&sender.id]);
        let known_primary = sender.follows().filter(|primary| self.rows.contains_key(primary));
        let follows = if sender.is_primary() { None } else { known_primary.or(row.follows) };
        if announced.epoch > row.epoch || (row.is_replica, row.follows) != (!sender.is_primary(), follows) {
            let row = self.edit(sender.id);
            (row.is_replica, row.follows, row.epoch) = (!sender.is_primary(), follows, row.epoch.max(announced.epoch));
            if row.is_replica {
                let slots = row.slots.clone();
                self.unassign(&slots);
            }
        }
        if !sender.is_primary() {
            return;
        }
        if self.rows[&sender.id].slots != announced.slots {
            self.hear_claim(sender.id, announced.epoch, &announced.slots, settings);
        }
        if self.is_primary() && self.own().epoch == announced.epoch && self.id < sender.id {
            self.current_epoch += 1;
            self.edit(self.id).epoch = self.current_epoch;
        }
    }

    fn hear_claim(&mut self, claimant: Id, epoch: u64, claimed: &SlotSet, settings: Settings) {
        let had = &self.rows[&claimant].slots;
        self.disowned = self.disowned.minus(&had.intersect(claimed)).union(&had.minus(claimed));
        let defended: SlotSet = self.rows.values().filter(|row| row.epoch >= epoch).map(|row| &row.slots).collect();
        let importing = self.importing.values().collect();
        let won = claimed.minus(had).minus(&importing).minus(&defended.minus(&self.disowned));
        let ours = self.announced().slots.intersect(&won);
        if !won.is_empty() {
            self.give(&won, claimant);
        }
        let emptied = !ours.is_empty() && self.announced().slots.is_empty();
        if emptied && (settings.replica_migration || ours == *claimed) {
            self.follow(claimant);
        } else if let Some(top) = self.announced().follows.filter(|top| !self.is_primary() && *top != self.id) {
            self.follow(top);
        } else if self.is_primary() {
            (0..KEY_COUNT).filter(|&key| holds(&ours, key)).for_each(|key| self.set(key, 0));
        }
    }

    /// Tells a sender whose claim is outdated who has those slots now.
    fn correct(&self, sender: &mut Self, settings: Settings) {
        let claim = sender.announced();
        let newer = |(id, row): &(&Id, &Row)| {
            **id != sender.id && row.epoch > claim.epoch && row.slots.minus(&self.disowned).overlaps(&claim.slots)
        };
        let Some((&owner, row)) = self.rows.iter().find(newer) else { return };
        let outdated = sender.rows.get(&owner).is_some_and(|known| known.epoch < row.epoch);
        if outdated && owner != sender.id && sender.rows.contains_key(&self.id) {
            let known = sender.edit(owner);
            (known.is_replica, known.follows, known.epoch) = (false, None, row.epoch);
            sender.hear_claim(owner, row.epoch, &row.slots.minus(&self.disowned), settings);
        }
    }

    /// Takes in what the sender says of the others.
    fn hear_gossip(&mut self, sender: &Self, settings: Settings, now: Duration) {
        for (&id, told) in &sender.rows {
            let worth_telling = told.connected || told.suspected || !told.slots.is_empty();
            if id == sender.id || id == self.id || told.port.is_none() || !worth_telling {
                continue;
            }
            match self.rows.get_mut(&id) {
                Some(row) => {
                    if sender.is_primary() && told.is_missed() {
                        row.reporters.insert(sender.id);
                    } else {
                        row.reporters.remove(&sender.id);
                    }
                    if row.is_missed() && !told.is_missed() && row.port != told.port {
                        self.edit(id).port = told.port;
                    }
                }
                None if self.bans.contains_key(&id) => {}
                None => {
                    let row = self.edit(id);
                    (row.port, row.is_replica) = (told.port, told.is_replica);
                    (row.suspected, row.failed_at) = (told.suspected, told.failed_at.map(|_| now));
                }
            }
        }
        for (&id, &until) in sender.bans.iter().filter(|_| settings.gossips_bans) {
            if id != self.id && self.follows() != Some(id) && self.rows.contains_key(&id) {
                self.bans.insert(id, until);
                self.remove(id);
            }
        }
    }
}
