//! What is so of the servers, whatever any of them or the leader believes.

use super::ledger::is_replaced;
use crate::model::{Absence, Balance, Member, NodeId, SLOT_COUNT, SlotSet};
use crate::sim::redis::{At, Id, Life, Port, address};
use crate::sim::world::World;

impl World {
    pub fn is_up(&self, at: At) -> bool {
        self.net[at].life == Life::Running
    }

    pub fn replicas_of(&self, primary: Id) -> Vec<At> {
        let follows = |&at: &At| self.is_up(at) && self.net[at].follows() == Some(primary);
        self.ours().into_iter().filter(follows).filter(|&at| self.is_known(at)).collect()
    }

    /// The running allocations of a server's shard, its own included.
    pub fn shard_of(&self, at: At) -> Vec<At> {
        let shard = |at: At| self.net[at].follows().unwrap_or(self.net[at].id);
        self.running()
            .into_iter()
            .filter(|&other| shard(other) == shard(at) && !self.allocations[other].stranger)
            .collect()
    }

    /// A replica that was forgotten can win no election, and is no copy to count on.
    pub fn is_known(&self, at: At) -> bool {
        let knows = |other: At| {
            self.reach(self.net[other].port) == Ok(other) && self.net[other].rows.contains_key(&self.net[at].id)
        };
        self.ours().into_iter().any(|other| other != at && knows(other) && self.is_owner(other))
    }

    /// It is of a second cluster, of which a restored record names nothing.
    pub fn is_disowned(&self, at: At) -> bool {
        let is_unnamed = |named: &Vec<NodeId>| self.net[at].rows.keys().all(|id| !named.contains(&(*id).into()));
        self.founders.len() > 1 && self.restored.as_ref().is_some_and(is_unnamed)
    }

    /// A restored record does not name it, but names an earlier node that runs, and so keeps it from being adopted.
    pub fn is_crowded_out(&self, at: At, accepted: &[At]) -> bool {
        let is_named = |at: At| self.restored.as_ref().is_some_and(|named| named.contains(&self.net[at].id.into()));
        !is_named(at) && accepted.iter().any(|&other| is_named(other) && self.net[other].life == Life::Running)
    }

    /// The server that answers on a port, or why none does.
    pub fn reach(&self, port: Port) -> Result<At, Absence> {
        let at = self.net.listener(port).ok_or(Absence::Refused)?;
        match &self.allocations[at] {
            _ if self.net[at].life == Life::Paused => Err(Absence::Silent),
            allocation if allocation.barred => Err(Absence::Barred),
            allocation if allocation.loading => Err(Absence::Loading),
            _ => Ok(at),
        }
    }

    /// The roster's entry for a server's address.
    pub fn member(&self, at: At) -> Option<&Member> {
        let own = address(self.net[at].port);
        self.consul.members().rfind(|member| member.address == own)
    }

    /// A copy of a node's data folder runs beside the node.
    pub fn has_twins(&self) -> bool {
        self.ours().into_iter().any(|at| self.is_twin(at))
    }

    pub fn is_twin(&self, at: At) -> bool {
        self.net.find(self.net[at].id) != Some(at)
    }

    /// It claims slots, and has not been succeeded.
    pub fn is_owner(&self, at: At) -> bool {
        !self.net[at].slots().is_empty() && !is_replaced(&self.net, &self.ours(), self.net[at].id)
    }

    /// A primary and its replicas that are in sync.
    pub fn copies(&self, primary: At) -> usize {
        1 + self.replicas_of(self.net[primary].id).into_iter().filter(|&at| self.net[at].in_sync()).count()
    }

    /// Only the record knows of a reset, so one that is lost or restored excuses the files that it would have listed.
    fn has_old_files(&self, at: At) -> bool {
        self.net[at].left_on_disk.iter().any(|value| *value > 0) && self.restored.is_none()
    }

    fn has_its_share_of_the_data(&self, slots: &SlotSet, primaries: usize) -> bool {
        let mean = self.sizes.of(&SlotSet::all()).bytes as f64 / primaries as f64;
        (self.sizes.of(slots).bytes as f64 / mean - 1.0).abs() < 0.101
    }

    /// Whether the servers are as the operator asks, and if not, why.
    pub fn is_converged(&self) -> Result<(), String> {
        let net = &self.net;
        let (members, outsiders): (Vec<_>, Vec<_>) =
            self.ours().into_iter().partition(|&at| net[at].rows.len() > 1 || !net[at].slots().is_empty());
        let (primaries, replicas): (Vec<At>, Vec<At>) = members.iter().partition(|&&at| net[at].is_primary());
        let fail = |at: At, what: &str| Err(format!("{:?} {what}", net[at].id));
        if (primaries.len(), replicas.len()) != (self.spec.primaries, self.spec.replicas) {
            return Err(format!("the servers form {}+{}", primaries.len(), replicas.len()));
        }
        let even = |share, total: usize| (total / primaries.len()..=total.div_ceil(primaries.len())).contains(&share);
        for &at in &primaries {
            let is_even = match self.spec.balance {
                Balance::Slots => even(net[at].slots().len(), SLOT_COUNT),
                Balance::Memory => self.has_its_share_of_the_data(net[at].slots(), primaries.len()),
            };
            if !is_even || net[at].has_marks() {
                return fail(at, "has uneven or open slots");
            } else if !even(self.copies(at) - 1, replicas.len()) {
                return fail(at, "lacks its share of replicas in sync");
            }
        }
        for &at in &members {
            let agrees = |&other: &At| {
                let (own, row) = (net[other].own(), net[at].rows.get(&net[other].id));
                row.is_some_and(|row| (&row.slots, row.follows, row.port) == (&own.slots, own.follows, own.port))
            };
            if net[at].rows.len() != members.len() || !members.iter().all(agrees) {
                return fail(at, "disagrees with the others");
            } else if !self.is_up(at) || !net[at].state_ok(net.settings, net.now) {
                return fail(at, "is not ok");
            } else if !net[at].is_primary() && !net[at].in_sync() {
                return fail(at, "is not in sync");
            }
        }
        let claimed: SlotSet = primaries.iter().map(|&at| net[at].slots()).collect();
        if claimed != SlotSet::all() {
            return Err("some slots have no owner".into());
        }
        if let Some(&at) = outsiders.iter().chain(&members).find(|&&at| self.has_old_files(at)) {
            return fail(at, "has keys from before its reset on its disk");
        }
        outsiders.into_iter().find(|&at| net[at].key_count() > 0).map_or(Ok(()), |at| fail(at, "is outside, with keys"))
    }
}
