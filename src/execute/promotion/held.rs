//! A planned failover: holds the primary's writes, lets the replica catch up, and promotes it with the marks of any
//! open slots in place. The successor takes no write until another node has heard of it, so until then either of the
//! two can be left with the shard, and nothing is lost.

use std::time::Duration;

use futures::future::{join_all, try_join, try_join_all};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::warn;

use super::epoch::{Outranks, Recall, outrank, outrank_unelected};
use super::takeover::{self, Writes};
use crate::environment;
use crate::execute::recheck::{FailoverConnection, StepError, ensure, look_ends, take_for_failover};
use crate::model::{NodeId, SlotSet};
use crate::observe::Observation;
use crate::redis::{Connection, Connector, Fault, Mark, WriteHold};
use crate::timing::{BRIEF_HOLD, CATCH_UP, LEAST_HOLD_LEFT, LONG_HOLD};

const POLL: Duration = Duration::from_millis(2);
/// For the nodes to agree on the primary's slots, and for the replica to come near it, while writes still flow.
const PREPARATION: Duration = Duration::from_secs(1);
/// The old primary's clients wait no longer than this for the other ends of its moves to hear of the successor.
const REDIRECTION: Duration = Duration::from_millis(200);
/// A primary that has not stepped down by then may never hear of its successor, so another node is asked.
const SPREADING: Duration = Duration::from_millis(50);
/// After this the step counts as failed, and the hold goes on in the background.
const DEMOTION: Duration = Duration::from_secs(3);

/// What has become of a replica that was told to take over.
#[derive(Clone, Copy, PartialEq)]
enum Heir {
    Promoted,
    /// It may have taken over, or still may.
    Silent,
    /// It has dealt with the command and is still a replica, or another node has its address.
    Unchanged,
    /// Its process has ended. It may have spread its claim, or saved it for its next start.
    Dead,
}

struct Handover {
    primary: FailoverConnection,
    replica: FailoverConnection,
    /// The other ends of the primary's moves.
    ends: Vec<FailoverConnection>,
    connector: Connector,
}

pub async fn perform(observation: &Observation, from: NodeId, to: NodeId) -> Result<(), StepError> {
    let mut handover = Handover::begin(observation, from, to).await?;
    let deadline = Instant::now() + PREPARATION;
    timeout_at(deadline, handover.agree()).await.map_err(|_| StepError::Disputed)??;
    timeout_at(deadline, handover.catch_up()).await.map_err(|_| StepError::Lagging)??;
    // An election would promote the replica without the marks.
    if !handover.lacking_marks().is_empty() {
        outrank_unelected(observation, &handover.replica).await?;
    }
    let recall = Recall::prepare(observation, &handover.primary, &handover.replica).await?;
    let replica = handover.replica.connection.address().clone();
    // A task of its own, so that no hold is left behind when this agent stops leading.
    match timeout(DEMOTION, environment::spawn(handover.run(recall))).await {
        Ok(Ok(outcome)) => outcome,
        _ => Err(StepError::NotDemoted(replica)),
    }
}

impl Handover {
    /// Takes the nodes for itself. No batch is then in flight between them, and no slot changes hands.
    async fn begin(observation: &Observation, from: NodeId, to: NodeId) -> Result<Self, StepError> {
        let connector = observation.connector.for_failover();
        let take = async |id| take_for_failover(observation, &connector, id).await.map(|(node, _)| node);
        let ends = try_join_all(observation.snapshot.other_ends(from).into_iter().map(take).collect::<Vec<_>>());
        let ((primary, replica), ends) = try_join(try_join(take(from), take(to)), ends).await?;
        if !ends.is_empty() {
            let cancels = ends.iter().chain([&primary]).map(|node| node.connection.cancel_running_migrations());
            try_join_all(cancels.collect::<Vec<_>>()).await?;
        }
        Ok(Self { primary, replica, ends, connector })
    }

    /// Waits until the replica would claim just what the primary has. With a slot more it would take that slot from its
    /// new owner; with one fewer the primary would not step down.
    async fn agree(&mut self) -> Result<(), StepError> {
        loop {
            let taken = [&mut self.primary, &mut self.replica].into_iter().chain(&mut self.ends);
            let reads = taken.map(async |node| node.connection.nodes().await.map(|nodes| node.nodes = nodes));
            try_join_all(reads.collect::<Vec<_>>()).await?;
            let (own, replica) = (&self.primary.nodes, &self.replica.nodes);
            ensure(own.own.follows.is_none() && replica.own.follows == Some(own.id) && !own.own.slots.is_empty())?;
            let row = replica.view.peers.get(&own.id);
            let is_known = row.is_some_and(|row| row.slots == own.own.slots && row.epoch == own.own.epoch);
            let is_disputed = self.ends.iter().any(|end| end.nodes.own.slots.overlaps(&own.own.slots));
            let is_primary = |mark| matches!(mark, Mark::Migrating(id) | Mark::Importing(id) if replica.view.peers.get(&id).is_some_and(|row| row.follows.is_none()));
            if is_known && !is_disputed && self.marks().into_iter().all(|(_, mark)| is_primary(mark)) {
                return Ok(());
            }
            sleep(POLL).await;
        }
    }

