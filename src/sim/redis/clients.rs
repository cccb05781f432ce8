//! The connections that the servers have taken.

use std::fmt::Write;
use std::time::Duration;

use tokio_util::sync::{CancellationToken, DropGuard};

use super::{At, Network};

pub type ClientId = u64;

pub struct Client {
    pub server: At,
    pub name: String,
    /// The commands since `MULTI`.
    pub queue: Option<Vec<Vec<String>>>,
    /// For the judge: the term of the leader that has read the server on it.
    pub term: u32,
    pub(super) last_command_at: Duration,
    /// A key, and what it held.
    pub(super) watched: Option<(usize, u64)>,
    pub(super) is_asking: bool,
    _closes: DropGuard,
}

impl Network {
    /// Takes a connection. The token tells when the server has closed it.
    pub fn accept(&mut self, server: At) -> (ClientId, CancellationToken) {
        let (closed, (name, queue, term, watched, is_asking)) = (CancellationToken::new(), Default::default());
        let (last_command_at, _closes) = (self.now, closed.clone().drop_guard());
        self.last_client += 1;
        let client = Client { server, name, queue, term, last_command_at, watched, is_asking, _closes };
        self.clients.insert(self.last_client, client);
        (self.last_client, closed)
    }

    pub fn close(&mut self, client: ClientId) {
        self.clients.remove(&client);
    }

    /// `CLIENT LIST`.
    pub fn client_list(&self, at: At) -> String {
        self.clients.iter().filter(|(_, client)| client.server == at).fold(String::new(), |mut list, (id, client)| {
            let idle = (self.now - client.last_command_at).as_secs();
            writeln!(list, "id={id} name={} idle={idle} flags=N qbuf=0 cmd=info", client.name).unwrap();
            list
        })
    }
}
