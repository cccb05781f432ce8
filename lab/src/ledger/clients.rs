//! Starts and stops the clients, and verifies their writes.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use tokio::task::JoinSet;

use super::entry::Promise;
use super::report::Report;
use super::workload::Workload;
use super::writer::{Shared, Writer};
use crate::client::Client;
use crate::dataset::Dataset;
use crate::wait::eventually;

/// Clients at work. Dropping the ledger stops them.
pub struct Ledger {
    shared: Arc<Shared>,
    writers: JoinSet<Report>,
    client: Client,
    dataset: Option<Dataset>,
}

impl Ledger {
    /// Starts writing to the cluster of `client`, on the present runtime.
    pub fn start(client: Client, workload: Workload) -> Self {
        let shared = Arc::new(Shared::default());
        let writer = |_| Writer::new(client.another(), workload.clone(), shared.clone()).run();
        let writers = (0..workload.writers).map(writer).collect();
        Self { shared, writers, client, dataset: None }
    }

    /// Has every verification cover these keys as well.
    pub fn covering(self, dataset: Dataset) -> Self {
        Self { dataset: Some(dataset), ..self }
    }

    /// How many writes have been acknowledged so far.
    pub fn acknowledged(&self) -> u64 {
        self.shared.acknowledged.load(Ordering::Relaxed)
    }

    /// Says whether the writes from now on count towards the report's latencies. At first they do.
    pub fn set_timed(&self, timed: bool) {
        self.shared.untimed.store(!timed, Ordering::Relaxed);
    }

    /// Waits for 50 more writes. A client stays at a write until it succeeds, so this shows that the shards serve.
    pub async fn progress(&self) -> Result<()> {
        let goal = self.acknowledged() + 50;
        eventually("the cluster to take writes", async || {
            ensure!(self.acknowledged() >= goal, "the clients are stuck after {} writes", self.acknowledged());
            Ok(())
        })
        .await
    }

    /// Stops the clients, and returns what they saw without reading anything back.
    pub async fn stop(self) -> Report {
        self.shared.stopping.store(true, Ordering::Relaxed);
        self.writers.join_all().await.into_iter().fold(Report::default(), Report::merge)
    }

    /// Waits for [`progress`](Self::progress), stops the clients, and fails if any acknowledged write is lost.
    pub async fn verify(self) -> Result<Report> {
        self.verify_promise(Promise::Acknowledged).await
    }

    /// Like [`verify`](Self::verify), but a write may be lost if no replica had confirmed it.
    pub async fn verify_confirmed(self) -> Result<Report> {
        self.verify_promise(Promise::Confirmed).await
    }

    async fn verify_promise(self, promise: Promise) -> Result<Report> {
        self.progress().await?;
        let (mut client, dataset) = (self.client.another(), self.dataset);
        let report = self.stop().await;
        ensure!(promise == Promise::Acknowledged || report.confirmed > 0, "no replica confirmed any write: {report}");
        let lost = report.lost(&mut client, promise).await?;
        ensure!(
            lost.is_empty(),
            "{} keys lost a write ({report}):\n{}",
            lost.len(),
            lost[..lost.len().min(10)].join("\n")
        );
        if let Some(dataset) = dataset {
            dataset.verify(&mut client).await?;
        }
        Ok(report)
    }
}
