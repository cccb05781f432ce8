//! Moves slots with `MIGRATE`, a window at a time: open, drain, let the replicas catch up, close. Each phase is
//! pipelined, and ends before the next begins.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::{try_join, try_join_all};
use tokio::time::{Instant, timeout};

use super::batch;
use super::error::Cause;
use super::introduction::Introduction;
use super::job::Job;
use super::pair::{PATIENCE, Pair};
use super::retreat;
use super::sender::Sender;
use super::survey::{Load, survey, within};
use super::turns::Way;
use super::window::Window;
use crate::model::{Address, Direction, Flavor, Node, SlotSet, TransferKind};
use crate::redis::{Connection, Mark, Nodes};

/// A window is as wide as these allow. Its keys bound the agent's memory and its bytes the replicas' lag; and clients
/// wait while its slots are marked.
const WINDOW_SLOTS: usize = 1_024;
const WINDOW_KEYS: u64 = 8_192;
const WINDOW_BYTES: u64 = 32 << 20;
/// How many keys are weighed in one exchange, and how many while the source has clients.
const PAGE: usize = 2_048;
const GENTLE_PAGE: usize = 256;
/// Sources with clients take turns at their target, a window each. A job waits this long for one at a time.
const LONGEST_TURN: Duration = Duration::from_secs(1);
/// The connections to one Valkey node, and to all nodes on one side of the running jobs.
/// Valkey also looks up the marks of all 16,384 slots whenever it describes its nodes.
const LANES: usize = 64;
const ALL_LANES: usize = 256;

/// One job's progress through its windows.
pub(super) struct KeyMover<'a> {
    pair: &'a Pair<'a>,
    sender: Sender<'a>,
    source_lanes: Lanes,
    target_lanes: Lanes,
    introduction: Option<Introduction>,
    /// Why a slot was passed over.
    passed_over: Option<Cause>,
}

impl<'a> KeyMover<'a> {
    pub fn new(pair: &'a Pair<'a>) -> Self {
        let (source_lanes, target_lanes) = (Lanes(vec![pair.source.clone()]), Lanes(vec![pair.target.clone()]));
        Self {
            pair,
            sender: Sender::new(pair),
            source_lanes,
            target_lanes,
            introduction: Introduction::begin(pair),
            passed_over: None,
        }
    }

    /// Moves the next window of the slots that are `left`, or in an introduction perhaps only waits for its turn.
    pub async fn advance(&mut self, left: &mut SlotSet) -> Result<(), Cause> {
        let (pair, is_draining) = (self.pair, self.pair.shared.is_draining.load(Relaxed));
        self.introduction.take_if(|_| is_draining);
        let takes_turns = self.introduction.is_some() || (self.sender.is_gentle() && !is_draining);
        let turn = pair.job.halt.run_until_cancelled(timeout(LONGEST_TURN, pair.target_queue.window.lock()));
        let turn = if takes_turns { turn.await.and_then(Result::ok) } else { None };
        let Some(introduction) = &mut self.introduction else { return self.next_window(left).await };
        if turn.is_none() {
            return Ok(());
        } else if introduction.is_over(pair).await? {
            self.introduction = None;
            return Ok(());
        }
        self.next_window(left).await?;
        if let Some(introduction) = self.introduction.as_ref().filter(|_| !left.is_empty()) {
            introduction.rest(pair).await;
        }
        Ok(())
    }

    async fn next_window(&mut self, left: &mut SlotSet) -> Result<(), Cause> {
        let (job, way) = (self.pair.job, self.pair.right_of(Way::ByKey));
        let _way = match job.transfer.kind {
            TransferKind::Repair => way.await,
            TransferKind::Fresh => match job.halt.run_until_cancelled(way).await {
                Some(way) => way,
                None => return Ok(()),
            },
        };
        match job.transfer.direction {
            Direction::Forward => self.move_window(left).await,
            Direction::Back => self.close_back(left).await,
        }
    }

