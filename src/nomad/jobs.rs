//! Parses, plans, runs and stops jobs.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{Api, Error, found};
use super::hosts::{AT_ONCE, Node};
use super::{AGENT_TASK, GROUP, REDIS_TASK};

/// How many versions back the variables of a job are looked for. A change of its count makes a version with none.
const VERSIONS_SEARCHED: u64 = 200;

/// A job that Nomad has, or has only parsed. Only the fields that attache needs are read.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Definition {
    #[serde(rename = "ID")]
    pub(super) id: String,
    pub version: u64,
    /// Tells it from a purged job of the same name.
    pub create_index: u64,
    pub(super) job_modify_index: u64,
    #[serde(rename = "Stop")]
    pub is_stopped: bool,
    datacenters: Option<Vec<String>>,
    node_pool: Option<String>,
    task_groups: Vec<Group>,
    /// All of a job that was parsed, to be sent back as it is.
    #[serde(skip)]
    whole: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Group {
    pub name: String,
    pub count: usize,
    volumes: Option<BTreeMap<String, Claim>>,
    pub ephemeral_disk: Option<EphemeralDisk>,
    spreads: Option<Vec<Spread>>,
    tasks: Vec<Task>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Claim {
    #[serde(rename = "Type")]
    kind: String,
    source: String,
    per_alloc: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct EphemeralDisk {
    pub sticky: bool,
    pub migrate: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Spread {
    attribute: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Task {
    name: String,
    driver: String,
    env: Option<BTreeMap<String, String>>,
    templates: Option<Vec<Template>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Template {
    embedded_tmpl: String,
    dest_path: String,
}

/// What a job was made from.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Submission {
    /// The values of `-var` and `NOMAD_VAR_*`.
    pub variable_flags: Option<BTreeMap<String, String>>,
    /// The text of the variable files.
    pub variables: String,
}

/// What running a job would do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    None,
    /// It changes the job, and replaces so many allocations.
    Replaces(u64),
}

impl Definition {
    pub(super) fn group(&self, name: &str) -> Option<&Group> {
        self.task_groups.iter().find(|group| group.name == name)
    }

    fn tasks(&self) -> impl Iterator<Item = &Task> {
        self.group(GROUP).into_iter().flat_map(|group| &group.tasks)
    }

    fn templates(&self) -> impl Iterator<Item = &Template> {
        self.tasks().flat_map(|task| task.templates.iter().flatten())
    }

    /// It has the group and the tasks of the shipped job.
    pub fn is_a_cluster(&self) -> bool {
        [REDIS_TASK, AGENT_TASK].iter().all(|name| self.tasks().any(|task| task.name == *name))
    }

    /// It has the task of the shipped backup job.
    pub fn is_a_backup(&self) -> bool {
        let tasks = self.task_groups.iter().flat_map(|group| &group.tasks);
        tasks.flat_map(|task| &task.env).any(|env| env.contains_key("ATTACHE_TO"))
    }

    pub fn count(&self) -> usize {
        self.group(GROUP).map_or(0, |group| group.count)
    }

    /// The name of its volumes, of whatever type.
    pub fn volume(&self) -> Option<&str> {
        Some(&self.group(GROUP)?.claims().next()?.source)
    }

    /// The secrets that its tasks read.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        let stored = self
            .templates()
            .filter(|one| ["with nomadVar ", "with secret "].iter().any(|read| one.embedded_tmpl.contains(read)));
        stored.filter_map(|one| Some(one.dest_path.strip_prefix("secrets/")?.trim_start_matches("attache_")))
    }

    /// The clients that take new allocations of the job.
    pub fn open_among<'n>(&self, nodes: &'n [Node]) -> Vec<&'n Node> {
        let pool = self.node_pool.as_deref().filter(|pool| !pool.is_empty()).unwrap_or("default");
        let is_open = |node: &&Node| {
            let is_in_pool = pool == "all" || node.node_pool.as_deref().is_none_or(|own| own == pool);
            let names = |pattern: &String| wildmatch::WildMatch::new(pattern).matches(&node.datacenter);
            let mut tasks = self.task_groups.iter().flat_map(|group| &group.tasks);
            let is_near = is_in_pool && self.datacenters.iter().flatten().any(names);
            is_near && tasks.all(|task| node.has_driver(&task.driver)) && node.is_ready() && node.is_eligible()
        };
        nodes.iter().filter(is_open).collect()
    }
}

impl Group {
    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.volumes.iter().flat_map(BTreeMap::values)
    }

    /// The name of its host volumes, if each allocation has its own.
    pub fn volume(&self) -> Option<&str> {
        Some(&self.claims().find(|claim| claim.kind == "host" && claim.per_alloc)?.source)
    }

    /// The key in a client's meta by which the job is spread.
    pub fn zone_key(&self) -> &str {
        let mut attributes = self.spreads.iter().flatten().map(|spread| &spread.attribute);
        attributes.find_map(|attribute| attribute.strip_prefix("${meta.")?.strip_suffix('}')).unwrap_or_default()
    }
}

