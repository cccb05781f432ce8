//! What the ledger's clients saw, and the check of their writes against the cluster.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use redis::{Cmd, FromRedisValue};

use super::entry::{Breach, Entry, Promise, Tokens, tokens};
use crate::client::{Client, Failure};
use crate::redis::slot_of;

/// The clients' account of a run.
#[derive(Clone, Default)]
pub struct Report {
    pub acknowledged: u64,
    /// The acknowledged writes that replicas confirmed as well.
    pub confirmed: u64,
    /// The writes that were given up without knowing whether they took effect.
    pub in_doubt: u64,
    pub redirects: u64,
    /// The failed attempts by kind. Redirects are not failures.
    pub errors: BTreeMap<Failure, u64>,
    /// The longest that any write waited, from its first attempt until it was acknowledged or given up.
    pub longest_outage: Duration,
    /// That wait for each acknowledged write, shortest first.
    pub latencies: Vec<Duration>,
    pub(super) entries: Vec<Entry>,
}

/// A key that breaks the promise.
#[derive(Clone, Debug)]
pub struct Loss {
    pub key: String,
    /// When the last of its lost writes was first attempted; `None` if it holds what nobody wrote.
    pub written_at: Option<SystemTime>,
    /// What it holds, and each write that is lost.
    pub description: String,
}

impl Report {
    /// The latency that this share of writes stayed within: 0.99 gives the 99th percentile.
    pub fn latency(&self, share: f64) -> Duration {
        let rank = (self.latencies.len() as f64 * share).ceil() as usize;
        self.latencies.get(rank.saturating_sub(1)).copied().unwrap_or_default()
    }

    /// Reads every key back, and describes each one whose value breaks the promise.
    pub async fn lost(&self, client: &mut Client, promise: Promise) -> Result<Vec<String>> {
        self.lost_in(client, promise, |_| true).await
    }

    /// Like [`lost`](Self::lost), for the keys of some slots only.
    pub async fn lost_in(
        &self,
        client: &mut Client,
        promise: Promise,
        slots: impl Fn(u16) -> bool,
    ) -> Result<Vec<String>> {
        let losses = self.losses(client, promise, |key| slots(slot_of(key.as_bytes()))).await?;
        Ok(losses.into_iter().map(|loss| loss.description).collect())
    }

    /// Reads some of the keys back, and returns those that break the promise.
    pub async fn losses(
        &self,
        client: &mut Client,
        promise: Promise,
        keys: impl Fn(&str) -> bool,
    ) -> Result<Vec<Loss>> {
        let entries: Vec<_> = self.entries.iter().filter(|entry| keys(&entry.key)).collect();
        let mut lost = Vec::new();
        for batch in entries.chunks(5_000) {
            let reads: Vec<_> = batch.iter().map(|entry| (&entry.key, Cmd::get(&entry.key))).collect();
            for (entry, reply) in batch.iter().zip(client.pipeline(&reads).await?) {
                lost.extend(loss(entry, &tokens(Option::from_redis_value(reply)?)?, promise));
            }
        }
        Ok(lost)
    }

    pub(super) fn merge(mut self, other: Self) -> Self {
        self.acknowledged += other.acknowledged;
        self.confirmed += other.confirmed;
        self.in_doubt += other.in_doubt;
        self.redirects += other.redirects;
        for (failure, count) in other.errors {
            *self.errors.entry(failure).or_default() += count;
        }
        self.longest_outage = self.longest_outage.max(other.longest_outage);
        self.latencies.extend(other.latencies);
        self.latencies.sort_unstable();
        self.entries.extend(other.entries);
        self
    }
}

fn loss(entry: &Entry, found: &Tokens, promise: Promise) -> Option<Loss> {
    let (mut lines, mut times) = (Vec::new(), Vec::new());
    for breach in entry.breaches(found, promise) {
        let (serial, what) = match breach {
            Breach::Missing(serial) => (serial, "is missing"),
            Breach::Undone(serial) => (serial, "was a delete, and is undone"),
            Breach::Unwritten(serial) => (serial, "was never made"),
        };
        let write = entry.writes.iter().find(|write| write.serial == serial);
        let when = write.map(|write| format!(" ({:?}, {})", write.outcome, humantime::format_rfc3339_millis(write.at)));
        lines.push(format!("write {serial}{} {what}", when.unwrap_or_default()));
        times.push(write.map(|write| write.at));
    }
    let (key, slot) = (entry.key.clone(), slot_of(entry.key.as_bytes()));
    let description = format!("{key} in slot {slot} holds {found:?}: {}", lines.join(", "));
    let written_at = times.into_iter().collect::<Option<Vec<_>>>().and_then(|times| times.into_iter().max());
    (!lines.is_empty()).then_some(Loss { key, written_at, description })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { acknowledged, confirmed, in_doubt, redirects, longest_outage, .. } = self;
        write!(f, "{acknowledged} writes acknowledged, {confirmed} confirmed, {in_doubt} in doubt, ")?;
        write!(f, "{redirects} redirects, longest wait {longest_outage:.1?}")?;
        self.errors.iter().try_for_each(|(failure, count)| write!(f, ", {count} × {failure}"))
    }
}
