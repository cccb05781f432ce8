//! The periodic job that takes a cluster's backups.

use anyhow::{Result, ensure};

use super::files::BACKUP_JOB;
use super::site::{Site, backup_id};
use super::variables::Variables;
use crate::nomad::{Definition, Effect};

/// What is to become of it.
pub enum BackupJob {
    Run { job: Box<Definition>, variables: String },
    Stop,
}

impl BackupJob {
    /// The change, and its line for the operator. `None` if the job stays as it is.
    pub async fn work_out(site: &Site, next: &Variables, lacks_namespace: bool) -> Result<Option<(Self, String)>> {
        let (api, id, to) = (&site.api, backup_id(&site.name.id), next.text("backup_to"));
        let is_running = site.backup_job.as_ref().is_some_and(|job| !job.is_stopped);
        if to.is_empty() {
            // One whose variables are not known is not ours to stop.
            let is_ours = !site.variables.text("backup_to").is_empty();
            let line = format!("stop the job {id}, and take no more backups");
            return Ok((is_running && is_ours).then_some((Self::Stop, line)));
        }
        let is_in_s3 = url::Url::parse(to).is_ok_and(|url| url.scheme() == "s3" && url.has_host());
        ensure!(
            is_in_s3 || to.starts_with('/'),
            "backup_to must be s3://BUCKET/PREFIX, or the whole path of a folder that every Nomad client shares"
        );
        ensure!(
            is_in_s3
                || next.text("driver") != "docker"
                || (to.starts_with("/backups") && !next.text("backup_volume").is_empty()),
            "with docker, a backup in a folder would end with its container. Name a host volume in backup_volume, and a \
             folder under /backups in backup_to"
        );
        ensure!(
            site.backup_job.is_some() || api.job(&id).await?.is_none(),
            "Nomad has a job {id} that is not attache's, and it is left alone"
        );
        let variables = next.for_backup(&site.name.id);
        let job = api.parse(BACKUP_JOB, &variables).await?;
        api.validate(&job, "the backup job").await?;
        if is_running && !lacks_namespace && api.effect(&job).await? == Effect::None {
            return Ok(None);
        }
        let (cron, keep) = (next.text("backup_cron"), next.number("backup_keep"));
        let line = format!("run the job {id}: back up to {to} at {cron:?} (UTC), and keep {keep}");
        Ok(Some((Self::Run { job: Box::new(job), variables }, line)))
    }

    pub async fn apply(&self, site: &Site) -> Result<()> {
        let (api, id) = (&site.api, backup_id(&site.name.id));
        match self {
            Self::Run { job, variables } => {
                while !api.run(job, (BACKUP_JOB, variables), api.job(&id).await?.as_ref()).await? {}
            }
            Self::Stop => api.stop(&id, false).await?,
        }
        Ok(())
    }
}