    /// Closes the slots that are `left` without sending the target another key. It gets those of which it has all keys.
    async fn close_back(&mut self, left: &mut SlotSet) -> Result<(), Cause> {
        let (source_view, target_view) = self.pair.views().await?;
        self.settle(left, &source_view, &target_view).await?;
        let mut open = left.clone();
        while !open.is_empty() {
            let mut window = Window { slots: open.take(WINDOW_SLOTS), checked: Instant::now() };
            self.open(&window.slots, &target_view).await?;
            let moved = window.slots.minus(&self.pair.source.filled(&window.slots).await?);
            self.pair.replicas_caught_up().await?;
            // Their keys would stay behind, and be deleted once their slot has a new owner.
            if !self.other_databases().await?.is_empty() {
                return Err(Cause::OtherDatabases);
            }
            window.check(self.pair).await?;
            if !moved.is_empty() {
                self.close(&moved, left).await?;
            }
            retreat::close_backwards(self.pair, &window.slots.minus(&moved).minus(&target_view.own.slots)).await?;
        }
        *left = SlotSet::default();
        Ok(())
    }

    async fn move_window(&mut self, left: &mut SlotSet) -> Result<(), Cause> {
        let job = self.pair.job;
        let (checked, (source_view, target_view)) = (Instant::now(), self.pair.views().await?);
        if self.settle(left, &source_view, &target_view).await? {
            return Ok(());
        }
        self.sender.look_for_clients().await?;
        let mut loads = Vec::new();
        let owned = target_view.own.slots.len();
        let candidates = match self.introduction.as_mut().map(|introduction| introduction.next_width(owned)) {
            _ if owned == 0 => self.first_slot(left).await?,
            Some(width) => self.pair.source.count_keys(left.iter().take(width)).await?,
            None => self.candidates(left).await?,
        };
        for load in self.survey(&candidates).await? {
            match batch::ensure_sendable(self.pair, load.largest()).await {
                // Left closed, such a slot holds up neither the others nor a failover.
                Err(cause @ Cause::KeyTooLarge { .. }) => {
                    self.passed_over.get_or_insert(cause.in_slot(load.slot));
                    *left = left.minus(&SlotSet::from_iter([load.slot]));
                }
                Err(cause) => return Err(cause),
                Ok(()) => loads.push(load),
            }
        }
        let loads = trimmed(loads);
        let window: SlotSet = loads.iter().map(|load| load.slot).collect();
        if window.is_empty() {
            return Ok(());
        }

        try_join(self.pair.ensure_room(loads.iter().map(Load::bytes).sum()), self.sender.time_a_round_trip()).await?;
        self.sender.look_for_clients().await?;
        self.source_lanes.widen(self.pair, &job.source, window.len()).await?;
        self.target_lanes.widen(self.pair, &job.target, window.len()).await?;

        // No slot is opened towards a target that lacks one of them.
        for database in self.other_databases().await? {
            self.pair.in_database(database).await?;
        }

        self.open(&window, &target_view).await?;
        let address = source_view.view.peers.get(&job.target.id).and_then(|peer| peer.address.as_ref());
        let (opened, mut window) = (window.clone(), Window { slots: window, checked });
        let address = address.unwrap_or(&job.target.address);
        self.drain(&mut window, loads, address).await?;
        for database in self.other_databases().await? {
            let pair = self.pair.in_database(database).await?;
            let mut mover = KeyMover::new(&pair);
            mover.drain(&mut window, Vec::new(), address).await?;
            self.passed_over = self.passed_over.take().or(mover.passed_over);
        }
        *left = left.minus(&opened.minus(&window.slots));
        if window.slots.is_empty() {
            return Ok(());
        }
        window.check(self.pair).await?;
        self.close(&window.slots, left).await
    }

    /// Fails if a slot was passed over.
    pub fn finish(self) -> Result<(), Cause> {
        self.passed_over.map_or(Ok(()), Err)
    }

    /// A primary without slots can neither hand over nor be replaced by an election, so a new one gets a small slot
    /// before any other is opened.
    async fn first_slot(&self, left: &SlotSet) -> Result<Vec<(u16, u64)>, Cause> {
        let counts = self.pair.source.count_keys(left.iter().take(WINDOW_SLOTS)).await?;
        let small = counts.iter().find(|(_, count)| *count <= WINDOW_KEYS / 16);
        Ok(small.or(counts.iter().min_by_key(|(_, count)| *count)).copied().into_iter().collect())
    }

