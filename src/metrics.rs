//! Prometheus metrics. Counters are kept; gauges are read off the latest status at each scrape, so none outlives its
//! cause. Only the leader exposes `attache_cluster_*`, so each such series has one source.

use std::collections::BTreeMap;
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, TextEncoder};

use crate::model::{
    AgentStatus, EventOutcome, LiveChange, Load, NodeStatus, ShardStatus, Standing, Status, StepKind, Timestamp,
};

const CONSTANT: &str = "metric names and labels are valid constants";

const STANDINGS: [Standing; 6] =
    [Standing::Primary, Standing::Replica, Standing::Spare, Standing::Newcomer, Standing::Refused, Standing::Missing];

/// What this agent has done. Clones share their counts.
#[derive(Clone)]
pub struct Metrics {
    steps: IntCounterVec,
    durations: HistogramVec,
    slots: IntCounter,
    keys: IntCounter,
}

impl Metrics {
    pub fn new() -> Self {
        use StepKind::*;
        let steps = Opts::new("attache_steps_total", "Steps that this agent has ended.");
        let steps = IntCounterVec::new(steps, &["kind", "outcome"]).expect(CONSTANT);
        // Prometheus sees no increase in a series that first appears at 1.
        for kind in [Assign, Meet, Replicate, Move, Halt, Mark, Discard, Failover, Forget, Reset, Steer, Configure] {
            for outcome in [EventOutcome::Done, EventOutcome::Failed] {
                steps.with_label_values(&[kind.to_string(), outcome.to_string()]);
            }
        }
        let durations = HistogramOpts::new("attache_step_duration_seconds", "How long this agent's steps took.")
            .buckets(vec![0.01, 0.05, 0.25, 1.0, 5.0, 30.0, 180.0, 1800.0]);
        let counter = |name, help| IntCounter::new(name, help).expect(CONSTANT);
        Self {
            steps,
            durations: HistogramVec::new(durations, &["kind"]).expect(CONSTANT),
            slots: counter("attache_moved_slots_total", "Slots that this agent has moved."),
            keys: counter("attache_moved_keys_total", "Keys that this agent has moved."),
        }
    }

    /// Counts a step that ended.
    pub fn step(&self, kind: StepKind, outcome: EventOutcome, took: Duration) {
        self.steps.with_label_values(&[kind.to_string(), outcome.to_string()]).inc();
        self.durations.with_label_values(&[kind.to_string()]).observe(took.as_secs_f64());
    }

    /// Counts slots and keys that have moved since the last call.
    pub fn moved(&self, slots: u64, keys: u64) {
        self.slots.inc_by(slots);
        self.keys.inc_by(keys);
    }

    /// The text exposition. `led` is the cluster's status, if this agent leads.
    pub fn expose(&self, agent: &AgentStatus, led: Option<&Status>) -> String {
        let kept: [&dyn Collector; 4] = [&self.steps, &self.durations, &self.slots, &self.keys];
        let mut scrape = Scrape(kept.into_iter().flat_map(Collector::collect).collect());
        scrape.agent(agent);
        if let Some(status) = led {
            scrape.cluster(status);
            scrape.load(status);
            scrape.progress(status);
        }
        scrape.0.retain(|family| !family.get_metric().is_empty());
        scrape.0.sort_by(|a, b| a.name().cmp(b.name()));
        TextEncoder::new().encode_to_string(&scrape.0).expect("every family has a name and a sample")
    }
}

struct Scrape(Vec<MetricFamily>);

