//! The one way to hold a server's writes. `CLIENT PAUSE` is one switch for each server, and anybody's `CLIENT UNPAUSE`
//! ends it, so [precedence](super::precedence) sees to it that one actor at a time has a connection for it.

use std::time::Duration;

use redis::Cmd;
use tokio::sync::watch;
use tokio::time::Instant;

use super::{Connection, Error};

/// A hold on one server's writes. Writers wait, and are redirected if its role has changed by the end.
pub struct WriteHold {
    connection: Connection,
    /// Counted from when the command was sent, which is no later than when the server ran it.
    until: watch::Sender<Instant>,
}

impl WriteHold {
    /// It holds nothing yet. It exists first so that it can be released whatever becomes of the first command.
    pub fn on(connection: &Connection) -> Self {
        Self { connection: connection.clone(), until: watch::Sender::new(Instant::now()) }
    }

    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Holds the writes for `span` from now. They resume by themselves then, even if this process has died.
    pub async fn renew(&self, span: Duration) -> Result<(), Error> {
        let sent = Instant::now();
        self.connection.call::<()>(&Self::command(span)).await?;
        self.until.send_modify(|until| *until = (sent + span).max(*until));
        Ok(())
    }

    /// Until when the writes are certainly held.
    pub fn until(&self) -> Instant {
        *self.until.borrow()
    }

    pub async fn release(&self) -> Result<(), Error> {
        self.until.send_replace(Instant::now());
        self.connection.call(redis::cmd("CLIENT").arg("UNPAUSE")).await
    }

    /// For a hold that must begin with another command, before any client is served.
    pub(super) fn command(span: Duration) -> Cmd {
        redis::cmd("CLIENT").arg("PAUSE").arg(span.as_millis() as u64).arg("WRITE").take()
    }
}