    /// The slots that the next window may hold, with their counts of keys.
    async fn candidates(&self, left: &SlotSet) -> Result<Vec<(u16, u64)>, Cause> {
        let Job { source, target, .. } = self.pair.job;
        let reach = (WINDOW_KEYS * source.slots.len() as u64 / source.keys.max(1)) as usize;
        let mut counts = self.pair.source.count_keys(left.iter().take(reach.clamp(LANES, WINDOW_SLOTS))).await?;
        let (fitting, lanes) =
            (within(&counts, WINDOW_KEYS, |&(_, count)| count).len(), Lanes::width(self.pair, target));
        // One slot more than the lanes would cost a whole further round of marks.
        counts.truncate(if fitting > lanes { fitting - fitting % lanes } else { fitting });
        Ok(counts)
    }

    async fn survey(&self, counts: &[(u16, u64)]) -> Result<Vec<Load>, Cause> {
        let most = match self.pair.job.halt.is_cancelled() {
            true => WINDOW_KEYS,
            false => self.pair.shared.throttle.allowance(Duration::from_millis(500), WINDOW_KEYS),
        };
        Ok(survey(&self.pair.source, counts, most, if self.sender.is_gentle() { GENTLE_PAGE } else { PAGE }).await?)
    }

    async fn open(&self, window: &SlotSet, target_view: &Nodes) -> Result<(), Cause> {
        let (from, to) = (self.pair.job.source.id, self.pair.job.target.id);
        let _busy = self.pair.job.busy.lock().await;
        let imported = window.minus(&target_view.own.slots);
        // A node ignores news of a slot that it imports, so after a failover it still names the dead predecessor as its owner.
        let slots_in_view = target_view.view.peers.get(&from).map(|peer| peer.slots.clone()).unwrap_or_default();
        self.target_lanes.mark(&imported.minus(&slots_in_view), Mark::Owner(from)).await?;
        self.target_lanes.mark(&imported, Mark::Importing(from)).await?;
        self.source_lanes.mark(window, Mark::Migrating(to)).await
    }

    /// Returns once the source holds no key of the window, and the target's replicas hold them all. A slot with a key that
    /// the target does not take is dropped from the window.
    async fn drain(&mut self, window: &mut Window, mut loads: Vec<Load>, address: &Address) -> Result<(), Cause> {
        let mut destination = self.pair.shared.connector.destination(&self.pair.target, address).await?;
        destination.database = self.pair.database;
        let (mut fewest, mut since) = (u64::MAX, Instant::now());
        loop {
            match self.sender.send(&destination, &loads, window).await {
                Err(Cause::InSlot(slot, cause)) if cause.is_about_a_key() || cause.rules_out_keys() => {
                    // It is closed again if none of its keys has arrived, and then holds up no failover either.
                    let slots = SlotSet::from_iter([slot]);
                    window.slots = window.slots.minus(&slots);
                    if self.other_databases().await?.is_empty() {
                        retreat::close_untouched(self.pair, &slots).await?;
                    }
                    self.passed_over.get_or_insert(cause.in_slot(slot));
                }
                sent => sent?,
            }
            let mut counts = self.pair.source.count_keys(window.slots.iter()).await?;
            counts.retain(|&(_, count)| count > 0);
            self.pair.replicas_caught_up().await?;
            let Some(&(slot, _)) = counts.first() else { return Ok(()) };
            // No client can add a key to the source's side of an open slot, so their number must fall.
            match counts.iter().map(|&(_, count)| count).sum() {
                keys if keys < fewest => (fewest, since) = (keys, Instant::now()),
                _ if since.elapsed() > PATIENCE => return Err(Cause::KeysStay.in_slot(slot)),
                _ => {}
            }
            loads = trimmed(self.survey(&counts).await?);
            self.pair.ensure_room(loads.iter().map(Load::bytes).sum()).await.map_err(|cause| cause.in_slot(slot))?;
        }
    }