impl Scrape {
    fn agent(&mut self, agent: &AgentStatus) {
        let version = [([env!("CARGO_PKG_VERSION").to_owned()], 1.0)];
        self.labelled("build_info", "The agent's release.", ["version"], version);
        self.flag("leader", "Whether this agent holds the lock.", agent.leader);
        self.flag("ready", "Whether /ready answers 200.", agent.ready);
        self.flag("leaving", "Whether this agent has been told to stop.", agent.leaving);
        self.flag("consul_reachable", "Whether this agent reaches Consul.", agent.consul_reachable);
        self.flag("node_state_ok", "Whether its node's cluster_state is ok.", agent.state_ok);
        self.gauge("node_slots", "Slots that its node owns.", agent.slots as f64);
        let roles = STANDINGS.map(|role| ([role.to_string()], f64::from(agent.role == role)));
        self.labelled("node_role", "1 for the role that its node has.", ["role"], roles);
        let expiry = agent.certificate_expiry.map(seconds);
        self.gauge("certificate_expiry_timestamp_seconds", "When its own or its node's certificate expires.", expiry);

        let mut raised = BTreeMap::new();
        for condition in &agent.conditions {
            let severity = if condition.is_blocking() { "blocking" } else { "warning" };
            *raised.entry([condition.reason.to_string(), severity.to_owned()]).or_default() += 1.0;
        }
        self.labelled("conditions", "Conditions that are raised now.", ["reason", "severity"], raised);
    }

    fn cluster(&mut self, status: &Status) {
        let updated = seconds(status.updated_at);
        self.gauge("cluster_status_timestamp_seconds", "When the leader last made a status.", updated);
        self.flag("cluster_converged", "Whether the cluster is as its spec asks.", status.converged);
        self.flag("cluster_paused", "Whether an operator has paused the cluster.", status.paused.is_some());
        self.gauge("cluster_lost_slots", "Slots of which no copy is left.", status.lost_slots.len() as f64);
        let backup = status.last_backup.as_ref().map(|last| seconds(last.taken_at));
        self.gauge("cluster_last_backup_timestamp_seconds", "When the latest finished backup was taken.", backup);
        let fatal = status.fatal_hosts.len() as f64;
        self.gauge("cluster_fatal_hosts", "Hosts of which the loss of any one would stop the cluster.", fatal);

        let by_role = |primaries: usize, replicas: usize| {
            [(["primary".to_owned()], primaries as f64), (["replica".to_owned()], replicas as f64)]
        };
        let desired = status.spec.iter().flat_map(|spec| by_role(spec.primaries, spec.replicas));
        self.labelled("cluster_desired_nodes", "The spec's counts.", ["role"], desired);
        let serving = by_role(status.primaries, status.replicas);
        self.labelled("cluster_serving_nodes", "Primaries that own slots, and replicas in sync.", ["role"], serving);
        let having = |role| status.nodes.iter().filter(move |node| node.role == role);
        let known = STANDINGS.map(|role| ([role.to_string()], having(role).count() as f64));
        self.labelled("cluster_nodes", "All nodes that the leader knows of.", ["role"], known);

        let lacking = |change| status.nodes.iter().filter(|node| node.behind.contains(&change)).count() as f64;
        let behind = LiveChange::ALL.map(|change| ([change.to_string()], lacking(change)));
        self.labelled("cluster_nodes_behind", "Nodes that a change has not reached.", ["change"], behind);

        let states = status.shards.iter().map(|shard| ([shard.name.to_string(), shard.state.to_string()], 1.0));
        self.labelled("cluster_shard_state", "1 for the state that each shard is in.", ["shard", "state"], states);
        let slots = status.shards.iter().map(|shard| ([shard.name.to_string()], shard.slots.len() as f64));
        self.labelled("cluster_shard_slots", "The slots that each shard owns.", ["shard"], slots);

        let keys = having(Standing::Primary).map(|node| node.keys as f64).sum::<f64>();
        self.gauge("cluster_keys", "Keys on all primaries.", keys);
        let most = |of: fn(&NodeStatus) -> Option<f64>| status.nodes.iter().filter_map(of).reduce(f64::max);
        let fullest = most(crate::report::fullness);
        self.gauge("cluster_memory_usage_ratio", "The highest share of maxmemory in use on any node.", fullest);
        let lag = most(|node| node.lag_bytes.map(|lag| lag as f64));
        self.gauge("cluster_replication_lag_bytes", "The most that any replica is behind.", lag);
    }

