//! Finds a missing permission at the start, rather than in the middle of a failover.

use super::connection::pipe;
use super::setup::command;
use super::{Connection, Error, Fault, harmless};

impl Connection {
    /// Whether `DEL` is renamed away. With no key it fails before the ACL check, and deletes nothing.
    pub async fn lacks_del(&self) -> bool {
        let reply = self.call::<()>(&redis::cmd("DEL")).await;
        matches!(reply, Err(Error { fault: Fault::Permission(detail), .. }) if detail.starts_with("unknown command"))
    }

    /// Fails with the commands that the agent's user may not run.
    pub async fn check_permissions(&self) -> Result<(), Error> {
        let denied = self.denied(&harmless::STEPS).await?;
        if denied.is_empty() {
            return Ok(());
        }
        Err(self.error(Fault::Permission(format!("the agent's user may not run {}", denied.join(", ")))))
    }

    /// The names of those of the [harmless] commands that this connection's user may not run.
    pub async fn denied(&self, commands: &[&'static str]) -> Result<Vec<&'static str>, Error> {
        let replies = self.pipeline(&pipe(commands.iter().copied().map(command))).await?;
        let denied =
            std::iter::zip(commands, replies).filter_map(|(line, reply)| match self.decode::<()>(reply).err()?.fault {
                Fault::Permission(_) => {
                    Some(line.trim_end_matches(|letter: char| !letter.is_ascii_uppercase()).split(" -").next()?)
                }
                _ => None,
            });
        Ok(denied.collect())
    }
}
