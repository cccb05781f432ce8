//! The commands around `MIGRATE`: those that list and weigh keys, clear copies, and hand slots over.

use std::time::Duration;

use redis::{Cmd, Pipeline, Value};

use super::commands::cluster;
use super::connection::pipe;
use super::signs::calls;
use super::{Connection, Error, Fault, Mark, caller};
use crate::model::{NodeId, SlotSet};

/// A key above this size blocks the target for long enough to time out another source.
pub const LARGE_KEY: u64 = 4 << 20;
/// How long a key may block the source, several times what it takes on an idle machine.
const BLOCK_PER_MEBIBYTE: Duration = Duration::from_millis(100);
/// Assumed of a node that will not tell its own.
const SHORT_NODE_TIMEOUT: Duration = Duration::from_secs(5);

/// Commands that a node runs though no client uses it.
const UPKEEP: &str = "acl auth client cluster config exec function hello info memory migrate multi ping psync replconf \
                      restore-asking select watch";

fn for_clients(commandstats: &str) -> u64 {
    let is_upkeep = |name: &str| UPKEEP.split(' ').any(|command| name.split('|').next() == Some(command));
    calls(commandstats).filter(|(name, _)| !is_upkeep(name)).map(|(_, count)| count).fold(0, u64::saturating_add)
}

/// How long a `MIGRATE` of so many bytes may block its two ends.
pub fn blocking_time(bytes: u64) -> Duration {
    BLOCK_PER_MEBIBYTE * u32::try_from(bytes >> 20).unwrap_or(u32::MAX)
}

/// A key's name, which need not be text, and about how much memory it takes.
#[derive(Clone, Debug)]
pub struct Key {
    pub name: Vec<u8>,
    pub bytes: u64,
}

impl Connection {
    /// How many keys each slot holds.
    pub async fn count_keys(&self, slots: impl Iterator<Item = u16>) -> Result<Vec<(u16, u64)>, Error> {
        let slots: Vec<_> = slots.collect();
        let commands = pipe(slots.iter().map(|slot| cluster("COUNTKEYSINSLOT").arg(slot).take()));
        let counts = self.pipeline(&commands).await?.into_iter().map(|reply| self.decode(reply));
        slots.into_iter().zip(counts).map(|(slot, count)| Ok((slot, count?))).collect()
    }

    /// Those of the slots that hold a key.
    pub async fn filled(&self, slots: &SlotSet) -> Result<SlotSet, Error> {
        let counts = self.count_keys(slots.iter()).await?;
        Ok(counts.into_iter().filter(|(_, count)| *count > 0).map(|(slot, _)| slot).collect())
    }

    /// Whether the node can send so many bytes at once, and not be blocked for long enough to be failed over.
    pub async fn can_migrate(&self, bytes: u64) -> Result<bool, Error> {
        if bytes <= LARGE_KEY {
            return Ok(true);
        }
        let timeout = self.setting("cluster-node-timeout").await?.map(Duration::from_millis);
        Ok(blocking_time(bytes) <= timeout.unwrap_or(SHORT_NODE_TIMEOUT))
    }

    /// The databases beyond the first in which the node has keys, as Valkey allows in a cluster.
    pub async fn other_databases(&self) -> Result<Vec<u32>, Error> {
        let keyspace: String = self.call(redis::cmd("INFO").arg("keyspace")).await?;
        let numbers = keyspace.lines().filter_map(|line| line.strip_prefix("db")?.split_once(':')?.0.parse().ok());
        Ok(numbers.filter(|number| *number > 0).collect())
    }

    /// How many commands the node has run that are not those of agents and replicas.
    pub async fn commands_for_clients(&self) -> Result<u64, Error> {
        let stats: String = self.call(redis::cmd("INFO").arg("commandstats")).await?;
        Ok(for_clients(&stats))
    }

    /// How many of its clients may fail on an `ASK` that names a node which they do not know.
    pub async fn clients_lost_on_ask(&self) -> Result<usize, Error> {
        Ok(caller::lost_on_ask(&self.client_list().await?))
    }

    /// The names of up to so many keys of each slot.
    pub async fn list_keys(&self, limits: &[(u16, u64)]) -> Result<Vec<Vec<Vec<u8>>>, Error> {
        let commands = pipe(limits.iter().map(|(slot, limit)| cluster("GETKEYSINSLOT").arg(slot).arg(limit).take()));
        self.pipeline(&commands).await?.into_iter().map(|reply| self.decode(reply)).collect()
    }

    /// About how much memory each key takes, or `None` for one that this node does not hold.
    pub async fn weigh_keys(&self, names: impl Iterator<Item = &[u8]>) -> Result<Vec<Option<u64>>, Error> {
        // This runs for every key that moves, so nothing is left to grow.
        let mut commands = Pipeline::with_capacity(names.size_hint().0);
        for name in names {
            let mut command = Cmd::with_capacity(3, "MEMORYUSAGE".len() + name.len());
            command.arg("MEMORY").arg("USAGE").arg(name);
            commands.add_command(command);
        }
        let weigh = |reply| match reply {
            Value::ServerError(error) if error.code() == "ASK" => Ok(None),
            reply => self.decode(reply),
        };
        self.pipeline(&commands).await?.into_iter().map(weigh).collect()
    }

    /// The same for keys of a slot that this node imports.
    pub async fn weigh_imported(&self, names: Vec<Vec<u8>>) -> Result<Vec<Key>, Error> {
        let mut commands = redis::pipe();
        for name in &names {
            commands.cmd("ASKING").cmd("MEMORY").arg("USAGE").arg(name);
        }
        let sizes = self.pipeline(&commands).await?.into_iter().skip(1).step_by(2);
        let key = |(name, size)| Ok(Key { name, bytes: self.decode::<Option<u64>>(size)?.unwrap_or(0) });
        names.into_iter().zip(sizes).map(key).collect()
    }

