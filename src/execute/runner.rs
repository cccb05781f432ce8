//! Runs a leader's plans: paces repeated steps, keeps their failures, and writes down what was done.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::{OptionFuture, join_all};
use tokio::time::{Instant, timeout};
use tracing::{debug, info};

use super::driver::{Attempt, Driver};
use super::fence::Fence;
use super::mover::Mover;
use super::moves::Moves;
use super::recheck::StepError;
use super::stalls::Stalls;
use super::step::perform;
use crate::metrics::Metrics;
use crate::model::{
    Address, Condition, Direction, Event, EventOutcome, NodeId, Plan, Planned, Proof, Purpose, Room, SlotSet, Step,
    StepKind, Transfer,
};
use crate::observe::Observation;
use crate::timing::PLAN_LASTS;

/// A step takes about this long to show in the nodes' views, and is not repeated before.
const EFFECT: Duration = Duration::from_millis(500);
/// A greeting shows after one of Redis's ticks, and two nodes that have just met often need a second.
const FIRST_GREETING: Duration = Duration::from_millis(150);
const LONGEST_BACKOFF: Duration = Duration::from_secs(8);
/// A failover waits this long for the batches in flight, and then closes their connections.
const LONGEST_BATCH: Duration = Duration::from_secs(5);
/// When a whole job is stopped, its agents hear of it one by one. The first must not drain its node into the rest.
const BEFORE_DRAINING: Duration = Duration::from_secs(1);

/// What makes two steps the same for pacing. A move that failed comes back with other slots.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum StepKey {
    Move(NodeId, NodeId, Direction),
    Promote(NodeId, NodeId),
    Forget(NodeId),
    Other(Step),
}

impl From<&Step> for StepKey {
    fn from(step: &Step) -> Self {
        match step {
            Step::Move(transfer) => Self::Move(transfer.from, transfer.to, transfer.direction),
            Step::Promote { from, to, proof: Proof::WritesHeld, .. } => Self::Promote(*from, *to),
            Step::Forget { node, .. } => Self::Forget(*node),
            other => Self::Other(other.clone()),
        }
    }
}

/// When a step may next be tried, and how it has fared.
struct Pace {
    not_before: Instant,
    failures: u32,
    failure: Option<Condition>,
}

impl Pace {
    fn starting(not_before: Instant) -> Self {
        Self { not_before, failures: 0, failure: None }
    }
}

/// One leader's hands, for one term.
pub struct Runner {
    driver: Driver,
    pub moves: Moves,
    paces: BTreeMap<StepKey, Pace>,
    fence: Fence,
    stalls: Stalls,
    /// For [`Snapshot::rooms`](crate::model::Snapshot::rooms).
    pub rooms: BTreeMap<(NodeId, NodeId), Room>,
}

impl Runner {
    pub fn new(own: Address, mover: Mover, metrics: Metrics) -> Self {
        let moves = Moves::new(mover, metrics.clone());
        let (paces, fence, stalls, rooms) = Default::default();
        Self { driver: Driver::new(own, metrics), moves, paces, fence, stalls, rooms }
    }

    /// Fences the nodes that the plan may use. Tells whether one was new: what it said before may be outdated.
    pub async fn fence(&mut self, plan: &Plan, observation: &Observation) -> bool {
        self.fence.extend(plan, observation).await
    }

    /// Takes those of the steps that are due. Tells whether there was one.
    pub async fn run(&mut self, steps: &[Planned], observation: &Observation) -> bool {
        let now = Instant::now();
        self.driver.see(&observation.snapshot);
        self.stalls.see(steps, &observation.snapshot);
        self.moves.end_succeeded(&observation.snapshot);
        let planned: BTreeSet<StepKey> = steps.iter().map(|planned| (&planned.step).into()).collect();
        let running = self.moves.transfers();
        let wanted = steps
            .iter()
            .filter_map(|planned| if let Step::Move(transfer) = &planned.step { Some(transfer) } else { None });
        let pairs: BTreeSet<_> = running.iter().chain(wanted).map(|transfer| (transfer.from, transfer.to)).collect();
        self.rooms.retain(|pair, _| pairs.contains(pair));
        // Why a move failed is still told while its keys go back.
        let is_wanted = |key: &StepKey| match *key {
            StepKey::Move(from, to, _) => pairs.contains(&(from, to)),
            _ => planned.contains(key),
        };
        self.paces.retain(|key, pace| is_wanted(key) || pace.not_before > now);
        let (mut commands, mut started) = (Vec::new(), false);
        for planned in steps {
            let drains = planned.purpose == Purpose::Handover && matches!(planned.step, Step::Move(_));
            let first = Pace::starting(if drains { now + BEFORE_DRAINING } else { now });
            let is_first_greeting =
                matches!(planned.step, Step::Meet { .. }) && !self.paces.contains_key(&(&planned.step).into());
            let pace = self.paces.entry((&planned.step).into()).or_insert(first);
            let begin = || self.driver.begin(planned, &observation.snapshot);
            match &planned.step {
                Step::Halt { from, to } => self.moves.halt(|source, target| (source, target) == (*from, *to)),
                step if pace.not_before > now || !self.fence.covers(step) => {}
                Step::Move(transfer) => {
                    let attempt = begin();
                    info!(why = attempt.event.why, "starting to {}", attempt.event.what);
                    self.moves.start(transfer.clone(), &observation.snapshot, attempt);
                    started = true;
                }
                step => {
                    pace.not_before = now + if is_first_greeting { FIRST_GREETING } else { EFFECT };
                    let attempt = begin();
                    let suspended = match *step {
                        Step::Promote { from, proof: Proof::WritesHeld, .. } => {
                            let ends = observation.snapshot.other_ends(from);
                            Some(self.moves.suspend(move |end| end == from || ends.contains(&end)))
                        }
                        _ => None,
                    };
                    commands.push(async move {
                        let _ = timeout(LONGEST_BATCH, OptionFuture::from(suspended)).await;
                        // The replica may have been told to stop meanwhile.
                        if matches!(step, Step::Promote { .. }) && now.elapsed() > PLAN_LASTS {
                            return (attempt, Err(StepError::Outdated));
                        }
                        (attempt, perform(step, observation).await)
                    });
                }
            }
        }
        let results = join_all(commands).await;
        started |= !results.is_empty();
        for (attempt, result) in results {
            self.pace_after(&attempt, &result);
            self.driver.conclude(attempt, &result);
        }
        started
    }

