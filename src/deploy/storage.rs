//! Whose a job's volumes are. attache makes and deletes only dynamic ones that have the cluster's own name.

use anyhow::{Result, bail, ensure};

use super::site::Site;
use super::variables::Variables;
use crate::model::HostState;
use crate::nomad::{Definition, Fleet, GROUP, Node, read_schedule};

/// Whether the job is to run on volumes of attache's making. Fails if it would have none, or another's.
pub async fn is_ours(site: &Site, next: &Variables, nodes: &[Node]) -> Result<bool> {
    let (volume, cluster) = (next.text("volume"), site.name.id.as_str());
    let kinds: Vec<_> = nodes.iter().flat_map(|node| node.volumes_named(volume)).collect();
    if volume.is_empty() || next.text("volume_type") != "host" {
        return Ok(false);
    }
    let is_kept = site.job.is_some() && site.variables.text("volume") == volume;
    if !is_kept && !kinds.is_empty() {
        ensure_unshared(site, volume).await?;
    }
    if kinds.contains(&false) {
        return Ok(false);
    }
    if volume == cluster && next.flag("steer") && next.text("volume_dir").is_empty() {
        return Ok(true);
    }
    // Dynamic ones that the operator has made, and that the cluster has run on just so.
    let is_as_before = site.variables.text("volume") == volume && site.variables.flag("steer") == next.flag("steer");
    ensure!(
        is_as_before && !site.is_new(),
        "no Nomad client has a host_volume {volume}[N] in its configuration, and attache makes volumes only with \
         steer=true, volume={cluster} and no volume_dir"
    );
    Ok(false)
}

/// Nomad lets two jobs write to one volume, and deletes one that is in use.
pub async fn ensure_unshared(site: &Site, volume: &str) -> Result<()> {
    match site.api.jobs_on(volume).await?.into_iter().find(|job| *job != site.name.id) {
        Some(other) => bail!("the volumes {volume}[N] are those of the job {other}, and are left alone"),
        None => Ok(()),
    }
}

/// How many indexes of the job have no volume yet. Fails if those cannot be made.
pub async fn lacking(site: &Site, job: &Definition, fleet: &Fleet) -> Result<usize> {
    let storage = read_schedule(&site.api, job, GROUP, fleet, true).await?.storage.unwrap_or_default();
    let lacking = (0..job.count() as u32).filter(|index| storage.of_index(*index).next().is_none()).count();
    if lacking > 0 {
        ensure!(
            storage.hosts.iter().any(|host| host.state == HostState::Open),
            "no Nomad client for the job has both Consul and dynamic host volumes, which came with Nomad 1.10. Give the \
             clients host_volume blocks and name them with --var volume=, or do without by --ephemeral"
        );
        site.api.may_create_volumes().await?;
    }
    Ok(lacking)
}
