//! The two losses that a crash in the middle of a `MIGRATE` excuses. tests/e2e/safety/chaos.rs shows each on Redis
//! alone.

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::{Context, Result};

use crate::cluster::{Cluster, Shard};
use crate::ledger::Loss;
use crate::redis::slot_of;

/// Where the keys of half-moved slots were when a primary crashed.
#[derive(Debug)]
pub(super) struct HalfMovedKeys {
    at: SystemTime,
    /// The slots that it was importing.
    importing: BTreeSet<u16>,
    /// The keys of those slots that the source or a replica had as well.
    copied: BTreeSet<String>,
    /// The keys that it had sent away, in slots that it still owned.
    sent: BTreeSet<String>,
}

impl HalfMovedKeys {
    /// Asks the other nodes about a shard's frozen primary, whose ID is `id`. Gives `None` if it had no open slots.
    pub async fn of(cluster: &Cluster, shard: &Shard, id: &str) -> Result<Option<Self>> {
        let (importing, copied, sent) = Default::default();
        let (mut half_moved, mut any) = (Self { at: SystemTime::now(), importing, copied, sent }, false);
        for other in cluster.running().into_iter().filter(|node| !shard.replicas.contains(node)) {
            let (redis, view) = (&cluster[other].redis, cluster[other].redis.view().await?);
            let marks = view.myself().open_slots.iter().filter(|mark| view.myself().is("master") && mark.contains(id));
            for mark in marks {
                let slot = mark[1..].split('-').next().context("the mark has no slot")?.parse()?;
                any = true;
                if mark.contains("-<-") {
                    half_moved.sent.extend(redis.keys_in(slot).await?);
                    continue;
                }
                half_moved.importing.insert(slot);
                for holder in shard.replicas.iter().chain([&other]) {
                    half_moved.copied.extend(cluster[*holder].redis.keys_in(slot).await?);
                }
            }
        }
        Ok(any.then_some(half_moved))
    }

    /// A source deletes a key as soon as the target has it, so a key that no replica had yet dies with the target.
    pub fn was_only_on_target(&self, key: &str) -> bool {
        self.importing.contains(&slot_of(key.as_bytes())) && !self.copied.contains(key)
    }

    /// A source's successor does not know that a key has gone, so it starts a second copy, and one of the two is lost.
    /// That takes a client which was `still_writing` the key.
    pub fn excuses(&self, loss: &Loss, still_writing: bool) -> bool {
        let died_with_target = self.was_only_on_target(&loss.key) && loss.written_at.is_some_and(|at| at <= self.at);
        died_with_target || (still_writing && loss.written_at.is_some() && self.sent.contains(&loss.key))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_the_keys_that_a_crash_exposed_are_excused() {
        let (at, second) = (SystemTime::now(), Duration::from_secs(1));
        let (copied, sent) = (["{in}copied".into()].into(), ["{out}sent".into()].into());
        let half_moved = HalfMovedKeys { at, importing: [slot_of(b"in")].into(), copied, sent };
        let excuses = |key: &str, written_at, still_writing| {
            let loss = Loss { key: key.into(), written_at: Some(written_at), description: String::new() };
            half_moved.excuses(&loss, still_writing)
        };
        assert!(excuses("{in}moved", at - second, false));
        assert!(!excuses("{in}moved", at + second, true));
        assert!(!excuses("{in}copied", at - second, true));
        assert!(excuses("{out}sent", at + second, true));
        assert!(!excuses("{out}sent", at - second, false));
        assert!(!excuses("{out}kept", at - second, true));
    }
}
