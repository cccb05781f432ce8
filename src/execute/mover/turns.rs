//! Keeps jobs that share a node out of each other's way.
//!
//! A job takes its turns in one order: a window, the way of moving, and then a batch or a migration, and for each the
//! source before the target. The planner never has a node give and take slots at once, so no jobs wait in a circle.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{Semaphore, SemaphorePermit, watch};

use crate::model::NodeId;

/// More than there are ever jobs.
const SHARES: u32 = 1 << 10;

/// A way of moving slots. A server refuses the one while the other is under way on it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    ByKey,
    Atomic,
}

/// The queues of the nodes that jobs are using.
#[derive(Default)]
pub(super) struct Turns(Mutex<HashMap<NodeId, Weak<Queue>>>);

/// The jobs at one node.
pub(super) struct Queue {
    shares: Semaphore,
    /// Held for one window by a job whose source has clients, and in an [introduction](super::introduction) for the
    /// rest after it too.
    pub window: tokio::sync::Mutex<()>,
    /// Held by the first job that waits for its way, so that no later one passes it.
    line: tokio::sync::Mutex<()>,
    /// How many jobs are moving slots now, and in which way.
    movers: watch::Sender<(usize, Way)>,
}

/// Lasts until it is dropped.
pub(super) struct NodePermit<'a> {
    _permit: Option<SemaphorePermit<'a>>,
}

/// Keeps the other way of moving off a node until it is dropped.
pub(super) struct RightOfWay<'a>(&'a Queue);

impl Turns {
    pub fn queue(&self, node: NodeId) -> Arc<Queue> {
        let mut queues = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        queues.retain(|_, queue| queue.strong_count() > 0);
        let idle = || Queue {
            shares: Semaphore::new(SHARES as usize),
            window: Default::default(),
            line: Default::default(),
            movers: watch::Sender::new((0, Way::ByKey)),
        };
        let queue = queues.get(&node).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(idle()));
        queues.insert(node, Arc::downgrade(&queue));
        queue
    }

    /// How many jobs are running.
    pub fn jobs(&self) -> usize {
        let queues = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        queues.values().map(Weak::strong_count).sum::<usize>().div_ceil(2)
    }
}

impl Queue {
    /// Waits until no job has the node to itself.
    pub async fn shared(&self) -> NodePermit<'_> {
        NodePermit { _permit: self.shares.acquire().await.ok() }
    }

    /// Waits until no other job has a turn.
    pub async fn alone(&self) -> NodePermit<'_> {
        NodePermit { _permit: self.shares.acquire_many(SHARES).await.ok() }
    }

    /// Some job has the node to itself, or waits for that.
    pub fn is_wanted(&self) -> bool {
        self.shares.available_permits() == 0
    }

    /// Waits until no job moves slots here in the other way.
    pub async fn right_of(&self, way: Way) -> RightOfWay<'_> {
        let join = |(count, present): &mut (usize, Way)| {
            let is_free = *count == 0 || *present == way;
            if is_free {
                (*count, *present) = (*count + 1, way);
            }
            is_free
        };
        let _first = self.line.lock().await;
        let mut changes = self.movers.subscribe();
        while !self.movers.send_if_modified(join) {
            // The sender is ours, so this cannot fail.
            let _ = changes.changed().await;
        }
        RightOfWay(self)
    }
}

impl Drop for RightOfWay<'_> {
    fn drop(&mut self) {
        self.0.movers.send_modify(|(count, _)| *count -= 1);
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, poll};

    use super::*;

    #[tokio::test]
    async fn one_way_of_moving_waits_for_all_jobs_of_the_other() {
        let queue = Turns::default().queue(NodeId([0; 20]));
        let (first, second) = (queue.right_of(Way::ByKey).await, queue.right_of(Way::ByKey).await);
        let mut atomic = std::pin::pin!(queue.right_of(Way::Atomic));
        drop(first);
        assert!(poll!(&mut atomic).is_pending());
        assert!(queue.right_of(Way::ByKey).now_or_never().is_none());
        drop(second);
        let _atomic = atomic.now_or_never().unwrap();
        assert!(queue.right_of(Way::ByKey).now_or_never().is_none());
    }
}