impl Api {
    pub async fn job(&self, id: &str) -> Result<Option<Definition>, Error> {
        found(self.get(&["job", id]).await)
    }

    /// The jobs of the namespace that claim volumes of this name.
    pub async fn jobs_on(&self, volume: &str) -> Result<Vec<String>, Error> {
        let listed: Vec<Value> = self.get(&["jobs"]).await?;
        let ids = listed.iter().filter(|job| job["ParentID"] == "").filter_map(|job| job["ID"].as_str());
        let jobs: Vec<_> = futures::stream::iter(ids).map(|id| self.job(id)).buffered(AT_ONCE).try_collect().await?;
        let is_it = |claim: &Claim| claim.source.split('[').next() == Some(volume);
        let claims_it = |job: &Definition| job.task_groups.iter().flat_map(Group::claims).any(is_it);
        Ok(jobs.into_iter().flatten().filter(claims_it).map(|job| job.id).collect())
    }

    /// The latest that Nomad still has.
    pub async fn submission(&self, job: &Definition) -> Result<Option<Submission>, Error> {
        for version in (job.version.saturating_sub(VERSIONS_SEARCHED)..=job.version).rev() {
            let request = self.request(Method::GET, &["job", &job.id, "submission"]).query(&[("version", version)]);
            if let Some(submission) = found(self.json(request, "read the job's variables").await)? {
                return Ok(Some(submission));
            }
        }
        Ok(None)
    }

    /// `variables` is a JSON object.
    pub async fn parse(&self, source: &str, variables: &str) -> Result<Definition, Error> {
        let body = json!({ "JobHCL": source, "Variables": variables, "Canonicalize": true });
        let whole = self.json(self.post(&["jobs", "parse"], &body), "read the job with these variables").await?;
        let job = Definition::deserialize(&whole).map_err(|_| self.unreachable("its job is not one of Nomad's".into()));
        Ok(Definition { whole, ..job? })
    }

    /// Fails if Nomad objects to the job, other than that its namespace is still to be made. `what` names the job.
    pub async fn validate(&self, job: &Definition, what: &str) -> anyhow::Result<()> {
        let request = self.post(&["validate", "job"], &json!({ "Job": job.whole }));
        let verdict: Value = self.json(request, "check the job").await?;
        let objections = verdict["ValidationErrors"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let objections: Vec<_> = objections.filter(|objection| !objection.contains("nonexistent namespace")).collect();
        let words = objections.join("; ").split_whitespace().collect::<Vec<_>>().join(" ");
        anyhow::ensure!(words.is_empty(), "Nomad refuses {what}: {words}");
        Ok(())
    }

    pub async fn effect(&self, job: &Definition) -> Result<Effect, Error> {
        let request = self.post(&["job", &job.id, "plan"], &json!({ "Job": job.whole, "Diff": true }));
        let plan: Value = self.json(request, &format!("plan the job {}", job.id)).await?;
        if plan["Diff"]["Type"] == "None" {
            return Ok(Effect::None);
        }
        // The first step of an update replaces one allocation, and counts the rest as ignored.
        let updates = &plan["Annotations"]["DesiredTGUpdates"][GROUP];
        let count = |field: &str| updates[field].as_u64().unwrap_or(0);
        let replaced = count("DestructiveUpdate");
        Ok(Effect::Replaces(if replaced > 0 { replaced + count("Ignore") } else { 0 }))
    }

    /// Runs the job, if the one in Nomad is still `present`. Tells whether it did.
    pub async fn run(&self, job: &Definition, from: (&str, &str), present: Option<&Definition>) -> Result<bool, Error> {
        self.register(job, from, present.map_or(0, |present| present.job_modify_index)).await
    }

    /// Fails if the token may not run the job. It changes nothing: no job has this index.
    pub async fn may_run(&self, job: &Definition) -> Result<(), Error> {
        self.register(job, ("", ""), u64::from(u32::MAX) << 16).await.map(drop)
    }

    async fn register(&self, job: &Definition, (source, variables): (&str, &str), index: u64) -> Result<bool, Error> {
        let body = json!({
            "Job": job.whole,
            "Submission": { "Source": source, "Format": "hcl2", "Variables": variables },
            "EnforceIndex": true,
            "JobModifyIndex": index,
        });
        let what = format!("run the job {}, which takes submit-job and the right to mount its volumes", job.id);
        match self.send(self.post(&["jobs"], &body), &what).await {
            Err(error) if error.says("Enforcing job modify index") => Ok(false),
            registered => registered.map(|_| true),
        }
    }

    /// Nomad forgets a job that is purged.
    pub async fn stop(&self, id: &str, purge: bool) -> Result<(), Error> {
        let request = self.request(Method::DELETE, &["job", id]).query(&[("purge", purge)]);
        found(self.send(request, &format!("stop the job {id}")).await).map(drop)
    }
}
