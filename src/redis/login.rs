//! Logs in to nodes, which get a new password at different times, and may have no users at all yet.

use super::{Connection, Connector, Error, Fault};
use crate::credentials::Secret;
use crate::credentials::users::DEFAULT_USER;
use crate::model::Address;

impl Connector {
    pub fn username(&self) -> &str {
        self.settings.username.as_deref().unwrap_or(DEFAULT_USER)
    }

    /// The user and password as they are now, if a login is configured.
    pub(super) fn login(&self) -> Result<Option<(&str, Secret)>, Fault> {
        let Some(path) = &self.settings.password_file else { return Ok(None) };
        Ok(Some((self.username(), Secret::read(path).map_err(Fault::PasswordFile)?)))
    }

    /// Has this connector and its clones try these passwords on a node that refuses the file's.
    pub fn fall_back_on(&self, passwords: Vec<Secret>) {
        self.fallbacks.send_replace(passwords);
    }

    /// Whether a node that answers this connector also takes commands from a client that has not logged in.
    pub async fn is_open(&self, address: &Address) -> Result<bool, Error> {
        if self.settings.password_file.is_none() {
            return Ok(true);
        }
        match self.open(address).await?.call::<()>(&redis::cmd("PING")).await {
            Err(Error { fault: Fault::Auth(_) | Fault::Permission(_), .. }) => Ok(false),
            reply => reply.map(|()| true),
        }
    }

    /// Logs in with just this password, and takes no name.
    pub async fn log_in_as(&self, address: &Address, user: &str, password: &Secret) -> Result<Connection, Error> {
        let connection = self.open(address).await?;
        connection.authenticate(user, password).await.map(|()| connection)
    }

    /// A node that refuses every password is used without one, if it lets anybody in.
    pub(super) async fn log_in(&self, address: &Address) -> Result<Connection, Error> {
        let mut connection = self.open(address).await?;
        let login = self.password_for(&connection).await?;
        connection.password = login.clone().unwrap_or_default();
        match (connection.go_by(self.caller()).await, login) {
            (Err(Error { fault: Fault::Auth(_) | Fault::Permission(_), .. }), Err(refusal)) => Err(refusal),
            (named, _) => named.map(|()| connection),
        }
    }

    /// The password that the node of this connection takes, with which it is then logged in; or the node's refusal.
    pub(super) async fn password_for(&self, connection: &Connection) -> Result<Result<Option<Secret>, Error>, Error> {
        let Some((user, first)) = self.login().map_err(|fault| connection.error(fault))? else { return Ok(Ok(None)) };
        if connection.password.as_ref() == Some(&first) {
            return Ok(Ok(Some(first)));
        }
        let mut others = self.fallbacks.borrow().clone().into_iter().filter(|other| *other != first);
        let mut password = first.clone();
        loop {
            match connection.authenticate(user, &password).await {
                Err(refusal @ Error { fault: Fault::Auth(_), .. }) => match others.next() {
                    Some(other) => password = other,
                    None => return Ok(Err(refusal)),
                },
                outcome => return outcome.map(|()| Ok(Some(password))),
            }
        }
    }
}

impl Connection {
    /// A refusal leaves the connection logged in as it was.
    async fn authenticate(&self, user: &str, password: &Secret) -> Result<(), Error> {
        self.call(redis::cmd("AUTH").arg(user).arg(password.expose())).await
    }
}
