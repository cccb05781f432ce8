//! What Consul and Nomad have of a cluster now.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::files::BACKUP_PREFIX;
use super::variables::Variables;
use crate::consul::{Contents, Key, Store, Stored};
use crate::model::{JobName, Status};
use crate::nomad::{self, Api, Authority, Definition};

/// The agents of a job that is stopped hear of that within the first, and leave the roster within the second.
const TOLD_WITHIN: Duration = Duration::from_secs(20);
const GONE_WITHIN: Duration = Duration::from_secs(60);

pub struct Site {
    pub store: Store,
    /// In the cluster's namespace; for a new one, in that which it is to have.
    pub api: Api,
    pub name: JobName,
    pub authority: Authority,
    pub contents: Contents,
    /// The variables of the last `attache up`.
    pub stored: Stored<Variables>,
    pub job: Option<Definition>,
    pub backup_job: Option<Definition>,
    /// The variables that the cluster runs with, or last ran with.
    pub variables: Variables,
    /// Nothing tells what those are, but for the few that the job itself shows.
    pub has_unknown_variables: bool,
}

impl Site {
    /// `named` is a namespace that the operator has named on the command line.
    pub async fn read(store: Store, named: Option<&str>) -> Result<Self> {
        let api = Api::of_operator()?;
        // One key at a time, since a listing leaves out in silence what the token may not read.
        let stored: Stored<Variables> = store.read(Key::Job, 0).await?;
        store.read::<serde::de::IgnoredAny>(Key::Record, 0).await?;
        let (contents, authority) = (store.contents(0).await?, api.authority().await?);
        let last = stored.value.clone()?;
        let id = store.cluster.to_string();

        let running = contents.status.get().and_then(|status| Some(status.job.as_ref()?.name.namespace.as_str()));
        let known = running.or(last.as_ref().map(|last| last.text("namespace"))).filter(|known| !known.is_empty());
        if let Some((known, named)) = known.zip(named).filter(|(known, named)| known != named) {
            bail!(
                "{id} is in the namespace {known}, and cannot move to {named}: its volumes and secrets would stay behind"
            );
        }
        let named = known.or(named).map(str::to_owned).or_else(nomad::named_namespace);
        let mut api = api.within(named.as_deref().unwrap_or("default"));
        // Nomad grants what the agents need for a whole namespace.
        if named.is_none() && authority != Authority::Unchecked {
            let is_in_default = match api.job(&id).await {
                Err(error) if error.is_denied() => false,
                job => job?.is_some(),
            };
            api = if is_in_default { api } else { api.within(&own_namespace(&id)) };
        }

        let (job, backup_job) = (api.job(&id).await?, api.job(&backup_id(&id)).await?);
        ensure!(
            job.as_ref().is_none_or(Definition::is_a_cluster),
            "Nomad has a job {id} in the namespace {} that is not attache's, and it is left alone. Choose another --cluster",
            api.namespace()
        );
        let backup_job = backup_job.filter(Definition::is_a_backup);
        let (mut variables, mut is_known) = (last.clone().unwrap_or_default(), last.is_some());
        for (job, prefix) in [(&job, ""), (&backup_job, BACKUP_PREFIX)] {
            // A backup job that is stopped may have been stopped for good.
            let Some(job) = job.as_ref().filter(|job| prefix.is_empty() || !job.is_stopped) else { continue };
            let Some(submission) = api.submission(job).await? else { continue };
            // Nomad joins several variable files into one text, which need not parse.
            let Ok(submitted) = Variables::submitted(&submission, prefix) else { continue };
            (variables, is_known) = (variables.with(&submitted), is_known || prefix.is_empty());
        }
        job.iter().for_each(|job| take_facts(job, &mut variables));
        let has_unknown_variables = !is_known && (job.is_some() || contents.record.index != 0);
        let name = JobName { namespace: api.namespace().to_owned(), id, group: nomad::GROUP.to_owned() };
        Ok(Self { store, api, name, authority, contents, stored, job, backup_job, variables, has_unknown_variables })
    }

    /// Fails if agents run that this Nomad knows nothing of. Those of a job that was just purged are waited for.
    pub async fn ensure_no_unknown_agents(&self) -> Result<()> {
        let (id, began, mut contents) = (&self.name.id, Instant::now(), self.contents.clone());
        while self.job.is_none() && !contents.members.is_empty() && self.api.job(id).await?.is_none() {
            let is_ending = contents.members.iter().all(|member| member.leaving);
            ensure!(
                began.elapsed() < if is_ending { GONE_WITHIN } else { TOLD_WITHIN },
                "agents of {id} run, but Nomad has no such job in the namespace {}. Check NOMAD_ADDR, NOMAD_REGION and \
                 NOMAD_NAMESPACE",
                self.api.namespace()
            );
            tokio::time::sleep(Duration::from_millis(200)).await;
            contents = self.store.contents(0).await?;
        }
        Ok(())
    }

