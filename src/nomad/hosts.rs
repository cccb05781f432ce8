//! Nomad's clients, and the job's dynamic host volumes on them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use reqwest::Method;
use serde::Deserialize;

use super::api::{Api, Error, found};
use super::listed::{ClientStatus, ListedAllocation};
use crate::model::{Host, HostId, HostState, Volume, VolumeState};

/// The plug-in that every client has from Nomad 1.10 on. Volumes of any other are the operator's.
pub(super) const PLUGIN: &str = "mkdir";
/// How many clients or jobs are asked about at once.
pub(super) const AT_ONCE: usize = 8;
/// Nomad places an allocation within a second of its volume being ready, if the host has room.
const PLACED_WITHIN: Duration = Duration::from_secs(15);
/// A client announces a volume within 10 s of making it.
const READY_WITHIN: Duration = Duration::from_secs(60);

/// A client, as it is listed.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Node {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    #[serde(default)]
    pub address: String,
    pub(super) datacenter: String,
    pub(super) node_pool: Option<String>,
    status: String,
    scheduling_eligibility: String,
    #[serde(default)]
    pub(super) drain: bool,
    modify_index: u64,
    drivers: Option<BTreeMap<String, Driver>>,
    host_volumes: Option<BTreeMap<String, Mount>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Driver {
    healthy: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Mount {
    path: PathBuf,
    /// Empty for a volume of the client's configuration.
    #[serde(rename = "ID", default)]
    id: String,
}

impl Node {
    pub fn is_ready(&self) -> bool {
        self.status == "ready"
    }

    pub fn is_eligible(&self) -> bool {
        self.scheduling_eligibility == "eligible"
    }

    pub fn has_driver(&self, name: &str) -> bool {
        self.drivers.iter().flatten().any(|(own, driver)| own == name && driver.healthy)
    }

    pub(super) fn path_of(&self, volume: &str) -> Option<PathBuf> {
        Some(self.host_volumes.as_ref()?.get(volume)?.path.clone())
    }

    /// For each of its volumes named `<name>[N]`, whether that is dynamic.
    pub fn volumes_named<'n>(&'n self, name: &'n str) -> impl Iterator<Item = bool> + 'n {
        let own = self.host_volumes.iter().flatten().filter(move |(volume, _)| index_in(volume, name).is_some());
        own.map(|(_, mount)| !mount.id.is_empty())
    }
}

fn index_in(volume: &str, name: &str) -> Option<u32> {
    volume.strip_prefix(name)?.strip_prefix('[')?.strip_suffix(']')?.parse().ok()
}

/// What only a client's own page tells.
#[derive(Clone)]
pub struct NodeDetails {
    pub zone: Option<String>,
    pub consul_version: Option<String>,
    pub makes_volumes: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NodeReply {
    attributes: BTreeMap<String, String>,
    meta: Option<BTreeMap<String, String>>,
}

/// Remembers the clients' details, since each costs a request, and which have failed to make or delete a volume.
#[derive(Default)]
pub struct Fleet(Mutex<Memory>);

#[derive(Default)]
struct Memory {
    /// With the client's index, and the key of the zone, for which they hold.
    details: BTreeMap<String, ((u64, String), NodeDetails)>,
    setbacks: BTreeMap<HostId, u32>,
    /// Since when each volume has been free while Nomad has looked for a client, and none has been pending.
    waiting: BTreeMap<String, Instant>,
    pending: BTreeMap<String, Instant>,
}

impl Fleet {
    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn blame(&self, host: &HostId) {
        *self.memory().setbacks.entry(host.clone()).or_default() += 1;
    }

    /// Marks the volumes that have had time to become ready, or to get their allocation. Only time tells: Nomad does not
    /// say which index it failed on, nor note a failure that repeats.
    pub(super) fn note_passed_over(&self, volumes: &mut [Volume], is_blocked: bool) {
        let (mut memory, now) = (self.memory(), Instant::now());
        let earlier = std::mem::take(&mut memory.pending);
        for volume in volumes.iter_mut().filter(|volume| volume.state == VolumeState::Pending) {
            let since = earlier.get(&volume.id).copied().unwrap_or(now);
            volume.state = if now - since >= READY_WITHIN { VolumeState::PassedOver } else { VolumeState::Pending };
            memory.pending.insert(volume.id.clone(), since);
        }
        let earlier = std::mem::take(&mut memory.waiting);
        let is_settling = volumes.iter().any(|volume| volume.state == VolumeState::Pending);
        for volume in volumes.iter_mut().filter(|volume| is_blocked && volume.state == VolumeState::Free) {
            let since = earlier.get(&volume.id).copied().unwrap_or(now);
            let is_passed_over = now - since >= PLACED_WITHIN;
            volume.state = if is_passed_over { VolumeState::PassedOver } else { VolumeState::Free };
            memory.waiting.insert(volume.id.clone(), if is_settling && !is_passed_over { now } else { since });
        }
    }

    /// In the order of `nodes`.
    pub async fn details(&self, api: &Api, nodes: &[&Node], zone_key: &str) -> Result<Vec<NodeDetails>, Error> {
        let read = async |node: &&Node| {
            let version = (node.modify_index, zone_key.to_owned());
            if let Some((_, known)) = self.memory().details.get(&node.id).filter(|(known, _)| *known == version) {
                return Ok(known.clone());
            }
            let NodeReply { mut attributes, meta } = api.get(&["node", &node.id]).await?;
            let details = NodeDetails {
                zone: meta.and_then(|mut meta| meta.remove(zone_key)),
                consul_version: attributes.remove("consul.version"),
                makes_volumes: attributes.contains_key(&format!("plugins.host_volume.{PLUGIN}.version")),
            };
            self.memory().details.insert(node.id.clone(), (version, details.clone()));
            Ok(details)
        };
        let all = futures::stream::iter(nodes).map(read).buffered(AT_ONCE).try_collect().await;
        self.memory().details.retain(|id, _| nodes.iter().any(|node| node.id == *id));
        all
    }

    /// Those of the `open` clients that can have the job's volumes, and every client that has one.
    pub(super) async fn hosts(
        &self,
        api: &Api,
        (all, open): (&[Node], &[&Node]),
        volumes: &[ListedVolume],
        zone_key: &str,
    ) -> Result<Vec<Host>, Error> {
        let details = self.details(api, open, zone_key).await?;
        let fit = std::iter::zip(open, details).filter(|(_, own)| own.makes_volumes && own.consul_version.is_some());
        let mut zones: BTreeMap<_, _> = fit.map(|(node, details)| (&node.id, details.zone)).collect();
        let host = |node: &Node| {
            let (zone, id) = (zones.remove(&node.id), HostId(node.id.clone()));
            let state = match zone {
                Some(_) => HostState::Open,
                None if volumes.iter().all(|volume| volume.node_id != node.id) => return None,
                None if node.is_ready() => HostState::Closed,
                None => HostState::Lost,
            };
            let setbacks = self.memory().setbacks.get(&id).copied().unwrap_or(0);
            Some(Host { id, name: node.name.clone(), zone: zone.flatten(), state, setbacks })
        };
        Ok(all.iter().filter_map(host).collect())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ListedVolume {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    #[serde(rename = "PluginID")]
    plugin_id: String,
    #[serde(rename = "NodeID")]
    pub node_id: String,
    state: String,
    create_index: u64,
}

impl ListedVolume {
    pub(super) fn describe(&self, name: &str, allocations: &[ListedAllocation]) -> Option<Volume> {
        let index = index_in(&self.name, name)?;
        let on_it = || allocations.iter().filter(|one| one.node_id == self.node_id && one.index() == Some(index));
        let state = if on_it().any(|one| one.is_live() && one.is_wanted()) {
            VolumeState::InUse
        } else if on_it().any(|one| one.is_live() || one.client_status == ClientStatus::Unknown) {
            VolumeState::Held
        } else if self.state == "pending" {
            VolumeState::Pending
        } else if self.state != "ready" {
            VolumeState::PassedOver
        } else {
            VolumeState::Free
        };
        Some(Volume {
            id: self.id.clone(),
            index,
            host: HostId(self.node_id.clone()),
            age_order: self.create_index,
            state,
        })
    }
}

impl Api {
    pub async fn nodes(&self) -> Result<Vec<Node>, Error> {
        self.get(&["nodes"]).await
    }

    /// The volumes named `<name>[N]` that attache can have made.
    pub async fn volumes(&self, name: &str) -> Result<Vec<ListedVolume>, Error> {
        let request = self.request(Method::GET, &["volumes"]).query(&[("type", "host")]);
        let volumes: Option<Vec<ListedVolume>> = self.json(request, "list the host volumes").await?;
        let is_ours = |volume: &ListedVolume| volume.plugin_id == PLUGIN && index_in(&volume.name, name).is_some();
        Ok(volumes.into_iter().flatten().filter(is_ours).collect())
    }

    /// Deletes a volume with its files. Of a lost host's, `force` removes only Nomad's entry.
    pub async fn delete_volume(&self, volume: &ListedVolume, force: bool) -> Result<(), Error> {
        let request = self.request(Method::DELETE, &["volume", "host", &volume.id]).query(&[("force", force)]);
        found(self.send(request, &format!("delete the volume {}", volume.name)).await).map(drop)
    }
}
