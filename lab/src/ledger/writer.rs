//! One client of the ledger: it chooses a write, stays at it until it is acknowledged, and enters the outcome.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use redis::Cmd;
use tokio::time::sleep;

use super::entry::{Entry, Outcome, Write};
use super::{Report, Shared, Workload};
use crate::client::{Client, Failure};

/// How long a client tries one write before it goes on to the next.
const GIVE_UP_AFTER: Duration = Duration::from_secs(60);
const CONFIRM_WITHIN: Duration = Duration::from_millis(100);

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
        let prefix = format!("ledger:{:08x}", fastrand::u32(..));
        Self { client, workload, shared, prefix, reusable: Vec::new(), report: Report::default() }
    }

    pub async fn run(mut self) -> Report {
        for serial in 0.. {
            if self.is_stopping() {
                break;
            }
            let (entry, value) = self.choose(serial);
            self.write(entry, value).await;
            if let Some(pause) = self.workload.pause {
                sleep(pause).await;
            }
        }
        Report { redirects: self.client.redirects, ..self.report }
    }

    fn choose(&mut self, serial: u64) -> (usize, Option<u64>) {
        let (dice, count) = (fastrand::u8(..10), self.report.entries.len());
        if self.reusable.is_empty() || (dice < 7 && count < self.workload.keys_per_writer) {
            self.report.entries.push(Entry { key: format!("{}:{count}", self.prefix), writes: Vec::new() });
            return (count, Some(serial));
        }
        (
            self.reusable.swap_remove(fastrand::usize(..self.reusable.len())),
            (dice < 9 || !self.workload.deletes).then_some(serial),
        )
    }

    async fn write(&mut self, entry: usize, value: Option<u64>) {
        let key = self.report.entries[entry].key.clone();
        // Hardened servers rename DEL away.
        let command = value.map_or_else(|| Cmd::unlink(&key), |value| Cmd::set(&key, value));
        let start = Instant::now();
        let (mut outcome, mut may_arrive_late) = (None, false);
        loop {
            let Err(failure) = self.client.attempt(key.as_bytes(), &command).await else {
                outcome = Some(Outcome::Acknowledged);
                break;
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
            if self.is_confirmed().await {
                self.report.confirmed += 1;
                outcome = Some(Outcome::Confirmed);
            }
        }
        self.report.in_doubt += u64::from(outcome == Some(Outcome::InDoubt));
        self.report.entries[entry].writes.extend(outcome.map(|outcome| Write {
            value,
            outcome,
            at: SystemTime::now(),
        }));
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
