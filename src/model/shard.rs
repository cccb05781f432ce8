//! A shard's name, and what is remembered and reported of it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::text::{display_as_serialized, serialize_as_displayed};
use super::{NodeId, SlotSet};

/// A shard's name for as long as it has slots: A, B, … Z, AA. It is in letters so that it is not taken for an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShardId(pub u32);

impl fmt::Display for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(front) = (self.0 / 26).checked_sub(1) {
            Self(front).fmt(f)?;
        }
        write!(f, "{}", char::from(b'A' + (self.0 % 26) as u8))
    }
}

impl FromStr for ShardId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !(1..=6).contains(&text.len()) || !text.bytes().all(|letter| letter.is_ascii_uppercase()) {
            return Err("a shard's name is up to six capital letters".to_owned());
        }
        Ok(Self(text.bytes().fold(0, |number, letter| number * 26 + u32::from(letter - b'A') + 1) - 1))
    }
}

serialize_as_displayed!(ShardId);

/// What the record remembers of a shard. Its members name it in their own entries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordedShard {
    /// The slots of a running move stay with its source until it ends.
    pub slots: SlotSet,
    /// Written after the fact, since elections use no Consul.
    pub primary: NodeId,
    /// That primary's configuration epoch. A claimant with a lower one lacks writes.
    pub epoch: u64,
    /// Those of `slots` whose keys the primary has from its predecessor, and which it does not claim yet.
    #[serde(default, skip_serializing_if = "SlotSet::is_empty")]
    pub inherited: SlotSet,
    /// Slots of other shards of which it may have old keys, since its primary was promoted after it had missed their
    /// move. Were such a slot moved back, the keys that have been deleted since would return.
    #[serde(default, skip_serializing_if = "SlotSet::is_empty")]
    pub old_copies: SlotSet,
    /// That of the last primary that had room for its data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_limit: Option<MemoryLimit>,
}

impl RecordedShard {
    /// A shard of which only the primary is known.
    pub fn of(primary: NodeId) -> Self {
        let (slots, epoch, inherited, old_copies, memory_limit) = Default::default();
        Self { slots, primary, epoch, inherited, old_copies, memory_limit }
    }
}

/// One server process's `maxmemory`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryLimit {
    /// `None` is no limit.
    pub bytes: Option<u64>,
    pub run_id: String,
}

/// Whether a shard's latest data is being served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ShardState {
    /// Its primary answers.
    Serving,
    /// Its primary does not answer, and a replica with data does.
    Headless,
    /// Its slots are served without its latest data: by an earlier or rival primary, or by one that has started again.
    Stale,
    /// No node with its data answers.
    Lost,
    /// A state that a newer release added.
    #[serde(other)]
    Unknown,
}

display_as_serialized!(ShardState);

/// One shard in the status.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardStatus {
    pub name: ShardId,
    pub state: ShardState,
    pub slots: SlotSet,
    /// Its latest primary, whether or not that answers.
    pub primary: NodeId,
    pub epoch: u64,
    /// The replica that would be promoted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub successor: Option<NodeId>,
}

#[cfg(test)]
mod tests {
    use super::ShardId;

    #[test]
    fn names_run_like_the_columns_of_a_spreadsheet() {
        for (number, name) in [(0, "A"), (25, "Z"), (26, "AA"), (701, "ZZ"), (702, "AAA")] {
            assert_eq!((ShardId(number).to_string().as_str(), name.parse()), (name, Ok(ShardId(number))));
        }
        assert!(["", "a", "A1", "ZZZZZZZ"].iter().all(|name| name.parse::<ShardId>().is_err()));
    }
}
