//! Transactions that take effect only while a session holds the lock.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::{Method, StatusCode};
use serde::Serialize;
use serde_json::{Value, json};

use super::client::{Reply, Request};
use super::stored::encode;
use super::{Error, Key, Session, Store};
use crate::model::Pulse;

impl Store {
    /// Like [`Self::write`], and only while the session holds the lock. Gives the new `ModifyIndex` if it wrote.
    pub async fn write_as_leader<T: Serialize>(
        &self,
        session: &Session,
        key: Key,
        value: &T,
        index: u64,
    ) -> Result<Option<u64>, Error> {
        let (key, value) = (self.path(key), BASE64_STANDARD.encode(encode(value)));
        let write = json!({ "Verb": "cas", "Key": key, "Value": value, "Index": index });
        let Some(reply) = self.fenced(session, &key, vec![write]).await? else { return Ok(None) };
        let written = reply.json::<Value>()?["Results"][1]["KV"]["ModifyIndex"].as_u64();
        written.map(Some).ok_or_else(|| reply.unexpected())
    }

    /// Writes the leader's sign of life, whatever the key held. Tells whether the session still holds the lock.
    pub async fn pulse(&self, session: &Session, pulse: &Pulse) -> Result<bool, Error> {
        let key = self.path(Key::Pulse);
        let write = json!({ "Verb": "set", "Key": key, "Value": BASE64_STANDARD.encode(encode(pulse)) });
        Ok(self.fenced(session, &key, vec![write]).await?.is_some())
    }

    /// Takes the lock from a session, if the pulse's `ModifyIndex` is still `index`. Tells whether it did. The lock is
    /// deleted, so no lock delay follows.
    pub async fn depose(&self, session: &Session, index: u64) -> Result<bool, Error> {
        let key = self.path(Key::Pulse);
        let check = json!({ "Verb": "check-index", "Key": key, "Index": index });
        let delete = json!({ "Verb": "delete", "Key": self.path(Key::Leader) });
        Ok(self.fenced(session, &key, vec![check, delete]).await?.is_some())
    }

    /// Gives `None` if a check failed.
    async fn fenced(&self, session: &Session, key: &str, operations: Vec<Value>) -> Result<Option<Reply>, Error> {
        let check = json!({ "Verb": "check-session", "Key": self.path(Key::Leader), "Session": session.id() });
        let all: Value = [check].into_iter().chain(operations).map(|operation| json!({ "KV": operation })).collect();
        let reply = self.client.send(key, Request::with_json(Method::PUT, "txn", &all)).await?;
        if reply.status != StatusCode::CONFLICT {
            return Ok(Some(reply));
        }
        match reply.unexpected() {
            denied @ Error::Denied { .. } => Err(denied),
            _ => Ok(None),
        }
    }
}
