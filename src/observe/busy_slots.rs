//! Finds the busiest slots of the shards that are hot.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{FutureExt, StreamExt, stream};
use tokio::time::Instant;

use super::sample::{self, NODES_AT_ONCE};
use super::task::Task;
use crate::model::Node;
use crate::redis::Connection;

const STANDS_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct BusySlots {
    busiest: BTreeMap<u16, u8>,
    measured_at: Option<Instant>,
    measuring: Option<Task<BTreeMap<u16, u8>>>,
}

impl BusySlots {
    /// The busiest slots of these primaries as last measured, with their percentages. Starts a measurement if one is due.
    pub fn busiest(&mut self, hot: Vec<(Node, Connection)>) -> BTreeMap<u16, u8> {
        if let Some((busiest, _)) = Task::reap(&mut self.measuring) {
            (self.busiest, self.measured_at) = (busiest, Some(Instant::now()));
        }
        if hot.is_empty() {
            *self = Self::default();
        } else if self.measuring.is_none() && self.measured_at.is_none_or(|at| at.elapsed() > STANDS_FOR) {
            self.measuring = Some(Task::start(measure(hot).boxed()));
        }
        self.busiest.clone()
    }
}

async fn measure(hot: Vec<(Node, Connection)>) -> BTreeMap<u16, u8> {
    let one = |(node, connection): (Node, Connection)| async move { sample::busiest(&connection, &node).await };
    stream::iter(hot).map(one).buffered(NODES_AT_ONCE).concat().await
}
