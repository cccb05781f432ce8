//! How many keys each shard has, and when a later count is a steep fall from an earlier one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One shard with fewer keys than this halves by chance.
const TELLING: u64 = 20;

/// The counts of all shards, by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Census(BTreeMap<String, Count>);

/// One shard's count. It is stored as three numbers, since the status has little room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(usize, u64, u64)", into = "(usize, u64, u64)")]
pub struct Count {
    pub slots: usize,
    pub keys: u64,
    /// How many of the keys expire.
    pub volatile_keys: u64,
}

/// A steep fall in keys.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fall {
    /// `None` if it is the whole cluster's.
    pub shard: Option<String>,
    pub from: u64,
    pub to: u64,
}

impl Count {
    /// Whether so many keys are at most half of those that last, and a tenth of those that expire.
    fn has_fallen_to(self, keys: u64) -> bool {
        let lasting = self.keys.saturating_sub(self.volatile_keys);
        self.keys > 0 && keys <= (lasting / 2).saturating_add(self.volatile_keys / 10)
    }
}

impl Census {
    fn total(&self) -> Count {
        self.0.values().fold(Count::default(), |sum, count| Count {
            slots: sum.slots.saturating_add(count.slots),
            keys: sum.keys.saturating_add(count.keys),
            volatile_keys: sum.volatile_keys.saturating_add(count.volatile_keys),
        })
    }

    /// The fall to `later`, if it is steep: in the whole cluster, or in one shard that has not given slots away.
    pub fn fall_to(&self, later: &Self) -> Option<Fall> {
        let (total, to) = (self.total(), later.total().keys);
        if total.has_fallen_to(to) {
            return Some(Fall { shard: None, from: total.keys, to });
        }
        self.0.iter().filter(|(_, count)| count.keys >= TELLING).find_map(|(name, count)| {
            let to = later.0.get(name).filter(|later| later.slots >= count.slots)?.keys;
            // Keys that other shards have gained have only moved.
            let is_gone = later.total().keys < total.keys || to == 0;
            (count.has_fallen_to(to) && is_gone).then(|| Fall { shard: Some(name.clone()), from: count.keys, to })
        })
    }
}

impl FromIterator<(String, Count)> for Census {
    fn from_iter<I: IntoIterator<Item = (String, Count)>>(counts: I) -> Self {
        Self(counts.into_iter().collect())
    }
}

impl From<(usize, u64, u64)> for Count {
    fn from((slots, keys, volatile_keys): (usize, u64, u64)) -> Self {
        Self { slots, keys, volatile_keys }
    }
}

impl From<Count> for (usize, u64, u64) {
    fn from(Count { slots, keys, volatile_keys }: Count) -> Self {
        (slots, keys, volatile_keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn census(shards: &[(usize, u64, u64)]) -> Census {
        ["A", "B", "C", "D"].into_iter().map(String::from).zip(shards.iter().copied().map(Count::from)).collect()
    }

    #[test]
    fn a_wipe_of_the_cluster_or_of_one_shard_is_steep_and_resharding_or_expiry_is_not() {
        let before = census(&[(100, 900, 0); 3]);
        let fall = |later: &[_]| before.fall_to(&census(later));
        assert_eq!(fall(&[(100, 1, 0); 3]), Some(Fall { shard: None, from: 2_700, to: 3 }));
        assert_eq!(
            fall(&[(100, 900, 0), (100, 5, 0), (100, 950, 0)]),
            Some(Fall { shard: Some("B".into()), from: 900, to: 5 })
        );
        assert_eq!(fall(&[(100, 600, 0); 3]), None);
        assert_eq!(fall(&[(40, 300, 0), (40, 300, 0), (40, 300, 0), (180, 1_700, 0)]), None);

        let cache = census(&[(300, 1_000, 1_000)]);
        assert_eq!(cache.fall_to(&census(&[(300, 200, 200)])), None);
        assert!(cache.fall_to(&census(&[(300, 0, 0)])).is_some());
        assert_eq!(Census::default().fall_to(&census(&[(300, 0, 0)])), None);
    }
}
