//! Notices steps that are planned again and again and get nowhere, so that they are named and the planner tries others.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::model::{Condition, NodeId, Planned, Reason, Snapshot, Step};

/// Longer than gossip takes at Redis's default node timeout.
const STALLED_AFTER: Duration = Duration::from_secs(15);
/// How long a way is tried before the next, and how long a setback counts.
const NEXT_WAY_AFTER: Duration = Duration::from_secs(5);
const REMEMBERED: Duration = Duration::from_secs(60);

/// What a step is meant to bring about. Steps with one goal are ways to it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Goal {
    Known(NodeId),
    Succeeded(NodeId),
    Done(Step),
}

struct OpenGoal {
    since: Instant,
    way_since: Instant,
    condition: Option<Condition>,
}

#[derive(Default)]
pub struct Stalls {
    open_goals: BTreeMap<Goal, OpenGoal>,
    setbacks: BTreeMap<NodeId, (u32, Instant)>,
}

impl Stalls {
    /// Takes in one plan's steps. A move watches its own progress.
    pub fn see(&mut self, steps: &[Planned], snapshot: &Snapshot) {
        let (now, mut before) = (Instant::now(), std::mem::take(&mut self.open_goals));
        self.setbacks.retain(|_, (_, at)| now - *at < REMEMBERED);
        for step in steps.iter().map(|planned| &planned.step) {
            let (goal, means) = match *step {
                Step::Move(_) | Step::Halt { .. } => continue,
                Step::Meet { from, to } => (Goal::Known(to), Some(from)),
                Step::Promote { from, to, .. } => (Goal::Succeeded(from), Some(to)),
                _ => (Goal::Done(step.clone()), None),
            };
            if self.open_goals.contains_key(&goal) {
                continue;
            }
            let mut open = before.remove(&goal).unwrap_or(OpenGoal { since: now, way_since: now, condition: None });
            if now - open.since >= STALLED_AFTER && now - open.way_since >= NEXT_WAY_AFTER {
                open.way_since = now;
                open.condition.get_or_insert_with(|| condition(step, snapshot));
                means.into_iter().for_each(|node| self.set_back(node));
            }
            self.open_goals.insert(goal, open);
        }
    }

    pub fn set_back(&mut self, node: NodeId) {
        let count = self.setbacks.get(&node).map_or(0, |(count, _)| *count);
        self.setbacks.insert(node, (count.saturating_add(1), Instant::now()));
    }

    pub fn setbacks(&self) -> BTreeMap<NodeId, u32> {
        self.setbacks.iter().map(|(node, (count, _))| (*node, *count)).collect()
    }

    pub fn conditions(&self) -> impl Iterator<Item = Condition> + '_ {
        self.open_goals.values().filter_map(|open| open.condition.clone())
    }
}

fn condition(step: &Step, snapshot: &Snapshot) -> Condition {
    let remedy = match step {
        Step::Meet { .. } => {
            "Other nodes try in turn. Check that the nodes reach each other's bus ports, at the addresses that they \
             announce, and that all have the same tls-cluster"
        }
        Step::Promote { .. } => "Other replicas are tried in turn. Read the logs of the shard's nodes",
        _ => "It is tried again. Read that node's log, and check that nothing else manages the cluster",
    };
    let what = step.describe(|node| snapshot.name(node));
    Reason::Stalled.blocks(format!("{} s of trying to {what} have had no effect", STALLED_AFTER.as_secs()), remedy)
}
