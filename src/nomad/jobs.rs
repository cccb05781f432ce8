//! Parses, plans, runs and stops jobs.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{Api, Error, found};
use super::hosts::{AT_ONCE, Fleet, Node};
use super::{AGENT_TASK, GROUP, REDIS_TASK, schedule};
use crate::model::Schedule;

/// How many versions back the variables of a job are looked for. A change of its count makes a version with none.
const VERSIONS_SEARCHED: u64 = 200;

/// A whole job, which Nomad has or has parsed.
#[derive(Clone, Deserialize)]
pub struct Definition(Value);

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

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

impl Definition {
    fn id(&self) -> &str {
        self.0["ID"].as_str().unwrap_or_default()
    }

    fn number(&self, field: &str) -> u64 {
        self.0[field].as_u64().unwrap_or(0)
    }

    pub fn version(&self) -> u64 {
        self.number("Version")
    }

    /// Tells it from a purged job of the same name.
    pub fn create_index(&self) -> u64 {
        self.number("CreateIndex")
    }

    pub fn is_stopped(&self) -> bool {
        self.0["Stop"] == true
    }

    fn group(&self) -> &Value {
        each(&self.0["TaskGroups"]).find(|group| group["Name"] == GROUP).unwrap_or(&Value::Null)
    }

    fn tasks(&self) -> impl Iterator<Item = &Value> {
        each(&self.group()["Tasks"])
    }

    /// It has the group and the tasks of the shipped job.
    pub fn is_a_cluster(&self) -> bool {
        [REDIS_TASK, AGENT_TASK].iter().all(|name| self.tasks().any(|task| task["Name"] == *name))
    }

    /// It has the task of the shipped backup job.
    pub fn is_a_backup(&self) -> bool {
        let mut tasks = each(&self.0["TaskGroups"]).flat_map(|group| each(&group["Tasks"]));
        tasks.any(|task| task["Env"]["ATTACHE_TO"].is_string())
    }

    pub fn count(&self) -> usize {
        self.group()["Count"].as_u64().unwrap_or(0) as usize
    }

    /// The name of its volumes, of whatever type.
    pub fn volume(&self) -> Option<&str> {
        self.group()["Volumes"].as_object()?.values().find_map(|volume| volume["Source"].as_str())
    }

    /// The secrets that its tasks read.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        let templates = self.tasks().flat_map(|task| each(&task["Templates"]));
        let stored =
            templates.filter(|one| one["EmbeddedTmpl"].as_str().is_some_and(|text| text.starts_with("{{ with ")));
        stored
            .filter_map(|one| Some(one["DestPath"].as_str()?.strip_prefix("secrets/")?.trim_start_matches("attache_")))
    }

    /// It leaves the line for the user `default` out of its secret.
    pub fn lets_default_user_in(&self) -> bool {
        let mut templates = self.tasks().flat_map(|task| each(&task["Templates"]));
        templates.any(|one| one["EmbeddedTmpl"].as_str().is_some_and(|text| text.contains("^(user default")))
    }

    fn view(&self, api: &Api) -> Result<schedule::Job, Error> {
        schedule::Job::deserialize(&self.0).map_err(|_| api.unreachable("its job is not one of Nomad's".to_owned()))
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
        let claims_it = |job: &&Definition| {
            let claims = each(&job.0["TaskGroups"]).filter_map(|group| group["Volumes"].as_object());
            let mut sources = claims.flat_map(|claims| claims.values()).filter_map(|claim| claim["Source"].as_str());
            sources.any(|source| source.split('[').next() == Some(volume))
        };
        Ok(jobs.iter().flatten().filter(claims_it).map(|job| job.id().to_owned()).collect())
    }

    /// The latest that Nomad still has.
    pub async fn submission(&self, job: &Definition) -> Result<Option<Submission>, Error> {
        for version in (job.version().saturating_sub(VERSIONS_SEARCHED)..=job.version()).rev() {
            let request = self.request(Method::GET, &["job", job.id(), "submission"]).query(&[("version", version)]);
            if let Some(submission) = found(self.json(request, "read the job's variables").await)? {
                return Ok(Some(submission));
            }
        }
        Ok(None)
    }

    /// `variables` is a JSON object.
    pub async fn parse(&self, source: &str, variables: &str) -> Result<Definition, Error> {
        let body = json!({ "JobHCL": source, "Variables": variables, "Canonicalize": true });
        self.json(self.post(&["jobs", "parse"], &body), "read the job with these variables").await
    }

    /// Fails if Nomad objects to the job, other than that its namespace is still to be made. `what` names the job.
    pub async fn validate(&self, job: &Definition, what: &str) -> anyhow::Result<()> {
        let request = self.post(&["validate", "job"], &json!({ "Job": job.0 }));
        let verdict: Value = self.json(request, "check the job").await?;
        let objections = each(&verdict["ValidationErrors"]).filter_map(Value::as_str);
        let objections: Vec<_> = objections.filter(|objection| !objection.contains("nonexistent namespace")).collect();
        let words = objections.join("; ").split_whitespace().collect::<Vec<_>>().join(" ");
        anyhow::ensure!(words.is_empty(), "Nomad refuses {what}: {words}");
        Ok(())
    }

    pub async fn effect(&self, job: &Definition) -> Result<Effect, Error> {
        let request = self.post(&["job", job.id(), "plan"], &json!({ "Job": job.0, "Diff": true }));
        let plan: Value = self.json(request, &format!("plan the job {}", job.id())).await?;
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
        self.register(job, from, present.map_or(0, |present| present.number("JobModifyIndex"))).await
    }

    /// Fails if the token may not run the job. It changes nothing: no job has this index.
    pub async fn may_run(&self, job: &Definition) -> Result<(), Error> {
        self.register(job, ("", ""), u64::from(u32::MAX) << 16).await.map(drop)
    }

    async fn register(&self, job: &Definition, (source, variables): (&str, &str), index: u64) -> Result<bool, Error> {
        let body = json!({
            "Job": job.0,
            "Submission": { "Source": source, "Format": "hcl2", "Variables": variables },
            "EnforceIndex": true,
            "JobModifyIndex": index,
        });
        let what = format!("run the job {}, which takes submit-job and the right to mount its volumes", job.id());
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

    /// The allocations and volumes that the job would find. With `makes_volumes` those are attache's, if none exists too.
    pub async fn schedule(&self, job: &Definition, fleet: &Fleet, makes_volumes: bool) -> Result<Schedule, Error> {
        schedule::read(self, &job.view(self)?, GROUP, fleet, makes_volumes).await
    }

    /// Those of the `nodes` that take new allocations of the job.
    pub fn open_to<'n>(&self, job: &Definition, nodes: &'n [Node]) -> Result<Vec<&'n Node>, Error> {
        Ok(job.view(self)?.open_among(nodes))
    }
}
