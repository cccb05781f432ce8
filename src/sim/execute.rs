//! A model of the executor: each step's commands and last-moment checks. A step can be cut off between two commands.

use super::mover::Move;
use super::observe::port;
use super::redis::{At, Id, KEY_COUNT, Mark, Reply, Row, holds, require};
use super::world::World;
use crate::model::{FailoverMode, Node, NodeId, Peer, SlotSet, Snapshot, Step};

const CHANGED: &str = "it has changed";

impl World {
    /// Carries out a step that was planned on `snapshot`.
    pub(super) fn execute(&mut self, step: &Step, snapshot: &Snapshot, moves: &mut Vec<Move>) -> Reply {
        let connect = |world: &Self, id: &NodeId| world.connect(snapshot.nodes.get(id).ok_or("it did not answer")?);
        self.goes_on(0.02)?;
        match step {
            Step::Found { node, slots, epoch } => {
                let at = connect(self, node)?;
                require(self.is_empty(at) && self.net[at].rows.len() == 1, CHANGED)?;
                if self.net[at].own().epoch == 0 {
                    self.net.set_epoch(at, *epoch)?;
                }
                self.goes_on(0.02)?;
                self.net.add_slots(at, slots)
            }
            Step::Assign { node, slots } => {
                let at = connect(self, node)?;
                let slots = &slots.minus(self.net[at].slots());
                let owners = || self.net[at].rows.iter().filter(|(_, row)| row.slots.overlaps(slots));
                let is_back = |id: Id, row: &Row| snapshot.absent.contains_key(&id.into()) && row.is_heard();
                require(!owners().any(|(&id, row)| is_back(id, row)), CHANGED)?;
                let taken = owners().map(|(_, row)| &row.slots).collect::<SlotSet>().intersect(slots);
                self.net[at].bump_epoch();
                self.goes_on(0.02)?;
                self.net.delete_slots(at, &taken)?;
                self.net.add_slots(at, slots)
            }
            Step::Meet { from, to } => {
                let reach = |id| {
                    self.reach(port(&snapshot.nodes[id].address)).ok().filter(|&at| self.net[at].id == Id::from(*id))
                };
                let was_free = snapshot.nodes[to].is_alone() && snapshot.nodes[to].is_empty();
                let (from, to) = reach(from).zip(reach(to)).ok_or("it does not answer")?;
                require(!was_free || (self.is_empty(to) && self.net[to].rows.len() == 1), CHANGED)?;
                self.net.meet(from, self.net[to].port);
                Ok(())
            }
            Step::Replicate { node, primary } => {
                let at = connect(self, node)?;
                require(!self.net[at].is_primary() || self.is_empty(at), CHANGED)?;
                let followed = self.net[at].follows().and_then(|id| snapshot.nodes.get(&id.into()));
                if let Some(replica) = followed.filter(|followed| !followed.is_primary()) {
                    self.connect(replica)?;
                }
                self.net.replicate(at, (*primary).into())
            }
            Step::Move(transfer) => {
                let (source, target) = (connect(self, &transfer.from)?, connect(self, &transfer.to)?);
                let replicas =
                    snapshot.nodes.values().filter(|node| node.in_sync() && node.follows() == Some(transfer.to));
                let replicas = replicas.map(|node| self.connect(node)).collect::<Result<_, _>>()?;
                moves.push(Move::new(transfer.clone(), source, target, replicas, &self.net));
                Ok(())
            }
            Step::Halt { from, to } => {
                let named = moves.iter_mut().filter(|one| (one.transfer.from, one.transfer.to) == (*from, *to));
                named.for_each(|one| one.halted = true);
                Ok(())
            }
            Step::Mark { from, to, slots } => self.net.mark(connect(self, from)?, slots, Mark::Migrating((*to).into())),
            Step::Clear { node, slots } => self.net.mark(connect(self, node)?, slots, Mark::Stable),
            Step::Discard { node, owner, slots } => {
                let (at, owner) = (connect(self, node)?, Id::from(*owner));
                let server = &self.net[at];
                let is_marked = slots.minus(&server.importing.values().collect()).is_empty();
                require(!server.has_received && is_marked, CHANGED)?;
                let state_ok = server.state_ok(self.net.settings, self.net.now);
                let uncredited = slots.minus(&server.rows.get(&owner).ok_or(CHANGED)?.slots);
                self.net.mark(at, &uncredited, Mark::Owner(owner))?;
                require(state_ok, CHANGED)?;
                (0..KEY_COUNT).filter(|&key| holds(slots, key)).for_each(|key| self.net[at].set(key, 0));
                self.goes_on(0.02)?;
                self.net.mark(at, slots, Mark::Stable)
            }
            Step::FailOver { from, to, mode: FailoverMode::Held } => self.hand_over(snapshot, *from, *to),
            Step::FailOver { from, to, mode } => {
                let reply = self.promote(snapshot, *from, *to, *mode);
                self.update_ledger();
                reply
            }
            Step::Forget { node, on } => {
                let forget = |viewer| {
                    let at = self.goes_on(0.02).and_then(|()| connect(self, viewer))?;
                    let planned_on = snapshot.nodes[viewer].view.peers.get(node).map(|peer| peer.slots.clone());
                    let no_more = |row: &Row| row.slots.minus(&planned_on.unwrap_or_default()).is_empty();
                    require(self.net[at].rows.get(&(*node).into()).is_none_or(no_more), CHANGED)?;
                    let was_heard = snapshot.nodes[viewer].view.peers.get(node).is_some_and(Peer::is_heard);
                    require(was_heard || !self.net[at].rows.get(&(*node).into()).is_some_and(Row::is_heard), CHANGED)?;
                    self.net.forget(at, (*node).into())
                };
                on.iter().map(forget).collect::<Vec<_>>().into_iter().collect()
            }
            Step::Reset { node } => {
                let at = connect(self, node)?;
                match self.net[at].follows().map(NodeId::from) {
                    Some(primary) if snapshot.nodes.contains_key(&primary) => {
                        let stream = self.net[connect(self, &primary)?].replication.stream;
                        let is_copy = self.net[at].in_sync() && self.net[at].replication.stream == stream;
                        require(snapshot.nodes[node].in_sync() || !is_copy, CHANGED)?;
                    }
                    Some(_) => {}
                    None => require(self.is_empty(at), CHANGED)?,
                }
                self.net.reset(at)
            }
            Step::Flush { node } => {
                let planned_on = &snapshot.nodes[node];
                let is_ours = |id| snapshot.record.get().is_some_and(|record| record.nodes.contains_key(id));
                for owner in
                    snapshot.nodes.values().filter(|one| is_ours(&one.id) && one.slots.overlaps(&planned_on.slots))
                {
                    self.connect(owner)?;
                }
                let at = connect(self, node)?;
                let has_no_more = self.net[at].slots().minus(&planned_on.slots).is_empty();
                require(self.net[at].own().epoch == planned_on.epoch && has_no_more, CHANGED)?;
                self.net.flush(at);
                self.goes_on(0.02)?;
                self.net.reset(at)
            }
            Step::Wipe { node } => {
                let at = connect(self, node)?;
                require(self.is_empty(at) && self.net[at].rows.len() == 1, CHANGED)?;
                self.net[at].left_on_disk = [0; KEY_COUNT];
                self.goes_on(0.02)?;
                self.net.reset(at)
            }
        }
    }

    fn is_empty(&self, at: At) -> bool {
        let server = &self.net[at];
        server.key_count() == 0 && server.slots().is_empty() && server.importing.is_empty()
    }

    /// Connects to a node, and checks that it is still that node, in the same role.
    pub(super) fn connect(&self, node: &Node) -> Result<At, &'static str> {
        let at = self.reach(port(&node.address)).map_err(|_| "it does not answer")?;
        let same = self.net[at].id == Id::from(node.id) && self.net[at].follows() == node.follows().map(Id::from);
        require(same, CHANGED).map(|()| at)
    }

    /// While there is trouble, any connection may break.
    pub(super) fn goes_on(&mut self, risk: f32) -> Reply {
        require(self.events_left == 0 || !self.net.chance(risk), "the connection broke")
    }
}
