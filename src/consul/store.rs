//! One cluster's keys, as typed values.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::stored::{decode, encode};
use super::{Client, Entry, Error, Session, large_status};
use crate::model::{
    AgentId, ClusterName, History, Hold, LastBackup, Leader, Member, Pause, Record, Request, Restore, Status,
};

/// A key under `service/<cluster>/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Scaling,
    Settings,
    /// The variables of the last `attache up`. They name programs to run, so they lie where no agent may write.
    Job,
    Leader,
    Pulse,
    Record,
    Status,
    History,
    Paused,
    Request,
    Hold,
    LastBackup,
    Restore,
}

/// One of attache's own keys, as it was read.
#[derive(Clone, Debug)]
pub struct Stored<T> {
    /// Its `ModifyIndex`; 0 if it does not exist.
    pub index: u64,
    /// `Ok(None)` if it does not exist. A value that cannot be read must not be overwritten.
    pub value: Result<Option<T>, Error>,
}

impl<T> Default for Stored<T> {
    fn default() -> Self {
        Self { index: 0, value: Ok(None) }
    }
}

impl<T: DeserializeOwned> Stored<T> {
    pub fn of(entry: Option<&Entry>) -> Self {
        entry.map_or_else(Self::default, |entry| Self {
            index: entry.modify_index,
            value: decode(&entry.value).map(Some).map_err(|cause| Error::Unreadable { key: entry.key.clone(), cause }),
        })
    }

    /// The value, if it exists and can be read.
    pub fn get(&self) -> Option<&T> {
        self.value.as_ref().ok()?.as_ref()
    }

    /// Why the value cannot be read.
    pub fn error(&self) -> Option<&Error> {
        self.value.as_ref().err()
    }
}

/// All the keys of a cluster, from one read.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    /// Pass it to [`Store::contents`] to wait for the next change.
    pub index: u64,
    pub scaling: Option<Entry>,
    pub settings: Option<Entry>,
    /// The holder of the lock. What a free lock holds means nothing, and counts as missing.
    pub leader: Stored<Leader>,
    /// The session that holds the lock.
    pub lock: Option<Session>,
    /// Of two for one address, only the newer: the other is a dead agent whose session has not expired yet.
    pub members: Vec<Member>,
    pub unreadable_members: Vec<Error>,
    pub record: Stored<Record>,
    pub status: Stored<Status>,
    pub history: Stored<History>,
    pub paused: Stored<Pause>,
    pub request: Stored<Request>,
    /// What it holds without a session means nothing, and counts as missing.
    pub hold: Stored<Hold>,
    pub last_backup: Stored<LastBackup>,
    pub restore: Stored<Restore>,
}

impl Contents {
    /// The faults of attache's own values that cannot be read.
    pub fn unreadable(&self) -> impl Iterator<Item = &Error> {
        let keys = [
            self.leader.error(),
            self.record.error(),
            self.status.error(),
            self.history.error(),
            self.paused.error(),
            self.request.error(),
            self.hold.error(),
            self.last_backup.error(),
            self.restore.error(),
        ];
        keys.into_iter().flatten().chain(&self.unreadable_members)
    }
}

/// A handle on one cluster's keys.
#[derive(Clone)]
pub struct Store {
    pub client: Client,
    pub cluster: ClusterName,
}

impl Store {
    pub fn path(&self, key: Key) -> String {
        let name = match key {
            Key::Scaling => "scaling",
            Key::Settings => "settings",
            Key::Job => "job",
            Key::Leader => "attache/leader",
            Key::Pulse => "attache/pulse",
            Key::Record => "attache/record",
            Key::Status => "attache/status",
            Key::History => "attache/history",
            Key::Paused => "attache/paused",
            Key::Request => "attache/request",
            Key::Hold => "attache/hold",
            Key::LastBackup => "attache/last-backup",
            Key::Restore => "attache/restore",
        };
        format!("service/{}/{name}", self.cluster)
    }

    /// Reads one of attache's own keys. Unless `after` is 0, it first waits for a change, for up to 10 s.
    pub async fn read<T: DeserializeOwned>(&self, key: Key, after: u64) -> Result<Stored<T>, Error> {
        Ok(Stored::of(self.client.get(&self.path(key), after).await?.entries.first()))
    }

