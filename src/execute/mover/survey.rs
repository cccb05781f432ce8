//! Lists and weighs the keys that are next to go, a bounded number at a time.

use crate::redis::{Connection, Error, Key};

/// Listing a key takes the server a fraction of the time of weighing it.
const LISTED_FOR_ONE_WEIGHED: u64 = 8;

/// A slot, and some or all of its keys.
pub(super) struct Load {
    pub slot: u16,
    pub keys: Vec<Key>,
}

impl Load {
    pub fn bytes(&self) -> u64 {
        self.keys.iter().map(|key| key.bytes).sum()
    }

    /// The size of its largest key.
    pub fn largest(&self) -> u64 {
        self.keys.iter().map(|key| key.bytes).max().unwrap_or(0)
    }
}

/// The leading items whose weights come to at most `limit`; the first of them in any case.
pub(super) fn within<T>(items: &[T], limit: u64, weight: impl Fn(&T) -> u64) -> &[T] {
    let mut total = 0u64;
    let fits = |item: &&T| {
        total = total.saturating_add(weight(item));
        total <= limit
    };
    &items[..items.iter().take_while(fits).count().max(1).min(items.len())]
}

/// The first of the counted slots, with `most` keys at most. Only a slot that comes alone is listed in part. The
/// source weighs a `page` of keys without serving its clients in between.
pub(super) async fn survey(
    source: &Connection,
    counts: &[(u16, u64)],
    most: u64,
    page: usize,
) -> Result<Vec<Load>, Error> {
    let chosen = within(counts, most, |&(_, count)| count);
    let mut loads: Vec<_> = chosen.iter().map(|&(slot, _)| Load { slot, keys: Vec::new() }).collect();
    let limits: Vec<_> =
        chosen.iter().filter(|(_, count)| *count > 0).map(|&(slot, count)| (slot, count.min(most))).collect();
    let (mut unlisted, mut lists) = (limits.as_slice(), Vec::new());
    while !unlisted.is_empty() {
        let some = within(unlisted, LISTED_FOR_ONE_WEIGHED * page as u64, |&(_, count)| count);
        lists.extend(source.list_keys(some).await?);
        unlisted = &unlisted[some.len()..];
    }
    let names: Vec<&[u8]> = lists.iter().flatten().map(Vec::as_slice).collect();
    let mut sizes = Vec::with_capacity(names.len());
    for names in names.chunks(page) {
        sizes.extend(source.weigh_keys(names.iter().copied()).await?);
    }
    // A key that has expired stays listed until something touches it, so it goes to `MIGRATE` all the same.
    let mut sizes = sizes.into_iter().map(Option::unwrap_or_default);
    let filled = loads.iter_mut().zip(chosen).filter(|(_, (_, count))| *count > 0);
    for ((load, _), names) in filled.zip(lists) {
        load.keys = names.into_iter().zip(&mut sizes).map(|(name, bytes)| Key { name, bytes }).collect();
        // If the target does not take the largest, it has none of the slot's keys yet.
        let largest = (0..load.keys.len()).max_by_key(|position| load.keys[*position].bytes);
        largest.into_iter().for_each(|position| load.keys.swap(0, position));
    }
    Ok(loads)
}

#[cfg(test)]
mod tests {
    use super::within;

    #[test]
    fn an_item_over_the_limit_comes_alone() {
        assert_eq!(within(&[4, 6, 0, 1], 10, |&weight| weight), [4, 6, 0]);
        assert_eq!(within(&[4, 60, 1], 10, |&weight| weight), [4]);
        assert_eq!(within(&[60, 0], 10, |&weight| weight), [60]);
        assert!(within(&[], 10, |&weight| weight).is_empty());
    }
}
