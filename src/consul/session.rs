//! Sessions, which tie a roster entry and the lock to a living agent.

use consulrs::api::session::requests::{CreateSessionRequest, DeleteSessionRequest, RenewSessionRequest};
use consulrs::api::session::responses::CreateSessionResponse;
use reqwest::StatusCode;

use super::client::Request;
use super::{Client, Error};
use crate::credentials::Secret;
use crate::timing::SESSION_TTL;

/// A session's ID. Whoever has it can end the session, so it is not printed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Session(Secret);

impl Session {
    pub(super) fn from_id(id: String) -> Self {
        Self(Secret::new(&id))
    }

    pub(super) fn id(&self) -> &str {
        self.0.expose()
    }
}

impl Client {
    /// Starts a session whose keys are deleted when it ends.
    pub async fn create_session(&self, name: &str) -> Result<Session, Error> {
        let endpoint = CreateSessionRequest {
            name: Some(name.to_owned()),
            ttl: Some(format!("{}s", SESSION_TTL.as_secs())),
            behavior: Some("delete".into()),
            // Time for a leader whose session was destroyed under it to hear of that.
            lock_delay: Some("1s".into()),
            // Tied to the node's health, the session would end with any blip of Consul's gossip.
            node_checks: Some(Vec::new()),
            ..Default::default()
        };
        let reply = self.send("sessions", Request::of(&endpoint)).await;
        match reply.and_then(|reply| reply.json::<CreateSessionResponse>()) {
            Err(Error::Unexpected { address, cause, .. }) if cause.contains("Invalid Session TTL") => {
                Err(Error::SessionTtl { address, cause })
            }
            created => Ok(Session::from_id(created?.id)),
        }
    }

    /// Renews a session, and tells whether it still exists.
    pub async fn renew_session(&self, session: &Session) -> Result<bool, Error> {
        let endpoint = RenewSessionRequest { uuid: session.id().to_owned(), ..Default::default() };
        Ok(self.send("sessions", Request::of(&endpoint)).await?.status != StatusCode::NOT_FOUND)
    }

    pub async fn destroy_session(&self, session: &Session) -> Result<(), Error> {
        let endpoint = DeleteSessionRequest { uuid: session.id().to_owned(), ..Default::default() };
        self.send("sessions", Request::of(&endpoint)).await.map(drop)
    }
}
