//! Reads, watches and writes raw keys.

use std::time::Duration;

use consulrs::api::kv::common::KVPair;
use consulrs::api::kv::requests::{DeleteKeyRequest, ReadKeyRequest, ReadKeysRequest, SetKeyRequest};
use reqwest::StatusCode;

use super::client::Request;
use super::{Client, Error, Session};

/// A restore of Consul takes its index back, and a query that waits for a higher one then sees no change until this ends.
const WAIT: Duration = Duration::from_secs(10);

/// One key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: String,
    pub value: Vec<u8>,
    pub create_index: u64,
    pub modify_index: u64,
    /// The session that holds it.
    pub session: Option<Session>,
}

/// The result of a read.
#[derive(Clone, Debug, Default)]
pub struct Listing {
    /// Pass it as `after` to wait for the next change. Never 0.
    pub index: u64,
    pub entries: Vec<Entry>,
}

impl Client {
    /// Reads one key. Unless `after` is 0, it first waits for a change, for up to 10 s.
    pub async fn get(&self, key: &str, after: u64) -> Result<Listing, Error> {
        self.read(key, Request::of(&ReadKeyRequest { key: key.to_owned(), ..Default::default() }), after).await
    }

    /// Waits like [`Self::get`], and gives just the index of the keys under a prefix. Consul answers a query that has
    /// waited in vain with all its values, so this asks for none.
    pub async fn next_index(&self, prefix: &str, after: u64) -> Result<u64, Error> {
        let endpoint = ReadKeysRequest { key: prefix.to_owned(), keys: true, ..Default::default() };
        let reply = self.send(prefix, waiting(Request::of(&endpoint), after)).await?;
        Ok(reply.index.ok_or_else(|| reply.unexpected())?.max(1))
    }

    /// Reads one key from a server that has just made sure that it still leads Consul.
    pub async fn get_consistently(&self, key: &str) -> Result<Listing, Error> {
        let mut request = Request::of(&ReadKeyRequest { key: key.to_owned(), ..Default::default() });
        request.query.push(("consistent".into(), String::new()));
        self.read(key, request, 0).await
    }

    /// Reads all keys under a prefix, like [`Self::get`]. Keys that the token may not read are left out in silence.
    pub async fn list(&self, prefix: &str, after: u64) -> Result<Listing, Error> {
        let endpoint = ReadKeyRequest { key: prefix.to_owned(), recurse: Some(true), ..Default::default() };
        self.read(prefix, Request::of(&endpoint), after).await
    }

    /// The names of all keys under a prefix.
    pub async fn names(&self, prefix: &str) -> Result<Vec<String>, Error> {
        let endpoint = ReadKeysRequest { key: prefix.to_owned(), keys: true, ..Default::default() };
        let reply = self.send(prefix, Request::of(&endpoint)).await?;
        if reply.status == StatusCode::NOT_FOUND { Ok(Vec::new()) } else { reply.json() }
    }

    /// Writes the key if its `ModifyIndex` is still `index` (0: if it does not exist). Tells whether it did.
    pub async fn put_if(&self, key: &str, value: Vec<u8>, index: u64) -> Result<bool, Error> {
        self.put(SetKeyRequest { key: key.to_owned(), value, cas: Some(index), ..Default::default() }).await
    }

    /// Deletes the key if its `ModifyIndex` is still `index`. Tells whether it did.
    pub async fn delete_if(&self, key: &str, index: u64) -> Result<bool, Error> {
        let endpoint = DeleteKeyRequest { key: key.to_owned(), cas: Some(index), ..Default::default() };
        self.send(key, Request::of(&endpoint)).await?.json()
    }

    /// Writes the key and binds it to the session, unless another holds it. Tells whether it did.
    pub async fn acquire(&self, key: &str, value: Vec<u8>, session: &Session) -> Result<bool, Error> {
        let acquire = Some(session.id().to_owned());
        let taken = self.put(SetKeyRequest { key: key.to_owned(), value, acquire, ..Default::default() }).await;
        match taken {
            Err(Error::Unexpected { cause, .. }) if cause.contains("invalid session") => Ok(false),
            other => other,
        }
    }

    /// Frees the key at once. When a session merely ends, Consul keeps its keys from others for the lock delay.
    pub async fn release(&self, key: &str, session: &Session) -> Result<(), Error> {
        let release = Some(session.id().to_owned());
        self.put(SetKeyRequest { key: key.to_owned(), release, ..Default::default() }).await.map(drop)
    }

    async fn put(&self, endpoint: SetKeyRequest) -> Result<bool, Error> {
        self.send(&endpoint.key, Request::of(&endpoint)).await?.json()
    }

    async fn read(&self, key: &str, request: Request, after: u64) -> Result<Listing, Error> {
        let reply = self.send(key, waiting(request, after)).await?;
        // A 404 without an index comes from something that is not Consul, and must not pass for a missing key.
        let index = reply.index.ok_or_else(|| reply.unexpected())?.max(1);
        let pairs: Vec<KVPair> = if reply.status == StatusCode::NOT_FOUND { Vec::new() } else { reply.json()? };
        let entry = |pair: KVPair| {
            let value = pair.value.map_or(Ok(Vec::new()), TryInto::try_into).map_err(|_| reply.unexpected())?;
            let KVPair { key, create_index, modify_index, session, .. } = pair;
            let session = session.filter(|id| !id.is_empty()).map(Session::from_id);
            Ok(Entry { key, value, create_index, modify_index, session })
        };
        Ok(Listing { index, entries: pairs.into_iter().map(entry).collect::<Result<_, Error>>()? })
    }
}

fn waiting(mut request: Request, after: u64) -> Request {
    if after > 0 {
        request.wait = WAIT;
        request.query.extend([("index".into(), after.to_string()), ("wait".into(), format!("{}s", WAIT.as_secs()))]);
    }
    request
}
