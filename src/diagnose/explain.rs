//! Makes a whole plan: the planner's decisions, and all that an operator reads of them.

use super::{job, refusals, risks, rows, waiting, warnings};
use crate::model::{Answer, Condition, Plan, Record, Snapshot, StoredRecord};
use crate::plan::facts::Cluster;
use crate::plan::membership::form;
use crate::plan::safety::Waiting;
use crate::plan::{self, Decisions, Reply};

pub fn plan_and_explain(snapshot: &Snapshot) -> Plan {
    let record = form::identify(snapshot);
    let cluster = Cluster::new(snapshot, record.as_ref());
    explain(&cluster, plan::decide(&cluster))
}

fn explain(cluster: &Cluster, decisions: Decisions) -> Plan {
    let (snapshot, next) = (cluster.snapshot, decisions.record.as_ref());
    let waits = decisions.waiting.iter().map(|why| waiting::condition(cluster, why));
    let mut conditions: Vec<_> = waits.flat_map(Condition::under_each_name).collect();
    conditions.extend(warnings::find(cluster, &decisions));
    job::advise(cluster, &mut conditions);
    conditions.sort();
    conditions.dedup();
    let is_stored = matches!(&snapshot.record, StoredRecord::Present(stored) if Some(stored) == next);
    let generation = snapshot.record.get().map_or(0, |last| last.generation).saturating_add(1);
    Plan {
        conditions,
        nodes: rows::nodes(cluster, &decisions),
        shards: next.map(|next| rows::shards(cluster, &decisions.placement, next)).unwrap_or_default(),
        risks: risks::find(cluster),
        fatal_hosts: risks::fatal_hosts(cluster),
        missing_rights: risks::missing_rights(cluster),
        open_nodes: cluster.nodes.values().filter(|node| node.setup.is_open).count(),
        answer: decisions.reply.map(|reply| match reply {
            Reply::Done => Answer::Done,
            Reply::Refused(refusal) => Answer::Refused(refusals::sentence(cluster, refusal)),
        }),
        record: decisions.record.filter(|_| !is_stored).map(|next| Record { generation, ..next }),
        steps: decisions.steps,
        limits: decisions.limits,
        order: decisions.order,
        lost: decisions.lost,
        backlog: decisions.backlog,
        converged: decisions.converged,
        drained: decisions.drained,
    }
}

/// Why an agent that acts without the leader waits.
pub fn why(snapshot: &Snapshot, waiting: &Waiting) -> String {
    waiting::condition(&Cluster::new(snapshot, snapshot.record.get()), waiting).message
}
