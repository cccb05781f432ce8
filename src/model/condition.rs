//! Named reasons why the cluster is not as wished, each with its remedy.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::text::display_as_serialized;

/// Why the cluster is not as wished. The names are public: they appear in JSON and as a metric label.
///
/// The gravest come first. Those up to `TooFewNodes` are logged at once, and the rest only if they last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    /// No copy of some slots is left; only the operator's word gives them a new owner.
    SlotsLost,
    /// No copy of some slots answers, but one may yet return.
    SlotsUnavailable,
    /// A shard's latest keys are only in a volume on which Nomad does not start it.
    VolumeAwaited,
    /// A primary is down, and an earlier or rival one serves its slots with other data.
    StalePrimary,
    /// A primary is down, and too few primaries are left, or known to its replica, to elect that one.
    NoQuorum,
    /// A primary is down, and a replica has not taken over yet.
    PrimaryDown,
    /// Under `host-timeout`, a primary's agent holds its writes, since it may have been replaced.
    CutOff,
    ConsulUnreachable,
    ConsulDenied,
    ConsulDatacenter,
    ConsulTls,
    /// One of attache's own keys is corrupt or from a newer release.
    UnreadableValue,
    SpecMissing,
    SpecInvalid,
    /// Consul was restored, and the spec that it now holds would shrink the cluster.
    SpecRewound,
    /// The `settings` document has a mistake, or a node has refused it.
    SettingsInvalid,
    /// An edit of the users has changed nothing.
    UsersInvalid,
    RedisUnreachable,
    RedisTls,
    RedisAuth,
    RedisPermission,
    ClusterModeOff,
    /// A member's node holds keys or belongs to another cluster.
    NodeRefused,
    /// Two running servers have one node ID.
    DuplicateNode,
    /// Agents of two clusters are connected to the same nodes.
    OtherCluster,
    /// There is no record, and the members do not form exactly one whole cluster.
    SeveralClusters,
    /// A node cannot write to its disk. It blocks if a primary refuses writes for that.
    CannotPersist,
    /// A primary refuses writes, because it is at `maxmemory` and can evict nothing.
    MemoryFull,
    /// A node's `maxmemory` is below what its shard holds.
    MaxmemoryTooLow,
    /// A primary refuses writes, because of `min-replicas-to-write`.
    MinReplicas,
    /// A primary has been keeping its writers waiting for seconds.
    WritesPaused,
    /// A node turns clients away, or closes them.
    ClientsRefused,
    /// A script or a module keeps a node from answering.
    NodeBusy,
    NodeLoading,
    /// A replica will not get in sync by waiting.
    SyncFailing,
    /// The shards do not have the same function libraries.
    LibrariesDiffer,
    /// The nodes do not have the same users, modules, search indexes or settings.
    NodesDiffer,
    /// The data would not fit the `maxmemory` of the nodes that are to hold it.
    WouldNotFit,
    /// Data would have to flow to an older server.
    VersionOrder,
    MoveFailed,
    StepFailed,
    /// A move or another step makes no progress.
    Stalled,
    Paused,
    /// A restore has begun and not ended.
    RestoreUnfinished,
    /// A change waits for a backup or a restore.
    HeldForBackup,
    /// The Go tool's lock is taken.
    LockHeld,
    TooFewNodes,
    /// A node of the cluster does not answer, and cannot be forgotten yet.
    NodeMissing,
    NodeLeaving,
    /// Slots are marked as migrating or importing, and no move is under way.
    SlotsOpen,
    /// The nodes' views of the cluster differ.
    Disagreement,
    /// A node's `cluster_state` is not ok.
    ClusterDown,
    /// A replica is not in sync.
    Syncing,
    ReplicasMissing,
    /// A node lacks the present settings, users or certificate.
    NodeBehind,
    /// Moves wait until the leader has measured the slots.
    Measuring,
    /// A node runs without an agent.
    NoAgent,
    /// Copies of one shard share a host or a zone.
    SharedLocation,
    /// One host or zone has half the primaries or more.
    CrowdedPrimaries,
    /// Some host has at least two allocations more than another.
    UnevenHosts,
    /// Nomad has not started all the allocations that the job asks for.
    AllocationPending,
    /// The job's count is not the spec's total, and Nomad will not change it now.
    DeploymentRunning,
    NomadUnreachable,
    NomadDenied,
    /// A reason that a newer release added.
    #[serde(other)]
    #[value(skip)]
    Unknown,
}

impl Reason {
    /// Every reason that this release raises, the gravest first.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::value_variants().iter().copied()
    }

    /// A condition that keeps the cluster from being converged.
    pub fn blocks(self, message: impl Into<String>, remedy: impl Into<String>) -> Condition {
        Condition { severity: Severity::Blocking, reason: self, message: message.into(), remedy: remedy.into() }
    }

    /// A condition that a converged cluster may have.
    pub fn warns(self, message: impl Into<String>, remedy: impl Into<String>) -> Condition {
        Condition { severity: Severity::Warning, ..self.blocks(message, remedy) }
    }
}

display_as_serialized!(Reason);

/// Whether a condition keeps the cluster from being converged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    Blocking,
    Warning,
}

/// One thing that is not as wished. Conditions sort with the gravest first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error)]
#[error("{} {remedy}.", self.sentence())]
pub struct Condition {
    pub severity: Severity,
    pub reason: Reason,
    /// The thing and the cause, without a full stop. It holds no clock, so it stays equal while the cause does.
    pub message: String,
    /// What to do, without a full stop.
    pub remedy: String,
}

impl Condition {
    /// Some node's `cluster_state` is not ok.
    pub fn cluster_down(message: impl Into<String>) -> Self {
        Reason::ClusterDown.blocks(message, "Redis reports ok again within 5 s of reaching most primaries, and under `cluster-require-full-coverage yes` one for every slot")
    }

    /// The message with a full stop, unless it ends in a question.
    pub fn sentence(&self) -> String {
        format!("{}{}", self.message, if self.message.ends_with('?') { "" } else { "." })
    }

    /// This condition, and for a node that loads the same as `redis-unreachable`, which alerts may rely on.
    pub fn under_each_name(self) -> impl Iterator<Item = Self> {
        let other =
            (self.reason == Reason::NodeLoading).then(|| Self { reason: Reason::RedisUnreachable, ..self.clone() });
        [self].into_iter().chain(other)
    }

    pub fn is_blocking(&self) -> bool {
        self.severity == Severity::Blocking
    }
}
