//! Tells what ails each node, from its signs and from how its counters have moved since the last look.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::links::Reading;
use super::load::LoadMeter;
use crate::model::{Ailment, Health, Node, NodeId, Setting, Snapshot, SyncFault};
use crate::redis::Counters;
use crate::timing::{CLIENTS_GONE, LONG_PAUSE, LONGEST_REDIRECTING};

/// A counter of refusals that rose this long ago still counts.
const RECENT: Duration = Duration::from_secs(10);
const DISK_TROUBLE_REMEMBERED: Duration = Duration::from_secs(300);
/// A replica dials its primary every second.
const CONNECTS_WITHIN: Duration = Duration::from_secs(5);
/// A primary that is preparing a snapshot sends a newline every second.
const TRANSFER_SILENCE: Duration = Duration::from_secs(10);
/// A replica that loses its link sooner than this after a sync has not got anywhere.
const STAYS_IN_SYNC: Duration = Duration::from_secs(10);

/// The time that a client has to find out that a node has no slots any more.
const FIRST_REDIRECT: Duration = Duration::from_secs(2);

/// What has been seen of the nodes' health.
#[derive(Default)]
pub struct HealthHistory(BTreeMap<NodeId, NodeHistory>);

#[derive(Default)]
struct NodeHistory {
    /// The process, and its counters at the last look.
    last: Option<(String, Counters)>,
    out_of_memory: Option<Instant>,
    misconfigured: Option<Instant>,
    /// With the good replicas that were too few then.
    lacked_replicas: Option<(Instant, u64)>,
    rejected: Option<Instant>,
    evicted_clients: Option<Instant>,
    disk_trouble: Option<Instant>,
    redirected: Option<Instant>,
    had_slots: Option<Instant>,
    attempt: Option<SyncAttempt>,
    meter: LoadMeter,
}

/// A replica's time out of sync.
struct SyncAttempt {
    primary: NodeId,
    /// The primary's, when this began.
    counters: Counters,
    /// When it was last seen out of sync, and last seen connected.
    behind_at: Instant,
    connected_at: Instant,
}

impl HealthHistory {
    /// Gives each node of the snapshot its health.
    pub fn fill<'a>(&mut self, snapshot: &mut Snapshot, reading: impl Fn(NodeId) -> Option<&'a Reading>) {
        self.0.retain(|id, _| snapshot.nodes.contains_key(id) || snapshot.absent.contains_key(id));
        let mut followers = BTreeMap::<NodeId, usize>::new();
        snapshot.nodes.values().filter_map(Node::follows).for_each(|id| *followers.entry(id).or_default() += 1);
        for node in snapshot.nodes.values_mut() {
            let Some(own) = reading(node.id) else { continue };
            let history = self.0.entry(node.id).or_default();
            history.see(own);
            let mut ailments = history.ailments(node, own);
            let primary = node.follows().and_then(|id| Some((reading(id)?, *followers.get(&id)?)));
            ailments.extend(history.sync_fault(node, own, primary).map(Ailment::Sync));
            if ailments.iter().any(|ailment| ailment.is_of_the_disk()) {
                history.disk_trouble = Some(own.at);
            }
            node.health = Health {
                ailments,
                had_disk_trouble: history.disk_trouble.is_some_and(|at| at.elapsed() < DISK_TROUBLE_REMEMBERED),
                connections: own.vitals.signs.connections,
                max_connections: own.vitals.signs.max_connections,
                load: history.meter.read(own),
                run_id: own.vitals.run_id.clone(),
                has_evicted: own.vitals.signs.counters.evicted_keys > 0,
                most_keys_at_start: own.vitals.signs.most_keys_at_start(own.vitals.keys),
                is_appending: own.vitals.signs.is_appending,
                is_starting: own.vitals.signs.is_starting,
                is_redirecting: node.slots.is_empty() && history.is_redirecting(own),
            };
        }
    }
}

impl NodeHistory {
    fn see(&mut self, Reading { vitals, nodes, at, .. }: &Reading) {
        let now = vitals.signs.counters;
        let last = self.last.replace((vitals.run_id.clone(), now));
        let before = last.filter(|(run_id, _)| *run_id == vitals.run_id).map_or(now, |(_, counters)| counters);
        let rose = |counter: fn(&Counters) -> u64| (counter(&now) > counter(&before)).then_some(*at);
        self.out_of_memory = rose(|counters| counters.oom_errors).or(self.out_of_memory);
        self.misconfigured = rose(|counters| counters.misconf_errors).or(self.misconfigured);
        self.rejected = rose(|counters| counters.rejected_connections).or(self.rejected);
        self.evicted_clients = rose(|counters| counters.evicted_clients).or(self.evicted_clients);
        let lacked = rose(|counters| counters.noreplicas_errors).zip(vitals.signs.good_replicas);
        self.lacked_replicas = lacked.or(self.lacked_replicas);
        self.redirected = rose(|counters| counters.redirects).or(self.redirected);
        self.had_slots = (!nodes.own.slots.is_empty()).then_some(*at).or(self.had_slots);
    }

