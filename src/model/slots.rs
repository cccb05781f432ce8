//! Sets of hash slots, kept as ranges.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use smallvec::{SmallVec, smallvec};

use super::text::serialize_as_displayed;

/// How many hash slots a cluster has.
pub const SLOT_COUNT: usize = 16_384;
const LAST_SLOT: u16 = SLOT_COUNT as u16 - 1;

/// The slot of a key: by its hash tag, if it has one.
pub fn slot_of(key: &[u8]) -> u16 {
    let after_brace = key.splitn(2, |byte| *byte == b'{').nth(1).filter(|rest| rest.contains(&b'}'));
    let tag = after_brace.and_then(|rest| rest.split(|byte| *byte == b'}').next()).filter(|tag| !tag.is_empty());
    crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(key)) & LAST_SLOT
}

/// A set of slots, written as `0-99,200`.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SlotSet {
    /// Inclusive and ascending, with a gap between any two.
    ranges: Ranges,
}

type Ranges = SmallVec<[(u16, u16); 4]>;

impl SlotSet {
    /// Every slot.
    pub fn all() -> Self {
        Self { ranges: smallvec![(0, LAST_SLOT)] }
    }

    pub fn len(&self) -> usize {
        self.ranges.iter().map(|&(first, last)| usize::from(last - first) + 1).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<u16>> + '_ {
        self.ranges.iter().map(|&(first, last)| first..=last)
    }

    pub fn iter(&self) -> impl Iterator<Item = u16> + '_ {
        self.ranges().flatten()
    }

    pub fn contains(&self, slot: u16) -> bool {
        self.touching(slot, slot).next().is_some()
    }

    pub fn union(&self, other: &Self) -> Self {
        self.ranges().chain(other.ranges()).collect()
    }

    pub fn minus(&self, other: &Self) -> Self {
        if self.is_empty() || other.is_empty() {
            return self.clone();
        }
        let mut ranges = Ranges::new();
        for &(mut first, last) in &self.ranges {
            for cut in other.touching(first, last) {
                if cut.0 > first {
                    ranges.push((first, cut.0 - 1));
                }
                first = cut.1 + 1;
            }
            if first <= last {
                ranges.push((first, last));
            }
        }
        Self { ranges }
    }

    pub fn intersect(&self, other: &Self) -> Self {
        Self { ranges: self.common(other).collect() }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.common(other).next().is_some()
    }

    fn common<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (u16, u16)> + 'a {
        self.ranges.iter().flat_map(|&(first, last)| {
            other.touching(first, last).map(move |range| (range.0.max(first), range.1.min(last)))
        })
    }

    /// The ranges that have a slot from `first` to `last`.
    fn touching(&self, first: u16, last: u16) -> impl Iterator<Item = &(u16, u16)> {
        let start = self.ranges.partition_point(|range| range.1 < first);
        self.ranges[start..].iter().take_while(move |range| range.0 <= last)
    }

    /// Removes the lowest `count` slots, or all if there are fewer, and returns them.
    pub fn take(&mut self, count: usize) -> Self {
        let mut taken = Self::default();
        let mut left = count;
        for &(first, last) in &self.ranges {
            let length = left.min(usize::from(last - first) + 1);
            if length == 0 {
                break;
            }
            taken.ranges.push((first, first + (length - 1) as u16));
            left -= length;
        }
        *self = self.minus(&taken);
        taken
    }

    /// The count and the first few ranges, for a message: `5461 slots (0-5460)`.
    pub fn describe(&self) -> String {
        const SHOWN: usize = 8;
        let head = Self { ranges: self.ranges.iter().take(SHOWN).copied().collect() };
        match (self.len(), self.ranges.len() > SHOWN) {
            (1, _) => format!("slot {head}"),
            (count, false) => format!("{count} slots ({head})"),
            (count, true) => format!("{count} slots ({head},…)"),
        }
    }
}

impl FromIterator<RangeInclusive<u16>> for SlotSet {
    fn from_iter<I: IntoIterator<Item = RangeInclusive<u16>>>(source: I) -> Self {
        let mut ranges: Ranges = source
            .into_iter()
            .map(|range| (*range.start(), LAST_SLOT.min(*range.end())))
            .filter(|(first, last)| first <= last)
            .collect();
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let joins = next.0 <= kept.1 + 1;
            if joins {
                kept.1 = kept.1.max(next.1);
            }
            joins
        });
        Self { ranges }
    }
}

impl FromIterator<u16> for SlotSet {
    fn from_iter<I: IntoIterator<Item = u16>>(slots: I) -> Self {
        slots.into_iter().map(|slot| slot..=slot).collect()
    }
}

impl<'a> FromIterator<&'a SlotSet> for SlotSet {
    fn from_iter<I: IntoIterator<Item = &'a SlotSet>>(sets: I) -> Self {
        sets.into_iter().flat_map(SlotSet::ranges).collect()
    }
}

impl FromStr for SlotSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.parse::<u16>(), last.parse::<u16>()) {
                (Ok(first), Ok(last)) if first <= last && last <= LAST_SLOT => Ok(first..=last),
                _ => Err(format!("{part:?} is not a slot or a range of slots within 0-{LAST_SLOT}")),
            }
        };
        text.split(',').filter(|part| !part.is_empty()).map(range).collect()
    }
}

serialize_as_displayed!(SlotSet);

impl fmt::Display for SlotSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, &(first, last)) in self.ranges.iter().enumerate() {
            write!(f, "{}{first}", if position == 0 { "" } else { "," })?;
            if last != first {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for SlotSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{self}]")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::collection::btree_set;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_key_has_the_slot_that_redis_gives_it() {
        for (key, slot) in
            [("foo", 12_182), ("{foo}bar", 12_182), ("a{foo}{bar}", 12_182), ("", 0), ("123456789", 12_739)]
        {
            assert_eq!(slot_of(key.as_bytes()), slot);
        }
        assert!(["{}{foo}", "{foo", "{{foo}}"].iter().all(|key| slot_of(key.as_bytes()) != 12_182));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn behaves_as_a_set_of_numbers(
            a in btree_set(16_340..16_384u16, 0..40),
            b in btree_set(16_340..16_384u16, 0..40),
            count in 0..50usize,
        ) {
            let set = |slots: BTreeSet<u16>| slots.into_iter().collect::<SlotSet>();
            let (mut x, y) = (set(a.clone()), set(b.clone()));
            prop_assert_eq!(x.union(&y), set(&a | &b));
            prop_assert_eq!(x.minus(&y), set(&a - &b));
            prop_assert_eq!(x.intersect(&y), set(&a & &b));
            prop_assert_eq!(x.overlaps(&y), !a.is_disjoint(&b));
            prop_assert_eq!(x.len(), a.len());
            prop_assert_eq!(x.to_string().parse::<SlotSet>(), Ok(x.clone()));
            prop_assert_eq!(x.take(count), a.iter().copied().take(count).collect());
            prop_assert_eq!(x, a.iter().copied().skip(count).collect());
        }

        #[test]
        fn any_text_gives_slots_in_range_or_an_error(text in "[0-9,-]{0,24}") {
            if let Ok(slots) = text.parse::<SlotSet>() {
                prop_assert!(slots.minus(&SlotSet::all()).is_empty());
            }
        }
    }
}
