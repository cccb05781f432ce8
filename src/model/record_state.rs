//! Which record to believe when Consul has lost it, or has brought back an older one.

use std::sync::Arc;

use super::{Record, StoredRecord};

/// What an agent believes about the record, after all that it has read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RecordState {
    /// The newest that it has seen.
    newest: Option<Arc<Record>>,
    /// The `ModifyIndex` at which it saw that.
    seen_at: u64,
    /// The key's `ModifyIndex` at the last read, if that found an older record; 0 if it found none.
    outdated_at: Option<u64>,
}

impl RecordState {
    /// Takes in one read of the key: its `ModifyIndex` and value, or `None` when it is missing.
    pub fn read(&mut self, entry: Option<(u64, &Record)>) {
        let Some((index, stored)) = entry else { return self.outdated_at = Some(0) };
        let generation = stored.generation;
        let is_outdated = self.newest.as_ref().is_some_and(|newest| {
            let is_same_cluster =
                newest.identity == stored.identity || stored.nodes.keys().any(|id| newest.nodes.contains_key(id));
            let is_rewound = index < self.seen_at;
            generation < newest.generation && (is_rewound || is_same_cluster)
        });
        self.outdated_at = is_outdated.then_some(index);
        let is_known = self.seen_at == index && self.get().is_some_and(|newest| newest.generation == generation);
        if is_outdated {
            self.keep_resets_of(stored);
        } else if !is_known {
            (self.newest, self.seen_at) = (Some(Arc::new(stored.clone())), index);
        }
    }

    /// A leader that knew no better may have reset nodes by the older record, and nothing else tells of their disks.
    /// Only those that it has just noted are kept: any other may have been dropped since, for a loss.
    fn keep_resets_of(&mut self, older: &Record) {
        let newest = self.newest.as_mut().filter(|newest| newest.last_loss == older.last_loss);
        let Some(known) = newest.and_then(|newest| Arc::make_mut(newest).old_disks.as_mut()) else { return };
        for reset in older.old_disks.iter().flat_map(|disks| &disks.resets).filter(|reset| reset.node.is_none()) {
            if known.resets.iter().all(|own| (own.was, &own.address) != (reset.was, &reset.address)) {
                known.resets.push(reset.clone());
            }
        }
    }

    pub fn get(&self) -> Option<&Record> {
        self.newest.as_deref()
    }

    /// Consul has answered at least once.
    pub fn is_read(&self) -> bool {
        *self != Self::default()
    }

    /// The record to write back, and the `ModifyIndex` of the older one that Consul has in its place.
    pub fn rewound(&self) -> Option<(&Record, u64)> {
        self.get().zip(self.outdated_at.filter(|index| *index != 0))
    }

    /// The record to plan by.
    pub fn stored(&self) -> StoredRecord {
        match (self.get().cloned(), self.outdated_at) {
            (None, _) => StoredRecord::None,
            (Some(record), None) => StoredRecord::Present(record),
            (Some(record), Some(_)) => StoredRecord::Remembered(record),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{NodeId, Phase, Reset};

    /// The generation that is believed after reading each index, identity and generation in turn.
    fn believed(reads: &[(u64, u8, u64)]) -> (u64, Option<u64>) {
        let mut state = RecordState::default();
        for &(index, identity, generation) in reads {
            state.read(Some((index, &Record { generation, ..Record::new(NodeId([identity; 20]), Phase::Formed) })));
        }
        (state.get().unwrap().generation, state.rewound().map(|(_, index)| index))
    }

    #[test]
    fn a_restore_rewinds_nothing_even_after_a_leader_has_built_on_it() {
        assert_eq!(believed(&[(90, 1, 9), (30, 1, 3)]), (9, Some(30)));
        assert_eq!(believed(&[(90, 1, 9), (30, 1, 3), (95, 1, 4)]), (9, Some(95)));
        assert_eq!(believed(&[(90, 1, 9), (30, 2, 3)]), (9, Some(30)));
        assert_eq!(believed(&[(90, 1, 9), (30, 1, 3), (96, 1, 9)]), (9, None));
    }

    #[test]
    fn a_reset_that_a_leader_noted_in_an_older_record_is_written_back_with_the_newer_one() {
        let record = |generation| Record { generation, ..Record::new(NodeId([1; 20]), Phase::Formed) };
        let (mut state, mut older) = (RecordState::default(), record(4));
        let reset = Reset { host: "a".into(), index: Some(5), address: None, was: Some(NodeId([5; 20])), node: None };
        older.old_disks.as_mut().unwrap().resets.push(reset);
        for entry in [(90, &record(9)), (95, &older), (95, &older)] {
            state.read(Some(entry));
        }
        assert_eq!(state.rewound(), Some((&Record { generation: 9, ..older.clone() }, 95)));

        let after_a_loss = Record { last_loss: Some(NodeId([2; 20])), ..record(10) };
        for entry in [(96, &after_a_loss), (30, &older)] {
            state.read(Some(entry));
        }
        assert_eq!(state.rewound(), Some((&after_a_loss, 30)));
    }

    #[test]
    fn a_cluster_that_was_formed_anew_replaces_the_old_one() {
        assert_eq!(believed(&[(90, 1, 9), (95, 2, 1)]), (1, None));
    }
}
