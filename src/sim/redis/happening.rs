//! What the servers do that bears on a write, noted in the instant that they do it.

use std::time::Duration;

use super::address::At;
use super::server::{Id, Keys, Order};
use crate::model::SlotSet;

#[derive(Clone, Debug)]
pub enum Happening {
    Claimed(Box<Claim>),
    /// `replaced` is what the target had of the key.
    Migrated {
        from: At,
        to: At,
        key: usize,
        replaced: u64,
    },
    /// A replica has copied a server that lacks these members. `was_told` if a command has pointed it there.
    Overwritten {
        replica: At,
        lost: Box<Keys>,
        was_told: bool,
    },
    /// An atomic migration has ended.
    Imported {
        to: At,
        slots: SlotSet,
    },
}

/// A primary has taken a new highest epoch.
#[derive(Clone, Debug)]
pub struct Claim {
    pub by: Id,
    pub grounds: Grounds,
    pub epoch: u64,
    pub slots: SlotSet,
    pub keys: Keys,
    /// The primary that it followed until now.
    pub old: Option<Predecessor>,
    /// What other shards, and other successors of its own, have of the keys that it claims.
    pub outranked: Keys,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grounds {
    /// One that Redis held unasked.
    Election,
    Order(Order),
    SharedEpoch,
    /// It closed a slot that it imported. Until then it had this epoch.
    Import(u64),
}

#[derive(Clone, Debug)]
pub struct Predecessor {
    pub id: Id,
    pub epoch: u64,
    /// What it, or a replica of it, has of the keys that it serves.
    pub keys: Keys,
    pub own_keys: Keys,
    pub migrating: SlotSet,
    /// When it last replicated a write, unless it still does.
    pub stopped_at: Option<Duration>,
}
