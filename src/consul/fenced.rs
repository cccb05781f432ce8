//! Transactions that take effect only while a session holds a lock.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use super::client::{Reply, Request};
use super::{Client, Error, Session};

/// A lock's key, and the session that must hold it.
type Fence<'a> = (&'a str, &'a Session);

impl Client {
    /// Writes the key if its `ModifyIndex` is still `index`. Gives the new one if it wrote.
    pub(super) async fn put_fenced(
        &self,
        fence: Fence<'_>,
        key: &str,
        value: &[u8],
        index: u64,
    ) -> Result<Option<u64>, Error> {
        let write = json!({ "Verb": "cas", "Key": key, "Value": BASE64_STANDARD.encode(value), "Index": index });
        let Some(reply) = self.fenced(fence, key, [write]).await? else { return Ok(None) };
        let written = reply.json::<Value>()?["Results"][1]["KV"]["ModifyIndex"].as_u64();
        written.map(Some).ok_or_else(|| reply.unexpected())
    }

    /// Writes the key, and tells whether it did.
    pub(super) async fn set_fenced(&self, fence: Fence<'_>, key: &str, value: &[u8]) -> Result<bool, Error> {
        let write = json!({ "Verb": "set", "Key": key, "Value": BASE64_STANDARD.encode(value) });
        Ok(self.fenced(fence, key, [write]).await?.is_some())
    }

    /// Deletes the lock if the `ModifyIndex` of `key` is still `index`, and tells whether it did. No lock delay follows.
    pub(super) async fn break_lock(&self, fence: Fence<'_>, key: &str, index: u64) -> Result<bool, Error> {
        let check = json!({ "Verb": "check-index", "Key": key, "Index": index });
        Ok(self.fenced(fence, key, [check, json!({ "Verb": "delete", "Key": fence.0 })]).await?.is_some())
    }

    /// Gives `None` if a check failed.
    async fn fenced<const N: usize>(
        &self,
        (lock, session): Fence<'_>,
        key: &str,
        operations: [Value; N],
    ) -> Result<Option<Reply>, Error> {
        let check = json!({ "Verb": "check-session", "Key": lock, "Session": session.id() });
        let all: Value = [check].into_iter().chain(operations).map(|operation| json!({ "KV": operation })).collect();
        let request = Request { body: all.to_string().into(), ..Request::new(Method::PUT, "txn".into()) };
        let reply = self.send(key, request).await?;
        if reply.status != StatusCode::CONFLICT {
            return Ok(Some(reply));
        }
        match reply.unexpected() {
            denied @ Error::Denied { .. } => Err(denied),
            _ => Ok(None),
        }
    }
}
