//! Has this agent's replica call an election when its primary's host is lost.

use std::time::Duration;

use tokio::sync::watch::Sender;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::link::follow_primary;
use super::watch::{Watch, own_view};
use crate::agent::failover::local::{LocalFailover, Outcome, POLL};
use crate::execute::{Ballot, StepError};
use crate::model::{NodeId, Purpose, Snapshot};
use crate::observe::Reading;
use crate::plan::promotion::local::Decision;
use crate::plan::promotion::silence;

/// So long after the timeout, a silence is left to Redis.
const EFFORT: Duration = Duration::from_secs(5);
/// An election that is not won at once keeps others out for this long.
const COUNTING: Duration = Duration::from_secs(2);
/// Redis holds no election within so many node timeouts of the replica's last, and would count that one's votes.
const COOL_DOWN: u32 = 4;

/// What came of one attempt to call an election.
enum Call {
    /// The shard has a primary again.
    Settled,
    NotWon(String),
    /// None was called, for this reason, which may pass.
    Hindered(String),
}

pub async fn run(watch: &Watch<'_>) {
    let followed = Sender::new(None);
    let elect = async {
        loop {
            let primary = watch.until(|own, silences| own.primary().filter(|id| silences.contains_key(id))).await;
            let mut candidate =
                Candidate { watch, failover: LocalFailover::new(watch.agent, Purpose::SilentHost), primary };
            followed.borrow().iter().for_each(|last| candidate.failover.recall(last));
            if let Err(why) = candidate.call_election().await {
                warn!("the host of this node's primary is silent, and the failover is left to Redis: {why}");
            }
            candidate.failover.write_history().await;
            watch.until(|own, silences| (own.primary() != Some(primary) || silences.is_empty()).then_some(())).await;
        }
    };
    tokio::join!(elect, follow_primary(watch, &followed));
}

struct Candidate<'a> {
    watch: &'a Watch<'a>,
    failover: LocalFailover<'a>,
    primary: NodeId,
}

impl Candidate<'_> {
    /// Returns when the silence is over or the shard has a primary again. Otherwise it says why not.
    async fn call_election(&mut self) -> Result<(), String> {
        let deadline = Instant::now() + self.watch.timeout.half() + EFFORT;
        // To find out who answers takes its time, and the timeout has half of that left.
        if let Some(own) = self.own() {
            self.failover.observe(Snapshot::default(), &own).await;
        }
        let mut why = "most primaries' agents still reach it, or did for seconds after this one".to_owned();
        while let Some(own) = self.own() {
            if self.is_lost(&own).await {
                self.ensure_rested(&own).await?;
                match self.call(&own).await {
                    Call::Settled => return Ok(()),
                    Call::NotWon(why) => return Err(why),
                    Call::Hindered(obstacle) => why = obstacle,
                }
            }
            if Instant::now() >= deadline {
                return Err(why);
            }
            // Two that give way to each other must not meet again.
            sleep(POLL.mul_f32(1.0 + 2.0 * fastrand::f32())).await;
        }
        Ok(())
    }

    /// The agent's node, for as long as it follows a primary that is silent.
    fn own(&self) -> Option<Reading> {
        let is_silent = self.watch.silences.borrow().contains_key(&self.primary);
        self.watch.own().filter(|own| is_silent && own.nodes.own.follows == Some(self.primary))
    }

    async fn is_lost(&self, own: &Reading) -> bool {
        let Watch { agent, timeout, silences, .. } = self.watch;
        if silences.borrow().get(&self.primary).is_none_or(|own| own.at_least < timeout.whole()) {
            return false;
        }
        let heard = own.connection.clients().await.unwrap_or_default().testimonies(&agent.config.store.cluster);
        own_view(own).has_lost_its_primary(*timeout, &silences.borrow(), &heard)
    }

    async fn ensure_rested(&self, own: &Reading) -> Result<(), String> {
        let Some(at) = self.watch.agent.local.borrow().election_called_at else { return Ok(()) };
        let rest = own.connection.node_timeout().await.map_err(|error| error.to_string())?.saturating_mul(COOL_DOWN);
        if at.elapsed() <= rest {
            return Err("the node may have stood for election within four node timeouts".to_owned());
        }
        Ok(())
    }

    async fn call(&mut self, own: &Reading) -> Call {
        let mut ballot = None;
        // The second look is taken under the ballot, when no other election or move can change what it shows.
        loop {
            let mut observation = self.failover.observe(Snapshot::default(), own).await;
            let decision = silence::election(&observation.snapshot, own.nodes.id, self.primary);
            if matches!(decision, Decision::Take(_)) {
                let electors = silence::electors(&observation.snapshot, own.nodes.id).map(|voter| voter.id).collect();
                let Some(ballot) = &ballot else {
                    match Ballot::open(&observation, own.nodes.id, electors).await {
                        Ok(opened) => ballot = Some(opened),
                        Err(error) => return Call::Hindered(error.to_string()),
                    }
                    continue;
                };
                if !silence::is_majority(&own.nodes.view, electors.into_iter().filter(|id| ballot.has(*id)).count()) {
                    return Call::Hindered("other failovers are under way".to_owned());
                } else if !self.is_lost(own).await {
                    return Call::Hindered("it answers some agents again".to_owned());
                }
                ballot.admit(&mut observation);
            }
            return match self.failover.act(decision, &observation).await {
                Outcome::Settled => Call::Settled,
                Outcome::Waiting(why) | Outcome::GivenUp(why) => Call::Hindered(why),
                Outcome::Failed(_, StepError::Undecided) => self.count_votes(own).await,
                Outcome::Failed(_, error) => Call::Hindered(error.to_string()),
            };
        }
    }

    async fn count_votes(&mut self, own: &Reading) -> Call {
        let deadline = Instant::now() + COUNTING;
        while Instant::now() < deadline {
            let snapshot = self.failover.observe(Snapshot::default(), own).await.snapshot;
            if snapshot.nodes.get(&own.nodes.id).is_some_and(|node| node.is_primary()) {
                return Call::Settled;
            }
            sleep(self.watch.tick).await;
        }
        Call::NotWon(StepError::Undecided.to_string())
    }
}
