//! The leader's status as the commands and the page present it: whether to believe it, grouped by shard, in words.

mod causes;
pub mod findings;
#[cfg(test)]
pub mod samples;
mod shards;
mod skew;
mod words;

use std::sync::Arc;
use std::time::Duration;

pub use causes::{Cause, causes, own_remedy};
use serde::Serialize;
pub use shards::{Layout, Shard};
pub use words::{
    age, backup, bytes, count, counts, duration, exposure, fall, fall_since_backup, fullness, halted, lag, load,
    memory, name, name_of, notes, progress,
};

use crate::consul::Contents;
use crate::model::{Reason, Status, Timestamp, display_as_serialized};
use crate::timing::STALE_AFTER;

/// A status, and whether it still stands. In JSON it is the fields of the status, and `stale`.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub status: Arc<Status>,
    #[serde(skip)]
    pub age: Duration,
    #[serde(serialize_with = "is_some")]
    pub stale: Option<Stale>,
}

/// Why a status may no longer be true.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stale {
    #[error("no agent holds the lock; check that the agents run and reach Consul")]
    NoLeader,
    #[error("the lock is held, but attache/leader cannot be read; run the release that wrote it, or delete the key")]
    UnknownLeader,
    #[error("an earlier leader wrote it, and the present one has written none yet")]
    EarlierLeader,
    #[error("the leader has stopped refreshing it; check the leader's log, and its clock against this machine's")]
    NotRefreshed,
    #[error("the leader has not yet read the latest spec or settings")]
    EarlierSpec,
    #[error("this agent can no longer read it from Consul")]
    Unread,
}

/// The state of the cluster in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Stale,
    /// Some slots are not served, or take no writes.
    Outage,
    Paused,
    Converged,
    Resharding,
    #[serde(rename = "not converged")]
    NotConverged,
}

display_as_serialized!(Verdict);

impl Report {
    /// A status that comes straight from the leader, so that only its age can speak against it.
    pub fn first_hand(status: Arc<Status>, now: Timestamp) -> Self {
        let age = now.since(status.updated_at);
        Self { status, age, stale: (age > STALE_AFTER).then_some(Stale::NotRefreshed) }
    }

    /// The status in Consul, if there is a readable one, held against the lock and the spec beside it.
    pub fn stored(contents: &Contents, now: Timestamp) -> Option<Self> {
        let mut status = contents.status.get()?.clone();
        // A holder of a newer release sees nothing wrong with its own value.
        if let Some(error) = contents.leader.error() {
            status.conditions.push(error.condition());
            status.conditions.sort();
            status.conditions.dedup();
        }
        let spec_index = contents.scaling.as_ref().map_or(0, |entry| entry.modify_index);
        let settings = status.settings_index.zip(contents.settings.as_ref());
        let is_for_earlier_documents =
            status.spec_index != spec_index || settings.is_some_and(|(read, now)| read != now.modify_index);
        let report = Self::first_hand(Arc::new(status), now);
        let stale = match &contents.leader.value {
            Err(_) => Some(Stale::UnknownLeader),
            Ok(None) => Some(Stale::NoLeader),
            Ok(Some(holder)) if holder.agent != report.status.leader.agent => Some(Stale::EarlierLeader),
            Ok(Some(_)) => report.stale.or(is_for_earlier_documents.then_some(Stale::EarlierSpec)),
        };
        Some(Self { stale, ..report })
    }

    /// Its summary says no more than one of its conditions does.
    pub fn repeats_a_condition(&self) -> bool {
        self.status.conditions.iter().any(|condition| self.status.summary.ends_with(&condition.message))
    }

    pub fn verdict(&self) -> Verdict {
        use Reason::*;
        let mut reasons = self.status.conditions.iter().map(|condition| condition.reason);
        let is_down = reasons
            .any(|reason| matches!(reason, SlotsLost | SlotsUnavailable | StalePrimary | NoQuorum | PrimaryDown));
        let blocks =
            |reason: &Reason| self.status.conditions.iter().any(|one| one.reason == *reason && one.is_blocking());
        let mut troubles =
            self.status.nodes.iter().filter(|node| !node.slots.is_empty()).flat_map(|node| &node.troubles);
        let outage = is_down
            || troubles.any(|reason| {
                matches!(reason, CannotPersist | MemoryFull | MinReplicas | WritesPaused) && blocks(reason)
            });
        match &*self.status {
            _ if self.stale.is_some() => Verdict::Stale,
            _ if outage => Verdict::Outage,
            Status { paused: Some(_), .. } => Verdict::Paused,
            Status { converged: true, .. } => Verdict::Converged,
            Status { progress: Some(_), .. } => Verdict::Resharding,
            _ => Verdict::NotConverged,
        }
    }
}

fn is_some<S: serde::Serializer>(stale: &Option<Stale>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bool(stale.is_some())
}

#[cfg(test)]
mod tests {
    use super::samples::{node, status};
    use super::*;
    use crate::consul::{Entry, Stored};
    use crate::model::{AgentId, Leader, Standing};

    #[test]
    fn a_status_stands_only_if_the_locks_holder_wrote_it_lately_for_the_present_spec() {
        let stale = |leader: Option<Leader>, modify_index, age: u64| {
            let scaling = Entry { key: String::new(), value: Vec::new(), create_index: 1, modify_index, session: None };
            let status = Stored { index: 9, value: Ok(Some(status())) };
            let leader = Stored { index: 8, value: Ok(leader) };
            let contents = Contents { leader, scaling: Some(scaling), status, ..Contents::default() };
            Report::stored(&contents, Timestamp(1_000 + age)).unwrap().stale
        };
        let (writer, limit) = (status().leader, STALE_AFTER.as_millis() as u64);
        assert_eq!(stale(Some(writer.clone()), 7, limit), None);
        assert_eq!(stale(Some(writer.clone()), 7, limit + 1), Some(Stale::NotRefreshed));
        assert_eq!(stale(Some(writer.clone()), 8, 0), Some(Stale::EarlierSpec));
        assert_eq!(stale(Some(Leader { agent: AgentId("next".into()), ..writer }), 7, 0), Some(Stale::EarlierLeader));
        assert_eq!(stale(None, 7, 0), Some(Stale::NoLeader));
    }

    #[test]
    fn a_missing_primary_stays_with_its_shard_and_no_node_is_left_out() {
        let nodes = vec![
            node(0, Standing::Replica, Some(5), ""),
            node(1, Standing::Primary, None, ""),
            node(2, Standing::Primary, None, "100-16383"),
            node(3, Standing::Spare, None, ""),
            node(4, Standing::Missing, None, ""),
            node(5, Standing::Missing, None, "0-99"),
            node(6, Standing::Replica, Some(99), ""),
        ];
        let status = Status { nodes, ..status() };
        let Layout { shards, outside } = Layout::of(&status);
        let indexes =
            |nodes: &[&crate::model::NodeStatus]| nodes.iter().filter_map(|node| node.index).collect::<Vec<_>>();
        let shards: Vec<_> = shards.iter().map(|shard| (&*shard.label, indexes(&shard.nodes))).collect();
        assert_eq!(shards, [("new", vec![5, 0]), ("new", vec![1]), ("new", vec![2]), ("new", vec![6])]);
        assert_eq!(indexes(&outside), [3, 4]);
    }
}
