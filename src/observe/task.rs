//! Work that goes on in the background, between two of the leader's looks.

use crate::environment;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

pub(super) struct Task<T> {
    began: Instant,
    handle: AbortOnDropHandle<T>,
}

impl<T: Send + 'static> Task<T> {
    pub fn start(work: BoxFuture<'static, T>) -> Self {
        Self { began: Instant::now(), handle: AbortOnDropHandle::new(environment::spawn(work)) }
    }

    /// Takes the task out if it has ended, and gives its outcome and how long it took.
    pub fn reap(task: &mut Option<Self>) -> Option<(T, Duration)> {
        let ended = task.take_if(|task| task.handle.is_finished())?;
        Some((ended.handle.now_or_never()?.ok()?, ended.began.elapsed()))
    }
}
