//! Asynchronous replication. A replica follows an address, and copies whatever server answers there.

use super::address::At;
use super::happening::Happening;
use super::network::Network;
use super::server::{KEY_COUNT, Life};
use super::stream::{LinkState, Replication};

impl Network {
    pub(super) fn replicate_data(&mut self) {
        for at in 0..self.servers.len() {
            if self[at].life == Life::Running && !self[at].is_primary() {
                self.pull(at);
            }
        }
    }

    /// Has a replica take all that its primary has written, as it does while writes are held. False if it cannot.
    pub fn catch_up(&mut self, at: At) -> bool {
        let source = self.source(at).filter(|&source| self.linked(at, source) && self.is_streaming(at, source));
        source.inspect(|&source| self.copy(source, at)).is_some()
    }

    /// The server at the address that a replica follows.
    pub fn source(&self, at: At) -> Option<At> {
        self.listener(self[at].replication.source?)
    }

    fn is_streaming(&self, at: At, source: At) -> bool {
        self[at].replication.link == LinkState::Up && self[at].replication.stream == self[source].replication.stream
    }

    pub(super) fn pull(&mut self, at: At) {
        let now = self.now;
        let source = self.source(at).filter(|&source| self[source].is_primary() || self[source].in_sync());
        let source = source.filter(|_| !self[at].locked_out);
        let broken = source.is_none_or(|source| self[at].in_sync() && !self.is_streaming(at, source));
        if broken {
            let replication = &mut self[at].replication;
            if std::mem::replace(&mut replication.link, LinkState::Down) == LinkState::Up {
                replication.lost_at = Some(now);
            }
        }
        // A link to a server that has fallen silent looks up for a long time.
        let Some(source) = source.filter(|&source| self.linked(at, source)) else { return };
        self[at].replication.heard_at = now;
        if self.is_late() {
            return;
        }
        match self[at].replication.link {
            LinkState::Down if !self[source].replication.continues(&self[at].replication) => {
                let end = now + self.up_to(2_000);
                self[at].replication.link = LinkState::Syncing(end);
            }
            LinkState::Syncing(end) if end > now => {}
            LinkState::Syncing(_) if !self[source].version.can_send_to(self[at].version) => {
                self[at].replication.link = LinkState::Down
            }
            _ => self.copy(source, at),
        }
    }

    fn copy(&mut self, from: At, to: At) {
        let (source, heard_at, was_told) = (Some(self[from].port), self.now, self[to].replication.was_told);
        if self[to].keys != self[from].keys {
            let lost = Box::new(std::array::from_fn(|key| self[to].keys[key] & !self[from].keys[key]));
            self.happenings.push(Happening::Overwritten { replica: to, lost, was_told });
        }
        let is_full = matches!(self[to].replication.link, LinkState::Syncing(_));
        (self[to].keys, self[to].left_on_disk) = (self[from].keys, [0; KEY_COUNT]);
        self[to].replication = Replication {
            link: LinkState::Up,
            has_synced: true,
            source,
            heard_at,
            was_told: false,
            ..self[from].replication
        };
        if is_full {
            self[to].has_loaded = self[to].key_count() > 0 || (self.settings.persistent && !self.settings.dumps);
            self[to].save();
        }
    }
}
