//! Plain data that every other module speaks in. It does no I/O and imports nothing of ours.

mod ailment;
mod backup;
mod calm;
mod condition;
mod history;
mod identity;
mod job;
mod load;
mod member;
mod name;
mod node;
mod record;
mod record_state;
mod request;
mod risk;
mod setup;
mod shard;
mod silence;
mod sizes;
mod slots;
mod snapshot;
mod spec;
mod spec_state;
mod status;
mod step;
mod storage;
mod trail;

pub use ailment::{Ailment, Flaw, Health, SyncFault};
pub use backup::{Backups, Hold, LastBackup, Restore, Scope, Work, quoted};
pub use calm::Calm;
pub use condition::{Condition, Reason, Severity};
pub use history::{Event, EventOutcome, History};
pub use identity::{Address, AgentId, ClusterName, NodeId, Timestamp};
pub use job::{
    Allocation, AllocationId, AllocationState, Disk, Job, JobName, JobStatus, Order, Relocation, Schedule, Steering,
};
pub use load::Load;
pub use member::{DiskSpace, Member};
pub use name::{NodeName, split_host};
pub use node::{Agents, Candidacy, Flavor, Link, Memory, Node, Peer, Role, Version, View};
pub use record::{Founder, Holding, Phase, Record, Recorded};
pub use record_state::RecordState;
pub use request::{Action, Answer, Pause, Request};
pub use risk::{Risk, RiskName};
pub use setup::{Digest, Right, Setting, Setup, User};
pub use shard::{RecordedShard, ShardId, ShardState, ShardStatus};
pub use silence::{CLOSED_PORT, HostTimeout, Silence, Silences, Testimony};
pub use sizes::{Portion, Sizes, Weight};
pub use slots::{SLOT_COUNT, SlotSet, slot_of};
pub use snapshot::{Absence, Absent, Snapshot, StoredRecord};
pub use spec::{Balance, OnDataLoss, Spec, SpecError, WhenFull, WhenUnlike};
pub use spec_state::{Doubt, SpecState};
pub use status::{AgentStatus, Leader, NodeStatus, Progress, Pulse, Standing, Status};
pub use step::{Backlog, FailoverMode, MoveLimits, Plan, Planned, Purpose, Step, StepKind, Transfer, TransferKind};
pub use storage::{Host, HostId, HostState, Storage, Volume, VolumeName, VolumeState};
pub use trail::Trail;
