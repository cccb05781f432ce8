//! Keeps the slots' sizes true. It measures in the background, and only when the data has changed or a shard is hot.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{Observation, sample};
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
const HEAT_STANDS_FOR: Duration = Duration::from_secs(60);
/// After a measurement comes a rest of so many times its length, and at least so long.
const REST_FACTOR: u32 = 5;
const LEAST_REST: Duration = Duration::from_secs(3);
const NODES_AT_ONCE: usize = 4;

/// One leader's measurements.
#[derive(Default)]
pub struct Sizer {
    portions: Vec<Portion>,
    /// Each primary's slots and data when the last measurement began, and when the running one did.
    basis: Vec<(SlotSet, u64)>,
    next_basis: Vec<(SlotSet, u64)>,
    /// How many measurements in a row were behind the data by the time that they ended.
    in_a_row: u32,
    failure: Option<String>,
    measured_at: Option<Instant>,
    rests_until: Option<Instant>,
    measuring: Option<Task<Result<Vec<Portion>, Error>>>,
    busiest: BTreeMap<u16, u8>,
    heat_at: Option<Instant>,
    heat: Option<Task<BTreeMap<u16, u8>>>,
}

struct Task<T> {
    began: Instant,
    handle: AbortOnDropHandle<T>,
}

impl<T: Send + 'static> Task<T> {
    fn start(work: BoxFuture<'static, T>) -> Self {
        Self { began: Instant::now(), handle: AbortOnDropHandle::new(tokio::spawn(work)) }
    }

    /// Takes the task out if it has ended, and gives its outcome and how long it took.
    fn reap(task: &mut Option<Self>) -> Option<(T, Duration)> {
        let ended = task.take_if(|task| task.handle.is_finished())?;
        Some((ended.handle.now_or_never()?.ok()?, ended.began.elapsed()))
    }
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
        if let Some((outcome, took)) = Task::reap(&mut self.measuring) {
            self.failure = outcome.as_ref().err().map(ToString::to_string);
            outcome.into_iter().for_each(|portions| self.portions = portions);
            self.basis = std::mem::take(&mut self.next_basis);
            (self.measured_at, self.rests_until) = (Some(now), Some(now + LEAST_REST.max(took * REST_FACTOR)));
            self.in_a_row += 1;
        }
        let has_changed = is_still && self.has_changed(snapshot, &primaries);
        let stands_for = if self.failure.is_some() { RETRY_AFTER } else { STANDS_FOR };
        let is_old = self.measured_at.is_some_and(|at| now - at > stands_for);
        let may_start = is_still && self.measuring.is_none() && self.rests_until.is_none_or(|until| now >= until);
        if may_start && (has_changed || is_old) {
            self.next_basis = basis(&primaries);
            self.measuring = Some(Task::start(measure(reach(&primaries)).boxed()));
        }

        let loads: Vec<_> = primaries.iter().filter_map(|node| node.health.load).collect();
        let is_hot = |node: &&Node| node.health.load.is_some_and(|load| load.is_hot_among(&loads));
        let hot: Vec<_> = primaries.iter().copied().filter(is_hot).filter(|_| is_still).collect();
        if let Some((busiest, _)) = Task::reap(&mut self.heat) {
            (self.busiest, self.heat_at) = (busiest, Some(now));
        }
        if hot.is_empty() {
            (self.busiest, self.heat_at, self.heat) = Default::default();
        } else if self.heat.is_none() && self.heat_at.is_none_or(|at| now - at > HEAT_STANDS_FOR) {
            self.heat = Some(Task::start(find_busiest(reach(&hot)).boxed()));
        }
        // Data that never stands still must not keep moves waiting for ever.
        self.in_a_row *= u32::from(has_changed);
        let outdated = has_changed && self.in_a_row < MOST_IN_A_ROW;
        let (portions, busiest, failure) = (self.portions.clone(), self.busiest.clone(), self.failure.clone());
        snapshot.sizes = Sizes { portions, busiest, outdated, failure };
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

fn basis(primaries: &[&Node]) -> Vec<(SlotSet, u64)> {
    primaries.iter().map(|node| (node.slots.clone(), node.memory.data)).collect()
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

async fn find_busiest(hot: Vec<(Node, Connection)>) -> BTreeMap<u16, u8> {
    let one = |(node, connection): (Node, Connection)| async move { sample::busiest(&connection, &node).await };
    stream::iter(hot).map(one).buffered(NODES_AT_ONCE).concat().await
}
