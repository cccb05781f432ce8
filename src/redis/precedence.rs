//! One actor at a node. A connection that may change it takes its name first and looks at the others afterwards, so of
//! two that arrive together at least one sees the other.

use super::caller::{self, Client, Clients};
use super::{Caller, Connection, Error, Fault, Term};
use crate::timing::ABANDONED;

impl Connection {
    /// Gives the connection a name.
    pub async fn go_by(&self, caller: &Caller) -> Result<(), Error> {
        self.call(redis::cmd("CLIENT").arg("SETNAME").arg(caller.to_string())).await
    }

    /// The connections to this node. The cost grows with their number.
    pub async fn clients(&self) -> Result<Clients, Error> {
        Ok(Clients::read(&self.client_list().await?))
    }

    /// The clients, subscribers too, that act as the user `default`: the host of each, and its name if it has one.
    pub async fn anonymous_clients(&self) -> Result<Vec<(String, Option<String>)>, Error> {
        let subscribers: String = self.call(redis::cmd("CLIENT").arg(("LIST", "TYPE", "pubsub"))).await?;
        Ok(caller::anonymous(&(self.client_list().await? + &subscribers)))
    }

    pub(super) async fn client_list(&self) -> Result<String, Error> {
        self.call(redis::cmd("CLIENT").arg("LIST").arg("TYPE").arg("normal")).await
    }

    /// Closes the subscribers' connections. Outside the cluster they would hear nothing, and not know it.
    pub async fn close_subscribers(&self) -> Result<(), Error> {
        self.call(redis::cmd("CLIENT").arg("KILL").arg("TYPE").arg("pubsub")).await
    }

    /// Has a replica connect to its primary anew.
    pub async fn close_link_to_primary(&self) -> Result<(), Error> {
        self.call(redis::cmd("CLIENT").arg("KILL").arg("TYPE").arg("master")).await
    }

    /// Closes every connection but attache's.
    pub async fn close_clients(&self) -> Result<(), Error> {
        let mut commands = redis::pipe();
        caller::other_client_ids(&self.client_list().await?)
            .for_each(|id| _ = commands.cmd("CLIENT").arg(("KILL", "ID", id)));
        self.all(&commands).await?;
        self.close_subscribers().await
    }

    /// Closes the connections that `me` goes before, and fails if another goes before it: a later leader goes before an
    /// earlier one, and a failover before a move and before a second failover. A backup goes last, since its
    /// `CLIENT UNPAUSE` would end the hold of either.
    pub(super) async fn take_precedence(&self, me: &Caller, term: Option<Term>) -> Result<(), Error> {
        let is_failover = matches!(me, Caller::Failover(..));
        let is_backup = matches!(me, Caller::Backup(_));
        if term.is_none() && !is_failover && !is_backup {
            return Ok(());
        }
        let mut others = self.clients().await?.ours;
        others.retain(|other| other.caller != *me && other.caller.cluster() == me.cluster());
        if term.is_some() && others.iter().any(|other| other.caller.term() > term) && !self.confirm_lease().await {
            return Err(self.error(Fault::LeaseEnded));
        }
        let mut commands = redis::pipe();
        for Client { id, caller, idle } in others {
            let is_closed = match caller {
                Caller::Failover(..) if is_backup => return Err(self.error(Fault::FailingOver)),
                Caller::Mover(..) if is_backup => return Err(self.error(Fault::Moving)),
                Caller::Backup(_) => !matches!(me, Caller::Leader(..)),
                Caller::Failover(..) if matches!(me, Caller::Leader(..)) => false,
                Caller::Failover(..) if idle < ABANDONED => return Err(self.error(Fault::FailingOver)),
                Caller::Failover(..) => true,
                Caller::Mover(..) if is_failover => true,
                _ => term.is_some() && caller.term().is_some() && caller.term() != term,
            };
            if is_closed {
                commands.cmd("CLIENT").arg("KILL").arg("ID").arg(id);
            }
        }
        self.all(&commands).await
    }
}
