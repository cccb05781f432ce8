//! The commands that change a node's place in the cluster.

use std::net::SocketAddr;
use std::time::Duration;

use redis::Cmd;

use super::{Connection, Error, Fault, Nodes, WriteHold};
use crate::model::{NodeId, SlotSet, Version};

/// What `CLUSTER SETSLOT` can say of a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    Importing(NodeId),
    Migrating(NodeId),
    Owner(NodeId),
    Stable,
}

impl Mark {
    pub(super) fn command(self, slot: u16) -> Cmd {
        let (word, node) = match self {
            Self::Importing(node) => ("IMPORTING", Some(node)),
            Self::Migrating(node) => ("MIGRATING", Some(node)),
            Self::Owner(node) => ("NODE", Some(node)),
            Self::Stable => ("STABLE", None),
        };
        cluster("SETSLOT").arg(slot).arg(word).arg(node.map(|node| node.to_string())).take()
    }
}

/// What goes with a `CLUSTER FAILOVER TAKEOVER`.
pub struct Takeover<'a> {
    pub version: Version,
    /// Slots that the replica takes its primary to own, and must not claim.
    pub foreign: &'a SlotSet,
    pub marks: &'a [(SlotSet, Mark)],
    /// For how long its writes are held from that moment.
    pub hold: Option<Duration>,
}

pub(super) fn cluster(subcommand: &str) -> Cmd {
    redis::cmd("CLUSTER").arg(subcommand).take()
}

impl Connection {
    pub async fn meet(&self, peer: SocketAddr, bus_port: u16) -> Result<(), Error> {
        self.call(cluster("MEET").arg(peer.ip().to_string()).arg(peer.port()).arg(bus_port)).await
    }

    /// Allowed only on a node that knows no other and has no epoch yet.
    pub async fn set_epoch(&self, epoch: u64) -> Result<(), Error> {
        self.call(cluster("SET-CONFIG-EPOCH").arg(epoch)).await
    }

    /// Takes a new highest epoch, unless it has the highest already. Gives the one that it then has.
    pub async fn bump_epoch(&self) -> Result<u64, Error> {
        let reply: String = self.call(&cluster("BUMPEPOCH")).await?;
        let epoch = reply.split(' ').nth(1).and_then(|epoch| epoch.parse().ok());
        epoch.ok_or_else(|| self.error(Fault::Unreadable(format!("CLUSTER BUMPEPOCH answers {reply:.40?}"))))
    }

    /// Claims `slots`, after dropping from its view whoever owns `taken`, which are among them.
    pub async fn claim(&self, slots: &SlotSet, taken: &SlotSet) -> Result<(), Error> {
        let mut commands = redis::pipe();
        for (subcommand, slots) in [("DELSLOTS", taken), ("ADDSLOTS", slots)] {
            if !slots.is_empty() {
                commands.cmd("CLUSTER").arg(subcommand).arg(slots.iter().collect::<Vec<_>>());
            }
        }
        self.all(&commands).await
    }

    /// Marks the slots in one pipeline.
    pub async fn mark(&self, slots: &SlotSet, mark: Mark) -> Result<(), Error> {
        let mut commands = redis::pipe();
        for slot in slots.iter() {
            commands.add_command(mark.command(slot));
        }
        self.all(&commands).await
    }

    pub async fn replicate(&self, primary: NodeId) -> Result<(), Error> {
        self.call(cluster("REPLICATE").arg(primary.to_string())).await
    }

    /// Makes this primary a replica of another and a primary again, with that one's slots. It judges its `cluster_state`
    /// after the first reply, so the two commands cannot go together.
    pub async fn pass_through_replica(&self, of: NodeId) -> Result<(), Error> {
        self.replicate(of).await?;
        self.call(cluster("FAILOVER").arg("TAKEOVER")).await
    }

    /// Asks this replica to hold an election without its primary. The reply says only that it will try.
    pub async fn force_election(&self) -> Result<(), Error> {
        self.call(cluster("FAILOVER").arg("FORCE")).await
    }

    /// Makes this replica a primary, unelected, and reads it in the same write. No client finds it one with the `foreign`
    /// slots, or without the `marks`. `EXEC` undoes nothing when a command fails, so only that reading tells what was done.
    pub async fn take_over(
        &self,
        Takeover { version, foreign, marks, hold }: Takeover<'_>,
    ) -> Result<(Nodes, Option<Error>), Error> {
        let mut changes = vec![cluster("FAILOVER").arg("TAKEOVER").take()];
        if !foreign.is_empty() {
            let position = usize::from(version.claims_slots_by_its_keys());
            changes.insert(position, cluster("DELSLOTS").arg(foreign.iter().collect::<Vec<_>>()).take());
        }
        changes.extend(marks.iter().flat_map(|(slots, mark)| slots.iter().map(|slot| mark.command(slot))));
        // A node that is out of memory queues no transaction, so there is one only where it is needed.
        let is_transaction = changes.len() > 1;
        changes.extend(hold.map(WriteHold::command));
        if is_transaction {
            changes.insert(0, redis::cmd("MULTI"));
            changes.push(redis::cmd("EXEC"));
        }

        let mut commands = redis::pipe();
        changes.into_iter().chain([cluster("NODES")]).for_each(|command| _ = commands.add_command(command));
        let mut replies = self.pipeline(&commands).await?;
        let nodes = self.read_nodes(replies.pop().unwrap_or(redis::Value::Nil))?;
        Ok((nodes, replies.into_iter().find_map(|reply| self.decode::<()>(reply).err())))
    }

    /// Drops a node from this one's view. It is fine if gossip was quicker.
    pub async fn forget(&self, node: NodeId) -> Result<(), Error> {
        match self.call(cluster("FORGET").arg(node.to_string())).await {
            Err(Error { fault: Fault::Reply { detail, .. }, .. }) if detail.starts_with("Unknown node") => Ok(()),
            other => other,
        }
    }

    /// A hard reset: the new ID is one that no peer remembers or bans. Redis refuses it on a primary with keys.
    pub async fn reset(&self) -> Result<(), Error> {
        self.call(cluster("RESET").arg("HARD")).await
    }
}
