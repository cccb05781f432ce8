//! A server's place in a stream of writes, and its link to the source.

use std::time::Duration;

use super::address::Port;

/// The state of a replica's link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkState {
    Down,
    /// A full sync, which ends at this time. Until then the replica keeps its old keys.
    Syncing(Duration),
    Up,
}

/// A server's place in a stream of writes.
#[derive(Clone, Debug)]
pub struct Replication {
    pub link: LinkState,
    pub offset: u64,
    /// It has been in sync since it started, and since it was last given a primary.
    pub has_synced: bool,
    pub stream: u32,
    pub lost_at: Option<Duration>,
    /// The stream that this one branched off, and where.
    pub parent: Option<(u32, u64)>,
    pub source: Option<Port>,
    /// When it last heard from its source.
    pub heard_at: Duration,
    /// A command has pointed it at its source, and it has not copied that yet.
    pub was_told: bool,
}

impl Replication {
    pub(super) fn new(stream: u32) -> Self {
        Self {
            link: LinkState::Down,
            offset: 0,
            has_synced: false,
            stream,
            lost_at: None,
            parent: None,
            source: None,
            heard_at: Duration::ZERO,
            was_told: false,
        }
    }

    /// That of a server which has just started, from a dump that was written at `place`.
    pub(super) fn loaded(stream: u32, place: Option<(u32, u64)>, is_primary: bool) -> Self {
        let Some((old, offset)) = place else { return Self::new(stream) };
        let mut loaded = Self { offset, ..Self::new(old) };
        if is_primary {
            loaded.branch(stream);
        }
        loaded
    }

    pub(super) fn point_at(&mut self, source: Option<Port>) {
        (self.source, self.link, self.has_synced, self.was_told) = (source, LinkState::Down, false, false);
    }

    /// Starts a stream of its own, as a replica does when it is promoted.
    pub(super) fn branch(&mut self, stream: u32) {
        *self = Self { offset: self.offset, parent: Some((self.stream, self.offset)), ..Self::new(stream) };
    }

    /// Whether the two hold, or once held, the same stream.
    pub fn is_kin(&self, other: &Self) -> bool {
        self.stream == other.stream || other.parent.is_some_and(|(stream, _)| stream == self.stream)
    }

    pub fn continues(&self, replica: &Self) -> bool {
        self.stream == replica.stream
            || self.parent.is_some_and(|(stream, end)| stream == replica.stream && replica.offset <= end)
    }
}