    fn is_redirecting(&self, reading: &Reading) -> bool {
        // It may come for only a few of the slots, and so seldom.
        let has_glide = reading.clients.as_ref().is_some_and(|(clients, _)| clients.has_glide);
        let is_within = |at: Option<Instant>, span| at.is_some_and(|at| at.elapsed() < span);
        is_within(self.had_slots, FIRST_REDIRECT)
            || (is_within(self.had_slots, LONGEST_REDIRECTING)
                && (has_glide || is_within(self.redirected, CLIENTS_GONE)))
    }

    fn ailments(&self, node: &Node, reading: &Reading) -> Vec<Ailment> {
        let (signs, memory, setup) = (&reading.vitals.signs, node.memory, &node.setup);
        let is_recent = |at: Option<Instant>| at.is_some_and(|at| at.elapsed() < RECENT);
        let is_near = |used: u64, limit: u64| used >= limit - limit / 10;

        let setting = |setting| setup.settings.get(&setting);
        let stops_writes = match setting(Setting::Save).zip(setting(Setting::StopWritesOnBgsaveError)) {
            Some((save, stop)) => !save.is_empty() && stop == "yes",
            None => is_recent(self.misconfigured),
        };
        let snapshot = if stops_writes { Ailment::CannotSnapshot } else { Ailment::SnapshotFailed };
        // A node that clients have filled sits just under its limit, and each write takes it over.
        let is_full = memory.max.is_some_and(|max| {
            (memory.used >= max && !memory.evicts) || (is_near(memory.used, max) && is_recent(self.out_of_memory))
        });
        let lacks_replicas = |good: &u64| match setup.number(Setting::MinReplicasToWrite) {
            Some(wanted) => *good < wanted.max(1),
            None => *good == 0 || is_recent(self.lacked_replicas.filter(|(_, had)| good <= had).map(|(at, _)| at)),
        };
        let (connections, limit) = (signs.connections, signs.max_connections);
        let is_crowded =
            limit > 0 && (connections >= limit || (is_near(connections, limit) && is_recent(self.rejected)));
        let is_paused = signs.paused_for > LONG_PAUSE || (signs.has_blocked_clients && reading.is_holding_writers());
        let found = [
            signs.append_fails.then_some(Ailment::CannotAppend),
            signs.snapshot_fails.then_some(snapshot),
            signs.rewrite_fails.then_some(Ailment::RewriteFailed),
            is_full.then_some(Ailment::Full),
            signs.good_replicas.filter(lacks_replicas).map(|good| Ailment::TooFewReplicas { good }),
            is_paused.then_some(Ailment::WritesPaused),
            is_crowded.then_some(Ailment::ClientLimit(limit)),
            (!is_crowded && is_recent(self.rejected)).then_some(Ailment::ClientsTurnedAway),
            is_recent(self.evicted_clients).then_some(Ailment::ClientsEvicted),
        ];
        found.into_iter().flatten().collect()
    }

    /// `primary` comes with the number of its replicas that answer.
    fn sync_fault(&mut self, node: &Node, own: &Reading, primary: Option<(&Reading, usize)>) -> Option<SyncFault> {
        let id = primary.map(|(primary, _)| primary.nodes.id);
        self.attempt.take_if(|attempt| {
            Some(attempt.primary) != id || (node.in_sync() && attempt.behind_at.elapsed() > STAYS_IN_SYNC)
        });
        let (primary, followers) = primary?;
        let (now, counters) = (own.at, primary.vitals.signs.counters);
        if !node.in_sync() {
            let fresh = SyncAttempt { primary: primary.nodes.id, counters, behind_at: now, connected_at: now };
            self.attempt.get_or_insert(fresh).behind_at = now;
        }
        let attempt = self.attempt.as_mut()?;
        let transfer = own.vitals.signs.transfer_silent_for;
        if node.in_sync() || transfer.is_some() || primary.vitals.replication.attached >= followers {
            attempt.connected_at = now;
        }
        let since = |counter: fn(&Counters) -> u64| counter(&counters).saturating_sub(counter(&attempt.counters));
        let is_unconnected = now - attempt.connected_at >= CONNECTS_WITHIN;
        if since(|counters| counters.full_syncs) > 1 + followers as u64 {
            Some(SyncFault::Looping)
        } else if is_unconnected
            && since(|counters| counters.access_errors) >= (now - attempt.connected_at).as_secs() / 2
        {
            Some(SyncFault::Denied)
        } else if is_unconnected {
            Some(SyncFault::Unconnected)
        } else {
            transfer.filter(|silence| *silence >= TRANSFER_SILENCE).map(|_| SyncFault::Stalled)
        }
    }
}
