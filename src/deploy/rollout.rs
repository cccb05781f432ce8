//! One update of the job: its volumes, its submission, and its deployment.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::change::{self, Change};
use super::files::CLUSTER_JOB;
use super::progress::Progress;
use crate::diagnose::volume_awaited;
use crate::model::{AllocationId, HostState, Schedule, VolumeState};
use crate::nomad::{self, AGENT_TASK, Definition, Effect, GROUP, ListedAllocation, REDIS_TASK, read_schedule};
use crate::plan::job::volumes::next_volume;
use crate::redis;

/// An agent that runs is in the roster long before this, unless it cannot use Consul.
const ROSTER_WITHIN: Duration = Duration::from_secs(15);
/// How many orders for a volume may fail. One that another `up` has just made is refused too.
const FAILURES_BORNE: u32 = 20;

pub struct Rollout<'a> {
    change: &'a Change,
    failures: u32,
    /// When an allocation was first seen to run while the roster was empty.
    unheard_since: Option<Instant>,
}

impl<'a> Rollout<'a> {
    pub fn new(change: &'a Change) -> Self {
        Self { change, failures: 0, unheard_since: None }
    }

    async fn parse(&self, count: usize) -> Result<(Definition, String)> {
        let site = &self.change.site;
        let variables = self.change.variables.for_cluster(&site.name.id, count);
        Ok((site.api.parse(CLUSTER_JOB, &variables).await?, variables))
    }

    /// Makes the volumes that no leader will, and is done when they are ready.
    pub async fn make_volumes(&mut self) -> Result<Progress> {
        let Change { site, spec, makes_volumes, .. } = self.change;
        if !makes_volumes || (site.is_steered() && !site.variables.text("volume").is_empty()) {
            return Ok(Progress::Done);
        }
        let (job, _) = self.parse(change::count(site, site.job.as_ref(), *spec).max(spec.total())).await?;
        let (schedule, _) = self.tend_volumes(&job).await?;
        let storage = schedule.storage.unwrap_or_default();
        let open = storage.volumes.iter().filter(|volume| storage.host_state(volume) == HostState::Open);
        Ok(match open.filter(|volume| volume.state == VolumeState::Pending).count() {
            0 => Progress::Done,
            _ => Progress::Waiting("waiting for Nomad's clients to announce the volumes".to_owned()),
        })
    }

    /// Gives the schedule in the end, and why an index must wait for its host.
    async fn tend_volumes(&mut self, job: &Definition) -> Result<(Schedule, Option<String>)> {
        let Change { site, fleet, makes_volumes, .. } = self.change;
        loop {
            let schedule = read_schedule(&site.api, job, GROUP, fleet, *makes_volumes).await?;
            let order = match next_volume(&schedule, job.count(), site.contents.record.get()) {
                Ok(Some(order)) => order,
                verdict => {
                    let awaited = schedule.storage.as_ref().zip(verdict.err());
                    let why = awaited.map(|(storage, volume)| volume_awaited(&site.name, storage, &volume).to_string());
                    return Ok((schedule, why));
                }
            };
            // A host is passed over only if it keeps refusing, and so does not just have the volume of another `up`.
            let alone = nomad::Fleet::default();
            let blamed = if self.failures >= FAILURES_BORNE / 2 { fleet } else { &alone };
            if let Err(error) = nomad::carry_out(&site.api, &site.name, blamed, &order).await {
                self.failures += 1;
                if error.is_denied() || self.failures > FAILURES_BORNE {
                    return Err(error.into());
                }
                tokio::time::sleep(Duration::from_millis(200)).await;
            } else {
                self.failures = 0;
            }
        }
    }

    /// Runs the job, unless Nomad has it as it should be.
    pub async fn submit(&self) -> Result<Progress> {
        let Change { site, spec, .. } = self.change;
        // The leader may change the count at any time.
        loop {
            let present = site.api.job(&site.name.id).await?;
            // Nomad would start a node on a volume that its last one still writes to.
            if present.as_ref().is_some_and(|job| job.is_stopped)
                && site.api.allocations(&site.name.id).await?.iter().any(ListedAllocation::is_live)
            {
                return Ok(Progress::Waiting("the nodes of the stopped job are still ending".to_owned()));
            }
            let (job, variables) = self.parse(change::count(site, present.as_ref(), *spec)).await?;
            let is_there = present.is_some() && site.api.effect(&job).await? == Effect::None;
            if is_there || site.api.run(&job, (CLUSTER_JOB, &variables), present.as_ref()).await? {
                return Ok(Progress::Done);
            }
        }
    }

