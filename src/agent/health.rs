//! Puts together what this agent says of itself.

use std::time::Duration;

use tokio::sync::watch;

use super::condition_log::ConditionLog;
use super::node::own_node::OwnNode;
use super::state::{Agent, ConsulTask, update};
use crate::model::{
    AgentStatus, Condition, NodeName, ProcessId, Reason, Record, Recorded, SettingsRollout, SlotSet, Standing,
};
use crate::observe::Reading;
use crate::plan::facts::capacity::Footprint;
use crate::plan::membership::readiness::{Look, Own, Readiness};
use crate::redis::Fault;

/// A large key on the move can block a node for seconds.
const SLOWNESS_FORGIVEN: Duration = Duration::from_secs(15);
/// For what changes without notice: the age of a condition, and whether the node holds keys.
const ASSESS_EVERY: Duration = Duration::from_secs(10);
const MOST_SEEN: usize = 4;

#[derive(Default)]
pub struct Health {
    /// Processes go by their `run_id`.
    readiness: Readiness<String>,
}

impl Health {
    /// Keeps `status` true, for ever.
    pub async fn run(mut self, agent: &Agent, status: &watch::Sender<AgentStatus>) {
        let (mut local, mut spec, mut record) =
            (agent.local.subscribe(), agent.spec.subscribe(), agent.record.subscribe());
        let (mut led, mut troubles, mut leaving) =
            (agent.led.subscribe(), agent.troubles.subscribe(), agent.leaving.subscribe());
        let (mut expiry, mut lock) = (agent.certificate_expiry.subscribe(), agent.lock_problem.subscribe());
        let (mut holding, mut live, mut log) =
            (agent.holding.subscribe(), agent.live.subscribe(), ConditionLog::default());
        loop {
            let now = self.assess(agent);
            log.note(&now.conditions, agent.led.borrow().as_deref());
            update(status, now);
            tokio::select! {
                _ = local.changed() => {}
                _ = spec.changed() => {}
                _ = record.changed() => {}
                _ = led.changed() => {}
                _ = troubles.changed() => {}
                _ = leaving.changed() => {}
                _ = expiry.changed() => {}
                _ = lock.changed() => {}
                _ = holding.changed() => {}
                _ = live.changed() => {}
                () = agent.timers.sleep(ASSESS_EVERY) => {}
            }
        }
    }

    /// What the agent says of itself now.
    pub fn assess(&mut self, agent: &Agent) -> AgentStatus {
        let (local, record, spec) = (agent.local.borrow(), agent.record.borrow(), agent.spec.borrow());
        let (led, troubles) = (agent.led.borrow(), agent.troubles.borrow());
        let is_configured = |reading: &Reading| {
            let (process, unused) = (ProcessId::new(&reading.vitals.run_id), SettingsRollout::default());
            let rollout = record.get().map_or(&unused, |record| &record.settings);
            // While Consul is away, nobody can tell which settings there are.
            (record.is_read() || !troubles.is_empty()) && agent.live.borrow().is_current(&agent.id, &process, rollout)
        };
        let own = local.now().map(|reading| own(reading, is_configured(reading)));
        let role = match (&own, &local.silence) {
            (Some(own), _) => own.standing(record.get()),
            (_, Some((error, _))) if matches!(error.fault, Fault::ClusterModeOff) => Standing::Refused,
            _ => Standing::Missing,
        };
        // Every task meets the same outage; the first speaks for all.
        let mut conditions: Vec<_> = troubles.values().cloned().collect();
        conditions.sort_by_key(|condition| condition.reason);
        conditions.dedup_by_key(|condition| condition.reason);
        conditions.extend(spec.problem.clone().filter(|_| !troubles.contains_key(&ConsulTask::Spec)));
        conditions.extend(local.problem().into_iter().flat_map(Condition::under_each_name));
        conditions.extend(agent.lock_problem.borrow().clone());
        conditions.extend(agent.holding.borrow().clone());
        conditions.extend(led.iter().flat_map(|status| status.conditions.clone()));
        let cluster = &agent.config.store.cluster;
        conditions.iter_mut().for_each(|condition| condition.remedy = cluster.complete(&condition.remedy));
        conditions.sort();
        conditions.dedup();
        let not_ready_because = self.judge(&local, own.as_ref(), record.get()).err();
        AgentStatus {
            cluster: agent.config.store.cluster.clone(),
            agent: agent.id.clone(),
            address: agent.config.address().clone(),
            node: local.last.as_ref().map(|reading| reading.nodes.id),
            role,
            slots: local.now().map_or(0, |own| own.nodes.own.slots.len()),
            state_ok: local.now().is_some_and(|own| own.vitals.state_ok),
            ready: not_ready_because.is_none(),
            not_ready_because,
            leader: led.is_some(),
            leaving: agent.is_leaving(),
            consul_reachable: record.is_read()
                && troubles.values().all(|trouble| trouble.reason == Reason::ConsulDenied),
            spec: spec.good,
            certificate_expiry: *agent.certificate_expiry.borrow(),
            conditions,
            node_sees: local.now().zip(record.get()).map(|(own, record)| sees(own, record)).unwrap_or_default(),
        }
    }

