//! A model of the executor's two failovers: the same commands and checks in the same order.

use std::time::Duration;

use super::redis::{At, Id, KEY_COUNT, Mark, Order, Reply, require};
use super::sabotage::Sabotage;
use super::world::World;
use crate::model::{FailoverMode, Link, NodeId, Role, SlotSet, Snapshot};

const CHANGED: &str = "it has changed";
/// The least time for which a primary's writes are held once the promotion is sent.
const LONG_HOLD: Duration = Duration::from_secs(10);

impl World {
    /// Opens a failover's connection, which closes those of the moves.
    fn take_turn(&mut self, snapshot: &Snapshot, id: NodeId) -> Result<At, &'static str> {
        let at = self.connect(snapshot.nodes.get(&id).ok_or("it did not answer")?)?;
        self.net[at].failovers += 1;
        Ok(at)
    }

    /// Promotes the replica of a primary that does not answer.
    pub(super) fn promote(&mut self, snapshot: &Snapshot, from: NodeId, to: NodeId, mode: FailoverMode) -> Reply {
        for sibling in snapshot.nodes.values().filter(|node| node.follows() == Some(from)) {
            self.take_turn(snapshot, sibling.id)?;
        }
        let (at, observed) = (self.take_turn(snapshot, to)?, &snapshot.nodes[&to]);
        let resynced = self.net[at].in_sync() && matches!(observed.role, Role::Replica { link: Link::Broken, .. });
        let was_linked = observed.view.peers.get(&from).is_some_and(|row| row.connected);
        require(
            !resynced && (was_linked || !self.net[at].rows.get(&from.into()).is_some_and(|row| row.connected)),
            CHANGED,
        )?;
        if mode == FailoverMode::Force { self.net.fail_over(at, Order::Force) } else { self.outrank_and_take_over(at) }
    }

    /// Whether a replica shares the highest epoch with its primary.
    fn shares_epoch(&self, at: At) -> bool {
        let server = &self.net[at];
        let epoch = server.follows().map(|primary| server.rows[&primary].epoch).filter(|epoch| *epoch > 0);
        epoch == Some(server.own().epoch) && epoch == Some(server.current_epoch)
    }

    /// Such a replica first holds an election, which makes a new one.
    fn outrank_and_take_over(&mut self, at: At) -> Reply {
        if self.shares_epoch(at) {
            self.net[at].current_epoch += 1;
        }
        self.net.fail_over(at, Order::Takeover)
    }

    /// Holds a primary's writes, and promotes its replica with the marks in place.
    pub(super) fn hand_over(&mut self, snapshot: &Snapshot, from: NodeId, to: NodeId) -> Reply {
        let (primary, replica) = (self.take_turn(snapshot, from)?, self.take_turn(snapshot, to)?);
        let ends = snapshot.other_ends(from).into_iter().map(|end| self.take_turn(snapshot, end));
        let ends = ends.collect::<Result<Vec<_>, _>>()?;
        let (from, to, net) = (Id::from(from), Id::from(to), &self.net);
        let (own, row) = (net[primary].own(), net[replica].rows.get(&from).ok_or(CHANGED)?);
        let is_disputed = ends.iter().any(|&end| net[end].slots().overlaps(&own.slots));
        require(
            !own.slots.is_empty() && (&own.slots, own.epoch) == (&row.slots, row.epoch) && !is_disputed,
            "disputed",
        )?;
        let (slots, imported) = (own.slots.clone(), net[primary].importing.values().collect::<SlotSet>());
        let migrating =
            net[primary].migrating.iter().map(|(id, marked)| (marked.intersect(&slots), *id, Mark::Migrating(*id)));
        let importing =
            ends.iter().map(|&end| (imported.intersect(net[end].slots()), net[end].id, Mark::Importing(net[end].id)));
        let marks: Vec<_> = migrating.chain(importing).filter(|(slots, ..)| !slots.is_empty()).collect();
        require(
            marks.iter().all(|(_, id, _)| net[replica].rows.get(id).is_some_and(|row| !row.is_replica)),
            "disputed",
        )?;

        if !marks.is_empty() && self.shares_epoch(replica) {
            let others = snapshot.nodes.values().filter(|node| node.follows().is_some() && Id::from(node.id) != to);
            let is_linked = |id: &NodeId| net[replica].rows.get(&(*id).into()).is_some_and(|row| row.connected);
            let other = others.map(|node| node.id).find(is_linked).ok_or("no other replica can make a new epoch")?;
            let other = self.take_turn(snapshot, other)?;
            self.net[other].bump_epoch();
            self.net.wait_for_ping(other, replica);
            return Err(CHANGED);
        }

        self.goes_on(0.02)?;
        require(self.net.catch_up(replica), "the replica does not catch up")?;
        if self.sabotage != Some(Sabotage::SkipHold) {
            self.net[primary].holds_writes_until = self.net.now + LONG_HOLD;
        }
        let key = self.net.dice.usize(..KEY_COUNT);
        self.write(key);
        self.outrank_and_take_over(replica)?;
        for (slots, _, mark) in marks.iter().filter(|_| self.sabotage != Some(Sabotage::DropMarks)) {
            self.net.mark(replica, slots, *mark)?;
        }
        self.update_ledger();
        self.write(key);

        for end in ends {
            let imported = self.net[end].importing.values().collect::<SlotSet>().intersect(&slots);
            let migrating = self.net[end].migrating.get(&from).map(|marked| marked.intersect(self.net[end].slots()));
            if (!imported.is_empty() || migrating.is_some()) && self.goes_on(0.02).is_ok() {
                self.net.wait_for_ping(replica, end);
                let marks = [
                    (migrating.unwrap_or_default(), Mark::Migrating(to)),
                    (imported.clone(), Mark::Owner(to)),
                    (imported, Mark::Importing(to)),
                ];
                let _ = marks
                    .iter()
                    .filter(|(slots, _)| !slots.is_empty())
                    .try_for_each(|(slots, mark)| self.net.mark(end, slots, *mark));
            }
        }
        Ok(())
    }
}