    /// Sets when a step that has been taken may be tried again.
    fn pace_after(&mut self, Attempt { step, event, .. }: &Attempt, result: &Result<(), StepError>) {
        match result {
            Ok(()) => _ = self.count(step, None),
            Err(StepError::Undecided) => {}
            // Another agent was at the same nodes, and may have given way too.
            Err(StepError::Outdated) if event.kind == StepKind::Failover => drop(self.paces.remove(&step.into())),
            Err(StepError::Outdated) => debug!("passed over, since a node has changed: {}", event.what),
            Err(error) => {
                if let Step::Promote { to, .. } = step {
                    self.stalls.set_back(*to);
                }
                let pace = self.count(step, Some(error.condition(&event.what)));
                // The step is no longer planned once its replica is silent, but its hold must still be shown.
                if matches!(error, StepError::NotDemoted(_)) {
                    pace.not_before = Instant::now() + LONGEST_BACKOFF * 2;
                }
            }
        }
    }

    /// Counts a step's failures in a row, and backs off by them.
    fn count(&mut self, step: &Step, failure: Option<Condition>) -> &mut Pace {
        let pace = self.paces.entry(step.into()).or_insert(Pace::starting(Instant::now()));
        if failure.is_some() {
            pace.not_before = Instant::now() + (EFFECT * (1 << pace.failures.min(8))).min(LONGEST_BACKOFF);
        }
        (pace.failures, pace.failure) = (if failure.is_some() { pace.failures + 1 } else { 0 }, failure);
        pace
    }

    /// Takes in the moves that have ended, and gives those that have not.
    pub fn moving(&mut self) -> Vec<Transfer> {
        for (attempt, ended) in self.moves.reap() {
            if let Step::Move(Transfer { from, to, slots, direction, .. }) = &attempt.step {
                let room = match (direction, &ended) {
                    (Direction::Back, Ok(EventOutcome::Done)) => Some(Room::Relieved(slots.clone())),
                    (Direction::Back, Err(_)) => Some(Room::Relieved(SlotSet::default())),
                    (Direction::Forward, Err(error)) if error.is_target_full() => Some(Room::Lacking),
                    _ => None,
                };
                self.rooms.extend(room.map(|room| ((*from, *to), room)));
            }
            self.count(&attempt.step, ended.as_ref().err().map(|error| error.condition()));
            self.driver.end(attempt, ended.map_err(|error| error.to_string()));
        }
        self.moves.transfers()
    }

    /// Asks every move to close its slots and stop.
    pub fn halt_all(&self) {
        self.moves.halt(|_, _| true);
    }

    /// Stops every move after its batch in flight. The next leader closes the slots.
    pub async fn suspend_all(&self) {
        self.moves.suspend(|_| true).await;
    }

    /// For [`Snapshot::setbacks`](crate::model::Snapshot::setbacks).
    pub fn setbacks(&self) -> BTreeMap<NodeId, u32> {
        self.stalls.setbacks()
    }

    /// Why the steps that are still wanted failed when they were last tried.
    pub fn failures(&self) -> impl Iterator<Item = Condition> + '_ {
        let failures = self.paces.values().filter_map(|pace| pace.failure.clone());
        failures.chain(self.fence.failures().iter().cloned()).chain(self.stalls.conditions())
    }

    /// What has been done since the last call.
    pub fn take_events(&mut self) -> Vec<Event> {
        self.driver.take_events()
    }
}
