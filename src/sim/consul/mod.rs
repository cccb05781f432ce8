//! A model of Consul: keys, blocking queries, transactions, and sessions that expire.

pub mod api;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::agent::{CLUSTER, Process};
use crate::environment::simulated::Response;
use crate::model::{Member, Record};

/// A session's TTL. Consul takes up to twice as long to end the session.
pub const TTL: Duration = Duration::from_secs(10);
const LOCK_DELAY: Duration = Duration::from_secs(1);

pub const SCALING: &str = "scaling";
pub const PAUSED: &str = "attache/paused";
pub const REQUEST: &str = "attache/request";
pub const STATUS: &str = "attache/status";
const RECORD: &str = "attache/record";
const LEADER: &str = "attache/leader";
const MEMBERS: &str = "attache/members/";

type Session = u32;

#[derive(Clone, Debug)]
struct Entry {
    /// In base64.
    value: Arc<str>,
    created: u64,
    modified: u64,
    session: Option<Session>,
}

/// The keys. A backup is a copy of this.
#[derive(Clone, Debug, Default)]
pub struct Store {
    entries: BTreeMap<String, Entry>,
    /// The index at which each key that is gone was deleted.
    graves: BTreeMap<String, u64>,
    /// Our cluster's, as they were last written.
    record: Option<Record>,
    members: BTreeMap<Session, Member>,
}

impl Store {
    pub fn record(&self) -> Option<&Record> {
        self.record.as_ref()
    }

    /// One of our cluster's values.
    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&BASE64_STANDARD.decode(&*self.entries.get(&path(name))?.value).ok()?).ok()
    }

    /// Its `ModifyIndex`, or 0.
    pub fn index(&self, name: &str) -> u64 {
        self.index_of(&path(name))
    }

    fn index_of(&self, key: &str) -> u64 {
        self.entries.get(key).map_or(0, |entry| entry.modified)
    }

    fn holder(&self, key: &str) -> Option<Session> {
        self.entries.get(key)?.session
    }

    /// The index of a read, and what it finds.
    fn find<'a>(&'a self, key: &'a str, is_prefix: bool) -> (u64, Vec<(&'a String, &'a Entry)>) {
        let is_meant = move |other: &String| if is_prefix { other.starts_with(key) } else { other == key };
        let from = (std::ops::Bound::Included(key), std::ops::Bound::Unbounded);
        let found: Vec<_> = self.entries.range::<str, _>(from).take_while(|(other, _)| is_meant(other)).collect();
        let graves = self.graves.range::<str, _>(from).take_while(|(other, _)| is_meant(other));
        (found.iter().map(|(_, entry)| entry.modified).chain(graves.map(|(_, at)| *at)).max().unwrap_or(1), found)
    }
}

fn path(name: &str) -> String {
    format!("service/{CLUSTER}/{name}")
}

#[derive(Default)]
pub struct Consul {
    pub store: Store,
    /// How often our cluster's lock has been taken.
    pub terms: u32,
    pub elected_at: Duration,
    pub roster_changed_at: Duration,
    down_until: Option<Duration>,
    /// When each expires.
    sessions: BTreeMap<Session, Duration>,
    /// Until when nobody can take each key whose session has ended.
    delays: BTreeMap<String, Duration>,
    last_session: Session,
    index: u64,
    now: Duration,
    changes: watch::Sender<()>,
}

fn reply(status: u16, body: impl ToString) -> Response {
    Response { status, index: 1, body: body.to_string().into_bytes() }
}

impl Consul {
    pub fn is_up(&self) -> bool {
        self.down_until.is_none()
    }

    pub fn is_led(&self) -> bool {
        self.store.holder(&path(LEADER)).is_some()
    }

    pub fn stop(&mut self, until: Duration) {
        self.down_until = Some(until);
        self.changes.send_replace(());
    }

    pub fn write_spec(&mut self, cluster: &str, text: &str) {
        self.put(&format!("service/{cluster}/{SCALING}"), text.as_bytes(), None);
    }

    /// Writes one of our cluster's values, as a command does.
    pub fn write(&mut self, name: &str, value: &impl Serialize) {
        let mut value = serde_json::to_value(value).unwrap();
        value["version"] = 1.into();
        self.put(&path(name), value.to_string().as_bytes(), None);
    }

    /// Deletes one of our cluster's keys, and tells whether it was there.
    pub fn remove(&mut self, name: &str) -> bool {
        self.delete(&path(name))
    }

    /// The roster, the oldest entry first.
    pub fn members(&self) -> impl DoubleEndedIterator<Item = &Member> {
        self.store.members.values()
    }

    /// Ends the sessions of the members that are `chosen`.
    pub fn expel(&mut self, chosen: impl Fn(&Member) -> bool) {
        let sessions: Vec<_> = self.store.members.iter().filter(|(_, one)| chosen(one)).map(|(id, _)| *id).collect();
        sessions.into_iter().for_each(|session| self.end(session));
    }

