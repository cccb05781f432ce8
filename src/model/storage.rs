//! The volumes that attache makes for a job, one for each allocation index, and the hosts that can have them.

use std::fmt;

/// The scheduler's ID for a host. Two hosts can have one name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostId(pub String);

/// A job's volumes, and where further ones can go.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Storage {
    /// Index N runs on a volume named `<name>[N]`.
    pub name: String,
    /// Those that are open to the job, and those that have one of its volumes.
    pub hosts: Vec<Host>,
    /// Several can have one index, each on another host. Nomad then takes any of them.
    pub volumes: Vec<Volume>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    pub id: HostId,
    pub name: String,
    pub zone: Option<String>,
    pub state: HostState,
    /// How often it has failed to make a volume. Where there is a choice, others go first.
    pub setbacks: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostState {
    /// It takes new allocations of the job.
    Open,
    /// It answers, but is drained, ineligible, or not fit for the job.
    Closed,
    /// Nomad does not hear from it.
    Lost,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub id: String,
    pub index: u32,
    pub host: HostId,
    /// Higher for one that was made later.
    pub age_order: u64,
    pub state: VolumeState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VolumeState {
    /// Its host has not announced it yet.
    Pending,
    Free,
    /// Its host cannot provide it; or it has been free for a while, though Nomad is looking for a host.
    PassedOver,
    /// An allocation is starting or running on it, and is to stay.
    InUse,
    /// Its allocation is stopping, or may still run on a lost host.
    Held,
}

/// A volume's name and the name of its host, as a message has them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeName {
    pub volume: String,
    pub host: String,
}

impl fmt::Display for VolumeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the volume {} on {}", self.volume, self.host)
    }
}

impl Storage {
    pub fn host(&self, id: &HostId) -> Option<&Host> {
        self.hosts.iter().find(|host| host.id == *id)
    }

    /// A host that Nomad no longer lists is lost.
    pub fn host_state(&self, volume: &Volume) -> HostState {
        self.host(&volume.host).map_or(HostState::Lost, |host| host.state)
    }

    pub fn of_index(&self, index: u32) -> impl Iterator<Item = &Volume> {
        self.volumes.iter().filter(move |volume| volume.index == index)
    }

    pub fn name_of(&self, index: u32, host: &HostId) -> VolumeName {
        let host = self.host(host).map_or_else(|| format!("the host {:.8}", host.0), |host| host.name.clone());
        VolumeName { volume: format!("{}[{index}]", self.name), host }
    }
}