    /// The databases beyond the first in which either end has keys.
    async fn other_databases(&self) -> Result<BTreeSet<u32>, Cause> {
        if self.pair.job.source.version.flavor != Flavor::Valkey {
            return Ok(BTreeSet::new());
        }
        let (source, target) = try_join(self.pair.source.other_databases(), self.pair.target.other_databases()).await?;
        Ok(source.into_iter().chain(target).collect())
    }

    /// Closes slots that the source has let go of already, as a move that was cut off near its end leaves them.
    /// Tells whether any of those that are `left` was such a one.
    async fn settle(&self, left: &mut SlotSet, source: &Nodes, target: &Nodes) -> Result<bool, Cause> {
        let slots = left.minus(&source.own.slots);
        if slots.is_empty() {
            return Ok(false);
        }
        let imported = slots.minus(&target.own.slots);
        let handed_over = source.view.peers.get(&target.id).map(|peer| peer.slots.clone()).unwrap_or_default();
        let is_repair = self.pair.job.transfer.kind == TransferKind::Repair;
        if !(imported.is_empty() || is_repair && imported.minus(&handed_over).is_empty()) {
            return Err(Cause::Reassigned);
        }
        self.pair.replicas_caught_up().await?;
        self.close(&slots, left).await.map(|()| true)
    }

    /// Hands slots over, and strikes them off those that are `left`. The target goes first: a source that closed first
    /// would send clients to a node that sends them back.
    async fn close(&self, slots: &SlotSet, left: &mut SlotSet) -> Result<(), Cause> {
        let Pair { job, source, target, .. } = self.pair;
        let _busy = job.busy.lock().await;
        match job.target.version.flavor {
            Flavor::Redis => target.take_slots(slots, job.target.id).await?,
            Flavor::Valkey => {
                target.bump_epoch().await?;
                self.target_lanes.mark(slots, Mark::Owner(job.target.id)).await?;
            }
        }
        match self.source_lanes.mark(slots, Mark::Owner(job.target.id)).await {
            // A primary that hears of the loss of its last slot may turn into a replica, which takes no marks.
            Err(_) if source.nodes().await.is_ok_and(|nodes| nodes.own.follows == Some(job.target.id)) => {}
            outcome => outcome?,
        }
        self.pair.tally_slots(slots, left);
        Ok(())
    }
}

/// As much of `loads` as a window's bytes allow.
fn trimmed(mut loads: Vec<Load>) -> Vec<Load> {
    loads.truncate(within(&loads, WINDOW_BYTES, Load::bytes).len());
    if let [only] = loads.as_mut_slice() {
        only.keys.truncate(within(&only.keys, WINDOW_BYTES, |key| key.bytes).len());
    }
    loads
}

/// The connections on which a node's slots are marked. Valkey makes each `SETSLOT` wait for its replicas, and that
/// stalls a pipeline, so it gets many.
struct Lanes(Vec<Connection>);

impl Lanes {
    fn width(pair: &Pair<'_>, node: &Node) -> usize {
        match node.version.flavor {
            Flavor::Redis => 1,
            Flavor::Valkey => (ALL_LANES / pair.shared.turns.jobs().max(1)).clamp(1, LANES),
        }
    }

    async fn widen(&mut self, pair: &Pair<'_>, node: &Node, slots: usize) -> Result<(), Cause> {
        let wanted = slots.clamp(1, Self::width(pair, node));
        self.0.truncate(wanted);
        let connector = pair.shared.connector.with_timeout(PATIENCE);
        let more = connector.connect_beside(&self.0[0], wanted - self.0.len()).await?;
        self.0.extend(more);
        Ok(())
    }

    async fn mark(&self, slots: &SlotSet, mark: Mark) -> Result<(), Cause> {
        let (mut rest, each) = (slots.clone(), slots.len().div_ceil(self.0.len()));
        let shares: Vec<_> = self.0.iter().map(|lane| (lane, rest.take(each))).collect();
        try_join_all(shares.iter().map(|(lane, share)| lane.mark(share, mark))).await?;
        Ok(())
    }
}
