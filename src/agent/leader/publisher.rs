//! Makes a status of each plan, and stores those that are worth a write.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::agent::state::Agent;
use crate::clock;
use crate::consul::{Contents, Key, Session, StoredStatus};
use crate::model::{
    Condition, JobStatus, NodeStatus, Plan, Progress, Reason, Snapshot, Spec, Standing, Status, Steering, Timestamp,
};
use crate::timing::{HEARTBEAT, ROUND_AT_REST};

const MOST_CONDITIONS: usize = 40;
/// While the cluster is changing, its status is stored no more often than this.
const STATUS_INTERVAL: Duration = Duration::from_millis(250);

/// One leader's dealings with the status.
pub struct Publisher<'a> {
    agent: &'a Agent,
    session: &'a Session,
    last: Option<Written>,
    converged_since: Option<Timestamp>,
    /// Why the status could not be stored.
    failure: Option<Condition>,
}

/// A status that has been stored. The watch on the keys shows it a moment later.
struct Written {
    index: u64,
    status: Arc<Status>,
    at: Instant,
}

impl<'a> Publisher<'a> {
    pub fn new(agent: &'a Agent, session: &'a Session) -> Self {
        Self { agent, session, last: None, converged_since: None, failure: None }
    }

    /// Shows the status to this agent's own routes, and stores it if it has news or the last one is getting old.
    pub async fn publish(&mut self, contents: &Contents, status: Status) {
        let status = Arc::new(status);
        self.agent.led.send_replace(Some(status.clone()));
        if contents.status.value.is_err() || self.last.as_ref().is_some_and(|last| !last.is_outdated_by(&status)) {
            return;
        }
        let own = self.last.take().map(|last| last.index).filter(|index| *index > contents.index);
        let index = own.unwrap_or(contents.status.index);
        let written = self
            .agent
            .config
            .store
            .write_as_leader(self.session, Key::Status, &StoredStatus::from(&*status), index)
            .await;
        self.failure = written.as_ref().err().map(|error| error.condition());
        self.last = written.ok().flatten().map(|index| Written { index, status, at: Instant::now() });
    }

    /// `moves` is how far a resharding that has not ended has come.
    pub fn status(&mut self, snapshot: &Snapshot, mut plan: Plan, moves: Option<Progress>, is_moving: bool) -> Status {
        let (now, cluster) = (clock::now(), &self.agent.config.store.cluster);
        let (progress, halted) = if is_moving { (moves, None) } else { (None, moves) };
        self.converged_since = plan.converged.then(|| self.converged_since.unwrap_or(now));
        plan.conditions.extend(self.failure.clone());
        plan.conditions.iter_mut().for_each(|condition| condition.remedy = cluster.complete(&condition.remedy));
        plan.conditions.sort();
        plan.conditions.dedup();
        plan.conditions.truncate(MOST_CONDITIONS);
        let record = plan.record.as_ref().or(snapshot.record.get());
        let spec = snapshot.wanted();
        let serves = |node: &&NodeStatus| node.role == Standing::Primary && !node.slots.is_empty();
        let summary = summary(&plan, spec, progress);
        Status {
            cluster: cluster.clone(),
            identity: record.map(|record| record.identity),
            generation: Some(record.map_or(0, |record| record.generation)),
            leader: self.agent.as_leader(),
            updated_at: now,
            spec,
            spec_index: snapshot.spec.index,
            settings_index: Some(snapshot.settings.index),
            primaries: plan.nodes.iter().filter(serves).count(),
            replicas: plan.nodes.iter().filter(|node| node.role == Standing::Replica && node.in_sync).count(),
            converged: plan.converged,
            converged_since: self.converged_since,
            drained: plan.drained,
            summary,
            conditions: plan.conditions,
            risks: plan.risks,
            missing_rights: plan.missing_rights,
            open_nodes: plan.open_nodes,
            lost_slots: plan.lost,
            fatal_hosts: plan.fatal_hosts,
            job: snapshot.job.as_ref().map(|job| JobStatus {
                name: job.name.clone(),
                disk: job.disk,
                steered: matches!(job.steering, Steering::On(_) | Steering::Reading),
            }),
            last_backup: snapshot.backups.last.as_ref().map(|(last, _)| last.clone()),
            paused: snapshot.pause.clone(),
            progress,
            halted,
            sizes: snapshot.sizes.clone(),
            shards: plan.shards,
            nodes: plan.nodes,
            nodes_omitted: 0,
        }
    }
}

impl Written {
    fn is_outdated_by(&self, next: &Status) -> bool {
        let (last, age) = (&*self.status, self.at.elapsed());
        let verdict = |status: &Status| {
            (
                status.converged_since,
                status.drained,
                status.spec_index,
                status.settings_index,
                status.progress.is_some(),
            )
        };
        let role = |node: &NodeStatus| {
            (node.id, node.role, node.primary, node.in_sync, node.agent, node.behind.len(), node.certificate_expiry)
        };
        let has_news = last.conditions != next.conditions
            || last.fatal_hosts != next.fatal_hosts
            || last.risks != next.risks
            || last.open_nodes != next.open_nodes
            || last.summary != next.summary
            || last.progress != next.progress
            || last.sizes != next.sizes
            || last.nodes.iter().map(role).ne(next.nodes.iter().map(role));
        verdict(last) != verdict(next)
            || last.last_backup != next.last_backup
            || last.paused != next.paused
            || age + ROUND_AT_REST >= HEARTBEAT
            || (has_news && (next.converged || age >= STATUS_INTERVAL))
    }
}

fn summary(plan: &Plan, spec: Option<Spec>, progress: Option<Progress>) -> String {
    let blocker = plan.conditions.iter().find(|condition| condition.is_blocking());
    match (progress, blocker, plan.steps.first(), spec) {
        (.., Some(spec)) if plan.converged => format!("Converged: {spec}"),
        (Some(progress), ..) if blocker.is_none_or(|blocker| blocker.reason > Reason::LockHeld) => {
            format!("Moving slots: {} of {} done", progress.slots_done, progress.slots_total)
        }
        (_, Some(blocker), ..) => format!("Waiting: {}", blocker.message),
        (_, _, Some(first), _) => format!("Working, because {}", first.purpose),
        _ => "Working: checking the nodes".to_owned(),
    }
}
