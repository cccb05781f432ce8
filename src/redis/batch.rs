//! `MIGRATE`, with the guard that holds the source's writes if its keys end in doubt.

use std::collections::HashMap;
use std::time::Duration;

use redis::{Cmd, Value};

use super::{Connection, Connector, Error, Fault, Key, WriteHold};
use crate::credentials::Secret;
use crate::model::Address;

/// Where a source sends keys, and how it logs in there.
pub struct Destination {
    address: Address,
    login: Option<(String, Secret)>,
    /// Valkey allows a cluster more than the first.
    pub database: u32,
}

/// Keys of one slot, and how to send them.
pub struct Shipment<'a> {
    pub keys: &'a [Key],
    pub to: &'a Destination,
    /// How long the source waits for the target.
    pub timeout: Duration,
    /// How long it holds writes if the last key does not leave.
    pub hold: Duration,
}

/// What came of one `MIGRATE`.
#[derive(Debug)]
pub enum Sent {
    /// None of the keys is on the source any more.
    Moved,
    /// The same, but the source is out of memory and would have held no writes.
    Unguarded,
    /// The last key was gone already, or was refused with this error. The source holds writes, for nothing.
    Held(Option<Error>),
    /// The target did not confirm them all. The source keeps the rest, of which the target may yet restore copies.
    /// The source holds writes, so that no client deletes a key and then finds its copy.
    InDoubt(Error),
}

/// A connection on which a batch may follow another that has no answer yet. The source closes it when it holds writes
/// for one, so no later batch runs then, even if the sender is gone.
#[derive(Clone)]
pub struct Line {
    connection: Connection,
    id: u64,
}

impl Connector {
    /// The node of `target` as a destination, which a source reaches at `address`. A `MIGRATE` whose login is refused
    /// may still leave copies there, so the password is one that the node has just taken, or none.
    pub async fn destination(&self, target: &Connection, address: &Address) -> Result<Destination, Error> {
        let password = self.password_for(target).await?.unwrap_or_default();
        Ok(Destination {
            address: address.clone(),
            database: 0,
            login: password.map(|password| (self.username().to_owned(), password)),
        })
    }

    /// Opens a line to the node of `first`. Gives `None` if `HELLO`, which tells a connection its ID, is renamed away.
    pub async fn line_beside(&self, first: &Connection) -> Result<Option<Line>, Error> {
        let connection = self.connect_one_beside(first).await?;
        let mut greeting: HashMap<String, Value> = match connection.call(redis::cmd("HELLO").arg(2)).await {
            Err(Error { fault: Fault::Reply { .. } | Fault::Permission(_), .. }) => return Ok(None),
            greeting => greeting?,
        };
        let id = connection.decode(greeting.remove("id").unwrap_or(Value::Nil))?;
        Ok(Some(Line { connection, id }))
    }
}

impl Shipment<'_> {
    fn command(&self) -> Cmd {
        let mut command = redis::cmd("MIGRATE");
        command.arg(self.to.address.host.as_str()).arg(self.to.address.port).arg("").arg(self.to.database);
        command.arg(self.timeout.as_millis() as u64).arg("REPLACE");
        if let Some((user, password)) = &self.to.login {
            command.arg("AUTH2").arg(user).arg(password.expose());
        }
        command.arg("KEYS");
        for key in self.keys {
            command.arg(&key.name);
        }
        command
    }
}

impl Line {
    pub async fn migrate(&self, shipment: Shipment<'_>) -> Result<Sent, Error> {
        self.connection.guarded(shipment, Some(self.closing())).await
    }

    /// Has the source close the line, and so drop the batches that it has not begun.
    pub async fn close_at(self, source: &Connection) -> Result<(), Error> {
        source.call(&self.closing()).await
    }

    fn closing(&self) -> Cmd {
        redis::cmd("CLIENT").arg(("KILL", "ID", self.id, "SKIPME", "no")).take()
    }
}

impl Connection {
    pub async fn migrate(&self, shipment: Shipment<'_>) -> Result<Sent, Error> {
        self.guarded(shipment, None).await
    }

    /// Clients that queued up behind a `MIGRATE` are served before any answer of ours could reach the source, so the
    /// hold travels with it, in a transaction that is called off when the last key leaves.
    async fn guarded(&self, shipment: Shipment<'_>, with_the_hold: Option<Cmd>) -> Result<Sent, Error> {
        let Some(last) = shipment.keys.last() else { return Ok(Sent::Moved) };
        let mut commands = redis::pipe();
        commands.cmd("WATCH").arg(&last.name).add_command(shipment.command());
        commands.cmd("MULTI").add_command(WriteHold::command(shipment.hold));
        with_the_hold.into_iter().for_each(|command| _ = commands.add_command(command));
        let replies = self.pipeline(commands.cmd("EXEC")).await?;
        let [_, migrate, _, pause, .., exec] = replies.as_slice() else {
            return Err(self.error(Fault::Unreadable("a pipeline's replies are incomplete".into())));
        };
        let refusal = match self.decode::<()>(migrate.clone()) {
            Err(error) if matches!(&error.fault, Fault::Reply { code, .. } if code == "IOERR") => {
                return Ok(Sent::InDoubt(error));
            }
            outcome => outcome.err(),
        };
        let mut faults = replies.iter().filter_map(|reply| self.decode::<()>(reply.clone()).err());
        let refusal = refusal.or_else(|| faults.find(|error| matches!(error.fault, Fault::Permission(_))));
        // Without the right to MULTI, the pause is not queued but run.
        if matches!(exec, Value::Array(_)) || *pause == Value::Okay {
            return Ok(Sent::Held(refusal));
        }
        refusal.map_or(Ok(if *exec == Value::Nil { Sent::Moved } else { Sent::Unguarded }), Err)
    }
}