    /// Takes the operator's word for variables that are unknown, but for what its job shows.
    pub fn assume(&mut self, given: &Variables) {
        self.variables = given.clone();
        self.variables.set("insecure", given.flag("insecure") || !given.has_secret("redis_conf"));
        self.variables.set("ephemeral", given.text("volume").is_empty());
        self.job.iter().for_each(|job| take_facts(job, &mut self.variables));
    }

    pub fn has_stored(&self, variables: &Variables) -> bool {
        self.stored.get().is_some_and(|stored| stored.changes(variables).is_empty())
    }

    /// Stores the variables for the next `attache up`, by check-and-set.
    pub async fn remember(&self, variables: &Variables) -> Result<()> {
        if !self.has_stored(variables) && !self.store.write(Key::Job, variables, self.stored.index).await? {
            let now: Stored<Variables> = self.store.read(Key::Job, 0).await?;
            let is_same = now.get().is_some_and(|now| now.changes(variables).is_empty());
            ensure!(is_same, "another `attache up` has just set other variables; run this again when it has ended");
        }
        Ok(())
    }

    /// Stores those that the job was run with by another, since Nomad forgets a job some hours after it has stopped.
    /// Tells whether `attache up` will know them.
    pub async fn remember_present(&self) -> Result<bool> {
        if self.job.is_none() || self.has_unknown_variables || self.variables.ensure_public().is_err() {
            return Ok(self.stored.get().is_some());
        }
        let mut variables = self.variables.clone();
        name_namespace(self, &mut variables);
        self.remember(&variables).await.map(|()| true)
    }

    pub fn ensure_known(&self) -> Result<()> {
        ensure!(
            self.job.is_some() || self.stored.get().is_some(),
            "Nomad has no job {} in the namespace {}. Check --cluster and NOMAD_ADDR, or make it with `attache up`",
            self.name.id,
            self.name.namespace
        );
        Ok(())
    }

    /// Nothing has run under this name, so there are neither keys nor clients.
    pub fn is_new(&self) -> bool {
        self.job.is_none() && self.contents.record.index == 0
    }

    pub fn is_running(&self) -> bool {
        self.job.as_ref().is_some_and(|job| !job.is_stopped)
    }

    /// Nomad still has volumes or secrets of this name, as after Terraform's destroy.
    pub async fn has_leftovers(&self) -> Result<bool> {
        let id = &self.name.id;
        let has_volumes =
            self.api.nodes().await?.iter().any(|node| node.volumes_named(id).any(|is_dynamic| is_dynamic));
        Ok(has_volumes || self.api.items(&default_secrets_path(id)).await?.has("redis_conf"))
    }

    /// The last that a leader published, however old.
    pub fn status(&self) -> Option<&Status> {
        self.contents.status.get()
    }

    /// A leader keeps the job's count and its volumes.
    pub fn is_steered(&self) -> bool {
        let is_steered = self.status().and_then(|status| status.job.as_ref()).is_some_and(|job| job.steered);
        is_steered && self.is_running() && !self.contents.members.is_empty()
    }
}

/// Makes the variables say where the cluster is.
pub fn name_namespace(site: &Site, variables: &mut Variables) {
    // That changes the default path in Vault.
    let reads_vault = variables.text("secrets_from") == "vault" && variables.text("secrets_path").is_empty();
    if reads_vault && !site.is_new() && site.variables.text("namespace").is_empty() {
        variables.set("secrets_path", format!("secret/data/{}", site.store.cluster));
    }
    variables.set("namespace", site.api.namespace());
}

pub fn own_namespace(cluster: &str) -> String {
    format!("attache-{cluster}")
}

/// The variable that a job may read with no policy.
pub fn default_secrets_path(job: &str) -> String {
    format!("nomad/jobs/{job}")
}

pub fn backup_id(cluster: &str) -> String {
    format!("{cluster}-backup")
}

/// What the job itself shows wins. A job of the first release says neither that it is open nor that it has no volume.
fn take_facts(job: &Definition, variables: &mut Variables) {
    variables.set("secrets", Vec::<String>::new());
    variables.include("secrets", &job.secrets().collect::<Vec<_>>());
    variables.set("volume", job.volume().unwrap_or_default());
    variables.set("ephemeral", job.volume().is_none());
    variables.set("insecure", variables.flag("insecure") || !variables.has_secret("redis_conf"));
}