    /// Takes the importing mark off each slot, and gives those that had keys at that moment. Redis 8.4 counts no keys
    /// in a slot without the mark, and on Valkey a client can get in between two commands.
    pub async fn stop_importing(&self, slots: &SlotSet) -> Result<SlotSet, Error> {
        let mut commands = redis::pipe();
        for slot in slots.iter() {
            let count = cluster("COUNTKEYSINSLOT").arg(slot).take();
            commands.add_command(count.clone()).add_command(Mark::Stable.command(slot)).add_command(count);
        }
        let mut filled = Vec::new();
        for (slot, replies) in slots.iter().zip(self.pipeline(&commands).await?.chunks(3)) {
            let (before, (), after): (u64, (), u64) = self.decode(Value::Array(replies.to_vec()))?;
            filled.extend((before > 0 || after > 0).then_some(slot));
        }
        Ok(filled.into_iter().collect())
    }

    /// The same connection, with the slot marked as importing for each of its pipelines and unmarked for clients.
    pub fn importing_unseen(&self, slot: u16, from: NodeId) -> Self {
        self.with_brackets(Mark::Importing(from).command(slot), Mark::Stable.command(slot))
    }

    /// Has this Redis stop serving a slot of its own and keep its keys, so that `other` can send it more. Its peers go
    /// on naming it as the owner.
    pub async fn disown(&self, slot: u16, other: NodeId) -> Result<(), Error> {
        let marks = [Mark::Stable, Mark::Owner(other), Mark::Importing(other)].map(|mark| mark.command(slot));
        self.at_once([cluster("DELSLOTS").arg(slot).take()].into_iter().chain(marks).collect()).await
    }

    /// Has this Redis serve slots again that it has [disowned](Self::disown), as migrating to `other`.
    pub async fn reown(&self, slots: &SlotSet, other: NodeId) -> Result<(), Error> {
        let listed: Vec<_> = slots.iter().collect();
        let claim = ["DELSLOTS", "ADDSLOTS"].map(|subcommand| cluster(subcommand).arg(&listed).take());
        self.at_once(claim.into_iter().chain(slots.iter().map(|slot| Mark::Migrating(other).command(slot))).collect())
            .await
    }

    /// Runs commands with no client's in between. A node that is out of memory queues no transaction, and gets them in
    /// one write instead.
    async fn at_once(&self, commands: Vec<Cmd>) -> Result<(), Error> {
        let transaction = pipe([redis::cmd("MULTI")].into_iter().chain(commands.clone()).chain([redis::cmd("EXEC")]));
        match self.all(&transaction).await {
            Err(Error { fault: Fault::Reply { code, .. }, .. }) if code == "OOM" => self.all(&pipe(commands)).await,
            outcome => outcome,
        }
    }

    /// Closes the connections on which other nodes send keys, so that nothing still on its way is restored later.
    pub async fn close_key_senders(&self) -> Result<(), Error> {
        let clients = self.client_list().await?;
        let mut commands = redis::pipe();
        for client in clients.lines() {
            let field = |name| caller::field(client, name).unwrap_or_default();
            // `MIGRATE` logs in and selects a database before its first key, which may be only partly here.
            let before_first_key = matches!(field("cmd="), "auth" | "select") && field("qbuf=") != "0";
            if field("cmd=") == "restore-asking" || before_first_key {
                commands.cmd("CLIENT").arg("KILL").arg("ID").arg(field("id="));
            }
        }
        self.all(&commands).await
    }

    /// Deletes keys from a slot that this node imports.
    pub async fn discard_copies(&self, names: impl Iterator<Item = &[u8]>) -> Result<(), Error> {
        let mut commands = redis::pipe();
        for name in names {
            commands.cmd("ASKING").cmd("UNLINK").arg(name);
        }
        self.all(&commands).await
    }

    /// Makes this Redis, whose ID is `own`, the owner of slots that it imports. Not for Valkey, where `SETSLOT` blocks.
    ///
    /// Closing an importing slot tells every node, and each then rewrites its nodes.conf. So all slots but the last
    /// lose their mark first, in a transaction that hides this from clients, and the news goes out once.
    pub async fn take_slots(&self, slots: &SlotSet, own: NodeId) -> Result<(), Error> {
        let (last, mut commands) = (slots.iter().last(), Pipeline::new());
        commands.cmd("MULTI").add_command(cluster("BUMPEPOCH"));
        for slot in slots.iter() {
            if Some(slot) != last {
                commands.add_command(Mark::Stable.command(slot));
            }
            commands.add_command(Mark::Owner(own).command(slot));
        }
        match self.all(commands.cmd("EXEC")).await {
            // A node that is out of memory queues nothing.
            Err(Error { fault: Fault::Reply { code, .. }, .. }) if code == "OOM" => {
                self.mark(slots, Mark::Owner(own)).await
            }
            outcome => outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_moves_own_commands_do_not_pass_for_those_of_clients() {
        let stats = "# Commandstats\r\ncmdstat_get:calls=7,usec=9\r\ncmdstat_memory|usage:calls=900,usec=9\r\n\
                     cmdstat_cluster:calls=40,usec=9\r\ncmdstat_xinfo|stream:calls=2,usec=9\r\n";
        assert_eq!(super::for_clients(stats), 9);
    }
}
