//! Cuts between hosts, in one direction or both.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{At, Network};

/// Packets from some hosts to others are dropped.
#[derive(Clone, Debug)]
pub struct Cut {
    pub from: BTreeSet<u32>,
    pub to: BTreeSet<u32>,
    pub since: Duration,
    pub until: Duration,
}

impl Network {
    /// Whether packets get from one server's host to another's.
    pub fn passes(&self, from: At, to: At) -> bool {
        self.cuts_from(from, to).next().is_none()
    }

    /// Since when no TCP exchange has been possible between two servers' hosts.
    pub fn parted_since(&self, a: At, b: At) -> Option<Duration> {
        self.cuts_from(a, b).chain(self.cuts_from(b, a)).map(|cut| cut.since).min()
    }

    fn cuts_from(&self, from: At, to: At) -> impl Iterator<Item = &Cut> {
        self.cuts.iter().filter(move |cut| cut.from.contains(&self.hosts[from]) && cut.to.contains(&self.hosts[to]))
    }
}
