//! Sends the keys of a window's slots, in batches that keep clients waiting no longer than a latency budget.
//!
//! It works in stints, during which it has the source to itself. A stint's first batch goes alone, and shows how long
//! one takes. If the source is far away, the next ones follow each other without waiting for an answer.

use std::collections::VecDeque;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesOrdered;
use tokio::time::{Instant, sleep_until};

use super::batch::{self, Batch};
use super::error::Cause;
use super::pace::{Pace, work};
use super::pair::{PATIENCE, Pair};
use super::survey::{Load, within};
use super::window::Window;
use crate::redis::{self, Destination, Fault, LARGE_KEY, Line, Sent, WriteHold};

/// After this no further batch is sent, so that other jobs get their turn and the two ends are checked again.
const STINT: Duration = Duration::from_millis(300);
/// Fewer commands than this between two looks may be an operator's, or a health check's.
const STRAY_COMMANDS: u64 = 10;

pub(super) struct Sender<'a> {
    pair: &'a Pair<'a>,
    pace: Pace,
    line: Option<Line>,
    /// The source gives no line, so each batch waits for the one before.
    has_no_line: bool,
    /// How many commands the source had run for clients at the last look.
    served: Option<u64>,
    has_clients: bool,
}

/// The keys that have not been sent.
struct Unsent<'k>(VecDeque<Batch<'k>>);

/// Batches that the target may have copies of.
struct UnconfirmedBatches<'k> {
    batches: Vec<Batch<'k>>,
    /// `None` if only their answers were lost.
    failure: Option<redis::Error>,
}

impl<'k> Unsent<'k> {
    fn peek(&self, most_work: u64) -> Option<Batch<'k>> {
        self.0.front().map(|rest| Batch { keys: within(rest.keys, most_work, work), ..*rest })
    }

    fn strike(&mut self, sent: Batch<'k>) {
        if let Some(rest) = self.0.pop_front().filter(|rest| rest.keys.len() > sent.keys.len()) {
            self.0.push_front(Batch { keys: &rest.keys[sent.keys.len()..], ..rest });
        }
    }
}

impl<'a> Sender<'a> {
    pub fn new(pair: &'a Pair<'a>) -> Self {
        Self {
            pair,
            pace: Pace::default(),
            line: None,
            has_no_line: pair.database > 0,
            served: None,
            has_clients: false,
        }
    }

    /// Finds out whether clients have used the source since the job began.
    pub async fn look_for_clients(&mut self) -> Result<(), Cause> {
        if !self.has_clients {
            let served = self.pair.source.commands_for_clients().await?;
            self.has_clients =
                self.served.replace(served).is_some_and(|before| served.abs_diff(before) >= STRAY_COMMANDS);
        }
        Ok(())
    }

    /// Clients wait less if the work comes in small pieces, and from one source at a time. From afar, each piece would
    /// cost a round trip.
    pub fn is_gentle(&self) -> bool {
        self.has_clients && self.pace.is_near()
    }

    pub async fn time_a_round_trip(&mut self) -> Result<(), Cause> {
        let start = Instant::now();
        self.pair.source.cluster_state().await?;
        self.pace.learn_round_trip(start.elapsed());
        Ok(())
    }

    /// Sends each key once. The source may have dropped some batches, so count what it has left.
    pub async fn send(&mut self, to: &Destination, loads: &[Load], window: &mut Window) -> Result<(), Cause> {
        let (pair, loads) = (self.pair, loads.iter().filter(|load| !load.keys.is_empty()));
        let mut unsent = Unsent(loads.map(|load| Batch { slot: load.slot, keys: &load.keys }).collect());
        while let Some(mut first) = unsent.peek(self.pace.work) {
            if self.is_limited() {
                let allowed = pair.shared.throttle.allowance(Duration::from_millis(100), first.keys.len() as u64);
                first.keys = &first.keys[..allowed as usize];
                pair.admit(allowed).await;
            } else if self.pace.batches_at_once() > 1 && self.line.is_none() && !self.has_no_line {
                self.line = pair.shared.connector.with_timeout(PATIENCE).line_beside(&pair.source).await?;
                self.has_no_line = self.line.is_none();
            }
            unsent.strike(first);
            batch::ensure_sendable(pair, first.bytes()).await.map_err(|cause| cause.in_slot(first.slot))?;
            self.stint(to, first, &mut unsent, window).await?;
        }
        Ok(())
    }

    fn is_limited(&self) -> bool {
        self.pair.shared.throttle.rate().is_some() && !self.pair.job.halt.is_cancelled()
    }

