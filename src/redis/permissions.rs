//! Finds a missing permission at the start, rather than in the middle of a failover.

use super::connection::pipe;
use super::setup::command;
use super::{Connection, Error, Fault};

/// Each has the right number of arguments, so it reaches the ACL check, and one that is invalid, so it does nothing.
const HARMLESS: [&str; 18] = [
    "CLUSTER ADDSLOTS -",
    "CLUSTER DELSLOTS -",
    "CLUSTER SET-CONFIG-EPOCH -",
    "CLUSTER MEET - -",
    "CLUSTER REPLICATE -",
    "CLUSTER FAILOVER -",
    "CLUSTER FORGET -",
    "CLUSTER RESET -",
    "CLUSTER SETSLOT - -",
    "CLUSTER GETKEYSINSLOT - -",
    "CLUSTER COUNTKEYSINSLOT -",
    "CLIENT LIST -",
    "CLIENT KILL ID -",
    "CLIENT PAUSE -",
    "MEMORY USAGE key -",
    "MIGRATE - - key - - -",
    // What MIGRATE runs on the target, as the agent's user.
    "SELECT -",
    "RESTORE-ASKING key - -",
];

impl Connection {
    /// Whether `DEL` is renamed away. With no key it fails before the ACL check, and deletes nothing.
    pub async fn lacks_del(&self) -> bool {
        let reply = self.call::<()>(&redis::cmd("DEL")).await;
        matches!(reply, Err(Error { fault: Fault::Permission(detail), .. }) if detail.starts_with("unknown command"))
    }

    /// Fails with the commands that the agent's user may not run.
    pub async fn check_permissions(&self) -> Result<(), Error> {
        let denied: Vec<_> = std::iter::zip(HARMLESS, self.pipeline(&pipe(HARMLESS.map(command))).await?)
            .filter_map(|(line, reply)| match self.decode::<()>(reply).err()?.fault {
                Fault::Permission(_) => Some(line.split(" -").next()?.trim_end_matches(" key")),
                _ => None,
            })
            .collect();
        if denied.is_empty() {
            return Ok(());
        }
        Err(self.error(Fault::Permission(format!("the agent's user may not run {}", denied.join(", ")))))
    }
}
