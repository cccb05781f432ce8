//! Notices that somebody else is moving slots, as `redis-cli --cluster reshard` does.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::model::{Node, NodeId, Record, SlotSet, Snapshot};

/// A move that has shown no progress for so long has ended, or was interrupted.
const OVER_AFTER: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct MovesByHand {
    last: Option<Look>,
    progress_at: Option<Instant>,
}

struct Look {
    /// Those of the moves that attache runs or has recorded.
    own: SlotSet,
    marked: SlotSet,
    primaries: BTreeMap<NodeId, Primary>,
}

struct Primary {
    run_id: String,
    slots: SlotSet,
    marked: SlotSet,
    /// `None` while attache itself sends it keys.
    keys_received: Option<u64>,
}

impl MovesByHand {
    /// Takes in a snapshot, and tells whether such a move is under way.
    pub fn see(&mut self, snapshot: &Snapshot) -> bool {
        let now = Look::of(snapshot);
        let has_progressed = match &self.last {
            Some(last) => now.has_progressed_since(last),
            None => !now.marked.minus(&now.own).is_empty(),
        };
        self.progress_at = has_progressed.then(Instant::now).or(self.progress_at);
        self.last = Some(now);
        self.progress_at.is_some_and(|at| at.elapsed() < OVER_AFTER)
    }
}

impl Look {
    fn of(snapshot: &Snapshot) -> Self {
        let recorded: Vec<_> = snapshot.record.get().into_iter().flat_map(Record::transfers).collect();
        let primary = |node: &Node| {
            let is_an_end = snapshot.moving.iter().any(|transfer| transfer.other_end(node.id).is_some());
            let (run_id, keys_received) = (node.health.run_id.clone(), (!is_an_end).then_some(node.keys_received));
            (node.id, Primary { run_id, slots: node.slots.clone(), marked: node.open_slots(), keys_received })
        };
        let primaries: BTreeMap<_, _> = snapshot.nodes.values().filter(|node| node.is_primary()).map(primary).collect();
        Self {
            own: snapshot.moving.iter().chain(&recorded).map(|transfer| &transfer.slots).collect(),
            marked: primaries.values().map(|primary| &primary.marked).collect(),
            primaries,
        }
    }

    /// A restart and a failover change marks and owners too, so only the primaries that both looks show are compared.
    fn has_progressed_since(&self, last: &Self) -> bool {
        let both = self.primaries.iter().filter_map(|(id, now)| Some((last.primaries.get(id)?, now)));
        let both: Vec<_> = both.filter(|(before, now)| before.run_id == now.run_id).collect();
        let (own, owned) = (self.own.union(&last.own), both.iter().map(|(before, _)| &before.slots).collect());
        both.iter().any(|(before, now)| {
            let (opened, taken) = (now.marked.minus(&last.marked), now.slots.minus(&before.slots).intersect(&owned));
            let has_received =
                now.keys_received.zip(before.keys_received).is_some_and(|(now, before)| before > 0 && now > before);
            has_received || !opened.union(&taken).minus(&own).is_empty()
        })
    }
}
