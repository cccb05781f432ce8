//! Makes a schedule of Nomad's answers. Only the fields that it needs are read.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::api::{Api, Error};
use super::hosts::{Fleet, Node};
use super::jobs::Definition;
use super::listed::{ClientStatus, Deployment, ListedAllocation};
use crate::model::{Allocation, AllocationId, AllocationState, HostState, Schedule, Storage};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Evaluation {
    modify_index: u64,
    status: String,
    #[serde(rename = "FailedTGAllocs")]
    failures: Option<BTreeMap<String, Failure>>,
}

/// Why no client took an allocation.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Failure {
    constraint_filtered: Option<BTreeMap<String, u64>>,
    dimension_exhausted: Option<BTreeMap<String, u64>>,
}

/// What Nomad says of one group of the job. Its volumes count as attache's if they have the job's own name, and
/// some are of the kind that attache makes or the caller is about to make the first.
pub async fn read_schedule(
    api: &Api,
    job: &Definition,
    group: &str,
    fleet: &Fleet,
    makes_first: bool,
) -> Result<Schedule, Error> {
    let id = job.id.as_str();
    let group = job.group(group).ok_or_else(|| api.unreachable(format!("the job {id:?} has no group {group:?}")))?;
    let (mut allocations, deployment, nodes) =
        futures::try_join!(api.allocations(id), api.deployment(id), api.nodes())?;
    allocations.retain(|allocation| allocation.task_group == group.name);
    let open = job.open_among(&nodes);
    let mut schedule = Schedule {
        count: group.count,
        index: job.job_modify_index,
        is_stopped: job.is_stopped,
        deployment: deployment.filter(Deployment::is_active).map(|deployment| deployment.id.chars().take(8).collect()),
        is_pinned: group.ephemeral_disk.as_ref().is_some_and(|disk| disk.sticky || disk.migrate),
        storage: None,
        has_failed: allocations.iter().any(ListedAllocation::awaits_replacement),
        allocations: allocations.iter().filter_map(|listed| allocation(listed, &nodes)).collect(),
        unplaced: None,
        hosts: open.iter().map(|node| node.name.clone()).collect(),
    };
    let mut is_blocked = false;
    let staying = schedule.allocations.iter().filter(|allocation| allocation.state != AllocationState::Going);
    if staying.count() < schedule.count && !schedule.is_stopped {
        let evaluations: Vec<Evaluation> = api.get(&["job", id, "evaluations"]).await?;
        let failure = last_failure(&group.name, &evaluations);
        is_blocked = failure.is_some();
        schedule.unplaced = failure.map(Failure::explain).or_else(|| why_not_replaced(&allocations));
    }
    // A job on the operator's own volumes needs no right to list the dynamic ones.
    let has_dynamic = |name: &&str| makes_first || nodes.iter().any(|node| node.volumes_named(name).any(|is| is));
    if let Some(name) = group.volume().filter(|name| *name == id).filter(has_dynamic) {
        let listed = api.volumes(name).await?;
        let is_mixed = nodes.iter().any(|node| node.volumes_named(name).any(|is_dynamic| !is_dynamic));
        if !is_mixed && (makes_first || !listed.is_empty()) {
            let hosts = fleet.hosts(api, (&nodes, &open), &listed, group.zone_key()).await?;
            let takers: BTreeSet<_> =
                hosts.iter().filter(|host| host.state == HostState::Open).map(|host| &host.name).collect();
            schedule.hosts.retain(|host| takers.contains(host));
            let mut volumes: Vec<_> = listed.iter().filter_map(|one| one.describe(name, &allocations)).collect();
            fleet.note_passed_over(&mut volumes, is_blocked);
            schedule.storage = Some(Storage { name: name.to_owned(), hosts, volumes });
        }
    }
    schedule.is_pinned |= schedule.storage.is_none() && group.claims().next().is_some();
    Ok(schedule)
}

fn allocation(listed: &ListedAllocation, nodes: &[Node]) -> Option<Allocation> {
    let is_drained = nodes.iter().any(|node| node.drain && node.id == listed.node_id);
    let state = match (listed.client_status, listed.is_wanted() && !is_drained) {
        (ClientStatus::Running, true) => AllocationState::Running,
        (ClientStatus::Pending, true) => AllocationState::Pending(listed.last_event()),
        (ClientStatus::Running | ClientStatus::Pending, false) => AllocationState::Going,
        (ClientStatus::Unknown | ClientStatus::Failed | ClientStatus::Ended, _) => return None,
    };
    Some(Allocation { id: listed.id.clone(), index: listed.index()?, host: listed.node_name.clone(), state })
}

/// `None` unless Nomad still waits for a client.
fn last_failure<'e>(group: &str, evaluations: &'e [Evaluation]) -> Option<&'e Failure> {
    let is_blocked = evaluations.iter().any(|evaluation| evaluation.status == "blocked");
    let failures = evaluations.iter().filter_map(|one| Some((one, one.failures.as_ref()?.get(group)?)));
    failures.max_by_key(|(one, _)| one.modify_index).map(|(_, failure)| failure).filter(|_| is_blocked)
}

impl Failure {
    fn explain(&self) -> String {
        let filtered = self.constraint_filtered.iter().flatten().map(|(why, _)| format!("{why:?} rules clients out"));
        let exhausted = self.dimension_exhausted.iter().flatten().map(|(what, _)| format!("clients lack {what}"));
        let causes = filtered.chain(exhausted).reduce(|first, second| format!("{first}, {second}"));
        causes.unwrap_or_else(|| "no client is ready and eligible in the job's datacenters".to_owned())
    }
}

/// `None` if Nomad is only a moment from placing them.
fn why_not_replaced(allocations: &[ListedAllocation]) -> Option<String> {
    let is_replaced =
        |silent: &ListedAllocation| allocations.iter().any(|one| one.is_live() && one.index() == silent.index());
    if let Some(silent) = allocations.iter().find(|one| one.client_status == ClientStatus::Unknown && !is_replaced(one))
    {
        let (id, host) = (AllocationId::new(&silent.id), &silent.node_name);
        return Some(format!(
            "it has lost {host}, and replaces {id} after its reschedule delay or else after lost_after"
        ));
    }
    let failed = allocations.iter().find(|allocation| allocation.awaits_replacement())?;
    let (id, event) = (AllocationId::new(&failed.id), failed.last_event());
    Some(format!("{id} has failed ({event}), and is replaced after its reschedule delay"))
}

impl Api {
    pub async fn allocations(&self, job: &str) -> Result<Vec<ListedAllocation>, Error> {
        // With those of a purged job of that name, which may still be stopping.
        let request = self.request(reqwest::Method::GET, &["job", job, "allocations"]).query(&[("all", true)]);
        self.json(request, &format!("read /v1/job/{job}/allocations")).await
    }

    /// The job's latest.
    pub async fn deployment(&self, job: &str) -> Result<Option<Deployment>, Error> {
        self.get(&["job", job, "deployment"]).await
    }
}