    /// Done when every allocation is of the job's latest version. Fails at once if a task of that cannot run.
    pub async fn look(&mut self) -> Result<Progress> {
        let Change { site, fleet, .. } = self.change;
        let (api, name) = (&site.api, &site.name);
        let job = api.job(&name.id).await?.filter(|job| !job.is_stopped).context("the job has just been stopped")?;
        let (allocations, deployment) = futures::try_join!(api.allocations(&name.id), api.deployment(&name.id))?;
        let deployment =
            deployment.filter(|one| (one.job_version, one.job_create_index) == (job.version, job.create_index));
        let current = || allocations.iter().filter(|one| one.job_version == job.version && one.is_wanted());
        let live = current().filter(|one| one.is_live()).count();
        if live == job.count() && deployment.as_ref().is_none_or(|deployment| !deployment.is_active()) {
            return Ok(Progress::Done);
        }
        for allocation in current().filter(|one| one.is_live() || one.awaits_replacement()) {
            self.check_tasks(allocation).await?;
        }
        if let Some(failed) = deployment.as_ref().filter(|deployment| deployment.has_failed()) {
            bail!(
                "Nomad has given the update up: {}. Mend what `attache status` and {} show, and try again with --var \
                 revision= and a new value",
                failed.status_description,
                name.status_command()
            );
        }
        let contents = site.store.contents(0).await?;
        let is_heard = !contents.members.is_empty();
        let (schedule, awaited) = match is_heard {
            false => self.tend_volumes(&job).await?,
            true => (read_schedule(api, &job, GROUP, fleet, false).await?, None),
        };
        let silent = current().find(|one| one.is_live() && !is_heard);
        self.unheard_since = silent.map(|_| self.unheard_since.unwrap_or_else(Instant::now));
        let conditions = contents.status.get().filter(|_| is_heard).into_iter().flat_map(|status| &status.conditions);
        let blocking = conditions.filter(|one| one.is_blocking()).map(|one| one.message.clone()).next();
        let why = match silent.filter(|_| self.unheard_since.is_some_and(|since| since.elapsed() >= ROSTER_WITHIN)) {
            Some(allocation) => {
                self.last_words(allocation, AGENT_TASK).await.map(|words| format!("an agent says: {words}"))
            }
            None => awaited.or(blocking).or(schedule.unplaced),
        };
        let (healthy, all) = deployment.filter(|one| one.is_active()).map_or((live, job.count()), |one| one.progress());
        let why = why.map(|why| format!("; {why}")).unwrap_or_default();
        Ok(Progress::Waiting(format!("{healthy} of {all} nodes are ready{why}")))
    }

    async fn check_tasks(&self, allocation: &ListedAllocation) -> Result<()> {
        let Some(mishap) = allocation.failure() else { return Ok(()) };
        let words = if mishap.has_output { self.last_words(allocation, &mishap.task).await } else { None };
        bail!(
            "the task {} of the allocation {} on {} cannot run: {}. The update goes no further; run `attache up` again with \
             the variable mended",
            mishap.task,
            AllocationId::new(&allocation.id),
            allocation.node_name,
            words.unwrap_or(mishap.event).trim_end_matches('.')
        )
    }

    /// `None` too if the token may not read logs.
    async fn last_words(&self, allocation: &ListedAllocation, task: &str) -> Option<String> {
        let [stdout, stderr] = self.change.site.api.output(&allocation.id, task).await.ok()?;
        if task == REDIS_TASK {
            return redis::last_words(&stdout, &stderr);
        }
        let is_trouble = |line: &&str| ["error", "ERROR", "WARN"].iter().any(|word| line.contains(word));
        let line = stderr.lines().chain(stdout.lines()).rfind(is_trouble)?;
        // The time of a line would make it news each time.
        let parts = ["WARN ", "ERROR ", "error: "].iter().find_map(|level| line.split_once(level));
        Some(parts.map_or(line, |(_, rest)| rest).to_owned())
    }
}
