//! The right to change the cluster, for as long as the lock is certainly ours.

use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;

/// Checked just before each write to a node. It runs on the monotonic clock, so a process that was paused finds it
/// expired without having to hear from Consul.
#[derive(Clone, Debug)]
pub struct Lease {
    deadline: watch::Receiver<Instant>,
    lock_checks: mpsc::UnboundedSender<LockCheck>,
}

/// A request to read the lock again. It is answered only if the lock is still held.
pub type LockCheck = oneshot::Sender<()>;

impl Lease {
    /// A lease that lasts until the latest deadline sent, and ends when the sender is dropped.
    pub fn new(deadline: watch::Receiver<Instant>) -> (Self, mpsc::UnboundedReceiver<LockCheck>) {
        let (lock_checks, receiver) = mpsc::unbounded_channel();
        (Self { deadline, lock_checks }, receiver)
    }

    pub fn is_valid(&self) -> bool {
        self.outlasts(Duration::ZERO)
    }

    /// It is valid now, and for `span` more.
    pub fn outlasts(&self, span: Duration) -> bool {
        self.deadline.has_changed().is_ok() && Instant::now() + span < *self.deadline.borrow()
    }

    /// Has the lock read again, on a sign of a later leader. Tells whether it is still ours.
    pub async fn confirm(&self) -> bool {
        let (check, answer) = oneshot::channel();
        self.lock_checks.send(check).is_ok() && answer.await.is_ok()
    }

    /// Returns once the lease is no longer valid.
    pub async fn ended(&self) {
        let mut deadline = self.deadline.clone();
        loop {
            let until = *deadline.borrow_and_update();
            tokio::select! {
                changed = deadline.changed() => if changed.is_err() { return },
                () = tokio::time::sleep_until(until) => if !self.is_valid() { return },
            }
        }
    }
}
