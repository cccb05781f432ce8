//! One client of the ledger: it chooses a write, stays at it until it is acknowledged, and enters the outcome.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use redis::{Cmd, FromRedisValue, Value};
use tokio::time::sleep;

use super::entry::{Change, Entry, Outcome, Tokens, Write, token, tokens};
use super::report::Report;
use super::workload::Workload;
use crate::client::{Client, Failure};
use crate::redis::tag_of;

/// How long a client tries one write before it goes on to the next.
const GIVE_UP_AFTER: Duration = Duration::from_secs(60);
const CONFIRM_WITHIN: Duration = Duration::from_millis(100);

/// What the writers and their ledger tell each other.
#[derive(Default)]
pub(super) struct Shared {
    pub stopping: AtomicBool,
    pub untimed: AtomicBool,
    pub acknowledged: AtomicU64,
}

pub(super) struct Writer {
    client: Client,
    workload: Workload,
    shared: Arc<Shared>,
    prefix: String,
    /// The entries that may be written again.
    reusable: Vec<usize>,
    report: Report,
}

impl Writer {
    pub fn new(mut client: Client, workload: Workload, shared: Arc<Shared>) -> Self {
        client.timeout = workload.attempt_within;
        let prefix = format!("{}ledger:{:08x}", workload.slot.map(tag_of).unwrap_or_default(), fastrand::u32(..));
        Self { client, workload, shared, prefix, reusable: Vec::new(), report: Report::default() }
    }

    pub async fn run(mut self) -> Report {
        for serial in 0.. {
            if self.is_stopping() {
                break;
            }
            let (entry, delete) = self.choose();
            self.write(entry, serial, delete).await;
            if let Some(pause) = self.workload.pause {
                sleep(pause).await;
            }
        }
        Report { redirects: self.client.redirects, ..self.report }
    }

    /// The entry to write next, and whether to delete it.
    fn choose(&mut self) -> (usize, bool) {
        let (dice, count) = (fastrand::u8(..10), self.report.entries.len());
        if self.reusable.is_empty() || (dice < 7 && count < self.workload.keys_per_writer) {
            self.report.entries.push(Entry { key: format!("{}:{count}", self.prefix), writes: Vec::new() });
            return (count, false);
        }
        let entry = self.reusable.swap_remove(fastrand::usize(..self.reusable.len()));
        let exists = self.report.entries[entry].writes.last().is_some_and(|write| !write.is_delete());
        (entry, dice == 9 && exists && self.workload.deletes)
    }

    /// What a key holds, if its node says so at the first attempt.
    async fn read(&mut self, key: &str) -> Option<Tokens> {
        match self.client.attempt(key.as_bytes(), &Cmd::get(key)).await {
            Ok(reply) => tokens(Option::from_redis_value(reply).ok()?).ok(),
            Err(failure) => {
                *self.report.errors.entry(failure).or_default() += 1;
                None
            }
        }
    }

    async fn write(&mut self, entry: usize, serial: u64, delete: bool) {
        let key = self.report.entries[entry].key.clone();
        let (start, at) = (Instant::now(), SystemTime::now());
        let held = if delete { self.read(&key).await } else { None };
        let reader = self.client.last_used().cloned();
        // Hardened servers rename DEL away, and GETDEL reaches replicas as DEL.
        let command = if delete { Cmd::unlink(&key) } else { Cmd::append(&key, token(serial)) };
        let (mut outcome, mut may_arrive_late, mut can_confirm) = (None, false, true);
        loop {
            let failure = match self.client.attempt(key.as_bytes(), &command).await {
                Ok(reply) => {
                    // If an earlier attempt has deleted the key, WAIT on this connection does not cover that.
                    can_confirm = outcome.is_none() || reply != Value::Int(0);
                    outcome = Some(Outcome::Acknowledged);
                    break;
                }
                Err(failure) => failure,
            };
            if failure.leaves_doubt() {
                outcome = Some(Outcome::InDoubt);
            }
            may_arrive_late |= failure == Failure::TimedOut;
            *self.report.errors.entry(failure).or_default() += 1;
            if self.is_stopping() || start.elapsed() > GIVE_UP_AFTER {
                break;
            }
            sleep((start.elapsed() / 20).clamp(Duration::from_millis(1), Duration::from_millis(50))).await;
        }
        self.report.longest_outage = self.report.longest_outage.max(start.elapsed());
        if outcome == Some(Outcome::Acknowledged) {
            if !self.shared.untimed.load(Ordering::Relaxed) {
                self.report.latencies.push(start.elapsed());
            }
            self.report.acknowledged += 1;
            self.shared.acknowledged.fetch_add(1, Ordering::Relaxed);
            if can_confirm && self.is_confirmed().await {
                self.report.confirmed += 1;
                outcome = Some(Outcome::Confirmed);
            }
        }
        self.report.in_doubt += u64::from(outcome == Some(Outcome::InDoubt));
        // A deposed primary may answer a read with old data, which is no loss.
        let held = held.filter(|_| self.client.last_used() == reader.as_ref());
        let change = if delete { Change::Delete(held) } else { Change::Append };
        self.report.entries[entry].writes.extend(outcome.map(|outcome| Write { serial, change, outcome, at }));
        // An attempt that timed out could yet overtake a later write, so its key gets no more.
        if !may_arrive_late {
            self.reusable.push(entry);
        }
    }

    async fn is_confirmed(&mut self) -> bool {
        match self.workload.confirm {
            Some(replicas) => self.client.confirm(replicas, CONFIRM_WITHIN).await,
            None => false,
        }
    }

    fn is_stopping(&self) -> bool {
        self.shared.stopping.load(Ordering::Relaxed)
    }
}
