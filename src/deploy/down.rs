//! Stops a cluster, and deletes all that `attache up` has made for it.

use anyhow::{Result, ensure};

use super::progress::Progress;
use super::secrets::JobSecrets;
use super::site::{Site, backup_id, own_namespace};
use super::storage;
use crate::nomad::{Api, Authority, ListedVolume, Policy};

/// Stops both jobs, and is done when no node runs.
pub async fn stop(site: &Site) -> Result<Progress> {
    if site.backup_job.is_some() {
        stop_once(&site.api, &backup_id(&site.name.id)).await?;
    }
    stop_job(site).await
}

async fn stop_once(api: &Api, id: &str) -> Result<()> {
    if api.job(id).await?.is_some_and(|job| !job.is_stopped) {
        api.stop(id, false).await?;
    }
    Ok(())
}

/// The same for the cluster's job alone.
pub async fn stop_job(site: &Site) -> Result<Progress> {
    let (api, id) = (&site.api, &site.name.id);
    stop_once(api, id).await?;
    Ok(match api.allocations(id).await?.iter().filter(|allocation| allocation.is_live()).count() {
        0 => Progress::Done,
        left => Progress::Waiting(format!("{left} nodes are still stopping")),
    })
}

/// The volumes that are to go with the cluster. Fails if one is another job's too, or cannot be deleted.
pub async fn check_deletion(site: &Site) -> Result<Vec<ListedVolume>> {
    let (api, name, nodes) = (&site.api, &site.name, site.api.nodes().await?);
    let kinds: Vec<_> = nodes.iter().flat_map(|node| node.volumes_named(&name.id)).collect();
    // With no job and no variables left, as after Terraform's destroy, only their name tells.
    let is_named = site.variables.text("volume") == name.id || (site.job.is_none() && site.stored.get().is_none());
    if !is_named || kinds.contains(&false) || (kinds.is_empty() && site.stored.get().is_none()) {
        return Ok(Vec::new());
    }
    storage::ensure_unshared(site, &name.id).await?;
    let volumes = api.volumes(&name.id).await?;
    for own in &volumes {
        ensure!(
            nodes.iter().find(|node| node.id == own.node_id).is_none_or(|host| host.is_ready()),
            "Nomad has lost the host of the volume {}, so nothing is deleted. Bring it back, or give the volume up with {}",
            own.name,
            name.command("volume delete", &["-type", "host", "-force", &own.id])
        );
    }
    Ok(volumes)
}

/// For a cluster that has stopped. Gives what is left for the operator to remove. The keys that say where the rest is go
/// last, so that this can be run again.
pub async fn delete(site: &Site) -> Result<Vec<String>> {
    let (api, name, variables) = (&site.api, &site.name, &site.variables);
    let (nodes, volumes, mut left) = (api.nodes().await?, check_deletion(site).await?, Vec::new());
    for own in &volumes {
        api.delete_volume(own, nodes.iter().all(|node| node.id != own.node_id)).await?;
    }
    let volume = variables.text("volume");
    let is_there =
        variables.text("volume_type") == "csi" || nodes.iter().any(|node| node.volumes_named(volume).next().is_some());
    if volumes.is_empty() && is_there {
        left.push(format!(
            "the volumes {volume}[N], which attache has not made; empty them before another cluster uses them"
        ));
    }
    // Another job may have that name, or have had it.
    let backup = JobSecrets::of_backup(site, variables);
    let is_ours = site.backup_job.is_some() || !variables.text("backup_to").is_empty();
    if is_ours || (api.job(&backup_id(&name.id)).await?.is_none() && !api.items(&backup.path).await?.has("redis_conf"))
    {
        backup.delete(site).await?;
    }
    match variables.text("secrets_from") == "nomad" && variables.text("secrets_path").is_empty() {
        true => JobSecrets::of_cluster(site, variables).delete(site).await?,
        false => left.push("its secrets, which other jobs may read".to_owned()),
    }
    for id in site.backup_job.iter().map(|_| backup_id(&name.id)).chain([name.id.clone()]) {
        api.stop(&id, true).await?;
    }
    let (policy, is_own) = (Policy::of(name), name.namespace == own_namespace(&name.id));
    match site.authority {
        Authority::Management if api.has_policy(&policy).await? => api.delete_policy(&policy).await?,
        Authority::Limited => left.push(format!("the Nomad policy {}, which takes a management token", policy.name)),
        Authority::Management | Authority::Unchecked => {}
    }
    if is_own && api.has_namespace().await? && api.delete_namespace().await.is_err() {
        left.push(format!("the Nomad namespace {}", name.namespace));
    }
    site.store.delete_all().await?;
    Ok(left)
}