    fn judge(&mut self, local: &OwnNode, own: Option<&Own>, record: Option<&Record>) -> Result<(), String> {
        let process = local.last.as_ref().map(|last| last.vitals.run_id.clone()).unwrap_or_default();
        let denied = local.denied.as_ref().filter(|_| !self.readiness.has_earned(&process));
        let look = match (&local.silence, own) {
            (Some((error, since)), _) => match error.fault {
                Fault::Loading => Look::Busy,
                Fault::TimedOut if since.elapsed() < SLOWNESS_FORGIVEN => Look::Busy,
                Fault::Refused => Look::Gone,
                _ => Look::Unusable,
            },
            (None, Some(own)) if denied.is_none() => Look::Answered(own),
            (None, _) => Look::Unusable,
        };
        let cause = local.silence.as_ref().map(|(error, _)| error).or(denied);
        let verdict = self.readiness.judge(&process, look, record);
        verdict.map_err(|lack| cause.map_or_else(|| lack.to_string(), ToString::to_string))
    }
}

/// What a node of the cluster finds wrong with it.
fn sees(Reading { nodes, vitals, .. }: &Reading, record: &Record) -> Vec<Condition> {
    if !record.nodes.contains_key(&nodes.id) {
        return Vec::new();
    }
    let unreached = nodes.view.peers.iter().filter(|(id, peer)| **id != nodes.id && !peer.is_heard());
    let missing = unreached.filter_map(|(id, peer)| {
        let Recorded { member_of, index, host, allocation, .. } = record.nodes.get(id)?;
        let (host, address, allocation) = (host.as_deref(), peer.address.as_ref(), allocation.as_ref());
        let name = NodeName { id: Some(*id), shard: *member_of, index: *index, host, address, allocation };
        Some(Reason::NodeMissing.blocks(format!("this agent's node cannot reach {name}"), "Check that it runs"))
    });
    let down =
        (!vitals.state_ok).then(|| Condition::cluster_down("this agent's node answers its clients with CLUSTERDOWN"));
    // Under `cluster-require-full-coverage no` its `cluster_state` does not tell of a shard that is down.
    let working = nodes.view.peers.values().filter(|peer| !peer.failed).map(|peer| &peer.slots);
    let unserved = SlotSet::all().minus(&working.collect());
    let partly_down = (vitals.state_ok && !unserved.is_empty()).then(|| {
        let message = format!("this agent's node knows no working primary for {}", unserved.describe());
        Reason::PrimaryDown.blocks(message, "The other slots are served. Start a node that held these, from its disk")
    });
    partly_down.into_iter().chain(missing.take(MOST_SEEN)).chain(down).collect()
}

fn own(Reading { nodes, vitals, .. }: &Reading, is_configured: bool) -> Own {
    let is_primary = nodes.own.follows.is_none();
    let has_evicted = is_primary && vitals.signs.counters.evicted_keys > 0;
    Own {
        id: nodes.id,
        known: nodes.view.peers.keys().copied().collect(),
        is_primary,
        has_slots: !nodes.own.slots.is_empty(),
        has_keys: vitals.keys > 0,
        link_up: vitals.replication.link_up,
        state_ok: vitals.state_ok,
        knows_every_owner: nodes.view.has_every_slot(),
        is_configured,
        footprint: Footprint { memory: vitals.memory, run_id: vitals.run_id.clone(), has_evicted },
    }
}