    /// The primary's marks. That of an imported slot names its present owner.
    fn marks(&self) -> Vec<(SlotSet, Mark)> {
        let own = &self.primary.nodes;
        let migrating = own.migrating.iter().map(|(to, slots)| (slots.intersect(&own.own.slots), Mark::Migrating(*to)));
        let imported: SlotSet = own.importing.values().collect();
        let importing =
            self.ends.iter().map(|end| (imported.intersect(&end.nodes.own.slots), Mark::Importing(end.nodes.id)));
        migrating.chain(importing).filter(|(slots, _)| !slots.is_empty()).collect()
    }

    fn lacking_marks(&self) -> Vec<(SlotSet, Mark)> {
        takeover::lacking(&self.marks(), &self.replica.nodes)
    }

    /// Returns once the replica has all that the primary had at the call.
    async fn catch_up(&self) -> Result<(), StepError> {
        let ahead = self.primary.connection.vitals().await?.replication;
        ensure(ahead.is_primary)?;
        loop {
            let behind = self.replica.connection.vitals().await?.replication;
            if behind.link_up && behind.has_reached(&ahead) {
                return Ok(());
            }
            sleep(POLL).await;
        }
    }

    async fn run(self, recall: Recall) -> Result<(), StepError> {
        let hold = WriteHold::on(&self.primary.connection.unleased());
        let held = timeout(CATCH_UP, self.hold(&hold)).await.unwrap_or(Err(StepError::Lagging));
        let outcome = match held {
            Ok(deadline) => self.promote(&hold, deadline, &recall).await,
            Err(error) => Err(error),
        };
        // A primary that can no longer be reached may not know that it is deposed, so its hold is left to run out.
        if !self.primary.connection.is_closed() {
            hold.release().await?;
        }
        outcome
    }

    /// Returns once the replica has all that the primary has taken, and tells until when the promotion may be sent.
    async fn hold(&self, hold: &WriteHold) -> Result<Instant, StepError> {
        hold.renew(BRIEF_HOLD).await?;
        self.catch_up().await?;
        // Anybody's CLIENT UNPAUSE ends a hold, so the replica is checked once more under the long one.
        let look_ends = look_ends();
        hold.renew(LONG_HOLD).await?;
        self.catch_up().await?;
        // Soon after the look has ended, others take this failover for abandoned, and may end the hold.
        Ok(look_ends.min(hold.until() - LEAST_HOLD_LEFT))
    }

    /// Returns only once the primary has stepped down, or is gone, or the replica has not taken over or is given up.
    async fn promote(&self, hold: &WriteHold, deadline: Instant, recall: &Recall) -> Result<(), StepError> {
        let marks = self.lacking_marks();
        let outranks = match marks.is_empty() {
            true => outrank(&self.replica, deadline).await?,
            false => Outranks::OnTakeover(self.replica.connection.until(deadline).into()),
        };
        let (slots, mut writes) = (&self.primary.nodes.own.slots, Writes::HeldFor(LONG_HOLD));
        let promoted = takeover::perform(&self.replica, outranks, slots, &marks, &mut writes).await;
        if matches!(&promoted, Err(StepError::Redis(error)) if matches!(error.fault, Fault::LeaseEnded)) {
            return promoted;
        }

        // An end that is not redirected here is repaired by the leader.
        let ends = self.ends.iter().map(|end| timeout(REDIRECTION, self.redirect(end)));
        match tokio::join!(self.hold_until_demoted(hold, writes, recall), join_all(ends.collect::<Vec<_>>())).0 {
            // Only its answer was lost.
            Ok(()) if marks.is_empty() && matches!(promoted, Err(StepError::Redis(_))) => Ok(()),
            demoted => promoted.and(demoted),
        }
    }