    async fn stint<'k>(
        &mut self,
        to: &'k Destination,
        first: Batch<'k>,
        unsent: &mut Unsent<'k>,
        window: &mut Window,
    ) -> Result<(), Cause> {
        let (pair, is_large) = (self.pair, first.bytes() > LARGE_KEY);
        // Holding and releasing writes is for the whole source, so only one job at a time may do it.
        let _source_turn = pair.source_queue.alone().await;
        // With the target to itself, a job also has only one batch under way.
        let target_turn = if is_large || self.is_gentle() {
            pair.target_queue.alone().await
        } else {
            pair.target_queue.shared().await
        };
        window.recheck(pair).await?;
        let _busy = pair.job.busy.lock().await;
        let start = Instant::now();
        let sent = first.send(&pair.source, to).await.map_err(|error| first.refused(error))?;
        self.pace.learn(first.work(), start.elapsed());

        let is_turned_away =
            matches!(sent, Sent::InDoubt(_)) && first.may_be_turned_away() && start.elapsed() < batch::TIMEOUT;
        let doubt = match (sent, self.line.clone()) {
            (Sent::InDoubt(error), _) => Some(UnconfirmedBatches { batches: vec![first], failure: Some(error) }),
            (Sent::Moved, Some(line)) if !is_large && self.pace.batches_at_once() > 1 => {
                pair.tally_keys(first.keys.len() as u64);
                self.follow_on(&line, to, unsent, start + STINT).await?
            }
            (sent, _) => return self.take_in(first, sent).await,
        };
        let Some(UnconfirmedBatches { batches, failure }) = doubt else { return Ok(()) };
        drop(target_turn);
        let settled = batch::settle(pair, &batches, self.line.take()).await;
        let failure = settled.err().or(failure
            .map(|error| if is_turned_away { Cause::KeyTurnedAway(first.bytes()) } else { Cause::Interrupted(error) }));
        failure.map_or(Ok(()), |cause| Err(cause.in_slot(batches.first().unwrap_or(&first).slot)))
    }

    /// Sends batches on the line until `end`, and returns once none is under way or some are in doubt.
    async fn follow_on<'k>(
        &mut self,
        line: &Line,
        to: &'k Destination,
        unsent: &mut Unsent<'k>,
        mut end: Instant,
    ) -> Result<Option<UnconfirmedBatches<'k>>, Cause> {
        let (mut answers, mut under_way) = (FuturesOrdered::new(), VecDeque::new());
        let (mut next_at, mut outcome) = (Instant::now(), Ok(None));
        loop {
            let goes_on = Instant::now() < end && !self.pair.job.suspend.is_cancelled() && !self.is_limited();
            let has_room =
                goes_on && !self.pair.target_queue.is_wanted() && under_way.len() < self.pace.batches_at_once();
            let bytes: u64 = under_way.iter().copied().map(Batch::bytes).sum();
            let next = unsent.peek(self.pace.work).filter(|next| {
                has_room
                    && bytes + next.bytes() <= LARGE_KEY
                    && self.pace.is_usual(next.work())
                    && !next.may_be_turned_away()
            });
            let due = async move {
                if next.is_some() && next_at > Instant::now() {
                    sleep_until(next_at).await;
                }
                next
            };
            let (batch, answer) = tokio::select! {
                biased;
                Some(answered) = answers.next() => answered,
                Some(next) = due => {
                    unsent.strike(next);
                    under_way.push_back(next);
                    answers.push_back(async move { (next, line.migrate(next.to(to)).await) });
                    next_at = Instant::now() + self.pace.gap();
                    continue;
                }
                else => return outcome,
            };
            let is_last_word = matches!(answer, Ok(Sent::Held(_)));
            if !matches!(answer, Ok(Sent::Moved)) {
                end = Instant::now();
            }
            let taken_in = match answer {
                Ok(Sent::InDoubt(error)) => {
                    return Ok(Some(UnconfirmedBatches { batches: under_way.into(), failure: Some(error) }));
                }
                // A source that closes the line may take its last answers with it.
                Err(redis::Error { fault: Fault::Broken(_), .. }) => {
                    return Ok(Some(UnconfirmedBatches { batches: under_way.into(), failure: None }));
                }
                Err(error) if matches!(error.fault, Fault::TimedOut | Fault::Unreadable(_)) => return Err(error.into()),
                // The batches behind a refused one still run, and may end in doubt.
                Err(error) => Err(batch.refused(error)),
                Ok(sent) => self.take_in(batch, sent).await,
            };
            outcome = outcome.and_then(|none| taken_in.map(|()| none));
            under_way.pop_front();
            if is_last_word {
                self.line = None;
                return outcome;
            }
        }
    }

    /// Deals with an answer that leaves no doubt.
    async fn take_in(&self, batch: Batch<'_>, sent: Sent) -> Result<(), Cause> {
        if let Sent::Held(refusal) = sent {
            WriteHold::on(&self.pair.source).release().await?;
            refusal.map_or(Ok(()), |error| Err(batch.refused(error)))?;
        }
        self.pair.tally_keys(batch.keys.len() as u64);
        Ok(())
    }
}
