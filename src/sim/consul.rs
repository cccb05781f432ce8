//! A model of Consul: the cluster's keys, sessions that expire, and the lock.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::model::{Member, Pause, Record, Request};

/// A session's TTL, and so the length of a lease. Consul takes up to twice as long to end the session.
pub const TTL: Duration = Duration::from_secs(10);

pub type Session = u32;

/// The keys that outlive sessions. A backup is a copy of this.
#[derive(Clone, Debug, Default)]
pub struct Store {
    /// With its `ModifyIndex`.
    pub scaling: Option<(u64, String)>,
    /// With its `ModifyIndex`.
    pub record: Option<(u64, Record)>,
    pub pause: Option<Pause>,
    pub request: Option<Request>,
}

impl Store {
    pub fn record(&self) -> Option<&Record> {
        self.record.as_ref().map(|(_, record)| record)
    }
}

#[derive(Debug, Default)]
pub struct Consul {
    pub store: Store,
    pub lock: Option<Session>,
    pub down_until: Option<Duration>,
    /// Each session's roster entry, and when it expires.
    sessions: BTreeMap<Session, (Member, Duration)>,
    last_session: Session,
    index: u64,
}

impl Consul {
    pub fn is_up(&self) -> bool {
        self.down_until.is_none()
    }

    pub fn write_spec(&mut self, text: String) {
        self.index += 10;
        self.store.scaling = Some((self.index, text));
    }

    pub fn write_record(&mut self, record: Record) {
        self.index += 1;
        self.store.record = Some((self.index, record));
    }

    /// Renews a session and its roster entry, or makes a new one if it has ended.
    pub fn announce(&mut self, session: Option<Session>, member: Member, expires: Duration) -> Session {
        let session = session.filter(|session| self.sessions.contains_key(session)).unwrap_or_else(|| {
            self.last_session += 1;
            self.last_session
        });
        self.sessions.insert(session, (member, expires));
        session
    }

    pub fn end(&mut self, session: Session) {
        self.sessions.remove(&session);
        self.lock.take_if(|holder| *holder == session);
    }

    /// The roster, the oldest entry first.
    pub fn members(&self) -> impl DoubleEndedIterator<Item = &Member> {
        self.sessions.values().map(|(member, _)| member)
    }

    /// Replaces all that Consul holds, as a restore does, or a restart without its data.
    pub fn replace(&mut self, store: Store) {
        (self.store, self.sessions, self.lock) = (store, BTreeMap::new(), None);
    }

    pub fn advance(&mut self, now: Duration) {
        // A server that comes back starts every session's timer anew.
        if self.down_until.take_if(|until| *until <= now).is_some() {
            self.sessions.values_mut().for_each(|(_, expires)| *expires = now + TTL * 2);
        }
        if self.is_up() {
            self.sessions.retain(|_, (_, expires)| *expires > now);
            self.lock.take_if(|holder| !self.sessions.contains_key(holder));
        }
    }
}
