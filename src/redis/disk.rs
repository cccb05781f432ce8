//! The commands that empty a node's disk, and whether the agent's user may run them.

use redis::Cmd;

use super::{Connection, Error, Fault};
use crate::model::Right;

impl Connection {
    /// Starts replacing the dump with what the node holds now.
    pub async fn start_snapshot(&self) -> Result<(), Error> {
        self.call(&redis::cmd("BGSAVE")).await
    }

    /// The same for the append-only file.
    pub async fn start_rewrite(&self) -> Result<(), Error> {
        self.call(&redis::cmd("BGREWRITEAOF")).await
    }

    /// Deletes every key, in every database, whatever the node's `cluster_state`.
    pub async fn flush(&self) -> Result<(), Error> {
        self.call(redis::cmd("FLUSHALL").arg("ASYNC")).await
    }

    /// Those of the rights that are denied or renamed away, of the ones that emptying this node's disk starts with.
    pub(super) async fn denied_disk_rights(
        &self,
        has_keys: bool,
        known: impl Fn(&Right) -> bool,
    ) -> Result<Vec<Right>, Error> {
        // `BGREWRITEAOF` takes no argument that could be invalid, so it is tried only where it would cost nothing.
        let tries: &[(Right, &[&str])] = match has_keys {
            true => &[(Right::Flushall, &["FLUSHALL", "-"])],
            false => &[(Right::Bgsave, &["BGSAVE", "-"]), (Right::Bgrewriteaof, &["BGREWRITEAOF"])],
        };
        let tries: Vec<_> = tries.iter().filter(|(right, _)| !known(right)).collect();
        if tries.is_empty() {
            return Ok(Vec::new());
        }
        // Rights are checked as commands are queued. `WATCH` lacks its key, so the server discards the transaction.
        let mut commands = redis::pipe();
        commands.cmd("MULTI");
        for (_, words) in &tries {
            commands.add_command(Cmd::new().arg(*words).take());
        }
        let replies = self.pipeline(commands.cmd("WATCH").cmd("EXEC")).await?.into_iter().skip(1);
        let is_denied = |reply| matches!(self.decode::<()>(reply), Err(Error { fault: Fault::Permission(_), .. }));
        Ok(tries
            .into_iter()
            .zip(replies)
            .filter_map(|((right, _), reply)| is_denied(reply).then_some(*right))
            .collect())
    }
}
