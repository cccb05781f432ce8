//! The moves that run in the background, and how far they have come together.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{join_all, select_all};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::driver::Attempt;
use super::mover::{Job, MoveError, Mover};
use crate::environment;
use crate::metrics::Metrics;
use crate::model::{Backlog, EventOutcome, NodeId, Progress, Snapshot, Transfer};

/// The rate follows what was moved in about this long.
const RECENT: Duration = Duration::from_secs(4);

pub struct Moves {
    pub mover: Mover,
    metrics: Metrics,
    running: Vec<Running>,
    /// How much all moves of the present resharding have done, and what that was at some recent times.
    done: Backlog,
    samples: VecDeque<(Instant, Backlog)>,
}

struct Running {
    job: Arc<Job>,
    attempt: Attempt,
    /// How much of what the job has moved has been counted.
    counted: Backlog,
    expected_keys: u64,
    /// It ends with the term of its leader.
    task: AbortOnDropHandle<Result<EventOutcome, MoveError>>,
    ended: CancellationToken,
}

impl Moves {
    pub fn new(mover: Mover, metrics: Metrics) -> Self {
        Self { mover, metrics, running: Vec::new(), done: Backlog::default(), samples: VecDeque::new() }
    }

    pub fn transfers(&self) -> Vec<Transfer> {
        self.running.iter().map(|running| running.job.transfer.clone()).collect()
    }

    pub fn are_running(&self) -> bool {
        !self.running.is_empty()
    }

    pub fn start(&mut self, transfer: Transfer, snapshot: &Snapshot, attempt: Attempt) {
        let Some((source, target)) = snapshot.nodes.get(&transfer.from).zip(snapshot.nodes.get(&transfer.to)) else {
            return;
        };
        let replicas = snapshot.nodes.values().filter(|node| node.in_sync() && node.follows() == Some(target.id));
        let expected_keys = snapshot.sizes.on(source, &transfer.slots).keys;
        let (suspend, ended) = (CancellationToken::new(), CancellationToken::new());
        let job = Arc::new(Job {
            transfer,
            source: source.clone(),
            target: target.clone(),
            target_replicas: replicas.cloned().collect(),
            halt: suspend.child_token(),
            suspend,
            cut_off: CancellationToken::new(),
            busy: Default::default(),
            slots_moved: Default::default(),
            keys_moved: Default::default(),
        });
        let (mover, own, on_end) = (self.mover.clone(), job.clone(), ended.clone().drop_guard());
        let task = AbortOnDropHandle::new(environment::spawn(async move {
            let _on_end = on_end;
            mover.run(&own).await
        }));
        if self.samples.is_empty() {
            self.samples.push_back((Instant::now(), self.done));
        }
        self.running.push(Running { job, attempt, counted: Backlog::default(), expected_keys, task, ended });
    }

    /// Asks the moves whose two ends are `chosen` to stop.
    pub fn halt(&self, chosen: impl Fn(NodeId, NodeId) -> bool) {
        let jobs = self.running.iter().map(|running| &running.job);
        jobs.filter(|job| chosen(job.transfer.from, job.transfer.to)).for_each(|job| job.halt.cancel());
    }

    /// Stops the moves of which an end is `chosen`, leaving their slots open. The future ends when they have.
    pub fn suspend<F: Fn(NodeId) -> bool>(&self, chosen: F) -> impl Future<Output = ()> + use<F> {
        let moves =
            self.running.iter().filter(|Running { job, .. }| chosen(job.transfer.from) || chosen(job.transfer.to));
        let ends = moves.map(|running| {
            running.job.suspend.cancel();
            running.ended.clone().cancelled_owned()
        });
        join_all(ends).map(drop)
    }

    /// Ends the moves that wait for a silent node whose shard has another primary, so that their repair can begin. A
    /// batch that such a node may yet send is waited for, since it would overwrite what the repair has moved, and so is
    /// the end of a slot's way back.
    pub fn end_succeeded(&self, snapshot: &Snapshot) {
        let primary_of = |end| snapshot.record.get()?.primary_of(end);
        let is_succeeded = |end| snapshot.absent.contains_key(&end) && primary_of(end).is_some_and(|now| now != end);
        for Running { job, .. } in &self.running {
            match (is_succeeded(job.transfer.from), is_succeeded(job.transfer.to)) {
                (false, false) => {}
                (false, true) if job.transfer.direction.is_forward() => job.cut_off.cancel(),
                _ => job.suspend.cancel(),
            }
        }
    }

    /// Returns when a move has ended; never, if none runs.
    pub async fn any_ended(&self) {
        if self.running.is_empty() {
            return std::future::pending().await;
        }
        select_all(self.running.iter().map(|running| Box::pin(running.ended.cancelled()))).await;
    }

    /// Counts what has been moved, and removes the moves that have ended.
    pub fn reap(&mut self) -> Vec<(Attempt, Result<EventOutcome, MoveError>)> {
        for Running { job, counted, .. } in &mut self.running {
            let now = Backlog { slots: job.slots_moved.load(Relaxed), keys: job.keys_moved.load(Relaxed) };
            let (slots, keys) = (now.slots.saturating_sub(counted.slots), now.keys.saturating_sub(counted.keys));
            self.metrics.moved(slots, keys);
            self.done = Backlog { slots: self.done.slots + slots, keys: self.done.keys + keys };
            *counted = now;
        }
        let ended = self.running.extract_if(.., |running| running.task.is_finished());
        ended.filter_map(|running| Some((running.attempt, running.task.now_or_never()?.ok()?))).collect()
    }

    /// How far the resharding is, unless it has ended. `unstarted` is what no running move has in hand.
    pub fn progress(&mut self, unstarted: Backlog) -> Option<Progress> {
        if self.running.is_empty() {
            self.samples.clear();
            if unstarted.slots == 0 {
                self.done = Backlog::default();
                return None;
            }
        }
        let mut left = unstarted;
        for running in &self.running {
            left.slots += (running.job.transfer.slots.len() as u64).saturating_sub(running.counted.slots);
            left.keys += running.expected_keys.saturating_sub(running.counted.keys);
        }
        let (seconds, lately) = self.lately();
        let (done, to_do) =
            if left.keys > 0 && lately.keys > 0 { (lately.keys, left.keys) } else { (lately.slots, left.slots) };
        Some(Progress {
            slots_done: self.done.slots,
            slots_total: self.done.slots + left.slots,
            keys_done: self.done.keys,
            keys_total: self.done.keys + left.keys,
            keys_per_second: (lately.keys as f64 / seconds).round(),
            seconds_left: (done > 0).then(|| (seconds * to_do as f64 / done as f64).ceil() as u64),
        })
    }

    /// What was moved in the last seconds, and in how many. An atomic migration counts all at its end, so the span
    /// reaches back to when something was last counted.
    fn lately(&mut self) -> (f64, Backlog) {
        let Some(last) = self.samples.back().copied() else { return (1.0, Backlog::default()) };
        if last.1 != self.done {
            self.samples.push_back((Instant::now(), self.done));
        }
        while self.samples.len() > 2 && self.samples[1].0.elapsed() >= RECENT {
            self.samples.pop_front();
        }
        let (since, then) = self.samples[0];
        let lately = Backlog { slots: self.done.slots - then.slots, keys: self.done.keys - then.keys };
        (since.elapsed().as_secs_f64().max(0.001), lately)
    }
}