    /// Replaces all that Consul holds, as a restore does, or a restart without its data.
    pub fn replace(&mut self, mut store: Store) {
        store.entries.retain(|_, entry| entry.session.is_none());
        store.members.clear();
        (self.store, self.sessions) = (store, BTreeMap::new());
        self.changes.send_replace(());
    }

    pub fn advance(&mut self, now: Duration) {
        self.now = now;
        // A server that comes back starts every session's timer anew.
        if self.down_until.take_if(|until| *until <= now).is_some() {
            self.sessions.values_mut().for_each(|expires| *expires = now + TTL * 2);
        }
        while let Some((&session, _)) = self.sessions.iter().find(|(_, expires)| self.is_up() && **expires <= now) {
            self.end(session);
        }
    }

    fn read(&self, key: &str, is_prefix: bool) -> Response {
        let (index, found) = self.store.find(key, is_prefix);
        let pair = |(key, Entry { value, created, modified, session }): &(&String, &Entry)| {
            let session = session.map(|id| id.to_string()).unwrap_or_default();
            format!(
                r#"{{"Key":"{key}","Value":"{value}","CreateIndex":{created},"ModifyIndex":{modified},"Session":"{session}","Flags":0,"LockIndex":0}}"#
            )
        };
        let body = format!("[{}]", found.iter().map(pair).collect::<Vec<_>>().join(","));
        Response { status: if found.is_empty() { 404 } else { 200 }, index, body: body.into_bytes() }
    }

    fn put(&mut self, key: &str, value: &[u8], session: Option<Session>) {
        let (old, encoded) = (self.store.entries.get(key), Arc::from(BASE64_STANDARD.encode(value)));
        let session = session.or(old.and_then(|old| old.session));
        if old.is_some_and(|old| old.value == encoded && old.session == session) && key != path(SCALING) {
            return;
        }
        self.index += 2;
        let created = old.map_or(self.index, |old| old.created);
        self.store.entries.insert(key.to_owned(), Entry { value: encoded, created, modified: self.index, session });
        if key == path(RECORD) {
            self.store.record = serde_json::from_slice(value).ok();
        } else if let Some(session) = session.filter(|_| key.starts_with(&path(MEMBERS))) {
            self.store.members.insert(session, serde_json::from_slice(value).unwrap());
            self.roster_changed_at = self.now;
        }
        self.changes.send_replace(());
    }

    fn delete(&mut self, key: &str) -> bool {
        let was_there = self.store.entries.remove(key).is_some();
        if was_there {
            self.index += 2;
            self.store.graves.insert(key.to_owned(), self.index);
            self.changes.send_replace(());
        }
        was_there
    }

    fn acquire(&mut self, by: &Process, key: &str, value: &[u8], session: Session) -> Response {
        if !self.sessions.contains_key(&session) {
            return reply(500, "invalid session");
        }
        let (holder, is_delayed) =
            (self.store.holder(key), self.delays.get(key).is_some_and(|until| self.now < *until));
        if is_delayed || holder.is_some_and(|holder| holder != session) {
            return reply(200, false);
        }
        if holder.is_none() && key == path(LEADER) {
            (self.terms, self.elected_at) = (self.terms + 1, self.now);
            by.state().term = self.terms;
        }
        self.put(key, value, Some(session));
        reply(200, true)
    }

    fn release(&mut self, key: &str, session: Session) -> bool {
        let Some(entry) = self.store.entries.get_mut(key).filter(|entry| entry.session == Some(session)) else {
            return false;
        };
        self.index += 2;
        (entry.session, entry.modified) = (None, self.index);
        self.changes.send_replace(());
        true
    }

    fn end(&mut self, session: Session) {
        self.sessions.remove(&session);
        if self.store.members.remove(&session).is_some() {
            self.roster_changed_at = self.now;
        }
        let held = self.store.entries.iter().filter(|(_, entry)| entry.session == Some(session));
        for key in held.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.delete(&key);
            self.delays.insert(key, self.now + LOCK_DELAY);
        }
    }

    fn transact(&mut self, operations: &[Value]) -> Response {
        let operations = || operations.iter().map(|operation| &operation["KV"]);
        let text = |operation: &'_ Value, field: &str| operation[field].as_str().unwrap_or_default().to_owned();
        let holds = |one: &Value| match one["Verb"].as_str() {
            Some("check-session") => self.store.holder(&text(one, "Key")) == text(one, "Session").parse().ok(),
            Some("cas" | "check-index") => one["Index"] == self.store.index_of(&text(one, "Key")),
            _ => true,
        };
        if !operations().all(holds) {
            return reply(409, "a check has failed");
        }
        let apply = |one: &Value| {
            let key = text(one, "Key");
            match one["Verb"].as_str() {
                Some("cas" | "set") => self.put(&key, &BASE64_STANDARD.decode(text(one, "Value")).unwrap(), None),
                Some("delete") => drop(self.delete(&key)),
                _ => {}
            }
            json!({ "KV": { "ModifyIndex": self.store.index_of(&key) } })
        };
        reply(200, json!({ "Results": operations().map(apply).collect::<Vec<_>>() }))
    }
}
