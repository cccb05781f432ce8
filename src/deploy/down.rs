//! Stops a cluster, and deletes all that `attache up` has made for it.

use anyhow::{Result, ensure};

use super::rollout::Progress;
use super::secrets::Needs;
use super::site::{Site, backup_id, own_namespace};
use crate::nomad::{Authority, Policy};

/// Stops the jobs, and is done when no task runs.
pub async fn stop(site: &Site) -> Result<Progress> {
    let (api, id) = (&site.api, site.store.cluster.to_string());
    for id in site.backup_job.iter().map(|_| backup_id(&id)).chain([id.clone()]) {
        if api.job(&id).await?.is_some_and(|job| !job.is_stopped()) {
            api.stop(&id, false).await?;
        }
    }
    Ok(match api.allocations(&id).await?.iter().filter(|allocation| allocation.is_live()).count() {
        0 => Progress::Done,
        left => Progress::Waiting(format!("{left} nodes are still stopping")),
    })
}

/// For a cluster that has stopped. Gives what is left for the operator to remove. The keys that say where the rest is go
/// last, so that this can be run again.
pub async fn delete(site: &Site) -> Result<Vec<String>> {
    let (api, name, variables) = (&site.api, site.name(), &site.variables);
    let volume =
        Some(variables.text("volume")).filter(|volume| !volume.is_empty() || site.job.is_some()).unwrap_or(&name.id);
    let (nodes, mut left) = (api.nodes().await?, Vec::new());
    let kinds: Vec<_> = nodes.iter().flat_map(|node| node.volumes_named(volume)).collect();
    if kinds.contains(&false) || variables.text("volume_type") == "csi" {
        left.push(format!(
            "the volumes {volume}[N], which attache has not made; empty them before another cluster uses them"
        ));
    }
    let has_made_them = !volume.is_empty() && left.is_empty() && (!kinds.is_empty() || site.stored.get().is_some());
    let volumes = if has_made_them { api.volumes(volume).await? } else { Vec::new() };
    for own in &volumes {
        let host = nodes.iter().find(|node| node.id == own.node_id);
        ensure!(
            host.is_none_or(|host| host.is_ready()),
            "Nomad has lost the host of the volume {}, so nothing is deleted. Bring it back, or give the volume up with {}",
            own.name,
            name.command("volume delete", &["-type", "host", "-force", &own.id])
        );
    }
    for own in &volumes {
        api.delete_volume(own, nodes.iter().all(|node| node.id != own.node_id)).await?;
    }
    Needs::of_backup(site, variables).delete(site).await?;
    match variables.text("secrets_from") == "nomad" && variables.text("secrets_path").is_empty() {
        true => Needs::of_cluster(site, variables).delete(site).await?,
        false => left.push("its secrets, which other jobs may read".to_owned()),
    }
    for id in site.backup_job.iter().map(|_| backup_id(&name.id)).chain([name.id.clone()]) {
        api.stop(&id, true).await?;
    }
    let (policy, is_own) = (Policy::of(&name), name.namespace == own_namespace(&name.id));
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
