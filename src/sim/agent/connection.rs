//! An agent's connections to servers.

use std::sync::Arc;

use super::Process;
use crate::sim::redis::{At, ClientId, Port};

/// One connection from an agent to a server.
pub struct Connection {
    pub from: Arc<Process>,
    pub to: At,
    pub client: ClientId,
    pub port: Port,
}

/// What a connection is for, by its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionKind {
    Leading,
    Moving,
    FailingOver,
    Reading,
}