    /// Reads all the keys, waiting like [`Self::read`]. Denied keys look missing here; only `read` tells them apart.
    pub async fn contents(&self, after: u64) -> Result<Contents, Error> {
        let listing = self.client.list(&format!("service/{}/", self.cluster), after).await?;
        let find = |key| {
            let path = self.path(key);
            listing.entries.iter().find(|entry| entry.key == path)
        };
        let lock = find(Key::Leader).filter(|entry| entry.session.is_some());
        let Stored { index, value } = Stored::of(find(Key::Status));
        let whole = |(status, entry): (_, &Entry)| large_status::unpacked(status, &entry.value);
        let mut contents = Contents {
            index: listing.index,
            scaling: find(Key::Scaling).cloned(),
            settings: find(Key::Settings).cloned(),
            leader: Stored::of(lock),
            lock: lock.and_then(|entry| entry.session.clone()),
            record: Stored::of(find(Key::Record)),
            status: Stored { index, value: value.map(|stored| stored.zip(find(Key::Status)).map(whole)) },
            history: Stored::of(find(Key::History)),
            paused: Stored::of(find(Key::Paused)),
            request: Stored::of(find(Key::Request)),
            hold: Stored::of(find(Key::Hold).filter(|entry| entry.session.is_some())),
            last_backup: Stored::of(find(Key::LastBackup)),
            restore: Stored::of(find(Key::Restore)),
            ..Contents::default()
        };
        let prefix = self.member_path("");
        let mut roster: Vec<_> =
            listing.entries.iter().filter(|entry| entry.key.starts_with(&prefix) && entry.session.is_some()).collect();
        roster.sort_by_key(|entry| entry.create_index);
        let mut by_address = BTreeMap::new();
        for entry in roster {
            match Stored::<Member>::of(Some(entry)).value {
                Ok(member) => by_address.extend(member.map(|member| (member.address.clone(), member))),
                Err(error) => contents.unreadable_members.push(error),
            }
        }
        contents.members = by_address.into_values().collect();
        Ok(contents)
    }

    /// Writes a value if the key's `ModifyIndex` is still `index`. Tells whether it did.
    pub async fn write<T: Serialize>(&self, key: Key, value: &T, index: u64) -> Result<bool, Error> {
        self.client.put_if(&self.path(key), encode(value), index).await
    }

    /// Fails if the token may not write the key. It changes nothing: no key has this index.
    pub async fn may_write(&self, key: Key) -> Result<(), Error> {
        self.client.put_if(&self.path(key), Vec::new(), u64::MAX >> 1).await.map(drop)
    }

    /// Deletes the keys that the agents and the commands have written, the spec and the settings. Those of others stay.
    pub async fn delete_all(&self) -> Result<(), Error> {
        let mut entries = self.client.list(&format!("service/{}/attache/", self.cluster), 0).await?.entries;
        for key in [Key::Settings, Key::Scaling, Key::Job] {
            entries.extend(self.client.get(&self.path(key), 0).await?.entries);
        }
        for entry in entries {
            self.client.delete_if(&entry.key, entry.modify_index).await?;
        }
        Ok(())
    }

    /// Enters a member in the roster, or updates its entry. Tells whether the session still exists.
    pub async fn announce(&self, session: &Session, member: &Member) -> Result<bool, Error> {
        let AgentId(agent) = &member.agent;
        self.client.acquire(&self.member_path(agent), encode(member), session).await
    }

    /// Tries for the lock, and tells whether the session now holds it. Whatever a free lock held is replaced.
    pub async fn lock(&self, session: &Session, leader: &Leader) -> Result<bool, Error> {
        self.client.acquire(&self.path(Key::Leader), encode(leader), session).await
    }

    /// Tries to hold the cluster still, and tells whether the session now does.
    pub async fn hold(&self, session: &Session, hold: &Hold) -> Result<bool, Error> {
        self.client.acquire(&self.path(Key::Hold), encode(hold), session).await
    }

    /// Whether the session holds the lock, by a read that no deposed Consul server answers.
    pub async fn holds_lock(&self, session: &Session) -> Result<bool, Error> {
        let listing = self.client.get_consistently(&self.path(Key::Leader)).await?;
        Ok(listing.entries.first().is_some_and(|entry| entry.session.as_ref() == Some(session)))
    }

    fn member_path(&self, agent: &str) -> String {
        format!("service/{}/attache/members/{agent}", self.cluster)
    }
}
