//! How a replica becomes a primary: by Redis's own election, or by `CLUSTER FAILOVER`.

use std::time::Duration;

use super::address::At;
use super::commands::Reply;
use super::happening::Grounds;
use super::network::Network;
use super::server::{Id, Life, Order, Row};
use super::stream::LinkState;

/// A replica gives up an order to fail over after this long.
const ORDER_LASTS: Duration = Duration::from_secs(5);
/// A replica that has been without its primary for longer does not stand by itself.
const DATA_VALID_FOR: Duration = Duration::from_secs(60);

impl Network {
    /// `CLUSTER FAILOVER`. As in Redis, success means only that the replica will try.
    pub fn fail_over(&mut self, at: At, order: Order) -> Reply {
        let primary = self[at].follows().ok_or("not a replica")?;
        let row = &self[at].rows[&primary];
        match order {
            Order::Plain if row.failed_at.is_some() || !row.connected => return Err("the primary is down or failed"),
            Order::Takeover => {
                self[at].bump_epoch();
                self.promote(at, primary, Some(order));
            }
            _ => {
                self[at].candidacy.order = Some((order, self.now + ORDER_LASTS));
                if !self.is_late() {
                    self.stand(at);
                }
            }
        }
        Ok(())
    }

    pub(super) fn hold_elections(&mut self) {
        for at in 0..self.servers.len() {
            if self[at].life == Life::Running {
                self.stand(at);
            }
        }
    }

    fn stand(&mut self, at: At) {
        let now = self.now;
        self[at].candidacy.order.take_if(|(_, until)| *until < now);
        let server = &self[at];
        let Some(primary) = server.follows() else { return };
        let rested = server.candidacy.election_called_at.is_none_or(|then| now - then > self.node_timeout * 4);
        if !rested || server.rows[&primary].slots.is_empty() {
            return;
        }
        let order = server.candidacy.order.map(|(order, _)| order);
        let ready = match order {
            Some(Order::Plain) => self.catch_up(at),
            Some(_) => true,
            None => self.is_due(at, primary),
        };
        if !ready {
            return;
        }
        if let Some(source) = self.source(at).filter(|_| order == Some(Order::Plain)) {
            self[source].holds_writes_until = now + ORDER_LASTS * 2;
        }
        let server = &mut self[at];
        (server.candidacy.election_called_at, server.candidacy.due) = (Some(now), None);
        server.current_epoch += 1;
        let votes = (0..self.servers.len()).filter(|&voter| self.votes(voter, at, order.is_some())).count();
        if votes >= self[at].quorum() {
            let server = &mut self[at];
            server.edit(server.id).epoch = server.current_epoch;
            self.promote(at, primary, order);
        } else {
            self.note(format_args!("redis: {:?} loses an election with {votes} votes", self[at].id));
        }
    }

    /// Whether a replica whose primary has failed has waited its turn. The one with the most data goes first.
    fn is_due(&mut self, at: At, primary: Id) -> bool {
        let (now, server) = (self.now, &self[at]);
        let fresh = server.replication.link == LinkState::Up
            || server.replication.lost_at.is_some_and(|then| now - then < DATA_VALID_FOR);
        if !fresh || server.no_failover || server.rows[&primary].failed_at.is_none() {
            self[at].candidacy.due = None;
            return false;
        }
        let ahead = self
            .servers
            .iter()
            .filter(|other| other.follows() == Some(primary) && other.replication.offset > server.replication.offset);
        let delay = Duration::from_millis(500 + 1_000 * ahead.count() as u64) + self.up_to(500);
        now >= *self[at].candidacy.due.get_or_insert(now + delay)
    }

    fn votes(&mut self, voter: At, candidate: At, ordered: bool) -> bool {
        if !self.linked(voter, candidate) {
            return false;
        }
        let Ok([voter, candidate]) = self.servers.get_disjoint_mut([voter, candidate]) else { return false };
        let Some(row) = voter.rows.get(&candidate.id) else { return false };
        voter.current_epoch = voter.current_epoch.max(candidate.current_epoch);
        let Some((primary, row)) = row.follows.and_then(|primary| voter.rows.get_key_value(&primary)) else {
            return false;
        };
        let (primary, claim) = (*primary, candidate.announced());
        let outdated = |other: &Row| other.epoch > claim.epoch && other.slots.overlaps(&claim.slots);
        let grants = !voter.slots().is_empty()
            && candidate.current_epoch == voter.current_epoch
            && voter.last_vote != voter.current_epoch
            && (ordered || row.failed_at.is_some())
            && row.voted_at.is_none_or(|then| self.now - then >= self.node_timeout * 2)
            && !voter.rows.values().any(outdated);
        if grants {
            voter.last_vote = voter.current_epoch;
            voter.edit(primary).voted_at = Some(self.now);
        }
        grants && candidate.rows.get(&voter.id).is_some_and(|row| !row.slots.is_empty())
    }

    fn promote(&mut self, at: At, old: Id, order: Option<Order>) {
        let (stream, server) = (self.dice.u32(..), &mut self.servers[at]);
        let (id, slots) = (server.id, server.rows[&old].slots.clone());
        let own = server.edit(id);
        (own.is_replica, own.follows) = (false, None);
        server.give(&slots, id);
        server.candidacy.order = None;
        self.note_claim(at, order.map_or(Grounds::Election, Grounds::Order), Some(old));
        self[at].replication.branch(stream);
        self.note(format_args!("redis: {id:?} succeeds {old:?} in epoch {}", self[at].own().epoch));
        self.broadcast(at);
    }
}