    fn load(&mut self, status: &Status) {
        let primary = |shard: &ShardStatus| status.nodes.iter().find(|node| node.id == Some(shard.primary));
        let mut by_shard = |name: &str, help, figure: fn(&NodeStatus, Load) -> f64| {
            let sample = |shard: &ShardStatus| {
                let node = primary(shard)?;
                Some(([shard.name.to_string()], figure(node, node.load?)))
            };
            self.labelled(&format!("cluster_shard_{name}"), help, ["shard"], status.shards.iter().filter_map(sample));
        };
        by_shard("data_bytes", "The memory that its keys take.", |node, _| node.memory.data as f64);
        by_shard("operations_per_second", "Its primary's commands.", |_, load| load.operations_per_second as f64);
        by_shard("cpu_ratio", "The cores that its primary keeps busy.", |_, load| load.cpu_percent as f64 / 100.0);
        by_shard("clients", "Its primary's clients.", |_, load| load.clients as f64);
        by_shard("evictions_per_second", "Keys that its primary evicts.", |_, load| load.evictions_per_second as f64);
        by_shard("input_bytes_per_second", "What its primary reads.", |_, load| load.input_bytes_per_second as f64);
        by_shard("output_bytes_per_second", "What its primary sends.", |_, load| load.output_bytes_per_second as f64);
    }

    fn progress(&mut self, status: &Status) {
        let progress = status.progress.or(status.halted).unwrap_or_default();
        let slots = progress.slots_total.saturating_sub(progress.slots_done) as f64;
        self.gauge("cluster_move_remaining_slots", "Slots that the present resharding has yet to move.", slots);
        let keys = progress.keys_total.saturating_sub(progress.keys_done) as f64;
        self.gauge("cluster_move_remaining_keys", "An estimate of the keys that it has yet to move.", keys);
        let left = progress.seconds_left.map(|left| left as f64);
        self.gauge("cluster_move_remaining_seconds", "An estimate of the time that it still needs.", left);
    }

    fn flag(&mut self, name: &str, help: &str, value: bool) {
        self.gauge(name, help, f64::from(value));
    }

    fn gauge(&mut self, name: &str, help: &str, value: impl Into<Option<f64>>) {
        self.labelled(name, help, [], value.into().map(|value| ([], value)));
    }

    fn labelled<const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&str; N],
        samples: impl IntoIterator<Item = ([String; N], f64)>,
    ) {
        let gauges = GaugeVec::new(Opts::new(name, help).namespace("attache"), &labels).expect(CONSTANT);
        for (values, sample) in samples {
            gauges.with_label_values(&values).set(sample);
        }
        self.0.extend(gauges.collect());
    }
}

fn seconds(Timestamp(milliseconds): Timestamp) -> f64 {
    milliseconds as f64 / 1000.0
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::report::samples;
    use crate::testing::{first_cells, read_doc};

    /// Each metric, with the names of its labels: `attache_steps_total{kind,outcome}`.
    fn exposed() -> BTreeSet<String> {
        let metrics = Metrics::new();
        metrics.step(StepKind::Move, EventOutcome::Done, Duration::ZERO);
        let text = metrics.expose(&samples::agent(), Some(&samples::status()));
        let series = text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split(' ').next());
        let parts = ["_bucket{", "_count{"];
        let series = series.filter(|series| !parts.iter().any(|part| series.contains(part)));
        series
            .map(|series| series.replace("_sum{", "{").split('"').step_by(2).collect::<String>().replace('=', ""))
            .collect()
    }

    #[test]
    fn the_reference_lists_every_metric_with_its_labels() {
        let listed =
            ["Metrics of every agent", "Metrics of the leader"].map(|part| first_cells("docs/metrics.md", part));
        let (cluster, agent) = exposed().into_iter().partition(|name| name.starts_with("attache_cluster_"));
        assert_eq!(listed, [agent, cluster]);
    }

    #[test]
    fn the_alerts_use_only_metrics_that_exist() {
        let names: BTreeSet<_> = exposed().iter().filter_map(|name| Some(name.split('{').next()?.to_owned())).collect();
        let alerts = read_doc("example/monitoring/alerts.yml");
        let words = alerts.split(|c: char| !c.is_alphanumeric() && c != '_');
        let used: BTreeSet<_> = words.filter(|word| word.starts_with("attache_")).map(str::to_owned).collect();
        assert!(!used.is_empty() && used.is_subset(&names), "{:?}", &used - &names);
    }
}
