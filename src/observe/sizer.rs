//! Keeps the slots' sizes true. It measures in the background, and only when the data has changed or a shard is hot.

use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::Observation;
use super::busy_slots::BusySlots;
use super::sample::{self, NODES_AT_ONCE};
use super::task::Task;
use crate::model::{Balance, Node, Portion, Sizes, SlotSet, Snapshot};
use crate::redis::{Connection, Error};

/// Less than this on every primary is not worth a look, unless the shards are balanced by it.
const LEAST_DATA: u64 = 4 << 20;
/// A primary's data has changed once it differs by this share, and by more than its buffers do.
const DRIFT: f64 = 0.05;
const BUFFERS: u64 = 1 << 20;
/// Keys can give way to others while the total stays.
const STANDS_FOR: Duration = Duration::from_secs(30 * 60);
const RETRY_AFTER: Duration = Duration::from_secs(15);
const MOST_IN_A_ROW: u32 = 2;
/// After a measurement comes a rest of so many times its length, and at least so long.
const REST_FACTOR: u32 = 5;
const LEAST_REST: Duration = Duration::from_secs(3);

/// Each primary's slots and data when a measurement began.
type Basis = Vec<(SlotSet, u64)>;
type Measurement = (Basis, Result<Vec<Portion>, Error>);

/// One leader's measurements.
#[derive(Default)]
pub struct Sizer {
    portions: Vec<Portion>,
    basis: Basis,
    /// How many measurements in a row were behind the data by the time that they ended.
    in_a_row: u32,
    failure: Option<String>,
    measured_at: Option<Instant>,
    rests_until: Option<Instant>,
    measuring: Option<Task<Measurement>>,
    busy_slots: BusySlots,
}

impl Sizer {
    pub fn is_measuring(&self) -> bool {
        self.measuring.is_some()
    }

    /// Gives the snapshot its sizes, and starts what measurement is due.
    pub fn fill(&mut self, Observation { snapshot, connections, .. }: &mut Observation) {
        let is_recorded = |node: &Node| snapshot.record.get().is_some_and(|record| record.nodes.contains_key(&node.id));
        let primaries: Vec<_> =
            snapshot.nodes.values().filter(|node| !node.slots.is_empty() && is_recorded(node)).collect();
        let reach = |nodes: &[&Node]| -> Vec<(Node, Connection)> {
            nodes.iter().filter_map(|node| Some(((*node).clone(), connections.get(&node.id)?.clone()))).collect()
        };
        let now = Instant::now();
        // Keys that are on their way would be counted twice, or not at all.
        let is_still = snapshot.moving.is_empty()
            && primaries.iter().all(|node| node.migrating.is_empty() && node.importing.is_empty())
            && primaries.iter().map(|node| &node.slots).collect::<SlotSet>() == SlotSet::all();
        self.measuring.take_if(|_| !is_still);
        if let Some(((basis, outcome), took)) = Task::reap(&mut self.measuring) {
            self.failure = outcome.as_ref().err().map(ToString::to_string);
            outcome.into_iter().for_each(|portions| self.portions = portions);
            self.basis = basis;
            (self.measured_at, self.rests_until) = (Some(now), Some(now + LEAST_REST.max(took * REST_FACTOR)));
            self.in_a_row += 1;
        }
        let has_changed = is_still && self.has_changed(snapshot, &primaries);
        let stands_for = if self.failure.is_some() { RETRY_AFTER } else { STANDS_FOR };
        let is_old = self.measured_at.is_some_and(|at| now - at > stands_for);
        let may_start = is_still && self.measuring.is_none() && self.rests_until.is_none_or(|until| now >= until);
        if may_start && (has_changed || is_old) {
            let basis = primaries.iter().map(|node| (node.slots.clone(), node.memory.data)).collect();
            self.measuring = Some(Task::start(measure(reach(&primaries)).map(|outcome| (basis, outcome)).boxed()));
        }

        let loads: Vec<_> = primaries.iter().filter_map(|node| node.health.load).collect();
        let is_hot = |node: &&Node| node.health.load.is_some_and(|load| load.is_hot_among(&loads));
        let hot: Vec<_> = primaries.iter().copied().filter(is_hot).filter(|_| is_still).collect();
        let busiest = self.busy_slots.busiest(reach(&hot));
        // Data that never stands still must not keep moves waiting for ever.
        self.in_a_row *= u32::from(has_changed);
        let outdated = has_changed && self.in_a_row < MOST_IN_A_ROW;
        snapshot.sizes = Sizes { portions: self.portions.clone(), busiest, outdated, failure: self.failure.clone() };
    }

    fn has_changed(&self, snapshot: &Snapshot, primaries: &[&Node]) -> bool {
        let is_balanced_by_it = snapshot.wanted().is_some_and(|spec| spec.balance == Balance::Memory);
        let least = if is_balanced_by_it { 1 } else { LEAST_DATA };
        let is_worth_it = !self.portions.is_empty() || primaries.iter().any(|node| node.memory.data >= least);
        let is_as_it_was = |node: &&Node| {
            let was = self.basis.iter().find(|(slots, _)| *slots == node.slots);
            was.is_some_and(|(_, data)| node.memory.data.abs_diff(*data) <= BUFFERS.max((*data as f64 * DRIFT) as u64))
        };
        let was_empty = self.portions.is_empty() && self.failure.is_none();
        is_worth_it && (was_empty || !primaries.iter().all(is_as_it_was))
    }
}

async fn measure(primaries: Vec<(Node, Connection)>) -> Result<Vec<Portion>, Error> {
    let count = primaries.len();
    // With little data, a node's own total is mostly buffers.
    let is_ample = primaries.iter().any(|(node, _)| node.memory.data >= LEAST_DATA);
    let one = move |(node, connection): (Node, Connection)| async move {
        let portions = sample::portions(&connection, &node, count).await?;
        Ok(if is_ample { scaled_to(node.memory.data, portions) } else { portions })
    };
    stream::iter(primaries).map(one).buffered(NODES_AT_ONCE).try_concat().await
}

/// A sample errs by another share on each node, and the node's own total does not.
fn scaled_to(bytes: u64, portions: Vec<Portion>) -> Vec<Portion> {
    let factor = bytes as f64 / portions.iter().map(|portion| portion.bytes as f64).sum::<f64>().max(1.0);
    portions.into_iter().map(|portion| Portion { bytes: (portion.bytes as f64 * factor) as u64, ..portion }).collect()
}