    async fn hold_until_demoted(
        &self,
        hold: &WriteHold,
        mut heirs_writes: Writes,
        recall: &Recall,
    ) -> Result<(), StepError> {
        let (primary, since) = (hold.connection(), Instant::now());
        let (mut heir, mut is_given_up) = (Heir::Silent, false);
        let outcome = loop {
            let is_heir_held = heirs_writes != Writes::Free;
            let is_silent = match try_join(hold.renew(LONG_HOLD), primary.nodes()).await {
                Ok((_, now)) if now.own.follows.is_some() || now.own.slots.is_empty() => break Ok(()),
                Ok(_) if heir == Heir::Unchanged => break Err(StepError::NotPromoted),
                // The heir's hold is left to run out, since it may not know that it was outranked.
                Ok(_) if is_given_up => return Err(StepError::NotPromoted),
                Ok((_, now)) => {
                    // To hold on for a host that is lost would keep the shard down for as long as that lasts.
                    let is_failed = now.view.peers.get(&self.replica.nodes.id).is_none_or(|row| row.failed);
                    is_given_up = (heir == Heir::Dead && is_heir_held) || (is_failed && since.elapsed() > LONG_HOLD);
                    // An heir that has been let serve is never outranked.
                    if is_given_up && is_heir_held {
                        recall.perform(primary).await;
                        continue;
                    }
                    false
                }
                Err(error) if primary.is_closed() => break Err(error.into()),
                Err(_) => true,
            };
            // The primary is read once more afterwards, in case it has heard of a claim meanwhile.
            heir = self.heir().await;
            if is_heir_held && since.elapsed() > SPREADING {
                // It is the primary that is frozen or cut off, and the shard does not wait for that.
                match if is_silent { Some(true) } else { recall.has_spread(self.replica.nodes.id).await } {
                    Some(true) if heir == Heir::Promoted => {
                        self.release_heir().await;
                        heirs_writes = Writes::Free;
                    }
                    Some(false) => drop(WriteHold::on(&self.at_heir()).renew(LONG_HOLD).await),
                    _ => {}
                }
            }
            sleep((since.elapsed() / 8).clamp(POLL, BRIEF_HOLD / 2)).await;
        };
        if heirs_writes != Writes::Free {
            self.release_heir().await;
        }
        outcome
    }

    fn at_heir(&self) -> Connection {
        self.replica.connection.unleased().with_timeout(BRIEF_HOLD)
    }

    /// A new connection is refused if another failover has taken the node meanwhile, whose hold must stand.
    async fn release_heir(&self) {
        let release = async {
            let heir = match self.at_heir() {
                heir if heir.is_closed() => self.connector.connect(heir.address()).await?.unleased(),
                heir => heir,
            };
            WriteHold::on(&heir).release().await
        };
        if let Err(error) = release.await
            && !matches!(error.fault, Fault::Refused)
        {
            warn!(
                "{error}. It was not released after a failover, so its writes may be held for another {LONG_HOLD:?}."
            );
        }
    }

    async fn heir(&self) -> Heir {
        let replica = self.at_heir();
        let now = match replica.is_closed() {
            true => async { self.connector.for_visit().connect(replica.address()).await?.nodes().await }.await,
            false => replica.nodes().await,
        };
        match now {
            Ok(now) if now.id != self.replica.nodes.id || now.own.follows.is_some() => Heir::Unchanged,
            Ok(_) => Heir::Promoted,
            Err(error) if matches!(error.fault, Fault::Refused) => Heir::Dead,
            _ => Heir::Silent,
        }
    }

    /// Has the other end of a move name the successor in its marks. A source would go on sending clients to the old
    /// primary. A target ignores claims to the slots that it imports, and would soon know of no owner for them.
    async fn redirect(&self, end: &FailoverConnection) -> Result<(), StepError> {
        let (from, to, connection) = (self.primary.nodes.id, self.replica.nodes.id, end.connection.unleased());
        let mut now = end.nodes.clone();
        loop {
            // Valkey changes the marks itself when it hears of the successor.
            let slots_in_view = now.view.peers.get(&to).zip(now.importing.get(&to));
            let changed = slots_in_view.map(|(row, marked)| row.slots.intersect(marked)).unwrap_or_default();
            let outdated = now.importing.values().collect::<SlotSet>().minus(&changed);
            let imported = outdated.intersect(&self.primary.nodes.own.slots);
            let migrating = now.migrating.get(&from).map(|slots| slots.intersect(&now.own.slots)).unwrap_or_default();
            let has_heard = now.view.peers.get(&to).is_some_and(|row| row.follows.is_none());
            if has_heard || (imported.is_empty() && migrating.is_empty()) {
                connection.mark(&migrating, Mark::Migrating(to)).await?;
                connection.mark(&imported, Mark::Owner(to)).await?;
                return Ok(connection.mark(&imported, Mark::Importing(to)).await?);
            }
            sleep(POLL).await;
            now = connection.nodes().await?;
        }
    }
}
